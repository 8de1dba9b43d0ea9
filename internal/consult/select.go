package consult

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

// Select implements plan.Owner. It finds the processes before the authority is
// told of the cancel, since a job may react to that.
func (o *Owner) Select(ctx context.Context, id string, order plan.Order) (plan.Plan, error) {
	name := o.traits.Prefix + id
	switch {
	case o.traits.Absent:
		_, err := o.authority.Resolve(ctx, id, nil)
		return plan.Plan{}, err
	case o.traits.Scheduler && strings.HasSuffix(id, earlierSuffix):
		return o.selectEarlier(ctx, name, order)
	// A name that both a run and this authority have is the run's, unless they are one job.
	case order.Tentative && (order.RanksOnly || !o.traits.ByName && o.isNamed(id)):
		return plan.Plan{}, job.NotFoundError{Name: id}
	}
	all, s, err := o.candidates(ctx, id, order)
	if err != nil {
		return plan.Plan{}, err
	}
	request := o.resolve(ctx, id, all, order)
	steps := slices.DeleteFunc(slices.Clone(all), func(step plan.Step) bool {
		return !slices.Contains(request.Resolution.IDs, o.traits.IDOf(step.Subject.Key))
	})
	named := steps
	found := len(named) > 0
	switch refusal := o.refusal(request); {
	case refusal != nil:
		return plan.Plan{}, refusal
	case job.IsUsage(request.Err) && !order.Tentative:
		return plan.Plan{}, job.Usage(request.Err)
	case !found && order.Follower:
		return o.onlyMemory(ctx, request, order, all, s)
	case !found && errors.Is(request.Err, job.ErrNoSuchJob):
		return o.notFound(id, s)
	case !found:
		steps = []plan.Step{o.unseen(id)}
	}
	steps = append(steps, o.partsInDoubt(request, steps)...)
	doubts := o.doubts(request, all, named, s, order)
	doubts = append(doubts, inquiry{Owner: o, ended: steps, all: all, id: id}.run(ctx)...)
	for i, step := range steps {
		step.Request = request
		step = o.withoutLaterWork(ctx, step)
		step.Doubts = slices.Concat(step.Doubts, doubts, o.sparedHolders(step))
		steps[i] = step.Under(order)
	}
	return plan.Plan{Steps: steps}, nil
}

// withoutLaterWork asks when a scheduler's job has run, if it has a container or a spared
// daemon. Either may have given the job's labels to other work since its end.
func (o *Owner) withoutLaterWork(ctx context.Context, step plan.Step) plan.Step {
	if !o.traits.Scheduler || len(step.Subject.Processes) == 0 {
		return step
	}
	contained := func(p *job.Process) bool { return p.Container.ID != "" }
	r := o.Ledger.Load(o.record(step))
	if !slices.ContainsFunc(step.Subject.Processes, contained) && len(o.handover(step, r).Daemons) == 0 {
		return step
	}
	answer := o.asker.askTogether(ctx, step.Subject)
	step.Answer.Began = answer.Began
	if answer.Verdict == job.Ended {
		step.Answer.EndedAt = answer.EndedAt
	}
	return o.withoutHandedOn(step)
}

func (o *Owner) isNamed(id string) bool {
	return slices.Contains(o.Named.Names(nil, false), job.RunID(id).Name())
}

// candidates returns the jobs here that an id could stand for.
func (o *Owner) candidates(ctx context.Context, id string, order plan.Order) ([]plan.Step, plan.Survey, error) {
	if !o.traits.ByName {
		return o.here(ctx)
	}
	order.Users = o.terms.Users
	order.Shown = true
	order.LiveOnly = true
	named, err := o.Named.Select(ctx, id, order)
	if job.IsNotFound(err) {
		err = nil
	}
	for i, step := range named.Steps {
		step.Subject = job.Subject{Key: o.traits.KeyOf(id)}
		named.Steps[i] = o.own(step)
	}
	snapshot := job.NewSnapshot(nil)
	snapshot.Gaps = named.Gaps
	return named.Steps, plan.Survey{Snapshot: snapshot}, err
}

// resolve asks what an id stands for. A follower leaves that to the node that leads.
func (o *Owner) resolve(ctx context.Context, id string, here []plan.Step, order plan.Order) *plan.Request {
	request := &plan.Request{ID: id}
	if !order.Follower {
		ctx, cancel := context.WithTimeout(ctx, answerLimit)
		defer cancel()
		request.Resolution, request.Err = o.authority.Resolve(ctx, id, subjectsOf(here))
	}
	request.Resolution.IDs = job.Union([]string{id}, request.Resolution.IDs)
	return request
}

// refusal returns why a request may reach a job that the user does not mean, or nil.
func (o *Owner) refusal(r *plan.Request) error {
	if errors.Is(r.Err, job.ErrAmbiguous) {
		return job.Usage(r.Err)
	}
	if user := o.userLeftOut(r.Resolution); user != "" {
		return job.NotFoundError{Name: o.traits.Prefix + r.ID, Hint: "it belongs to " + user + ", whom --user leaves out"}
	}
	return nil
}

// notFound is for an id that neither the authority nor any process has, as far as could be seen.
func (o *Owner) notFound(id string, s plan.Survey) (plan.Plan, error) {
	if err := s.Snapshot.Failure(); err != nil {
		return plan.Plan{}, fmt.Errorf("look for %s: %w", o.traits.Prefix+id, err)
	}
	if o.traits.Scheduler {
		const hint = "neither its scheduler nor any process here knows it"
		return plan.Plan{}, job.NotFoundError{Name: o.traits.Prefix + id, Hint: hint}
	}
	hint := "neither " + o.traits.Label + " nor any process here has that id"
	return plan.Plan{}, job.NotFoundError{Name: id, Hint: hint}
}

// unseen returns the step for a job of which no process was seen. It is looked
// for once more after its authority has been told, as it may have been starting.
func (o *Owner) unseen(id string) plan.Step {
	step := o.step(job.Subject{Key: o.traits.KeyOf(id)}, nil)
	if o.traits.ByName {
		step.Target.Rule = nil
	}
	return step
}

// partsInDoubt returns the other jobs that a request stands for, as an array does for its
// tasks, of which nothing is left but GPU memory that was not seen to be released.
func (o *Owner) partsInDoubt(r *plan.Request, taken []plan.Step) (steps []plan.Step) {
	if !o.traits.Scheduler {
		return nil
	}
	for _, id := range r.Resolution.IDs {
		step := o.unseen(id)
		isIt := func(other plan.Step) bool { return other.ID == step.ID }
		if slices.ContainsFunc(taken, isIt) {
			continue
		}
		if record := o.Ledger.Load(o.record(step)); record.Unreleased() {
			steps = append(steps, step)
		}
	}
	return steps
}

// onlyMemory plans for a follower that has no process of a job. What may be left
// is the memory of an earlier stop, or of a holder that has lost the job's marks.
func (o *Owner) onlyMemory(
	ctx context.Context, r *plan.Request, order plan.Order, all []plan.Step, s plan.Survey,
) (p plan.Plan, err error) {
	q := inquiry{Owner: o, all: all, id: r.ID}
	if !order.DryRun { // A holder may be a worker that ends with its master on another node.
		q.patience = o.host.Policy.With(order.Override).Grace + time.Second
	}
	p.Gaps = q.run(ctx)
	for _, step := range o.partsInDoubt(r, nil) {
		p.Steps = append(p.Steps, step.Under(order))
	}
	if len(p.Steps)+len(p.Gaps) == 0 {
		return o.notFound(r.ID, s)
	}
	return p, nil
}

// selectEarlier plans the stop of what an earlier attempt has left. Its job is wanted, so nobody is told.
func (o *Owner) selectEarlier(ctx context.Context, name string, order plan.Order) (plan.Plan, error) {
	_, s, err := o.here(ctx)
	if err != nil {
		return plan.Plan{}, err
	}
	var p plan.Plan
	for _, step := range o.Find(ctx, s) {
		if step.ID == name {
			p.Steps = append(p.Steps, o.withoutHandedOn(step).Under(order))
		} else if step.ID+earlierSuffix == name && step.Answer.Failed {
			return p, step.Failure(step.Answer)
		}
	}
	if len(p.Steps) == 0 {
		return p, job.NotFoundError{Name: name}
	}
	return p, nil
}

// Declared implements plan.Declarer.
func (o *Owner) Declared(ctx context.Context, id string, order plan.Order) (plan.Plan, error) {
	if strings.HasSuffix(id, earlierSuffix) {
		return plan.Plan{}, job.Usage(errors.New("--declare-ended takes a whole job; to stop an earlier attempt, cancel it"))
	}
	found, s, err := o.here(ctx)
	if err != nil {
		return plan.Plan{}, err
	}
	var all []plan.Step
	for _, step := range found {
		all = append(all, o.byCluster(step, s)...)
	}
	p := plan.Plan{Gaps: plan.Unseen(s.Snapshot, o.terms.Users, all)}
	for _, step := range all {
		switch {
		case job.PartOf(step.Job.Owner.ID, id):
			step = step.Under(order)
			step.Target.Policy.IncludeShared = step.Target.Policy.IncludeShared || o.ownsItsDaemons(ctx, step, all)
			p.Steps = append(p.Steps, o.withoutHandedOn(step))
		case !strings.HasSuffix(step.ID, foreignSuffix):
			p.Gaps = append(p.Gaps, o.lodgers(ctx, step, all, id)...)
		}
	}
	if len(p.Steps) == 0 {
		p.Gaps = append(p.Gaps, o.underAnotherID(all, id)...)
	}
	p.Gaps = append(p.Gaps, inquiry{Owner: o, ended: p.Steps, all: all, id: id, declared: true}.run(ctx)...)
	return p, nil
}

// foreignSuffix ends the id of a job that is not of the cluster whose epilog this is.
const foreignSuffix = " of another cluster"

// byCluster splits a job into what is of the epilog's cluster, and what is of any other.
func (o *Owner) byCluster(step plan.Step, s plan.Survey) (parts []plan.Step) {
	clustered, isClustered := o.authority.(job.Clustered)
	rule, recognised := step.Target.Rule.(attribute.OwnerRule)
	if !isClustered || !recognised {
		return []plan.Step{step}
	}
	for _, foreign := range []bool{false, true} {
		part := step
		apart := func(p *job.Process) bool { return clustered.OfAnotherCluster(o.recognition.relabelled(p)) != foreign }
		rule.Only = func(p *job.Process) bool { return !apart(p) }
		part.Target.Rule = rule
		part.Subject.Processes = slices.DeleteFunc(slices.Clone(step.Subject.Processes), apart)
		if foreign {
			part.ID += foreignSuffix
			part.Job.Owner.ID += foreignSuffix
			part.Subject.Owner.ID += foreignSuffix
		}
		if len(part.Subject.Processes) > 0 {
			parts = append(parts, o.attributed(part, s))
		}
	}
	return parts
}

// ownsItsDaemons reports whether nobody but a job that is ending can be using the tmux that it has started:
// its user has no other job here, and no client is attached from outside.
func (o *Owner) ownsItsDaemons(ctx context.Context, step plan.Step, all []plan.Step) bool {
	servers, only := attribute.OwnTerminals(step.Spared, o.host.Policy.Daemons)
	if !only {
		return false
	}
	if last, err := o.isLastJob(ctx, step.Job.Owner.ID, step.Spared[0].Process, all); !last || err != nil {
		return false
	}
	inside := func() (pids []int) {
		for _, m := range step.Members {
			pids = append(pids, m.PID)
		}
		for _, p := range step.Spared {
			pids = append(pids, p.PID)
		}
		return pids
	}
	services := o.host.Processes.Serving(servers, inside)
	return !slices.ContainsFunc(servers, func(pid int) bool { return services[pid] == job.ServesOutsiders })
}
