package judge

import (
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestWhenAnInterruptedStopStands(t *testing.T) {
	for name, c := range map[string]struct {
		answer job.Answer
		stands bool
	}{
		"cancelled": {job.Answer{Verdict: job.Ended}, true},
		"failed":    {job.Answer{Verdict: job.Wanted, Finished: true, Unsuccessful: true}, true},
		"completed": {job.Answer{Verdict: job.Wanted, Finished: true}, false},
		"requeued":  {job.Answer{Verdict: job.Wanted}, false},
		"no answer": {job.Answer{Verdict: job.Unknown, Failed: true}, false},
	} {
		if got := StopStands(c.answer); got != c.stands {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
