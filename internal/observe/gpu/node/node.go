// Package node observes the accelerators that are known only by their device
// nodes: TPU, Neuron and Gaudi. Opening one takes the whole device.
package node

import (
	"context"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/observe/gpu/drm"
)

const googlePCIVendor = "0x1ae0"

// family is the nodes that are a prefix followed by a number.
type family struct{ prefix, vendor, name string }

func families() []family {
	return []family{
		{"/dev/accel", "tpu", "Google TPU"},
		{"/dev/vfio/", "tpu", "Google TPU"},
		{"/dev/neuron", "neuron", "AWS Neuron"},
		{"/dev/accel/accel", "gaudi", "Intel Gaudi"},
		{"/dev/hl", "gaudi", "Intel Gaudi"},
	}
}

func (f family) number(path string) (int, bool) {
	digits, ok := strings.CutPrefix(path, f.prefix)
	if !ok {
		return 0, false
	}
	n, err := strconv.ParseUint(digits, 10, 16)
	return int(n), err == nil
}

// Backend implements gpu.Backend.
type Backend struct{ root string }

// New returns the back end of the machine beneath root.
func New(root string) *Backend { return &Backend{root} }

// Owns implements gpu.Backend.
func (*Backend) Owns(path string) bool {
	return slices.ContainsFunc(families(), func(f family) bool {
		_, ok := f.number(path)
		return ok
	})
}

// Present implements gpu.Backend.
func (b *Backend) Present() bool { return len(b.devices()) > 0 }

// Nodes implements gpu.Backend.
func (b *Backend) Nodes() (nodes []string) {
	for _, d := range b.devices() {
		nodes = append(nodes, d.Nodes...)
	}
	return nodes
}

// Read implements gpu.Backend.
func (b *Backend) Read(context.Context) ([]job.Device, error) { return b.devices(), nil }

func (b *Backend) devices() (devices []job.Device) {
	paths := map[string][]string{}
	for _, f := range families() {
		dir := filepath.Dir(f.prefix + "0")
		if paths[dir] == nil {
			paths[dir], _ = filepath.Glob(filepath.Join(b.root, dir, "*[0-9]"))
		}
		var numbers []int
		for _, path := range paths[dir] {
			if n, ok := f.number(filepath.Join(dir, filepath.Base(path))); ok && b.confirm(f, strconv.Itoa(n)) {
				numbers = append(numbers, n)
			}
		}
		slices.Sort(numbers)
		for _, n := range numbers {
			path := f.prefix + strconv.Itoa(n)
			devices = append(devices, job.Device{
				Vendor: f.vendor, Name: f.name, Index: len(devices), UUID: strings.TrimPrefix(path, "/dev/"),
				Nodes: []string{path}, Accounting: job.ByNode,
			})
		}
	}
	return devices
}

// confirm rules out the nodes that other devices have too: VFIO also serves
// virtual machines, and /dev/accel/ the NPUs of laptops.
func (b *Backend) confirm(f family, number string) bool {
	switch f.prefix {
	case "/dev/vfio/":
		members, _ := filepath.Glob(filepath.Join(b.root, "sys/kernel/iommu_groups", number, "devices/*"))
		return slices.ContainsFunc(members, func(dir string) bool { return drm.Text(dir, "vendor") == googlePCIVendor })
	case "/dev/accel/accel":
		device := filepath.Join(b.root, "sys/class/accel/accel"+number, "device")
		driver := drm.Value(drm.Text(device, "uevent"), "DRIVER=")
		return driver == "" || driver == "habanalabs"
	}
	return true
}
