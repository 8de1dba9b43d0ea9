package consult

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

// A later job's `tmux new` starts its command in the server that an earlier job has left, with that job's labels.

// lodgers names the GPU holders beneath such a daemon, once their user's last job is ending.
func (o *Owner) lodgers(ctx context.Context, earlier plan.Step, all []plan.Step, ending string) (gaps []job.Gap) {
	var holders []*job.Process
	for _, p := range earlier.Spared {
		if p.Why == job.Shared && !attribute.ServesGPU(p.Process) && len(o.host.Holds(p.Process)) > 0 {
			holders = append(holders, p.Process)
		}
	}
	if len(holders) == 0 || len(o.Ledger.Load(o.record(earlier)).Daemons) == 0 {
		return nil
	}
	live := o.liveJobs(ctx, holders[0], all)
	another := func(id string) bool { return !partOf(id, ending) }
	if len(live) == 0 || slices.ContainsFunc(live, another) {
		return nil
	}
	for _, p := range holders {
		const text = "holds a GPU beneath a daemon of %s, and its user has no job left here; " +
			"to stop it: quench cancel --pid %d"
		gaps = append(gaps, job.HolderSpared.About(p, fmt.Sprintf(text, earlier.ID, p.PID)))
	}
	return gaps
}

// liveJobs returns the ids of the jobs that a process's user has here. An allocation may have no process.
func (o *Owner) liveJobs(ctx context.Context, p *job.Process, all []plan.Step) (ids []string) {
	for _, step := range all {
		if step.UID == p.UID && !step.Empty() {
			ids = append(ids, step.Job.Owner.ID)
		}
	}
	stints, _ := o.recentStints(ctx, []*job.Process{p}) // Without an answer, the processes have to tell.
	for _, s := range stints {
		if s.To.IsZero() && o.includesThisNode(s.Nodes) {
			ids = append(ids, s.ID)
		}
	}
	return ids
}

// partOf reports whether an id is that of a job, or of one of its parts.
func partOf(id, whole string) bool { return id == whole || strings.HasPrefix(id, whole+".") }
