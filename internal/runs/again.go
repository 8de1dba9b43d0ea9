package runs

import (
	"context"
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/records"
)

// This file is about the cancel of a run that cannot be concluded here, mostly because it has been already.

// withoutConcluding completes the facts of a run that is over, or is not this machine's to conclude.
func (t *takeover) withoutConcluding(ctx context.Context, f judge.Facts) judge.Facts {
	run := t.run
	switch {
	case t.step.Run == nil && t.step.Why == records.ErrOwner.Error():
		return f.With(job.Remark.Gap("the record of " + t.step.ID + " has an unexpected owner, so no teardown was run"))
	case t.step.Run == nil:
		return f
	case run.Closed:
		return t.afterItsEnd(ctx, f)
	case !judge.Elsewhere(run, t.host.Place):
		text := "the record of " + t.step.ID + " is another user's, so its teardown was not run"
		return f.With(job.StepFailed.Gap(text))
	}
	switch closed := t.closedByItsKeeper(); {
	case closed != nil:
		f.Teardown = closed.Teardown
		return f.With(judge.TeardownGaps(run.ID.Name(), closed.Teardown)...)
	case run.Host == t.host.Place.Host:
		text := run.ID.Name() + " " + judge.Whereabouts(run, t.host.Place)
		if run.Boot == t.host.Place.Boot {
			text += ", such as a container's"
		}
		return f.With(job.NotAsked.Gap(text + "; cancel it there"))
	case t.step.Order.InFleet: // Whoever asked knows whether that host is among the nodes.
		f.BeganOn = run.Host
	default:
		return f.With(judge.RunsOn(run.ID, run.Host))
	}
	return f
}

// closedByItsKeeper returns the run's record, if a keeper that was in sight here has closed it by now.
// The keeper of a run in a container is in sight from the host.
func (t *takeover) closedByItsKeeper() *job.Run {
	store := t.store(t.run)
	if store == nil || !kept(t.run) {
		return nil
	}
	now, err := store.Load(t.run.ID)
	if err != nil || !now.Closed {
		return nil
	}
	return &now
}

// afterItsEnd completes the facts of a run that had been concluded before. What
// could not be verified then still counts, unless this stop has looked at it again.
func (t *takeover) afterItsEnd(ctx context.Context, f judge.Facts) judge.Facts {
	run, inFleet := t.run, t.step.Order.InFleet
	f.Teardown = run.Teardown
	inner, innerCleared := t.recheckInner(ctx)
	f.Parts = slices.Concat(f.Parts, inner)
	hadContainers := len(run.Containers)+len(run.Execs) > 0
	memoryCleared := innerCleared && judge.OnlyMemoryInDoubt(*run.Receipt)
	suspected := run.Place == t.host.Place && t.sparedOnSuspicion()
	if suspected {
		f = f.With(t.stillHidden(f)...)
	}
	askedAgain := t.ranks != nil && run.Ranks.Only
	lookedAgain := run.GPU != nil || hadContainers || memoryCleared || suspected || askedAgain
	switch {
	case run.Ranks == nil || t.ranks != nil || t.step.Order.Automatic: // A sweep speaks only for its own node.
	case inFleet && run.Place != t.host.Place: // The run's own node speaks for the rest, if it is asked.
		f.BeganOn = run.Host
	default:
		const text = "the nodes of %s were not verified; only its owner, on %s, can ask them again"
		f = f.With(job.NotAsked.Gap(fmt.Sprintf(text, run.ID.Name(), run.Host)))
	}
	switch store := t.store(run); {
	case lookedAgain && judge.Outcome(f) == job.Gone && store != nil && (run.Ranks == nil || t.ranks != nil):
		verified := f
		verified.Earlier = run.Receipt.Stopped
		run.GPU = nil
		run.Ranks = nil
		run.Containers = nil
		run.Execs = nil
		run.Receipt = new(judge.Receipt(t.step.ID, verified))
		t.host.Warn(store.Save(run))
	case !lookedAgain && !inFleet && run.Place == t.host.Place && run.Receipt.Outcome == job.Unverified:
		for _, text := range slices.Concat(run.Receipt.Notes, run.Receipt.Errors) {
			f = f.With(job.NotAsked.Gap(text))
		}
	}
	if len(f.Members) == 0 && (!inFleet || run.Host == t.host.Place.Host) {
		text := fmt.Sprintf("%s had already ended (%s, exit %d)", run.ID.Name(), run.Ending.Reason, run.Ending.ExitCode)
		f = f.With(job.Remark.Gap(text))
	}
	return f
}

// recheckInner looks again at the runs that were stopped with this one and were not known to be gone.
// cleared means that there were some, and that all of them are gone now.
func (t *takeover) recheckInner(ctx context.Context) (parts []job.Receipt, cleared bool) {
	store := t.store(t.run)
	if store == nil || t.run.Place != t.host.Place {
		return nil, false
	}
	var again plan.Plan
	var unchanged job.Receipt
	for _, result := range t.run.Receipt.Jobs {
		if result.Outcome == job.Gone || !job.RunID(result.ID).Valid() || result.ID == string(t.run.ID) {
			continue
		}
		inner, err := store.Load(job.RunID(result.ID))
		if err != nil || inner.Receipt == nil {
			continue
		}
		cleared = true
		if inner.Receipt.Outcome == job.Gone {
			continue
		}
		steps := t.planAgain(ctx, inner)
		again.Steps = append(again.Steps, steps...)
		if len(steps) == 0 {
			unchanged.Jobs = append(unchanged.Jobs, result)
		}
	}
	parts = judge.ConcludedInside(string(t.run.ID), unchanged)
	cleared = cleared && len(unchanged.Jobs) == 0
	if len(again.Steps) == 0 {
		return parts, cleared
	}
	receipt := t.executor(t.steering).Execute(ctx, again)
	return append(parts, receipt), cleared && receipt.Outcome == job.Gone
}

// planAgain plans another cancel of a concluded run inside this one, unless that has a process to take.
func (t *takeover) planAgain(ctx context.Context, inner job.Run) []plan.Step {
	// Only a later run can be inside this one, so no record can lead back here.
	if !inner.Closed || !inner.Started.After(t.run.Started) {
		return nil
	}
	// The plan has not shown what the inner run has left with a daemon.
	order := t.step.Order
	order.Override.IncludeShared = false
	p, err := t.selectByScan(ctx, string(inner.ID), order)
	if err != nil || slices.ContainsFunc(p.Steps, t.active) {
		return nil
	}
	return p.Steps
}

// sparedOnSuspicion reports whether the run ended in doubt about processes that a scan would show if they lived.
func (t *takeover) sparedOnSuspicion() (found bool) {
	for _, p := range t.run.Receipt.Spared {
		switch p.Reason {
		case attribute.HiddenLeader:
			if t.host.Processes.Hidden(p.PID) {
				return false
			}
			found = true
		case attribute.HiddenWindow, attribute.ClosedWindow, attribute.BorrowedLabel:
			found = true
		}
	}
	return found
}

// stillHidden keeps the doubt about an orphan that hid its variables, for as long as it or one of its children lives.
func (t *takeover) stillHidden(f judge.Facts) (gaps []job.Gap) {
	if !slices.ContainsFunc(t.run.Receipt.Spared, func(p job.Spared) bool { return p.Reason == attribute.HiddenWindow }) {
		return nil
	}
	for _, p := range f.Spared {
		if p.EnvRefused && p.Why != job.Shared && p.Why != job.Suspect { // A suspect has its gap already.
			text := fmt.Sprintf("%s; to stop it: quench cancel --pid %d", attribute.HiddenWindow, p.PID)
			gaps = append(gaps, job.Unproven.About(p.Process, text))
		}
	}
	return gaps
}
