package gpu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/skips"
)

func read(t *testing.T, files map[string]string) []job.Device {
	t.Helper()
	root := t.TempDir()
	t.Setenv("PATH", root)
	for path, text := range files {
		path = filepath.Join(root, path)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	reading := New(root, new(child.Runner)).Read(context.Background(), nil)
	if len(reading.Errors) > 0 {
		t.Fatal(reading.Errors)
	}
	return reading.Devices
}

func TestAMDCaptures(t *testing.T) {
	capture := func(name string) string { return string(skips.Capture(t, "gpu/amd/"+name)) }
	const card, kfd = "sys/class/drm/card1/device/", "sys/class/kfd/kfd/"
	devices := read(t, map[string]string{
		card + "uevent":                     "DRIVER=amdgpu\nPCI_SLOT_NAME=0000:0a:00.0\n",
		card + "mem_info_vram_used":         capture("mem_info_vram_used"),
		card + "mem_info_vram_total":        capture("mem_info_vram_total"),
		kfd + "topology/nodes/0/properties": capture("kfd-mi308-node0-properties"),
		kfd + "topology/nodes/2/properties": capture("kfd-mi308-node2-properties"),
		kfd + "topology/nodes/2/gpu_id":     capture("kfd-mi308-node2-gpu_id"),
		kfd + "proc/41/vram_24248":          "1048576\n",
		kfd + "proc/42/vram_24248":          "0\n",
	})
	d := devices[0]
	got := fmt.Sprintln(len(devices), d.UUID, *d.Used, *d.Total, d.Nodes, len(d.Clients), d.Clients[0].PID, *d.Clients[0].Bytes)
	if want := "1 GPU-0de0b6b3a7640002 1490378752 8573157376 [/dev/dri/card1 /dev/dri/renderD128] 1 41 1048576\n"; got != want {
		t.Errorf("got %s", got)
	}
}

func TestOnlyAcceleratorsAreListed(t *testing.T) {
	devices := read(t, map[string]string{
		"sys/class/drm/card0/device/uevent":      "DRIVER=xe\nPCI_SLOT_NAME=0000:03:00.0\n",
		"sys/class/drm/card0-DP-1/device/uevent": "",
		"sys/class/drm/renderD128/device/uevent": "DRIVER=xe\nPCI_SLOT_NAME=0000:03:00.0\n",
		"sys/class/drm/card1/device/uevent":      "DRIVER=ast\nPCI_SLOT_NAME=0000:01:00.0\n",
		"dev/vfio/1":                             "", "sys/kernel/iommu_groups/1/devices/a/vendor": "0x1ae0\n",
		"dev/vfio/2": "", "sys/kernel/iommu_groups/2/devices/a/vendor": "0x8086\n",
		"dev/accel/accel0": "", "sys/class/accel/accel0/device/uevent": "DRIVER=intel_vpu\n",
		"dev/accel/accel1": "", "sys/class/accel/accel1/device/uevent": "DRIVER=habanalabs\n",
	})
	got := ""
	for _, d := range devices {
		got += fmt.Sprintln(d.Index, d.Vendor, d.Nodes)
	}
	if want := "0 intel [/dev/dri/card0 /dev/dri/renderD128]\n1 tpu [/dev/vfio/1]\n2 gaudi [/dev/accel/accel1]\n"; got != want {
		t.Errorf("got %s", got)
	}
}
