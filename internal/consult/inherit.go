package consult

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/ledger"
	"github.com/quench-run/quench/internal/plan"
)

// leave moves on a held job that is no longer to be seen. Another quench may still be stopping what
// has no label, or may have failed to. The caller holds the lock.
func (f *follower) leave(ctx context.Context, j *followed) {
	outcome, over := f.Ledger.OthersStop(f.record(j.step), j.step.Membership)
	strays := j.strayGaps()
	switch {
	case !over || len(strays) > 0 && (outcome == "" || len(j.noted) == 0): // One that is not noted is exiting.
		return
	case (outcome == "" || outcome == job.Gone) && len(strays) == 0:
		receipt, concluded := f.failureOfRuns(ctx, j)
		if !concluded {
			return // The next pass looks again.
		}
		f.reach(j.step, job.Left, receipt)
		j.leftAt = time.Now()
	default:
		note := job.Remark.Gap("another quench on this node has stopped " + j.step.ID)
		f.reach(j.step, job.StopEnded, new(judge.Receipt(j.step.ID, judge.Recorded(outcome).With(append(strays, note)...))))
	}
	f.vanished[j.ID] = j.step
}

// endInterrupted moves on a job whose stop an earlier watch has announced, but not its end. The caller holds the lock.
func (f *follower) endInterrupted(j *followed) {
	r := f.Ledger.Load(f.record(j.step))
	if ledger.Unfinished(r) {
		return // It will be resumed.
	}
	const restarted = "its watch was restarted during the stop"
	facts := judge.OfParts(false, nil)
	switch {
	case r.Outcome != "" && r.Outcome != job.Gone:
		facts = judge.Recorded(r.Outcome).With(job.Remark.Gap(restarted + ", which has failed; see that node's log"))
	case f.host.Devices.Present():
		facts = facts.With(job.NotAsked.Gap(restarted + ", so its GPU memory was not verified"))
	}
	f.reach(j.step, job.StopEnded, new(judge.Receipt(j.step.ID, facts)))
}

// awaitsSuspects reports whether a job's stop is unverified only for processes that still live.
// When those have gone, it says so on the board. The caller holds the lock.
func (f *follower) awaitsSuspects(j *followed) bool {
	if j.Receipt == nil || j.Receipt.Outcome != job.Unverified {
		return false
	}
	r := f.Ledger.Load(f.record(j.step))
	if r.Outcome == job.Gone && len(j.strays)+len(j.lingering) == 0 {
		f.reach(j.step, job.StopEnded, new(judge.Receipt(j.step.ID, judge.Recorded(job.Gone))))
		return true
	}
	return r.OnlySuspects
}

// inheritHooks makes the watch's hooks owed for the jobs that another quench has stopped. The pass's chores run them.
func (f *follower) inheritHooks(ctx context.Context, pass plan.Pass) {
	for _, step := range pass.Found {
		delete(f.vanished, f.idOf(step))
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
		// Another user's record cannot have the hooks run for a row that has succeeded.
		believesUsers := judge.StopStands(answer)
		switch {
		case answer.Failed: // It is asked about again.
		case !believesUsers && !answer.Finished:
			delete(f.vanished, f.idOf(step))
		case f.Ledger.Inherit(f.record(step), step.Membership, f.hooks(told{Step: step}), believesUsers):
			delete(f.vanished, f.idOf(step))
			pass.HooksDue()
		}
	}
}
