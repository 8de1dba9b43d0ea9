package judge

import (
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func TestWhatHasLostItsIDMayBeOfAnOlderJobOfItsUser(t *testing.T) {
	named, nameless := job.Job{UID: 5, Started: time.Unix(100, 0)}, job.Subject{Nameless: true}
	for name, c := range map[string]struct {
		lost job.Job
		want bool
	}{
		"younger":        {job.Job{Subject: nameless, UID: 5, Started: time.Unix(101, 0)}, true},
		"older":          {job.Job{Subject: nameless, UID: 5, Started: time.Unix(99, 0)}, false},
		"another user's": {job.Job{Subject: nameless, UID: 6, Started: time.Unix(101, 0)}, false},
		"with an id":     {job.Job{UID: 5, Started: time.Unix(101, 0)}, false},
	} {
		if got := MayHaveLeft(named, c.lost); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
