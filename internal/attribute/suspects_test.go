package attribute

import (
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestThroughSudo(t *testing.T) {
	const session, other = "/user.slice/user-1000.slice/session-4.scope", "/user.slice/user-1000.slice/session-5.scope"
	for name, c := range map[string]struct {
		began, in job.Scope
		uid       int
		env       job.Environ
		want      bool
	}{
		"root's, in the run's session":     {session, session, 0, "", true},
		"root's, in another session":       {session, other, 0, "SUDO_UID=1000\x00", false},
		"the user's own, by sudo -u":       {session, session, 1000, "SUDO_UID=1000\x00", true},
		"the user's own, by nohup":         {session, session, 1000, "HOME=/\x00", false},
		"a colleague's, with no systemd":   {"/", "/", 1001, "", false},
		"root's, with no systemd":          {"/", "/", 0, "", true},
		"root's, by a colleague's sudo":    {"/", "/", 0, "SUDO_UID=1001\x00", false},
		"root's, and seen to be no sudo's": {"/", "/", 0, "HOME=/\x00", false},
		"a record that has no scope":       {"", session, 0, "", false},
	} {
		p := &job.Process{UID: c.uid, Env: c.env, Cgroups: "0::" + string(c.in) + "\n"}
		if ThroughSudo(p, job.Run{UID: 1000, Scope: c.began}) != c.want {
			t.Errorf("%s: want %v", name, c.want)
		}
	}
}

func TestAStuckExitKeepsItsMemoryAndAMonitorIsNoJob(t *testing.T) {
	device := job.Device{Vendor: "nvidia", Nodes: []string{"/dev/nvidia0"}, Common: []string{"/dev/nvidiactl"}}
	if !Bears(&job.Process{Dying: true}, &device, nil) || Bears(&job.Process{}, &device, nil) {
		t.Error("only a dying process may be a client without an open file")
	}
	monitor := &job.Process{ID: job.ID{PID: 9}, Comm: "nvidia-smi", Holds: []job.Hold{{Node: "/dev/nvidiactl"}}}
	found := Occupancy(job.Reading{Devices: []job.Device{device}}, job.NewSnapshot([]*job.Process{monitor}), true)
	if holders := found[0].Holders; len(holders) != 1 || holders[0].Works() {
		t.Errorf("got %+v", holders)
	}
}
