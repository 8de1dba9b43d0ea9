// Package engine turns commands into plans, and carries them out. It knows
// owners only as plan.Owner, and names no run, table, scheduler or vendor.
package engine

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/stop"
)

// Engine is quench on one machine.
type Engine struct {
	Host *host.Host
	// Audit, if set, gets each job that a command has stopped. It is called from many goroutines.
	Audit func(job.Job, job.Receipt)

	stopper stop.Stopper
	fleet   *fleet.Client
	// all includes the owners that are absent, and owners does not.
	all, owners []plan.Owner
}

// New returns the engine of a stopper's host. Owners whose jobs nest inside others' come first.
func New(stopper stop.Stopper, client *fleet.Client, owners []plan.Owner) *Engine {
	e := &Engine{Host: stopper.Host, stopper: stopper, fleet: client, all: owners}
	e.owners = having(owners, func(t job.Traits) bool { return !t.Absent })
	return e
}

// having returns the owners with these traits.
func having(owners []plan.Owner, has func(job.Traits) bool) []plan.Owner {
	return slices.DeleteFunc(slices.Clone(owners), func(o plan.Owner) bool { return !has(o.Traits()) })
}

func (e *Engine) supervisors() []plan.Owner {
	return having(e.owners, func(t job.Traits) bool { return t.Supervises })
}

// Schedulers returns the traits of the owners that run their jobs too.
func (e *Engine) Schedulers() (all []job.Traits) {
	for _, owner := range having(e.owners, func(t job.Traits) bool { return t.Scheduler }) {
		all = append(all, owner.Traits())
	}
	return all
}

// Execute carries out a plan.
func (e *Engine) Execute(ctx context.Context, p plan.Plan, steering job.Steering) job.Receipt {
	x, began := plan.Executor{Stopper: e.stopper, Steering: steering}, time.Now()
	x.Finished = func(step plan.Step, r job.Receipt) {
		if e.Audit != nil {
			step.EndedAt = cmp.Or(step.EndedAt, began)
			e.Audit(e.labelled(step.Job), r)
		}
	}
	r := x.Execute(ctx, e.stillIdle(ctx, p))
	if p.Searched == nil || len(r.Stopped)+len(r.Survivors) > 0 {
		return r
	}
	return judge.Receipt("", judge.OfParts(false, []job.Receipt{r}, e.findOrphans(ctx, *p.Searched)...))
}

// ready limits a plan to what the user has agreed to, and looks at it if it is to be shown.
func (e *Engine) ready(ctx context.Context, p plan.Plan, consent job.Consent, order plan.Order) plan.Plan {
	p = p.Within(ctx, e.stopper, consent)
	if !order.Shown {
		return p
	}
	p = p.Look(ctx, e.stopper)
	if p.Searched != nil && order.DryRun && len(p.Shown()) == 0 {
		p.Gaps = append(p.Gaps, e.findOrphans(ctx, *p.Searched)...)
	}
	return p
}

// Check fails on an owner whose settings are wrong, and returns those that are
// down. With hooks, it tries what follows a stop too, without running it.
func (e *Engine) Check(ctx context.Context, hooks bool) (down []error, err error) {
	for _, owner := range e.owners {
		checker, checks := owner.(job.Checker)
		if !checks {
			continue
		}
		if err := checker.Check(ctx, hooks); job.IsUsage(err) {
			return nil, err
		} else if err != nil {
			down = append(down, err)
		}
	}
	return down, nil
}

// CheckConfigured says how each owner that the user has described answers.
func (e *Engine) CheckConfigured(ctx context.Context) (checks []job.Check) {
	for _, owner := range having(e.owners, func(t job.Traits) bool { return t.Configured }) {
		check := job.Check{Host: e.Host.Place.Host, Name: "table " + owner.Traits().Label, Status: job.StatusOK}
		check.Detail = "answers; its jobs are known by --match " + owner.Traits().Match
		checker, _ := owner.(job.Checker)
		if err := checker.Check(ctx, false); err != nil {
			check.Status = job.StatusAttention
			check.Detail = err.Error()
		}
		checks = append(checks, check)
	}
	for _, owner := range having(e.all, func(t job.Traits) bool { return t.Broken != "" }) {
		t := owner.Traits()
		checks = append(checks, job.Check{
			Host: e.Host.Place.Host, Name: "table " + t.Label, Status: job.StatusAttention, Detail: t.Broken,
		})
	}
	return checks
}
