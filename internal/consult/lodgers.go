package consult

import (
	"context"
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// A later job's `tmux new` starts its command in the server that an earlier job has left, with that job's labels.

// lodgers names the GPU holders beneath such a daemon, once their user's last job is ending.
func (o *Owner) lodgers(ctx context.Context, earlier plan.Step, all []plan.Step, ending string) (gaps []job.Gap) {
	var holders []*job.Process
	for _, p := range earlier.Spared {
		if p.Why == job.Shared && !attribute.OpensGPUsIdly(p.Process) && len(o.host.Holds(p.Process)) > 0 {
			holders = append(holders, p.Process)
		}
	}
	if len(holders) == 0 || len(o.Ledger.Load(o.record(earlier)).Daemons) == 0 {
		return nil
	}
	// Without the scheduler's answer the processes have to tell, since this only raises an alarm.
	if last, _ := o.isLastJob(ctx, ending, holders[0], all); !last {
		return nil
	}
	for _, p := range holders {
		const text = "holds a GPU beneath a daemon of %s, and its user has no job left here; " +
			"to stop it: quench cancel --pid %d"
		gaps = append(gaps, job.HolderSpared.About(p, fmt.Sprintf(text, earlier.ID, p.PID)))
	}
	return gaps
}

// isLastJob reports whether a job is of a process's user, and no other of theirs goes on here. An allocation may have
// no process, and an ended job may have leftovers, so the scheduler is asked. err says that it did not answer.
func (o *Owner) isLastJob(ctx context.Context, id string, p *job.Process, all []plan.Step) (last bool, err error) {
	var seen []judge.Presence
	for _, step := range all {
		if step.UID == p.UID {
			presence := judge.Presence{ID: step.Job.Owner.ID, HasMembers: !step.Empty(), Launched: o.stillLaunched(step)}
			seen = append(seen, presence)
		}
	}
	stints, err := o.recentStints(ctx, []*job.Process{p})
	hasThisNode := o.nodeFinder(ctx)
	stints = slices.DeleteFunc(slices.Clone(stints), func(s job.Stint) bool { return !hasThisNode(s.Nodes) })
	return judge.IsLastJob(id, seen, stints), err
}

// stillLaunched reports whether a process that the scheduler has started for a job's user is still at work,
// as it may be while a cancelled job saves.
func (o *Owner) stillLaunched(step plan.Step) bool {
	launched := o.launched(step.Subject)
	isIt := func(m job.Member) bool { return m.UID == step.UID && slices.Contains(launched, m.ID) }
	return slices.ContainsFunc(step.Members, isIt)
}
