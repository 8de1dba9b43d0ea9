package attribute

import (
	"fmt"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestForksOfOneDRMClientCountOnce(t *testing.T) {
	hold := []job.Hold{{Node: "/dev/dri/renderD128", Client: "a#1", Bytes: 100 << 20}}
	snapshot := job.NewSnapshot([]*job.Process{{ID: job.ID{PID: 2}, Holds: hold}, {ID: job.ID{PID: 3}, Holds: hold}})
	reading := job.Reading{Devices: []job.Device{{Nodes: []string{hold[0].Node}, Accounting: job.ByDescriptor}}}
	holders := Occupancy(reading, snapshot, true)[0].Holders
	if len(holders) != 2 || !holders[1].Proven || *holders[0].Bytes+*holders[1].Bytes != 100<<20 {
		t.Errorf("got %+v", holders)
	}
}

func TestOrdinalsOfMixedGPUsCannotBeTrusted(t *testing.T) {
	devices := []job.Occupancy{{Device: job.Device{Vendor: "nvidia", Name: "T4", UUID: "GPU-a"}}, {Device: job.Device{Vendor: "nvidia", Name: "H100", UUID: "GPU-b"}}}
	for env, want := range map[job.Environ]int{
		"CUDA_VISIBLE_DEVICES=0": 2, "CUDA_VISIBLE_DEVICES=0\x00CUDA_DEVICE_ORDER=PCI_BUS_ID": 1,
		"CUDA_VISIBLE_DEVICES=GPU-b": 1, "CUDA_VISIBLE_DEVICES=MIG-1": 2, "CUDA_VISIBLE_DEVICES=MIG-GPU-b/1/0": 1,
		"CUDA_VISIBLE_DEVICES=-1": 0, "": 2,
	} {
		if got := len(Visible(devices, env.Lookup)); got != want {
			t.Errorf("%q: got %d devices", env, got)
		}
	}
}

func TestLevelZeroCountsTilesUnlessToldOtherwise(t *testing.T) {
	var devices []job.Occupancy
	for i := range 3 {
		devices = append(devices, job.Occupancy{Device: job.Device{Vendor: "intel", Index: i, UUID: "pci", Tiles: 2}})
	}
	for env, want := range map[job.Environ]int{
		"ZE_AFFINITY_MASK=1": 0, "ZE_AFFINITY_MASK=5\x00ZE_FLAT_DEVICE_HIERARCHY=FLAT": 2,
		"ZE_AFFINITY_MASK=1\x00ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE": 1, "ZE_AFFINITY_MASK=2.1": 2,
	} {
		if got := Visible(devices, env.Lookup); len(got) != 1 || got[0].Index != want {
			t.Errorf("%q: got %v", env, got)
		}
	}
}

func TestKFDAndFdinfoTellOfTheSameMemory(t *testing.T) {
	const node = "/dev/dri/renderD128"
	process := func(pid int, client string, bytes int64) *job.Process {
		return &job.Process{ID: job.ID{PID: pid}, Holds: []job.Hold{{Node: node, Client: client, Bytes: bytes}}}
	}
	fork, trainer, inContainer, opener := process(2, "a", 9<<30), process(3, "a", 9<<30), process(4, "b", 4<<30), process(5, "c", 12<<10)
	d := job.Device{Nodes: []string{node}, Used: new(int64(13<<30 + 283<<20)), IdleLevel: 384 << 20, Listed: true, Clients: []job.Client{
		{PID: 3, Holder: trainer.ID, Bytes: new(int64(9 << 30)), Compute: true}, {PID: 30004, Bytes: new(int64(4 << 30)), Compute: true},
	}}
	o := Occupancy(job.Reading{Devices: []job.Device{d}}, job.NewSnapshot([]*job.Process{fork, trainer, inContainer, opener}), true)[0]
	got := fmt.Sprint(o.Dirty, o.Explained>>30)
	for _, h := range o.Holders {
		got += fmt.Sprint(", ", h.Proven, *h.Bytes>>30)
	}
	if want := "false 13, true 0, true 9, true 4, false 0"; got != want {
		t.Errorf("got %s", got)
	}
}

func TestWhatIsADesktops(t *testing.T) {
	type program struct {
		command string
		kind    string
		mib     int64
		uid     int
	}
	shell, bareX := program{"gnome-shell", "G", 176, 1}, program{"Xorg", "G", 4, 0}
	for _, c := range []struct {
		beside, program program
		want            bool
	}{
		{bareX, program{"plasma-keyboard", "G", 200, 1}, true},
		{shell, program{"some-editor", "G", 200, 1}, true},
		{shell, program{"chrome", "CG", 2000, 1}, true},
		{shell, program{"simulator", "G", 9000, 1}, false},
		{shell, program{"python3 render.py", "G", 200, 1}, false},
		{shell, program{"image-viewer", "CG", 200, 1}, true},
		{shell, program{"trainer", "C", 200, 1}, false},
		{bareX, program{"kitty", "G", 40, 1}, true},
		{shell, program{"cosmic-render", "G", 20000, 1}, false},
		{program{"trainer", "C", 9000, 1}, program{"plasma-sim", "CG", 200, 1}, false},
		{shell, program{"simulator", "G", 200, 2}, false},
		{bareX, program{"simulator", "G", 200, 0}, false},
		{program{"trainer", "C", 9000, 1}, program{"chrome", "G", 200, 1}, false},
		{shell, program{"plasma-sim", "C", 9000, 1}, false},
	} {
		d := job.Device{Nodes: []string{"/dev/nvidia0"}}
		var processes []*job.Process
		for i, each := range []program{c.beside, c.program} {
			args := strings.Fields(each.command)
			p := &job.Process{ID: job.ID{PID: 2 + i}, Comm: args[0], Args: args, UID: each.uid, Holds: []job.Hold{{Node: d.Nodes[0]}}}
			processes = append(processes, p)
			d.Clients = append(d.Clients, job.Client{
				PID: p.PID, Holder: p.ID, Bytes: new(each.mib << 20), Graphics: strings.Contains(each.kind, "G"), Compute: strings.Contains(each.kind, "C"),
			})
		}
		if got := Occupancy(job.Reading{Devices: []job.Device{d}}, job.NewSnapshot(processes), true)[0].Holders[1].Desktop; got != c.want {
			t.Errorf("%v beside %v: got %v", c.program, c.beside, got)
		}
	}
}
