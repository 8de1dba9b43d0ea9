// Package containers is the owner of one engine's containers: Docker's, Podman's, or the pods of Kubernetes.
package containers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

// shortID is how much of an id names a container whose name is not known.
const shortID = 12

// Owner implements plan.Owner.
type Owner struct {
	Host   *host.Host
	Engine job.Kind
}

// Traits implements plan.Owner. Only Kubernetes says whether what it runs is still wanted.
func (o *Owner) Traits() job.Traits {
	name := string(o.Engine)
	isPod := o.Engine == job.Pod
	return job.Traits{Kind: o.Engine, Label: name, Prefix: name + ":", Unjudged: !isPod, Scheduler: isPod}
}

// Interest implements plan.Owner.
func (o *Owner) Interest(bool) job.Interest { return o.Host.Engines.Interest(o.Engine) }

// here returns each container that has a process in a snapshot, with those processes.
func (o *Owner) here(snapshot *job.Snapshot) (all []job.Container, processes map[string][]*job.Process) {
	processes = map[string][]*job.Process{}
	for _, p := range snapshot.Processes {
		c := p.Container
		if c.Engine != o.Engine {
			continue
		}
		// A first process leads to the conmon that knows how to reach its Podman.
		if i := slices.IndexFunc(all, func(known job.Container) bool { return known.ID == c.ID }); i < 0 {
			all = append(all, c)
		} else if p.First {
			all[i] = c
		}
		processes[c.ID] = append(processes[c.ID], p)
	}
	return all, processes
}

func (o *Owner) step(c job.Container, state job.ContainerState) plan.Step {
	name := state.Name
	if name == "" && o.Engine != job.Pod {
		name = c.ID[:shortID]
	}
	owner := job.OwnerID{Kind: o.Engine, ID: cmp.Or(name, c.ID)}
	step := plan.Selected(o.Host, owner.String(), attribute.KnownRule{}, job.Users{All: true})
	step.Owner = o
	step.Job = job.Job{
		ID: step.ID, Name: owner.ID, Owner: owner, UID: o.Host.UID, Verdict: job.Unknown, Why: "a container",
		Subject: job.Subject{Key: job.Key{Owner: owner, Scope: c.ID}}, Answer: state.Answer,
		Houses: true, Common: o.Engine != job.Pod && state.Running && state.Err == nil,
	}
	if state.Answer.Verdict != "" {
		step.Verdict = state.Answer.Verdict
		step.Why = state.Answer.Why
	} else if state.Err != nil {
		step.Why = "a container: " + state.Err.Error()
	}
	step.Target.Containers = []job.Started{{Container: c, Named: true}}
	step.Target.Adoption.Selection = string(o.Engine) + c.ID
	step.Target.Asker = o
	return step
}

// Find implements plan.Owner.
func (o *Owner) Find(ctx context.Context, s plan.Survey) (steps []plan.Step) {
	all, processes := o.here(s.Snapshot)
	if len(all) == 0 {
		return nil
	}
	for i, state := range o.Host.Engines.Inspect(ctx, all) {
		step, inside := o.step(all[i], state), processes[all[i].ID]
		oldest := slices.MinFunc(inside, func(a, b *job.Process) int { return cmp.Compare(a.Start, b.Start) })
		step.UID = oldest.UID
		step.Started = o.Host.Processes.Started(oldest.ID)
		step.Command = commandOf(inside).Command()
		step.Subject.Processes = inside
		step.Background = o.Engine == job.Pod && step.Verdict != job.Ended
		c := s.Context(o.Host, step.Target.Users)
		c.Contained.Whole = map[string]bool{all[i].ID: true}
		step.Membership = attribute.Members(s.Snapshot.Beneath(inside), step.Target.Rule, c)
		steps = append(steps, step)
	}
	return steps
}

// commandOf returns the process that best says what a container is for. A pod's oldest only holds its namespaces.
func commandOf(processes []*job.Process) *job.Process {
	if i := slices.IndexFunc(processes, func(p *job.Process) bool { return p.Comm != "pause" }); i >= 0 {
		return processes[i]
	}
	return processes[0]
}

// Names implements plan.Owner. They are known only to the engine, which is not asked for a suggestion.
func (*Owner) Names(*job.Snapshot, bool) []string { return nil }

// Select implements plan.Owner.
func (o *Owner) Select(ctx context.Context, name string, order plan.Order) (plan.Plan, error) {
	snapshot, err := o.Host.Processes.Scan(ctx, o.Interest(false))
	if err != nil {
		return plan.Plan{}, err
	}
	found := o.Find(ctx, plan.Survey{Snapshot: snapshot})
	steps := slices.DeleteFunc(slices.Clone(found), func(step plan.Step) bool { return step.Name != name })
	if len(steps) == 0 && len(name) >= shortID {
		steps = slices.DeleteFunc(slices.Clone(found), func(step plan.Step) bool {
			return !strings.HasPrefix(step.Subject.Scope, name)
		})
	}
	// Each user has a Podman of their own, in which a name means another container.
	if o.Engine == job.Podman {
		steps = slices.DeleteFunc(steps, func(step plan.Step) bool { return !order.Users.Covers(o.podmanUser(step)) })
	}
	if len(steps) == 0 {
		return o.selectIdle(ctx, name, found, order, snapshot.Failure())
	}
	if err := leftoverOrSuccessor(steps); err != nil {
		return plan.Plan{}, err
	}
	for i, step := range steps {
		steps[i] = step.Under(order)
	}
	return plan.Plan{Steps: steps}, nil
}

// leftoverOrSuccessor refuses a name that both a leftover pod and a wanted one have, as in a StatefulSet.
func leftoverOrSuccessor(steps []plan.Step) error {
	leftover := slices.IndexFunc(steps, func(step plan.Step) bool { return step.Verdict == job.Ended })
	wanted := slices.IndexFunc(steps, func(step plan.Step) bool { return step.Verdict != job.Ended })
	if leftover < 0 || wanted < 0 {
		return nil
	}
	const text = "%w: %s is both a leftover, which is pod:%s, and a pod that is wanted, which is pod:%s"
	old, current := steps[leftover], steps[wanted]
	return job.Usage(fmt.Errorf(text, job.ErrAmbiguous, old.ID, old.Subject.Scope, current.Subject.Scope))
}

func (o *Owner) podmanUser(step plan.Step) int {
	if monitor, _ := o.Host.Read(step.Target.Containers[0].Monitor); monitor != nil {
		return monitor.UID
	}
	return 0 // Only root's containers are known without their conmon.
}

// selectIdle plans the cancel of a container that has no process here under that name. It may be about to be restarted.
func (o *Owner) selectIdle(
	ctx context.Context, name string, found []plan.Step, order plan.Order, scanErr error,
) (plan.Plan, error) {
	id := o.Traits().Prefix + name
	c := job.Container{Engine: o.Engine, ID: name}
	state := job.ContainerState{Missing: true}
	if o.Engine != job.Pod {
		state = o.Host.Engines.Inspect(ctx, []job.Container{c})[0]
	} else if i := slices.IndexFunc(found, func(step plan.Step) bool { return step.Answer.Failed }); i >= 0 {
		state.Err = errors.New(found[i].Why)
	}
	switch err := cmp.Or(state.Err, scanErr); {
	case err != nil:
		doubt := job.NotAsked.Gap(fmt.Sprintf("%s could not be looked up: %v", id, err))
		return plan.Plan{Steps: []plan.Step{{Job: job.Job{ID: id}, Doubts: []job.Gap{doubt}}}}, nil
	case state.Missing && o.Engine == job.Pod:
		return plan.Plan{}, job.NotFoundError{Name: id, Hint: "no pod NAMESPACE/NAME has a process on this node"}
	// Docker also answers to the first digits of an id, which a mistyped name may happen to be.
	case state.Missing || state.Name != name && len(name) < shortID:
		hint := "its engine has no container of that name"
		if o.Engine == job.Podman && o.Host.UID == 0 {
			hint += "; for a user's Podman, add --user"
		}
		return plan.Plan{}, job.NotFoundError{Name: id, Hint: hint}
	}
	c.ID = state.ID
	return plan.Plan{Steps: []plan.Step{o.step(c, state).Under(order)}}, nil
}

// Ask implements job.Asker.
func (o *Owner) Ask(ctx context.Context, subjects []job.Subject) []job.Answer {
	all := make([]job.Container, len(subjects))
	for i, subject := range subjects {
		all[i] = job.Container{Engine: o.Engine, ID: subject.Scope}
	}
	answers := make([]job.Answer, len(subjects))
	for i, state := range o.Host.Engines.Inspect(ctx, all) {
		answers[i] = state.Answer
	}
	return answers
}

// Leftovers implements plan.Owner. A pod is root's to sweep, and Kubernetes is asked again before any signal.
func (o *Owner) Leftovers(_ context.Context, found []plan.Step, sweep plan.Sweep) (t plan.Triage) {
	for _, step := range found {
		switch {
		case o.Host.UID != 0 || !sweep.Users.Covers(step.UID):
		case step.Answer.Failed:
			t.Failures = []error{errors.New("no pod could be judged: " + step.Why)}
		case step.Verdict == job.Ended:
			step.Stale = true
			t.Due = append(t.Due, step.Under(sweep.Order))
		}
	}
	return t
}

// Begin implements plan.Owner.
func (o *Owner) Begin(_ context.Context, steps []plan.Step, _ job.Steering) (tasks []plan.Task) {
	for _, step := range steps {
		tasks = append(tasks, plan.Plain(o.Host, step))
	}
	return tasks
}
