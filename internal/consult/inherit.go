package consult

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// followOwed has a watch that has just begun look out for the end of the stops that an earlier one has left unfinished.
func (f *follower) followOwed() {
	for _, r := range f.Ledger.Owed(f.traits.Identity) {
		step := f.resumed(r)
		for _, id := range r.Members {
			step.Members = append(step.Members, job.Member{Process: &job.Process{ID: id, UID: r.UID}})
		}
		f.vanished[f.idOf(step)] = step
	}
}

// lastSeen returns the members and the keepers that a job had.
func lastSeen(step plan.Step) []job.Member {
	members := slices.Clone(step.Members)
	for _, keeper := range step.Keepers {
		members = append(members, job.Member{Process: keeper})
	}
	return members
}

// leave moves on a held job that is no longer to be seen. Another quench may still be stopping what
// has no label, or may have failed to. The caller holds the lock.
func (f *follower) leave(j *followed) {
	outcome, over := f.Ledger.OthersStop(f.record(j.step), lastSeen(j.step))
	switch {
	case !over:
		return
	case outcome == "" || outcome == job.Gone:
		f.reach(j.step, job.Left, nil)
		j.leftAt = time.Now()
	default:
		note := job.Remark.Gap("another quench on this node has stopped " + j.step.ID + ", with that outcome")
		f.reach(j.step, job.StopEnded, new(judge.Receipt(j.step.ID, judge.Recorded(outcome).With(note))))
	}
	f.vanished[j.ID] = j.step
}

// inheritHooks makes the watch's hooks owed for the jobs that another quench has stopped. The next chores run them.
func (f *follower) inheritHooks(ctx context.Context, pass plan.Pass) {
	for _, step := range pass.Found {
		if !f.vanished[f.idOf(step)].Resumed || step.Verdict == job.Wanted {
			delete(f.vanished, f.idOf(step))
		}
	}
	if f.dryRun || f.terms.Teardown == nil && !f.traits.Reports {
		clear(f.vanished)
	}
	steps := slices.Collect(maps.Values(f.vanished))
	subjects := make([]job.Subject, len(steps))
	for i, step := range steps {
		subjects[i] = job.Subject{Key: step.Subject.Key}
	}
	for i, answer := range f.asker.Ask(ctx, subjects) {
		step := steps[i]
		switch {
		case answer.Failed: // It is asked about again.
		case answer.Verdict != job.Ended, f.Ledger.Inherit(f.record(step), lastSeen(step), f.hooks(told{Step: step})):
			delete(f.vanished, f.idOf(step))
		}
	}
}
