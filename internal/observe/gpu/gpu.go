// Package gpu observes accelerators, through one back end for each vendor.
package gpu

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/observe/gpu/amd"
	"github.com/quench-run/quench/internal/observe/gpu/drm"
	"github.com/quench-run/quench/internal/observe/gpu/intel"
	"github.com/quench-run/quench/internal/observe/gpu/node"
	"github.com/quench-run/quench/internal/observe/gpu/nvidia"
)

// Backend is one vendor's accelerators.
type Backend interface {
	// Owns reports, from the path alone, whether it may be one of its nodes.
	Owns(path string) bool
	// Present reports, without asking a driver, whether the machine has any.
	Present() bool
	// Nodes returns, without asking a driver, the paths through which they may be opened.
	Nodes() []string
	// Read describes the devices, numbered from 0. When the driver fails, it
	// still returns those that it knows of, each with its Problem.
	Read(ctx context.Context) ([]job.Device, error)
}

// Set is all back ends together.
type Set struct {
	// NVIDIA has MPS and other things that no other vendor has.
	NVIDIA   *nvidia.Backend
	backends []Backend
}

// New returns the back ends of the machine whose /dev, /proc and /sys are beneath root.
func New(root string, runner *child.Runner) *Set {
	n := nvidia.New(root, runner)
	return &Set{NVIDIA: n, backends: []Backend{n, amd.New(root), intel.New(root), node.New(root)}}
}

// IsDevice reports whether path may be an accelerator's node.
func (s *Set) IsDevice(path string) bool {
	owns := func(b Backend) bool { return b.Owns(path) }
	return strings.HasPrefix(path, "/dev/") && slices.ContainsFunc(s.backends, owns)
}

// Hold describes an open node. fdinfo is called only if its driver accounts there.
func (s *Set) Hold(path string, fdinfo func() []byte) job.Hold {
	hold := job.Hold{Node: path}
	if drm.Owns(path) {
		hold.Client, hold.Bytes = drm.ParseInfo(fdinfo())
	}
	return hold
}

// Present reports whether the machine has any accelerator.
func (s *Set) Present() bool { return slices.ContainsFunc(s.backends, Backend.Present) }

// Nodes returns the paths through which the machine's accelerators may be opened.
func (s *Set) Nodes() (nodes []string) {
	for _, b := range s.backends {
		nodes = append(nodes, b.Nodes()...)
	}
	return nodes
}

// Confirm replaces whatever a user could have forged in a reading, at the cost of another query.
func (s *Set) Confirm(ctx context.Context, reading job.Reading) job.Reading {
	if err := s.NVIDIA.Confirm(ctx, reading.Devices); err != nil {
		reading.Errors = append(reading.Errors, fmt.Errorf("GPU driver: %w", err))
	}
	return reading
}

// Apportion adds each client's share of a busy device's work, where the driver can tell.
func (s *Set) Apportion(ctx context.Context, reading job.Reading) job.Reading {
	s.NVIDIA.Apportion(ctx, reading.Devices)
	return reading
}

// Read asks the drivers of these nodes, all at the same time. If nodes is nil, it asks every driver.
// The first vendor's devices keep their own numbers, and the other vendors' are numbered after them.
func (s *Set) Read(ctx context.Context, nodes []string) (reading job.Reading) {
	devices := make([][]job.Device, len(s.backends))
	errs := make([]error, len(s.backends))
	var all sync.WaitGroup
	for i, b := range s.backends {
		if nodes == nil || slices.ContainsFunc(nodes, b.Owns) {
			all.Go(func() { devices[i], errs[i] = b.Read(ctx) })
		}
	}
	all.Wait()
	for i := range s.backends {
		first := 0
		for _, d := range reading.Devices {
			first = max(first, d.Index+1)
		}
		for _, d := range devices[i] {
			d.Ordinal = d.Index
			d.Index += first
			reading.Devices = append(reading.Devices, d)
		}
		if errs[i] != nil {
			reading.Errors = append(reading.Errors, fmt.Errorf("GPU driver: %w", errs[i]))
		}
	}
	return reading
}
