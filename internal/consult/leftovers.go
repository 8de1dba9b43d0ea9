package consult

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/ledger"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/stop"
)

// Leftovers implements plan.Owner.
func (o *Owner) Leftovers(ctx context.Context, found []plan.Step, sweep plan.Sweep) (t plan.Triage) {
	for _, step := range found {
		switch {
		case step.Answer.Failed:
			t.Failures = append(t.Failures, step.Failure(step.Answer))
		case step.Verdict == job.Ended:
			o.triage(&t, step, sweep)
		case step.Verdict == job.Unknown:
			t.Unknown = append(t.Unknown, step)
		default:
			o.keep(&t, step, sweep)
		}
	}
	if len(t.Due) > 0 || !sweep.Standing {
		t.Gaps = append(t.Gaps, inquiry{Owner: o, ended: t.Due, all: found, holders: sweep.Holders}.run(ctx)...)
	}
	return t
}

// keep files one wanted job. It is worth a word if it looks as though it were not.
func (o *Owner) keep(t *plan.Triage, step plan.Step, sweep plan.Sweep) {
	if !sweep.DryRun {
		o.forget(step)
	}
	switch {
	case step.Answer.Hint != "":
		step.Why += "; it " + step.Answer.Hint
	case !step.Answer.Finished || !o.traits.Configured:
		return
	case o.usesGPU(step):
		step.Why += "; it has finished and still holds a GPU; to stop such jobs, add --reap-finished 10m"
	default:
		holder := o.holderInWindow(step)
		if holder == nil {
			return
		}
		const text = "; it has finished, and %s in its window still holds a GPU; to stop that: quench cancel --pid %d"
		step.Why += fmt.Sprintf(text, holder.Describe(), holder.PID)
	}
	t.Left = append(t.Left, step)
}

// holderInWindow returns a process that uses a GPU, of a job that is all in the tmux or screen that it started.
func (o *Owner) holderInWindow(step plan.Step) *job.Process {
	for _, gap := range step.Gaps {
		if gap.Kind == job.OwnWorkSpared && o.Machine.UsesGPU(gap.Process) {
			return gap.Process
		}
	}
	return nil
}

// triage files one ended job.
func (o *Owner) triage(t *plan.Triage, step plan.Step, sweep plan.Sweep) {
	leftover := o.leftover(step)
	if o.traits.Scheduler && !sweep.DryRun {
		o.noteClientsWork(step, leftover.Record)
	}
	takesDaemons := sweep.Override.IncludeShared && o.traits.Scheduler
	switch spared := step.Empty() && step.Target.Run == nil && !takesDaemons; {
	case spared && o.dealtWith(step, leftover.Record, sweep):
		return
	case spared && sweep.Standing:
		step.Why = "only a shared daemon is left of it; --include-shared stops that"
		if len(step.Gaps) > 0 {
			step.Why = step.Gaps[len(step.Gaps)-1].Text
		}
		t.Left = append(t.Left, step)
		return
	}
	step.Target.Policy.IncludeShared = step.Target.Policy.IncludeShared || takesDaemons
	taken, later := o.narrowed(step, leftover)
	if !later.Empty() {
		t.Left = append(t.Left, later)
		doubtLater(t, later, leftover)
		if o.traits.Scheduler && !sweep.Standing {
			t.Gaps = append(t.Gaps, holdersAmong(later)...)
		}
		isDaemon := func(p job.Exempt) bool { return p.Why == job.Shared }
		if taken.Empty() && (!takesDaemons || !slices.ContainsFunc(step.Spared, isDaemon)) {
			return
		}
	}
	at, reason := judge.Due(leftover)
	if time.Until(at) > sweep.Wait {
		taken.Why = reason
		t.Left = append(t.Left, taken)
		t.Settling = append(t.Settling, step.ID)
		return
	}
	taken.NotBefore = at
	taken.EndedAt = at.Add(-leftover.Settle)
	// A watch acts on a scheduler's answer at once, and must not ask it twice as often.
	taken.Stale = !sweep.Standing || !o.traits.Scheduler
	// The rule of an earlier attempt tells its processes from the next one's by itself.
	if step.Answer.Earlier == nil && step.Target.Run == nil {
		taken.Target.Grant = stop.Ended
		if takesDaemons { // A plan would take them for newcomers.
			taken.Target.Seen = slices.Concat(taken.Target.Seen, attribute.SharedOfJob(step.Spared, taken.Target.Handover))
		}
	}
	t.Due = append(t.Due, taken.Under(sweep.Order))
}

// doubtLater notes it if what a sweep leaves of a job may be an attempt that no quench has seen wanted.
func doubtLater(t *plan.Triage, later plan.Step, l judge.Leftover) {
	if l.Suspect == nil || !slices.ContainsFunc(later.Processes(), l.Suspect) {
		return
	}
	const text = "%s may have been requeued since its last stop, and be training again; to stop it: quench cancel %[1]s"
	t.Gaps = append(t.Gaps, job.Unproven.Gap(fmt.Sprintf(text, later.ID)))
	t.Doubted = append(t.Doubted, later.ID)
}

// holdersAmong names what a sweep leaves of a job and keeps a GPU, which the scheduler would give to its next one.
func holdersAmong(later plan.Step) (gaps []job.Gap) {
	for _, p := range later.Processes() {
		mayBeWanted := later.Answer.Earlier != nil && !later.Answer.Earlier(p)
		if gap, holds := attribute.SparedHolder(job.Exempt{Process: p, Why: job.Shared}); holds && !mayBeWanted {
			gaps = append(gaps, gap)
		}
	}
	return gaps
}

// dealtWith reports whether an earlier stop has spared the daemons that are all that is left of a job.
// A sweep looks again at those that have held a GPU, so as not to call it free. Under a scheduler
// it does so for any that holds one now, since the next job would be given that GPU.
func (o *Owner) dealtWith(step plan.Step, r job.StopRecord, sweep plan.Sweep) bool {
	holds := func(p job.Exempt) bool { return attribute.MayUseGPU(p.Process) }
	heldGPU := r.Outcome == job.GPUHeld || o.traits.Scheduler && slices.ContainsFunc(step.Spared, holds)
	return len(r.Daemons) > 0 && !r.Owed && (sweep.Standing || !heldGPU)
}

// leftover is asLeftover, and notes when the job was first seen to have ended.
func (o *Owner) leftover(step plan.Step) judge.Leftover {
	l := o.asLeftover(step)
	// An id may be used again, and what was seen of its last job does not count.
	seen := l.Record.EndSeen
	if seen.IsZero() || step.Started.After(seen) && step.Answer.EndedAt.IsZero() || o.retriedSince(seen, step) {
		l.Record.EndSeen = time.Now()
		if l.Settle > 0 {
			o.Ledger.Save(l.Record)
		}
	}
	return l
}

// retriedSince reports whether a finished job has started a trainer or made a claim after a time.
// It may then have run again, and finished again, between two looks.
func (o *Owner) retriedSince(seen time.Time, step plan.Step) bool {
	isLater := func(tick uint64) bool { return o.Machine.Started(job.ID{Start: tick}).After(seen) }
	isNew := func(p *job.Process) bool { return isLater(p.Start) && o.trains(p) }
	hasClaimed := func(m job.Member) bool { return isLater(m.Claimed.Latest) }
	return step.Answer.Finished && (slices.ContainsFunc(step.Members, hasClaimed) || slices.ContainsFunc(step.Processes(), isNew))
}

// asLeftover returns an ended job with what is remembered of it.
func (o *Owner) asLeftover(step plan.Step) judge.Leftover {
	l := judge.Leftover{Answer: step.Answer, Settle: o.terms.Settle, Record: o.Ledger.Load(o.record(step))}
	if step.Answer.Finished {
		l.Settle = max(l.Settle, o.terms.ReapFinished)
	}
	if o.traits.ReusesIDs {
		l.Suspect = func(p *job.Process) bool {
			inItsRun := func(other job.InRun) bool { return other.Run == p.Label() && o.trains(other.Process) }
			return o.trains(p) || p.Tag.Keeper() && slices.ContainsFunc(step.Inside, inItsRun)
		}
	}
	return l
}

// trains reports whether p holds a GPU, or is the program that the user has named as the job.
func (o *Owner) trains(p *job.Process) bool {
	matcher, matches := o.authority.(job.Matcher)
	return matches && matcher.Runs(p) || len(o.host.Holds(p)) > 0
}

// narrowed splits a job into what a sweep takes, and what has come by its id since it was last stopped.
func (o *Owner) narrowed(step plan.Step, l judge.Leftover) (taken, later plan.Step) {
	rule, recognised := step.Target.Rule.(attribute.OwnerRule)
	step.Target.Handover = o.handover(step, l.Record)
	if !recognised || l.Suspect == nil && len(step.Target.Handover.Daemons) == 0 {
		return step, plan.Step{}
	}
	attempt := rule.Only
	rule.Only = func(p *job.Process) bool { return l.Takes(p) && (attempt == nil || attempt(p)) }
	step.Target.Rule = rule
	var processes []*job.Process
	for _, m := range step.Target.Seen {
		processes = append(processes, m.Process)
	}
	// A trainer that feeds this quench is spared, but still ties its children to the job.
	for _, p := range step.Spared {
		if p.Why == job.OfCaller {
			processes = append(processes, p.Process)
		}
	}
	c := attribute.Context{Users: o.terms.Users, Handover: step.Target.Handover, IncludeShared: step.Target.Policy.IncludeShared}
	narrow := attribute.Members(job.NewSnapshot(processes), rule, c)
	in, out := step.Split(narrow.IDs())
	later = step
	later.Membership = out
	later.Why = judge.Later
	if len(narrow.Spared) > 0 {
		isWork := func(p job.Exempt) bool { return !slices.Contains(step.Target.Handover.Daemons, p.ID) }
		later.Why = narrow.Spared[max(0, slices.IndexFunc(narrow.Spared, isWork))].Reason
	}
	return step.Having(in), later
}

// Unfinished implements plan.Resumer, for the stops that an outage or a killed quench has left open.
func (o *Owner) Unfinished(ctx context.Context, found []plan.Step, order plan.Order) (steps []plan.Step) {
	for _, r := range o.Ledger.Owed(o.traits.Identity) {
		i := slices.IndexFunc(found, func(step plan.Step) bool { return o.record(step).Job == r.Job })
		if i >= 0 && found[i].Verdict == job.Ended && !ledger.Cleared(r) && o.retakes(found[i]) {
			continue
		}
		step := o.resumed(r)
		// A scheduler can be asked only about the processes that it recognises. Otherwise its word stands.
		answer := job.Answer{Verdict: job.Ended}
		switch {
		case i >= 0:
			answer = found[i].Answer
			step.Doubts = ownWork(found[i])
		case !o.traits.Scheduler && len(step.Target.Seen) > 0:
			answer = o.asker.Ask(ctx, []job.Subject{step.Subject})[0]
			step.Stale = true
		}
		// A sweep names the suspects again, so as not to say that nothing is left.
		idle := !o.Ledger.Advances(r, o.hooks(told{Step: step})) && (order.Watching || len(o.Ledger.Load(r).Suspects) == 0)
		switch {
		case idle && !judge.Requeued(answer):
		case answer.Verdict == job.Ended || i >= 0 && found[i].Verdict == job.Ended:
			steps = append(steps, step.Under(order))
		case judge.Requeued(answer) && !order.DryRun: // The cancel has been taken back.
			o.Ledger.Abandon(r)
		// No sweep takes the processes that a finished job is recognised in, so its hooks have to wait for them.
		case answer.Finished && i >= 0 && atWork(found[i]):
		case answer.Finished && len(step.Target.Seen) == 0,
			judge.StopStands(answer) && !slices.ContainsFunc(step.Target.Seen, o.mayBeIdle):
			steps = append(steps, step.Under(order))
		}
	}
	return steps
}

// mayBeIdle reports whether a remembered member is a pooled worker that has made no claim since.
// It may have gone back to its pool, and a stop would not spare it.
func (o *Owner) mayBeIdle(m job.Member) bool {
	if m.Claimed.IsZero() {
		return false
	}
	p := o.Machine.Read(m.PID)
	if p == nil {
		return true
	}
	now := o.authority.Recognise(job.NewSnapshot([]*job.Process{p}))[p.PID]
	return !now.Claimed.After(m.Claimed) && !now.Elsewhere.After(m.Claimed)
}

// atWork reports whether a job has a process, which may have been spared.
func atWork(step plan.Step) bool {
	ofCaller := func(p job.Exempt) bool { return p.Why == job.OfCaller }
	return !step.Empty() || job.OwnWorkSpared.In(step.Gaps) || slices.ContainsFunc(step.Spared, ofCaller)
}

// ownWork returns the gaps for those of a job's processes that this quench must spare.
// A resumed stop looks only for the members that it remembers, and would take the job for cleared.
func ownWork(step plan.Step) []job.Gap {
	return slices.DeleteFunc(slices.Clone(step.Gaps), func(gap job.Gap) bool { return gap.Kind != job.OwnWorkSpared })
}

// retakes reports whether a sweep takes this ended job anyway, which finishes its stop.
func (o *Owner) retakes(step plan.Step) bool {
	taken, later := o.narrowed(step, o.leftover(step))
	return later.Empty() || !taken.Empty()
}

// resumed returns the step for a stop of which only the record tells.
func (o *Owner) resumed(r job.StopRecord) plan.Step {
	id, scope := r.Job, ""
	if o.traits.Scheduler {
		id, scope, _ = strings.Cut(r.Job, " ")
	}
	subject := job.Subject{Key: o.traits.KeyOf(r.ID)}
	subject.Scope = scope
	var rule attribute.Rule = attribute.KnownRule{Want: o.authority.Interest()}
	if o.traits.Configured { // This takes no new process either, but lets go of one that is another row's by now.
		rule = attribute.OwnerRule{
			Key: subject.Key, Want: o.authority.Interest(), Recogniser: o.recognition,
			Only: func(*job.Process) bool { return false },
		}
	}
	step := plan.Selected(o.host, id, rule, o.terms.Users)
	step.UID = r.UID
	step.Subject = subject
	step.Resumed = true
	step.Target.Grant = stop.Confirmed
	step.Target.Seen = o.Ledger.Remembered(r)
	step.Target.Handover = o.handover(step, r)
	step.Target.UID = r.UID
	step.Target.Unfinished = r.Runs
	step.Target.Adoption.Earlier = r.Adopted
	if ledger.Cleared(r) {
		step.Target.Rule = nil
	}
	return o.own(step)
}
