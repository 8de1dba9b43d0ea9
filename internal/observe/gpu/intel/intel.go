// Package intel observes Intel GPUs. Their drivers account for memory in each
// descriptor's fdinfo, and give no list of clients.
package intel

import (
	"context"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/observe/gpu/drm"
)

// Backend implements gpu.Backend.
type Backend struct{ root string }

// New returns the back end of the machine beneath root.
func New(root string) *Backend { return &Backend{root} }

// Owns implements gpu.Backend.
func (*Backend) Owns(path string) bool { return drm.Owns(path) }

func (b *Backend) cards() []drm.Card { return drm.Cards(b.root, "i915", "xe") }

// Present implements gpu.Backend.
func (b *Backend) Present() bool { return len(b.cards()) > 0 }

// Read implements gpu.Backend.
func (b *Backend) Read(context.Context) (devices []job.Device, _ error) {
	for i, card := range b.cards() {
		devices = append(devices, job.Device{
			Vendor: "intel", Name: "Intel GPU", Index: i, UUID: "pci-" + card.Bus, Bus: card.Bus,
			Nodes: card.Nodes, Accounting: job.ByDescriptor,
		})
	}
	return devices, nil
}
