// Package nvidia observes NVIDIA GPUs by running nvidia-smi. A hung child can
// be abandoned; a hung call to NVML would make quench itself unkillable.
package nvidia

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/observe/gpu/drm"
)

const (
	vendor     = "nvidia"
	nodePrefix = "/dev/nvidia"
	procLimit  = time.Second
	// idleLevel covers a card in a server. Most show 0 MiB, and one with seven MIG instances 87.
	idleLevel = 128 << 20
)

// commonNodes reach every GPU: the driver's own, WSL2's and Jetson's.
func commonNodes() []string {
	return []string{"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/dxg", "/dev/nvhost-gpu", "/dev/nvgpu/igpu0/ctrl"}
}

// Backend implements gpu.Backend.
type Backend struct {
	root   string
	runner *child.Runner
	gate   bounded.Gate

	mu sync.Mutex
	// stuck is closed when the last abandoned nvidia-smi has exited.
	stuck <-chan struct{}
}

// New returns the back end of the machine beneath root.
func New(root string, runner *child.Runner) *Backend { return &Backend{root: root, runner: runner} }

func minorOf(path string) (int, bool) {
	digits, ok := strings.CutPrefix(path, nodePrefix)
	n, err := strconv.ParseUint(digits, 10, 8)
	return int(n), ok && err == nil
}

// Owns implements gpu.Backend.
func (*Backend) Owns(path string) bool {
	_, numbered := minorOf(path)
	return numbered || slices.Contains(commonNodes(), path)
}

func (b *Backend) minors() (minors []int) {
	paths, _ := filepath.Glob(filepath.Join(b.root, nodePrefix+"[0-9]*"))
	for _, path := range paths {
		if n, ok := minorOf("/dev/" + filepath.Base(path)); ok {
			minors = append(minors, n)
		}
	}
	slices.Sort(minors)
	return minors
}

// Present implements gpu.Backend.
func (b *Backend) Present() bool {
	return len(b.minors()) > 0 || slices.ContainsFunc(commonNodes(), func(node string) bool {
		_, err := os.Lstat(filepath.Join(b.root, node))
		return err == nil
	})
}

// Read implements gpu.Backend. It costs three queries, run at once.
func (b *Backend) Read(ctx context.Context) ([]job.Device, error) {
	devices, err := b.query(ctx)
	if errors.Is(err, errLost) {
		devices = b.queryEach(ctx)
	}
	if len(devices) == 0 {
		if !b.Present() && !errors.Is(err, child.ErrTimeout) && !errors.Is(err, errLost) {
			return nil, nil // nvidia-smi is often installed where there is no GPU
		}
		devices = b.outline(err)
	}
	b.addNodes(devices)
	tool := b.offPath(smi)
	for i := range devices {
		d := &devices[i]
		d.Tool = tool
		d.Unasked = d.Problem != "" && errors.Is(err, job.ErrCannotAsk)
		d.Driverless = d.Unasked && b.hasNoModule()
		d.IdleLevel = idleLevel
		if forDesks(d.Name) {
			d.DrivesScreen()
		}
	}
	return devices, err
}

// forDesks reports whether a model is made to drive a screen. From a container
// or WSL2, the programs that draw on it cannot be seen.
func forDesks(name string) bool {
	has := func(word string) bool { return strings.Contains(name, word) }
	return slices.ContainsFunc([]string{"GeForce", "RTX", "Quadro", "TITAN"}, has)
}

// Nodes implements gpu.Backend.
func (b *Backend) Nodes() []string {
	nodes := commonNodes()
	for _, minor := range b.minors() {
		nodes = append(nodes, nodePrefix+strconv.Itoa(minor))
	}
	return nodes
}

// outline stands in for the devices that the driver would not describe.
func (b *Backend) outline(cause error) (devices []job.Device) {
	minors := b.minors()
	if len(minors) == 0 {
		minors = []int{0}
	}
	for _, minor := range minors {
		nodes := []string{nodePrefix + strconv.Itoa(minor)}
		devices = append(devices, job.Device{Vendor: vendor, Index: minor, Problem: cause.Error(), Nodes: nodes})
	}
	return devices
}

func (b *Backend) query(ctx context.Context, only ...string) ([]job.Device, error) {
	var apps, report []byte
	var appsErr error
	var all sync.WaitGroup
	all.Go(func() { apps, appsErr = b.Query(ctx, "--query-compute-apps="+appFields, only...) })
	// Without this report, the memory of graphics clients is unexplained.
	all.Go(func() { report, _ = b.run(ctx, append([]string{"-q", "-d", "PIDS"}, only...)...) })
	gpus, err := b.Query(ctx, "--query-gpu="+gpuFields, only...)
	all.Wait()
	if err != nil {
		return nil, err
	}
	devices := parseGPUs(gpus, gpuFields)
	if len(devices) == 0 {
		return nil, fmt.Errorf("nvidia-smi listed no GPU: %.200q", bytes.TrimSpace(gpus))
	}
	if appsErr == nil {
		addClients(devices, apps)
		addGraphics(devices, parseReport(report))
	}
	return devices, appsErr
}

// queryEach asks for one GPU at a time, which the healthy ones still answer.
func (b *Backend) queryEach(ctx context.Context) []job.Device {
	devices := make([]job.Device, max(len(b.minors()), 1))
	var all sync.WaitGroup
	for i := range devices {
		all.Go(func() {
			if one, err := b.query(ctx, "-i", strconv.Itoa(i)); len(one) > 0 {
				devices[i] = one[0]
			} else {
				devices[i] = job.Device{Vendor: vendor, Index: i, Problem: err.Error()}
			}
		})
	}
	all.Wait()
	return devices
}

// placement is a GPU as the driver's own files describe it.
type placement struct{ uuid, bus, minor string }

func parsePlacement(information string) placement {
	return placement{
		uuid: drm.Value(information, "GPU UUID:"), minor: drm.Value(information, "Device Minor:"),
		bus: shortBus(drm.Value(information, "Bus Location:")),
	}
}

// addNodes finds each device's node. The node's number need not be the device's index.
func (b *Backend) addNodes(devices []job.Device) {
	// Reading these calls into power management, which may not return.
	placements, _ := bounded.Call(&b.gate, procLimit, func() (all []placement, _ error) {
		dirs, _ := filepath.Glob(filepath.Join(b.root, "proc/driver/nvidia/gpus/*"))
		for _, dir := range dirs {
			all = append(all, parsePlacement(drm.Text(dir, "information")))
		}
		return all, nil
	})
	minors := b.minors()
	for i := range devices {
		d := &devices[i]
		d.Common = commonNodes()
		minor := strconv.Itoa(d.Index)
		// A container is given some of the nodes, and numbers its GPUs from 0.
		if len(minors) == len(devices) {
			minor = strconv.Itoa(minors[i])
		}
		for _, p := range placements {
			if p.minor != "" && (p.uuid != "" && p.uuid == d.UUID || p.bus != "" && p.bus == d.Bus) {
				minor = p.minor
			}
		}
		if d.Nodes == nil {
			d.Nodes = []string{nodePrefix + minor}
			continue
		}
		// This GPU is known only by its node, so its bus is looked up from that.
		hasNode := func(p placement) bool { return nodePrefix+p.minor == d.Nodes[0] }
		if at := slices.IndexFunc(placements, hasNode); at >= 0 {
			d.Bus = placements[at].bus
		}
	}
}
