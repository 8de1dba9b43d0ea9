package recovery

import (
	"fmt"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

// These only plan: nothing is run.
func TestPlans(t *testing.T) {
	nvidia := State{Device: job.Device{Vendor: "nvidia", UUID: "GPU-a"}, Modules: []string{"nvidia", "nvidia_uvm", "nvidia_drm", "ext4"}}
	amd := State{Device: job.Device{Vendor: "amd", Bus: "0000:0a:00.0"}}
	stuck := nvidia
	stuck.Occupants = []Occupant{{ID: "pid:7", Verdict: job.Unknown, Reach: job.RungStop, Doomed: map[job.Rung]bool{job.RungReset: true}}}
	for _, c := range []struct {
		rung  job.Rung
		state State
		want  string
	}{
		{job.RungReload, nvidia, "[modprobe -r nvidia_drm modprobe -r nvidia_uvm modprobe -r nvidia modprobe nvidia modprobe nvidia_uvm modprobe nvidia_drm] []"},
		{job.RungReset, amd, "[amd-smi reset --gpureset --gpu 0000:0a:00.0] []"},
		{job.RungReload, amd, "[modprobe -r amdgpu modprobe amdgpu] []"},
		{job.RungReset, State{Device: job.Device{Vendor: "nvidia"}}, "[] []"},
		{job.RungReset, stuck, "[nvidia-smi -r -i GPU-a] []"},
		{job.RungReboot, stuck, "[reboot] [pid:7 (unknown)]"},
	} {
		c.state.Installed = func(string) bool { return false }
		if step, _ := plan(c.rung, c.state); fmt.Sprint(step.Commands, " ", step.BlockedBy) != c.want {
			t.Errorf("%s: got %+v", c.rung, step)
		}
	}
}
