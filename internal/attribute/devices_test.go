package attribute

import (
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestForksOfOneDRMClientCountOnce(t *testing.T) {
	hold := []job.Hold{{Node: "/dev/dri/renderD128", Client: "a#1", Bytes: 100}}
	snapshot := job.NewSnapshot([]*job.Process{{ID: job.ID{PID: 2}, Holds: hold}, {ID: job.ID{PID: 3}, Holds: hold}})
	reading := job.Reading{Devices: []job.Device{{Nodes: []string{hold[0].Node}, Accounting: job.ByDescriptor}}}
	holders := Occupancy(reading, snapshot, true)[0].Holders
	if len(holders) != 2 || !holders[1].Proven || *holders[0].Bytes+*holders[1].Bytes != 100 {
		t.Errorf("got %+v", holders)
	}
}

func TestOrdinalsOfMixedGPUsCannotBeTrusted(t *testing.T) {
	devices := []job.Occupancy{{Device: job.Device{Vendor: "nvidia", Name: "T4", UUID: "GPU-a"}}, {Device: job.Device{Vendor: "nvidia", Name: "H100", UUID: "GPU-b"}}}
	for env, want := range map[job.Environ]int{
		"CUDA_VISIBLE_DEVICES=0": 2, "CUDA_VISIBLE_DEVICES=0\x00CUDA_DEVICE_ORDER=PCI_BUS_ID": 1,
		"CUDA_VISIBLE_DEVICES=GPU-b": 1, "CUDA_VISIBLE_DEVICES=MIG-1": 2, "CUDA_VISIBLE_DEVICES=-1": 0, "": 2,
	} {
		if got := len(Visible(devices, env.Lookup)); got != want {
			t.Errorf("%q: got %d devices", env, got)
		}
	}
}
