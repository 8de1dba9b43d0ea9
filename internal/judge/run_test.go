package judge

import (
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func TestWhichEndedRunsAreInDoubt(t *testing.T) {
	here := job.Place{Host: "here"}
	ended := func(outcome job.Outcome, change func(*job.Run)) job.Run {
		run := job.Run{ID: "train@1", Place: here, Closed: true, Receipt: &job.Receipt{Outcome: outcome}}
		change(&run)
		return run
	}
	asItIs := func(*job.Run) {}
	innerHeld := func(r *job.Run) { r.Receipt.Jobs = []job.Result{{ID: "inner@1", Outcome: job.Unverified}} }
	for _, c := range []struct {
		name string
		run  job.Run
		want bool
	}{
		{"gone", ended(job.Gone, asItIs), false},
		{"its GPU was held", ended(job.GPUHeld, asItIs), true},
		{"on another machine", ended(job.GPUHeld, func(r *job.Run) { r.Host = "there" }), false},
		{"not concluded", ended(job.GPUHeld, func(r *job.Run) { r.Closed = false }), false},
		{"its memory was not verified", ended(job.Unverified, func(r *job.Run) { r.GPU = &job.GPUClaim{} }), true},
		{"a run inside it was not verified", ended(job.Unverified, innerHeld), true},
		{"a node did not answer", ended(job.Unverified, func(r *job.Run) { r.Ranks = &job.RankDoubt{} }), true},
		{"nothing could be looked at again", ended(job.Unverified, asItIs), false},
	} {
		if got := InDoubt(c.run, here); got != c.want {
			t.Errorf("%s: InDoubt is %v", c.name, got)
		}
	}
}

func TestARunIsRecentForAnHourAfterItsEnd(t *testing.T) {
	end := time.Unix(1e9, 0)
	run := job.Run{Closed: true, Concluded: end}
	if !Recent(run, end.Add(59*time.Minute)) || Recent(run, end.Add(61*time.Minute)) || !Recent(job.Run{}, end) {
		t.Error("want only an open run, and one that has ended within the hour, to be recent")
	}
}
