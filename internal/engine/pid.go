package engine

import (
	"context"
	"fmt"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

// selectPID plans the cancel of a process, and of a group or session that it leads or led.
func (e *Engine) selectPID(pid int, users job.Users, order plan.Order) (plan.Plan, error) {
	processes := e.Host.Processes
	now := processes.Now()
	p, err := e.Host.Read(pid)
	switch {
	case err != nil:
		return unseen(job.ReadFailed.Gap(fmt.Sprintf("pid %d could not be looked at: %v", pid, err))), nil
	case p == nil && processes.Hidden(pid) || p != nil && p.Hidden: // Its descendants cannot be told.
		return unseen(job.Hidden.Gap(fmt.Sprintf("pid %d exists, but /proc hides it from this user", pid))), nil
	case p == nil:
		return e.selectDeadPID(pid, now, users, order)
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

func (e *Engine) selectDeadPID(pid int, now uint64, users job.Users, order plan.Order) (plan.Plan, error) {
	if leader := e.Host.Processes.Leader(pid); leader != 0 && leader != pid {
		const text = "%d is a thread; give its process, the Tgid in /proc/%[1]d/status"
		return plan.Plan{}, job.Usage(fmt.Errorf(text, pid))
	}
	step := e.pidStep(attribute.ForDeadPID(pid, now), users)
	step.Target.Adoption.DeadRoot = pid
	step.Doubts = []job.Gap{alreadyGone(pid)}
	return plan.Plan{Steps: []plan.Step{step.Under(order)}}, nil
}

func alreadyGone(pid int) job.Gap { return job.Remark.Gap(fmt.Sprintf("pid %d is already gone", pid)) }

func (e *Engine) pidStep(rule attribute.PIDRule, users job.Users) plan.Step {
	step := plan.Selected(e.Host, job.PIDJob(rule.Root.PID), rule, users)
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
		if rule, byPID := step.Target.Rule.(attribute.PIDRule); byPID && rule.Root != roots[step.ID] {
			p.Steps[i] = plan.Step{Job: step.Job, Doubts: []job.Gap{alreadyGone(rule.Root.PID)}}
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
	listing := plan.Survey{Caller: job.Caller{Self: e.Host.Self}}
	step.Membership = attribute.Members(snapshot, step.Target.Rule, listing.Context(e.Host, everyone))
	return &step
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
