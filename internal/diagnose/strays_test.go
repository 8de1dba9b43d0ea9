package diagnose

import (
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestARetitledOrphanMayBeOfItsUsersRunningJob(t *testing.T) {
	running := job.Job{Verdict: job.Unknown}
	running.Members = []job.Member{{Process: &job.Process{ID: job.ID{PID: 10, Start: 50}, UID: 5}}}
	later := job.ID{PID: 11, Start: 60}
	for name, c := range map[string]struct {
		p    job.Process
		want bool
	}{
		"retitled":           {job.Process{ID: later, UID: 5}, true},
		"with its variables": {job.Process{ID: later, UID: 5, Env: "LOGNAME=andy\x00"}, false},
		"in a container":     {job.Process{ID: later, UID: 5, Container: job.Container{ID: "box"}}, false},
		"with a parent":      {job.Process{ID: later, PPID: 7, UID: 5, Env: "PATH=/bin\x00"}, false},
		"after env -i":       {job.Process{ID: later, PPID: 1, UID: 5, Env: "PATH=/bin\x00"}, true},
		"on a terminal":      {job.Process{ID: later, UID: 5, Terminal: true}, false},
		"another user's":     {job.Process{ID: later, UID: 6}, false},
		"older than the job": {job.Process{ID: job.ID{PID: 9, Start: 40}, UID: 5}, true},
	} {
		if got := mayBeWorkerOf(&c.p, running); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
