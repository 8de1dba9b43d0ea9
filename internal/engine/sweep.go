package engine

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// shortSettle is the longest that a sweep waits for a job to settle. Beyond it,
// the job is left to the next sweep.
const shortSettle = 10 * time.Second

// swept returns the owners whose leftovers a sweep stops.
func (e *Engine) swept() []plan.Owner {
	return having(e.owners, func(t job.Traits) bool { return !t.Unjudged && e.fleet.Authorities.Covers(t.Kind) })
}

func (e *Engine) sweepOrder(request job.SweepRequest, shown bool) (plan.Order, error) {
	users, err := e.Host.Viewers(request.User)
	return plan.Order{
		Users: users, Override: request.Override, Automatic: request.Declared == "",
		Shown: shown || request.DryRun, DryRun: request.DryRun,
	}, err
}

// Leftovers plans a sweep: it asks every owner about its jobs on this machine,
// and takes those that have ended. shown is as for Select.
func (e *Engine) Leftovers(ctx context.Context, request job.SweepRequest, shown bool) (plan.Plan, error) {
	order, err := e.sweepOrder(request, shown)
	if err != nil {
		return plan.Plan{}, err
	}
	if request.Declared != "" {
		order.Declared = true
		p, err := e.declared(ctx, request.Declared, order)
		p.CheckGPUs = request.CheckGPUs
		return e.ready(ctx, p, request.Only, order), err
	}
	down, err := e.Check(ctx, !request.DryRun)
	if err != nil {
		return plan.Plan{}, err
	}
	v, err := e.survey(ctx, surveying{owners: e.owners, sweep: true, orphansOf: &order.Users})
	if err != nil {
		return plan.Plan{}, err
	}
	p := plan.Plan{CheckGPUs: request.CheckGPUs}
	var all []plan.Step
	failures := slices.Concat(down, v.failures)
	for _, owner := range e.swept() {
		found := v.of(owner)
		t := owner.Leftovers(ctx, found, plan.Sweep{Order: order, Wait: shortSettle, Holders: v.snapshot})
		p.Steps = slices.Concat(p.Steps, t.Due, unfinished(ctx, owner, v.snapshot, found, order))
		noteUnswept(&p, t)
		failures = append(failures, t.Failures...)
		all = append(all, found...)
	}
	p = e.ready(ctx, p, request.Only, order)
	p.Steps, err = withinLimit(p.Steps, request.MaxStops, e.Host.UID)
	if err != nil {
		failures = append(failures, err)
	}
	p.Gaps = slices.Concat(p.Gaps, plan.Unseen(v.snapshot, order.Users, all), e.orphanNotes(v, order.Users))
	for _, err := range failures {
		p.Gaps = append(p.Gaps, job.OwnerFailed.Gap(err.Error()))
	}
	return p, nil
}

// unfinished returns the steps that finish an owner's earlier stops. They wait for a
// snapshot with no failed read, since a job that it lacks would be taken for gone.
func unfinished(ctx context.Context, owner plan.Owner, s *job.Snapshot, found []plan.Step, o plan.Order) []plan.Step {
	if resumer, resumes := owner.(plan.Resumer); resumes && s.Failure() == nil {
		return resumer.Unfinished(ctx, found, o)
	}
	return nil
}

func noteUnswept(p *plan.Plan, t plan.Triage) {
	p.Settling = append(p.Settling, t.Settling...)
	p.Gaps = append(p.Gaps, t.Gaps...)
	for _, step := range t.Left {
		reason := step.ID + ": " + step.Why
		for _, m := range step.Members {
			p.Left = append(p.Left, job.Spared{Entry: job.EntryOf(m.Process, step.ID), Reason: reason})
		}
		if len(step.Members) == 0 {
			p.Gaps = append(p.Gaps, job.Remark.Gap(reason))
		}
	}
	for _, step := range t.Unknown {
		p.Gaps = append(p.Gaps, job.Remark.Gap(fmt.Sprintf("%s is unknown, and was left alone: %s", step.ID, step.Why)))
	}
}

// withinLimit holds back jobs if more have ended at once than can be a coincidence. A limit of zero
// is none. Another user's runs are counted by themselves, since anyone can leave any number.
func withinLimit(steps []plan.Step, limit, caller int) (allowed []plan.Step, err error) {
	countedWith := func(step plan.Step) int {
		if step.Owner != nil && step.Owner.Traits().Supervises {
			return step.UID
		}
		return caller
	}
	due := map[int]int{}
	for _, step := range steps {
		if !step.Resumed {
			due[countedWith(step)]++
		}
	}
	for _, step := range steps {
		if step.Resumed || limit == 0 || due[countedWith(step)] <= limit {
			allowed = append(allowed, step)
		}
	}
	if held := len(steps) - len(allowed); held > 0 {
		err = fmt.Errorf("%d jobs have ended at once, more than --max-stops %d, so none was stopped; "+
			"check them with `quench sweep --dry-run`", held, limit)
	}
	return allowed, err
}

// declared plans the stop of one scheduler's job, on the caller's word that it has ended.
func (e *Engine) declared(ctx context.Context, name string, order plan.Order) (plan.Plan, error) {
	owner, id, _ := e.claimant(name, false)
	if declarer, declares := owner.(plan.Declarer); declares {
		if t := owner.Traits(); t.Scheduler && (t.ValidID == nil || t.ValidID(id)) {
			return declarer.Declared(ctx, id, order)
		}
	}
	const text = "--declare-ended takes a scheduler's job, with the prefix that `quench ls` gives it, and not %q"
	return plan.Plan{}, job.Usage(fmt.Errorf(text, name))
}

// Sweep carries out the plan of a sweep, and then clears away what killed quenches have left.
func (e *Engine) Sweep(ctx context.Context, p plan.Plan, steering job.Steering) job.Receipt {
	receipt := e.Execute(ctx, p, steering)
	if p.CheckGPUs && receipt.Outcome.Worse(job.Unverified) == job.Unverified {
		receipt = judge.Receipt("", judge.OfParts(false, []job.Receipt{receipt}, e.leaks(ctx)...))
	}
	e.Prune()
	for _, owner := range e.owners {
		if tidier, tidies := owner.(plan.Tidier); tidies {
			tidier.Tidy(ctx)
		}
	}
	return receipt
}
