package authority

import (
	"testing"

	"github.com/quench-run/quench/internal/job"
)

// bareMachine has no process beyond a snapshot's, and no scheduler's daemon.
type bareMachine struct{ job.Machine }

func (bareMachine) Read(int) *job.Process     { return nil }
func (bareMachine) Launchers() []job.Launcher { return nil }

func TestOnlyWhatSharesALoginShellsJobMayEverBeTakenForIt(t *testing.T) {
	process := func(pid, parent int, env job.Environ) *job.Process {
		return &job.Process{ID: job.ID{PID: pid}, PPID: parent, Env: env}
	}
	shell := process(10, 1, "JOB=1")
	shell.Comm, shell.Args, shell.Stdin = "bash", []string{"-bash"}, "/dev/pts/0"
	snapshot := job.NewSnapshot([]*job.Process{shell, process(11, 10, "JOB=1"), process(12, 10, ""), process(13, 10, "JOB=2")})
	found := Each(snapshot, bareMachine{}, func(p *job.Process) (job.Recognition, bool) {
		return Recognised("batch", p.Env.Get("JOB"), job.ByMarker), p.Env != ""
	})
	for pid, want := range map[int]bool{10: true, 11: true, 12: true, 13: false} {
		if got := found[pid]; got.Inherited != want || len(got.Evidence) > 0 {
			t.Errorf("pid %d: got %+v", pid, got)
		}
	}
}
