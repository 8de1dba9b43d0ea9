// Package ezpz is the owner of what `ezpz launch` has started. All of one user's
// launches are one job, since they have no id, and nobody can say that it has ended.
package ezpz

import (
	"context"
	"maps"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

const (
	kind job.Kind = "ezpz"
	// launchVar is in the environment of everything that ezpz starts.
	launchVar = "EZPZ_RUN_COMMAND"
)

// Owner implements plan.Owner.
type Owner struct{ Host *host.Host }

func rule() attribute.Rule { return attribute.EnvRule{Key: launchVar, AnyValue: true} }

func (o Owner) step(users job.Users) plan.Step {
	step := plan.Selected(o.Host, job.Launched, rule(), users)
	step.Owner = o
	return step
}

// Traits implements plan.Owner.
func (Owner) Traits() job.Traits {
	return job.Traits{Kind: kind, Label: string(kind), Prefix: string(kind) + ":", Unjudged: true}
}

// Interest implements plan.Owner.
func (Owner) Interest(bool) job.Interest { return rule().Interest() }

// Find implements plan.Owner.
func (o Owner) Find(_ context.Context, s plan.Survey) (steps []plan.Step) {
	byUser := map[int][]*job.Process{}
	for _, p := range s.Snapshot.Processes {
		if rule().Test(p).Standing == attribute.Claimed {
			byUser[p.UID] = append(byUser[p.UID], p)
		}
	}
	for _, uid := range slices.Sorted(maps.Keys(byUser)) {
		users, processes := job.Users{UID: uid}, byUser[uid]
		step := o.step(users)
		step.Job = job.Job{
			ID: job.Launched, Name: string(kind), Owner: job.OwnerID{Kind: kind}, UID: uid,
			Started: o.Host.Processes.Started(processes[0].ID), Command: processes[0].Command(),
			Verdict: job.Unknown, Why: "launched by ezpz",
		}
		step = step.Having(attribute.Members(s.Snapshot.Beneath(processes), rule(), s.Context(o.Host, users)))
		if !step.Empty() {
			steps = append(steps, step)
		}
	}
	return steps
}

// Names implements plan.Owner.
func (Owner) Names(*job.Snapshot, bool) []string { return nil }

// Select implements plan.Owner. With an empty id it takes whatever there is, which may be nothing.
func (o Owner) Select(ctx context.Context, id string, order plan.Order) (plan.Plan, error) {
	p := plan.Plan{Steps: []plan.Step{o.step(order.Users).Under(order)}}
	if id == "" {
		return p, nil
	}
	name := o.Traits().Prefix + id
	snapshot, err := o.Host.Processes.Scan(ctx, rule().Interest())
	if err != nil {
		return plan.Plan{}, err
	}
	launched := func(p *job.Process) bool {
		return order.Users.Covers(p.UID) && rule().Test(p).Standing == attribute.Claimed
	}
	if name != job.Launched || snapshot.Complete() && !slices.ContainsFunc(snapshot.Processes, launched) {
		return plan.Plan{}, job.NotFoundError{Name: name}
	}
	return p, nil
}

// Leftovers implements plan.Owner.
func (Owner) Leftovers(context.Context, []plan.Step, plan.Sweep) plan.Triage { return plan.Triage{} }

// Begin implements plan.Owner.
func (o Owner) Begin(_ context.Context, steps []plan.Step, _ job.Steering) (tasks []plan.Task) {
	for _, step := range steps {
		tasks = append(tasks, plan.Plain(o.Host, step))
	}
	return tasks
}
