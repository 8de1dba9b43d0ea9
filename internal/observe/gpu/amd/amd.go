// Package amd observes AMD GPUs through KFD and amdgpu's sysfs.
package amd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/observe/gpu/drm"
)

const (
	kfdNode = "/dev/kfd"
	kfdDir  = "sys/class/kfd/kfd"
	// idleLevel covers the largest that is known: an idle MI300X shows 283 MiB.
	idleLevel = 384 << 20
	// leastUse is above the 12 KiB that ROCm takes on each GPU that it merely opens.
	leastUse = 1 << 20
)

// Backend implements gpu.Backend.
type Backend struct {
	root string
	gate bounded.Gate
}

// New returns the back end of the machine beneath root.
func New(root string) *Backend { return &Backend{root: root} }

// Owns implements gpu.Backend.
func (*Backend) Owns(path string) bool { return path == kfdNode || drm.Owns(path) }

// Present implements gpu.Backend.
func (b *Backend) Present() bool { return len(drm.Cards(b.root, "amdgpu")) > 0 }

// Nodes implements gpu.Backend.
func (b *Backend) Nodes() []string { return append(drm.Nodes(drm.Cards(b.root, "amdgpu")), kfdNode) }

// Read implements gpu.Backend.
func (b *Backend) Read(ctx context.Context) ([]job.Device, error) {
	cards := drm.Cards(b.root, "amdgpu")
	outlines := make([]job.Device, len(cards))
	for i, card := range cards {
		outlines[i] = outline(i, card)
	}
	return drm.Describe(ctx, &b.gate, "amdgpu", outlines, func() []job.Device { return b.describe(cards) })
}

func outline(index int, card drm.Card) job.Device {
	return job.Device{
		Vendor: "amd", Name: "AMD GPU", Index: index, UUID: "pci-" + card.Bus, Bus: card.Bus,
		Nodes: card.Nodes, Common: []string{kfdNode}, Descriptors: true, IdleLevel: idleLevel,
	}
}

func (b *Backend) describe(cards []drm.Card) (devices []job.Device) {
	agents := b.agents()
	for i, card := range cards {
		d := outline(i, card)
		d.Used = drm.Number(card.Dir, "mem_info_vram_used")
		d.Total = drm.Number(card.Dir, "mem_info_vram_total")
		if busy := drm.Number(card.Dir, "gpu_busy_percent"); busy != nil {
			d.Utilisation = new(int(*busy))
		}
		if name := drm.Text(card.Dir, "product_name"); name != "" {
			d.Name = name
		}
		d.Hive = hive(drm.Text(card.Dir, "xgmi_hive_info/xgmi_hive_id"))
		d.Listed = true
		// A partitioned GPU has several agents, each with a render node.
		for _, a := range agents {
			if a.bus != card.Bus && !slices.Contains(card.Nodes, a.node) {
				continue
			}
			if a.unique != 0 {
				d.UUID = fmt.Sprintf("GPU-%016x", a.unique)
			}
			d.Hive = cmp.Or(a.hive, d.Hive)
			if !slices.Contains(d.Nodes, a.node) {
				d.Nodes = append(slices.Clip(d.Nodes), a.node)
			}
			clients, err := b.clients(a.id)
			d.Clients = append(d.Clients, clients...)
			if err != nil {
				d.Listed = false
			}
		}
		devices = append(devices, d)
	}
	return devices
}

// hive names the XGMI hive with this id. A GPU that is in none has the id 0.
func hive(id string) string {
	if id == "0" {
		return ""
	}
	return id
}

// agent is a GPU as KFD's topology knows it.
type agent struct {
	id, node, bus, hive string
	unique              uint64
}

func parseAgent(id, properties string) (a agent, isGPU bool) {
	number := func(key string) uint64 {
		n, _ := strconv.ParseUint(drm.Value(properties, key+" "), 10, 64) // an absent key is 0
		return n
	}
	location := number("location_id")
	return agent{
		id: id, node: fmt.Sprintf("/dev/dri/renderD%d", number("drm_render_minor")), unique: number("unique_id"),
		bus:  fmt.Sprintf("%04x:%02x:%02x.0", number("domain"), location>>8, location>>3&0x1f),
		hive: hive(drm.Value(properties, "hive_id ")),
	}, number("simd_count") > 0
}

func (b *Backend) agents() (agents []agent) {
	dirs, _ := filepath.Glob(filepath.Join(b.root, kfdDir, "topology/nodes/*"))
	for _, dir := range dirs {
		if a, isGPU := parseAgent(drm.Text(dir, "gpu_id"), drm.Text(dir, "properties")); isGPU {
			agents = append(agents, a)
		}
	}
	return agents
}

// clients lists who has memory on one agent. The PIDs are always the host's.
func (b *Backend) clients(agentID string) (clients []job.Client, err error) {
	dir := filepath.Join(b.root, kfdDir, "proc")
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		pid, _ := strconv.Atoi(entry.Name())
		// Every KFD process has a file for every GPU; only memory shows use.
		bytes := drm.Number(filepath.Join(dir, entry.Name()), "vram_"+agentID)
		if pid > 0 && bytes != nil && *bytes >= leastUse {
			clients = append(clients, job.Client{PID: pid, Bytes: bytes, Compute: *bytes >= job.Trace})
		}
	}
	if errors.Is(err, fs.ErrNotExist) {
		// Linux before 5.3 has no such folder, so only the device's total is known.
		return nil, nil
	}
	return clients, err
}
