package attribute

import (
	"fmt"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestEntries(t *testing.T) {
	machine := func(vendor string, tiles int, models ...string) (devices []job.Occupancy) {
		for i, model := range models {
			d := job.Device{Vendor: vendor, Name: model, Index: i, Tiles: tiles, UUID: fmt.Sprint("GPU-", i)}
			devices = append(devices, job.Occupancy{Device: d})
		}
		return devices
	}
	alike, mixed := machine("nvidia", 0, "a", "a", "a"), machine("nvidia", 0, "a", "b", "a")
	for _, c := range []struct {
		devices   []job.Occupancy
		env, want string
	}{
		{mixed, "", "CUDA_VISIBLE_DEVICES map[0:GPU-0 1:GPU-1 2:GPU-2]"},
		{alike, "CUDA_VISIBLE_DEVICES=2,0", "CUDA_VISIBLE_DEVICES map[0:GPU-0 2:GPU-2]"},
		{mixed, "CUDA_VISIBLE_DEVICES=GPU-1", "CUDA_VISIBLE_DEVICES map[1:GPU-1]"},
		{mixed, "CUDA_VISIBLE_DEVICES=0,1,2", "CUDA_VISIBLE_DEVICES map[0:GPU-0 1:GPU-1 2:GPU-2]"},
		{mixed, "CUDA_VISIBLE_DEVICES=1 CUDA_DEVICE_ORDER=PCI_BUS_ID", "CUDA_VISIBLE_DEVICES map[1:GPU-1]"},
		{mixed, "CUDA_VISIBLE_DEVICES=1", "no telling"},
		{mixed, "CUDA_VISIBLE_DEVICES=0,-1,2", "no telling"},
		{alike, "CUDA_VISIBLE_DEVICES=MIG-1234", "whole GPUs"},
		{alike, "CUDA_VISIBLE_DEVICES=", " map[]"},
		{machine("amd", 0, "a", "a"), "", "ROCR_VISIBLE_DEVICES map[0:0 1:1]"},
		{machine("amd", 0, "a", "a", "a"), "ROCR_VISIBLE_DEVICES=1,2 HIP_VISIBLE_DEVICES=1", "HIP_VISIBLE_DEVICES map[2:1]"},
		{machine("intel", 2, "a", "a"), "", "ZE_AFFINITY_MASK map[0:0,1 1:2,3]"},
		{machine("intel", 2, "a", "a"), "ZE_AFFINITY_MASK=1,2", "ZE_AFFINITY_MASK map[0:1 1:2]"},
		{machine("neuron", 0, "a"), "", "no variable"},
	} {
		variable, entries, err := Entries(c.devices, job.Environ(strings.ReplaceAll(c.env, " ", "\x00")).Lookup)
		if got := fmt.Sprintf("%s %v %v", variable, entries, err); !strings.Contains(got, c.want) {
			t.Errorf("%s with %q: got %s", c.devices[0].Vendor, c.env, got)
		}
	}
}
