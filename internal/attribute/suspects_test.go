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
	for _, program := range []string{"nvidia-smi", "nvtop"} {
		monitor := &job.Process{ID: job.ID{PID: 9}, Comm: program, Holds: []job.Hold{{Node: "/dev/nvidiactl"}}}
		found := Occupancy(job.Reading{Devices: []job.Device{device}}, job.NewSnapshot([]*job.Process{monitor}), true)
		if holders := found[0].Holders; len(holders) != 1 || holders[0].Works() {
			t.Errorf("%s: got %+v", program, holders)
		}
	}
}

func TestALoginIsOwnerlessOnlyThroughAnSSHDThatItsUserRuns(t *testing.T) {
	for name, c := range map[string]struct {
		user, daemonsUser int
		daemon            string
		want              bool
	}{
		"the user's own sshd": {1000, 1000, "sshd", true},
		"the machine's sshd":  {1000, 0, "sshd", false},
		"root's login":        {0, 0, "sshd", false},
		"the user's tmux":     {1000, 1000, "tmux: server", false},
		"another terminal":    {1000, 1000, "xterm", false},
	} {
		daemon := &job.Process{ID: job.ID{PID: 10}, PPID: 1, UID: c.daemonsUser, Comm: c.daemon}
		trainer := &job.Process{ID: job.ID{PID: 11}, PPID: 10, UID: c.user, Comm: "python", Terminal: true}
		if got := Ownerless(trainer, nil, job.NewSnapshot([]*job.Process{daemon, trainer}).Parent); got != c.want {
			t.Errorf("%s: Ownerless is %v", name, got)
		}
	}
}

func TestAMarkerThatAWindowHasFromItsServerIsNoMark(t *testing.T) {
	const env = job.MarkerVar + "=a@0123456789ab\x00TMUX=/tmp/tmux,7,0\x00"
	if !Unmanaged(&job.Process{Env: env, Terminal: true}, nil) {
		t.Error("a window's process is taken for a part of the run that has started its server")
	}
	if Unmanaged(&job.Process{Env: env}, nil) {
		t.Error("a rank is not its run's, because MPI has forwarded TMUX too")
	}
}

func TestAMarkerThatAWindowsServerLacksIsAMark(t *testing.T) {
	const marker = job.MarkerVar + "=a@0123456789ab\x00"
	rank := &job.Process{Env: marker + "TMUX=/tmp/tmux,7,0\x00", Terminal: true}
	for name, c := range map[string]struct {
		server *job.Process
		want   bool
	}{
		"has no marker":      {&job.Process{Env: "A=1\x00"}, true},
		"has another":        {&job.Process{Env: job.MarkerVar + "=b@0123456789ab\x00"}, true},
		"has the same":       {&job.Process{Env: marker}, false},
		"hides its own":      {&job.Process{}, false},
		"has died":           {nil, false},
		"is a later process": {&job.Process{ID: job.ID{Start: 1}, Env: "A=1\x00"}, false},
	} {
		if got := MarkedByItsCommand(rank, func(int) *job.Process { return c.server }); got != c.want {
			t.Errorf("a server that %s: got %v", name, got)
		}
	}
}

func TestAShellThatHandsOutAMarker(t *testing.T) {
	const id = "train@0123456789ab"
	for script, want := range map[string]job.RunID{
		"source env.sh; QUENCH_RUN=" + id + " python train.py": id,
		"export QUENCH_RUN='" + id + "'; a; b":                 id,
		"QUENCH_RUN=$QUENCH_RUN python train.py":               "",
		"MY_QUENCH_RUN=" + id + " python train.py":             "",
		"quench logs -f " + id + " | tail":                     "",
	} {
		if got := Marking(&job.Process{Comm: "bash", Args: []string{"bash", "-c", script}}); got != want {
			t.Errorf("%s: got %q", script, got)
		}
	}
	for argument, want := range map[string]job.RunID{id: id, "andy@n1": ""} {
		script := &job.Process{Comm: "bash", Args: []string{"bash", "node.sh", argument}}
		if got := Marking(script); got != "" {
			t.Errorf("a local script with %s: got %q", argument, got)
		}
		script.Env = "SSH_CONNECTION=10.0.0.1 5 10.0.0.2 22\x00"
		if got := Marking(script); got != want {
			t.Errorf("a remote script with %s: got %q", argument, got)
		}
	}
	for program, want := range map[string]job.RunID{"flock": id, "parallel": id, "ssh": "", "grep": "", "tmux: server": ""} {
		p := &job.Process{Comm: program, Args: []string{program, "x", "QUENCH_RUN=" + id}}
		if got := Marking(p); got != want {
			t.Errorf("%s: got %q", program, got)
		}
	}
}
