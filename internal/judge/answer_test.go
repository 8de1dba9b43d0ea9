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

func TestWhatASweepTakesOfAJobThatWasStoppedBefore(t *testing.T) {
	l := Leftover{Record: job.StopRecord{VerifiedAt: 100}, Suspect: func(p *job.Process) bool { return len(p.Holds) > 0 }}
	const ofTeardown = job.HookPIDVar + "=7\x00"
	for name, c := range map[string]struct {
		start uint64
		env   job.Environ
		holds int
		want  bool
	}{
		"from before the stop":            {90, "", 0, true},
		"a plot":                          {110, "", 0, false},
		"another attempt":                 {110, "", 1, true},
		"an upload from a run's teardown": {90, ofTeardown, 0, false},
		"an attempt from that teardown":   {90, ofTeardown, 1, true},
	} {
		p := &job.Process{ID: job.ID{Start: c.start}, Env: c.env, Holds: make([]job.Hold, c.holds)}
		if got := l.Takes(p); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
