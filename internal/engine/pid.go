package engine

import (
	"context"
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

// selectPID plans the cancel of a process, and of a group or session that it leads or led.
func (e *Engine) selectPID(ctx context.Context, pid int, users job.Users, order plan.Order) (plan.Plan, error) {
	processes := e.Host.Processes
	now := processes.Now()
	p, err := e.Host.Read(pid)
	switch {
	case err != nil:
		return unseen(job.ReadFailed.Gap(fmt.Sprintf("pid %d could not be looked at: %v", pid, err))), nil
	case p == nil && processes.Hidden(pid) || p != nil && p.Hidden: // Its descendants cannot be told.
		return unseen(job.Hidden.Gap(fmt.Sprintf("pid %d exists, but /proc hides it from this user", pid))), nil
	case p == nil:
		step, err := e.selectDeadPID(ctx, pid, now, users)
		return plan.Plan{Steps: []plan.Step{step.Under(order)}}, err
	case p.Kernel:
		return plan.Plan{}, job.Usage(fmt.Errorf("%s is a kernel thread", p.Describe()))
	}
	caller, err := e.Host.Caller([]*job.Process{p})
	if err != nil {
		return unseen(job.ReadFailed.Gap(err.Error())), nil
	}
	if p.ID == caller.Self || caller.Protects(p.ID) != "" && !p.Tag.Keeper() {
		const text = "%s is this quench, its ancestor or in its pipeline, and is never signalled; " +
			"cancel it from another shell"
		return plan.Plan{}, job.Usage(fmt.Errorf(text, p.Describe()))
	}
	return plan.Plan{Steps: []plan.Step{e.pidStep(attribute.ForPID(p, now), users).Under(order)}}, nil
}

func unseen(gap job.Gap) plan.Plan { return plan.Plan{Gaps: []job.Gap{gap}} }

func alreadyGone(pid int) job.Gap { return job.Remark.Gap(fmt.Sprintf("pid %d is already gone", pid)) }

func (e *Engine) pidStep(rule attribute.PIDRule, users job.Users) plan.Step {
	step := plan.Selected(e.Host, job.PIDJob(rule.Root.PID), rule, users)
	step.Root = rule.Root
	step.Target.Adoption.Selection = fmt.Sprintf("%s/%d", step.ID, rule.Root.Start)
	return step
}

// SelectListed plans the cancel of jobs that a listing has shown, and readies it
// for a preview. A job that is only a process is that very one, not whichever has its PID now.
func (e *Engine) SelectListed(ctx context.Context, jobs []job.Job, user string) (plan.Plan, error) {
	request := job.CancelRequest{Selection: job.Selection{User: user}}
	roots := map[string]job.ID{}
	for _, j := range jobs {
		request.Jobs = append(request.Jobs, j.ID)
		roots[j.ID] = j.Root
	}
	order, err := e.order(request, plan.Order{Shown: true})
	if err != nil {
		return plan.Plan{}, err
	}
	p, err := e.selectNamed(ctx, request, order)
	for i, step := range p.Steps {
		// A root without a start time has died, and its step is for what it has left.
		if step.Root.Start != 0 && step.Root != roots[step.ID] {
			p.Steps[i] = plan.Step{Job: job.Job{ID: step.ID}, Doubts: []job.Gap{alreadyGone(step.Root.PID)}}
		}
	}
	return p.Look(ctx, e.stopper), err
}

// ownerless returns the job of a process that nothing is known to own. It was alive at now.
func (e *Engine) ownerless(root *job.Process, now uint64, snapshot *job.Snapshot) *plan.Step {
	everyone := job.Users{All: true}
	step := e.pidStep(attribute.ForPID(root, now), everyone)
	step.Job = job.Job{
		ID: step.ID, Name: root.Comm, Owner: job.OwnerID{Kind: job.KindNobody}, UID: root.UID, Root: root.ID,
		Started: e.Host.Processes.Started(root.ID), Command: root.Command(),
		Verdict: job.Unknown, Why: "not started by anything quench knows",
	}
	step.Membership = attribute.Members(snapshot, step.Target.Rule, e.listing())
	return &step
}

// listing is the context of a look at anyone's processes that stops nothing, and so has no caller to protect.
func (e *Engine) listing() attribute.Context {
	return plan.Survey{Caller: job.Caller{Self: e.Host.Self}}.Context(e.Host, job.Users{All: true})
}

// asListed gives the steps for jobs named pid:N what a listing knows of them: the other
// workers of an orphan, and the parent that may start a job again.
func (e *Engine) asListed(ctx context.Context, steps []plan.Step, ids []string) {
	named := func(step plan.Step) bool { return step.Root.Start != 0 && slices.Contains(ids, step.ID) }
	if !slices.ContainsFunc(steps, named) || !e.Host.Devices.Present() {
		return
	}
	v, err := e.survey(ctx, surveying{owners: e.supervisors()})
	if err != nil {
		return // Each process is then cancelled by itself.
	}
	for i, step := range steps {
		at := slices.IndexFunc(v.steps, func(listed *plan.Step) bool { return listed.Root == step.Root })
		if named(step) && at >= 0 {
			steps[i] = fromListing(*v.steps[at]).Under(step.Order)
			steps[i].Target.Users = step.Target.Users
		}
	}
}

// showPID returns the job of one process.
func (e *Engine) showPID(ctx context.Context, pid int) (job.Job, error) {
	now := e.Host.Processes.Now()
	p, err := e.Host.Read(pid)
	if err != nil {
		return job.Job{}, err
	}
	if p == nil {
		return job.Job{}, job.NotFoundError{Name: job.PIDJob(pid), Hint: "that process is gone"}
	}
	snapshot, err := e.Host.Processes.Scan(ctx, attribute.ForPID(p, now).Interest())
	if err != nil {
		return job.Job{}, err
	}
	return e.labelled(e.ownerless(p, now, snapshot).Job), nil
}
