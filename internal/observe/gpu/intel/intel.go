// Package intel observes Intel GPUs. The kernel's own drivers account for memory in each
// descriptor's fdinfo. The out-of-tree i915 for Max GPUs has no fdinfo, and accounts in sysfs.
package intel

import (
	"context"
	"path/filepath"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/observe/gpu/drm"
)

const (
	// idleLevel is a guess, since no idle Max GPU has been measured.
	idleLevel = 384 << 20
	// tileMemory is the most that one tile of a Max GPU has.
	tileMemory = 64 << 30
)

// Backend implements gpu.Backend.
type Backend struct {
	root string
	gate bounded.Gate
}

// New returns the back end of the machine beneath root.
func New(root string) *Backend { return &Backend{root: root} }

// Owns implements gpu.Backend.
func (*Backend) Owns(path string) bool { return drm.Owns(path) }

func (b *Backend) cards() []drm.Card { return drm.Cards(b.root, "i915", "xe") }

// Present implements gpu.Backend.
func (b *Backend) Present() bool { return len(b.cards()) > 0 }

// Nodes implements gpu.Backend.
func (b *Backend) Nodes() []string { return drm.Nodes(b.cards()) }

// Read implements gpu.Backend.
func (b *Backend) Read(ctx context.Context) ([]job.Device, error) {
	cards := b.cards()
	outlines := make([]job.Device, len(cards))
	for i, card := range cards {
		outlines[i] = job.Device{
			Vendor: "intel", Name: "Intel GPU", Index: i, UUID: "pci-" + card.Bus, Bus: card.Bus,
			Nodes: card.Nodes, Accounting: job.ByDescriptor, Descriptors: true, IdleLevel: idleLevel,
		}
	}
	return drm.Describe(ctx, &b.gate, "Intel's driver", outlines, func() (devices []job.Device) {
		for i, card := range cards {
			devices = append(devices, describe(outlines[i], card))
		}
		return devices
	})
}

func describe(d job.Device, card drm.Card) job.Device {
	d.Tiles = count(card.Dir, "tile[0-9]*")
	total, available := drm.Number(card.Class, "lmem_total_bytes"), drm.Number(card.Class, "lmem_avail_bytes")
	if total == nil || available == nil {
		return d
	}
	d.Accounting = job.ByDriver
	d.Total = total
	d.Used = new(max(*total-*available, 0))
	d.Tiles = max(count(card.Class, "gt/gt[0-9]*"), int((*total-1)/tileMemory)+1)
	d.Listed = true
	clients, _ := filepath.Glob(filepath.Join(card.Class, "clients/*"))
	for _, dir := range clients {
		pid, bytes := drm.Number(dir, "pid"), drm.Number(dir, "total_device_memory_buffer_objects/created_bytes")
		// Level Zero opens every card, so only memory shows use.
		if pid != nil && job.OrZero(bytes) > 0 {
			d.Clients = append(d.Clients, job.Client{PID: int(*pid), Bytes: bytes})
		}
	}
	return d
}

func count(dir, pattern string) int {
	matches, _ := filepath.Glob(filepath.Join(dir, pattern)) // The pattern is valid.
	return len(matches)
}
