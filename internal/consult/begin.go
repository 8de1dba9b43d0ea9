package consult

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/ledger"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/stop"
)

// Begin implements plan.Owner.
func (o *Owner) Begin(ctx context.Context, steps []plan.Step, steering job.Steering) (tasks []plan.Task) {
	var entries []*ledger.Entry
	for _, told := range o.tellAll(ctx, steps, steering) {
		entry := o.enter(told)
		if entry != nil {
			entries = append(entries, entry)
		} else if told.Resumed {
			continue
		}
		task := o.task(ctx, told, entry, steering)
		task = o.proven(ctx, task, told, steering)
		tasks = append(tasks, o.namingLatecomers(ctx, task, steps))
	}
	ledger.AwaitIntents(entries)
	return tasks
}

// enter records the intent to stop a job. It returns nil where there is nothing to record or to resume.
func (o *Owner) enter(t told) *ledger.Entry {
	blank, hooks := o.record(t.Step), o.hooks(t)
	switch {
	case t.Resumed:
		// A sweep waits for the quench that is at it, so as not to say that nothing is left.
		if entry := o.Ledger.Resume(blank); entry != nil || t.Order.Watching {
			return entry
		}
	// Hooks are for the node that had the job.
	case len(t.Subject.Processes) > 0 || t.Target.Run != nil:
		return o.Ledger.Begin(blank, t.Membership, t.OnlyRuns() && !t.HadMembers, hooks)
	}
	// A cancel that is repeated looks at the suspects and the memory of the first, and runs the hooks that were waiting for those.
	r := o.Ledger.Load(blank)
	// A row that is live again may have left its GPU to others.
	unreleased := r.Unreleased() && (!o.traits.Configured || t.was.Over())
	awaited := r.OnlySuspects || unreleased || r.Outcome == job.Gone && r.Owed && o.Ledger.Advances(r, hooks)
	if t.Target.Rule != nil && (ledger.Unfinished(r) || awaited) {
		return o.Ledger.Begin(blank, job.Membership{}, false, hooks)
	}
	return nil
}

// tellAll passes on each request once, and all at the same time.
func (o *Owner) tellAll(ctx context.Context, steps []plan.Step, steering job.Steering) []told {
	var groups [][]plan.Step
	for _, step := range steps {
		i := slices.IndexFunc(groups, func(group []plan.Step) bool { return group[0].Request == step.Request })
		if i < 0 {
			i = len(groups)
			groups = append(groups, nil)
		}
		groups[i] = append(groups[i], step)
	}
	results := make([][]told, len(groups))
	var all sync.WaitGroup
	for i, group := range groups {
		all.Go(func() { results[i] = o.tell(ctx, group, steering) })
	}
	all.Wait()
	return slices.Concat(results...)
}

// task returns the rest of a stop. entry is nil if nothing is recorded of it.
func (o *Owner) task(ctx context.Context, t told, entry *ledger.Entry, steering job.Steering) plan.Task {
	step, hooks := t.Step, o.hooks(t)
	hooks.Steering = steering
	seen := len(step.Subject.Processes) > 0 || step.Target.Run != nil
	// A cancel that has found the row live is about a later attempt than any unfinished stop.
	requeued := o.traits.Configured && step.Request != nil && t.was == job.RowLive && !t.unreachable
	finish := func(f judge.Facts) judge.Facts {
		f = f.With(o.insist(ctx, t)...)
		if entry == nil {
			return f
		}
		if entry.TakesOver() && !seen && !requeued && !o.isKnownByItsRuns(ctx, t, entry.Record, f) {
			f = o.withLostClaim(f)
		}
		if !requeued && step.Target.Run == nil {
			f = o.withRunsInDoubt(ctx, f, entry.Record)
		}
		return entry.Finish(ctx, step.ID, f, hooks)
	}
	task := plan.Task{Step: step, Finish: func(f judge.Facts) job.Receipt { return judge.Receipt(step.ID, finish(f)) }}
	switch {
	case step.Target.Run != nil:
		awaitOthers := o.together.join(step.Subject.Key)
		task.Finish = func(f judge.Facts) job.Receipt {
			own := o.cancelNamed(ctx, step, steering)
			f.Parts = awaitOthers(own)
			f = finish(f)
			f.Parts = []job.Receipt{own}
			return judge.Receipt("", f)
		}
	case step.Resumed && ledger.Cleared(entry.Record):
		task.Finish = func(judge.Facts) job.Receipt {
			return judge.Receipt(step.ID, finish(ledger.Facts(entry.Record)))
		}
	case step.Resumed:
		task.Target = new(o.resumedTarget(step))
		if !entry.Leading {
			task.Target.Policy.Signal = 0
		}
	case step.Target.Rule != nil && entry != nil:
		task.Target = new(o.target(t, entry))
	case step.Target.Rule != nil:
		return o.unrecorded(task)
	}
	return task
}

// unrecorded completes the task for a job of which no process was recognised. A quench
// with another ledger may be in the middle of its stop, and have only tagged ones left.
func (o *Owner) unrecorded(task plan.Task) plan.Task {
	task.Target = new(task.Step.Target)
	release, leading := o.Ledger.Lead(o.record(task.Step))
	if !leading && task.Step.Request != nil {
		task.Target.Policy.Signal = 0
	}
	finish := task.Finish
	task.Finish = func(f judge.Facts) job.Receipt {
		release()
		return finish(f)
	}
	return task
}

// cancelNamed has the real owner of a job that goes by its name cancel it.
func (o *Owner) cancelNamed(ctx context.Context, step plan.Step, steering job.Steering) job.Receipt {
	step.Owner = o.Named
	step.Order.Automatic = false
	step.Request = nil
	step.Doubts = nil
	return plan.Executor{Stopper: o.Stopper, Steering: steering}.Execute(ctx, plan.Plan{Steps: []plan.Step{step}})
}

// target adds to a step's target what the ledger remembers.
func (o *Owner) target(step told, entry *ledger.Entry) stop.Target {
	target := step.Target
	if !entry.Asking {
		target.Policy.Signal = 0
	}
	target.Asked.Users = entry.Asked
	target.Halfway = entry.Halfway()
	if !step.Order.Shown {
		target.Seen = slices.Concat(o.Ledger.Remembered(entry.Record), target.Seen)
	}
	// The stop of a helper must not clear a job whose memory has stayed held.
	target.Claim = cmp.Or(target.Claim, entry.Record.GPU)
	target.UID = entry.Record.UID
	target.Unfinished = entry.Record.Runs
	target.Adoption.Earlier = entry.Record.Adopted
	target.Handover = o.handover(step.Step, entry.Record)
	// A record that has been kept through a requeue has no time of an end.
	wasLive := !step.at.IsZero() && !step.unreachable && !step.was.Over()
	target.Requeued = o.traits.ReusesIDs && (wasLive || entry.Record.SparedAt == 0)
	// A user who names such an id means whatever has it now. Any other job has been running until now.
	atWork := !step.Answer.Began.IsZero() && step.Answer.EndedAt.IsZero()
	if step.Request != nil && (o.traits.ReusesIDs || atWork && step.Request.Resolution.Runs()) {
		target.Handover.SparedAt = 0
	}
	return target
}

func (o *Owner) resumedTarget(step plan.Step) stop.Target {
	// The record may have gone back to unfinished since the step was planned.
	if step.Target.Rule == nil {
		return o.resumed(o.Ledger.Load(o.record(step))).Under(step.Order).Target
	}
	return step.Target
}

// withLostClaim notes that a job which died unwatched may have left memory behind.
func (o *Owner) withLostClaim(f judge.Facts) judge.Facts {
	if len(f.Members) > 0 || !o.host.Devices.Present() {
		return f
	}
	return f.With(job.NotAsked.Gap("what it had on a GPU was known only to the quench that began the stop"))
}

// isKnownByItsRuns reports whether a job has been nothing but runs, whose own records tell of its GPU memory.
func (o *Owner) isKnownByItsRuns(ctx context.Context, t told, r job.StopRecord, f judge.Facts) bool {
	if !o.traits.ByName {
		return len(r.Members) == 0 && len(r.Runs) > 0 && len(f.Parts) > 0
	}
	run, _ := o.runHere(ctx, o.traits.IDOf(t.Subject.Key), o.terms.Users) // After a failure, nothing is known.
	return run != nil && run.Run.Closed && run.Run.Receipt.Outcome == job.Gone
}

func (o *Owner) hooks(t told) ledger.Hooks {
	// Any GPU process that a user has started during a scheduler's job is a suspect.
	hooks := ledger.Hooks{AwaitsSuspects: !o.traits.Scheduler}
	// A run has a teardown of its own. That of an earlier attempt would be given the id of the one that is running.
	if !o.traits.ByName && !strings.HasSuffix(t.ID, earlierSuffix) {
		hooks.Teardown = o.terms.Teardown
	}
	if o.traits.Reports {
		hooks.Reporter, _ = o.authority.(job.Reporter)
	}
	onItsWord := t.ended || t.Order.Automatic && t.Answer.Earlier == nil
	if !onItsWord || o.traits.Scheduler && t.Resumed {
		return hooks
	}
	hooks.Recheck = func(ctx context.Context) job.Answer {
		answer := o.asker.askTogether(ctx, t.Subject)
		// A scheduler may be unable to answer for processes that have died, and then its last word stands.
		answer.Failed = answer.Failed && !o.traits.Scheduler
		return answer
	}
	return hooks
}
