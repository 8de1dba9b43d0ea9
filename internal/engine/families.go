package engine

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// inFull is all that it takes to tell a process's job. Any text of a cgroup has that read.
func inFull() job.Interest { return job.Interest{Full: true, Holds: true, CgroupText: []string{""}} }

// withRelatives adds to a snapshot the processes that the drivers name, and the ancestors of all holders.
func (e *Engine) withRelatives(snapshot *job.Snapshot, reading job.Reading) (*job.Snapshot, error) {
	known := map[int]*job.Process{}
	var pids []int
	for _, p := range snapshot.Processes {
		if !e.isHelper(p) {
			known[p.PID] = p
		}
		if len(p.Holds) > 0 {
			pids = append(pids, p.PID)
		}
	}
	for _, d := range reading.Devices {
		for _, client := range d.Clients {
			pids = append(pids, client.PID, client.Holder.PID)
		}
	}
	var failure error
	for asked := map[int]bool{0: true}; len(pids) > 0 && failure == nil; {
		pids = slices.DeleteFunc(pids, func(pid int) bool { return asked[pid] })
		for _, pid := range pids {
			asked[pid] = true
		}
		var found map[int]*job.Process
		found, failure = e.Host.Processes.ReadAll(pids, inFull())
		pids = nil
		for pid, p := range found {
			if !e.isHelper(p) && (known[pid] == nil || known[pid].ID == p.ID) {
				known[pid] = p
				pids = append(pids, p.PPID)
			}
		}
	}
	return job.NewSnapshot(slices.Collect(maps.Values(known))), failure
}

// addFamilies makes jobs of the holders that have none. Where an owner's job has an orphan in it, that is only noted.
func (e *Engine) addFamilies(ctx context.Context, v *view, kin attribute.Kin, holders []job.Holder) {
	jobs := v.jobsByPID()
	var ownerless, owned []job.Holder
	for _, h := range holders {
		if jobs[h.PID] == nil {
			ownerless = append(ownerless, h)
		} else if jobs[h.PID].Verdict != job.Ended {
			owned = append(owned, h)
		}
	}
	families := kin.Families(ownerless)
	for _, f := range kin.Families(owned) {
		switch step := jobs[f.Roots[0].PID]; {
		case f.Orphan == "" || step == nil:
		case step.Houses:
			families = append(families, f)
		default:
			v.strays = append(v.strays, stray{f, step})
		}
	}
	snapshot := e.withDescendants(ctx, v, kin.Snapshot, families)
	for _, f := range families {
		step := e.familyStep(f, v.began, snapshot)
		// A stop that is in a hurry takes no reading of its own.
		step.Target.Claim = judge.Listed(step.Members, f.Keeps, v.reading())
		v.addKept(&step.Job, f.Keeps)
		v.steps = append(v.steps, step)
	}
}

// stray is an orphan inside a job that its owner has not ended.
type stray struct {
	attribute.Family
	within *plan.Step
}

// withDescendants adds the rest of each launcher's tree, group and session, which a scan for holders has not followed.
func (e *Engine) withDescendants(
	ctx context.Context, v *view, snapshot *job.Snapshot, families []attribute.Family,
) *job.Snapshot {
	want := job.Interest{Full: true, Holds: true}
	for _, f := range families {
		root := f.Roots[0]
		its := attribute.ForPID(root, v.began).Interest()
		if !root.Opaque && (!v.snapshot.Has(root.ID) || len(its.Leaders) > 0) {
			want.PIDs = append(want.PIDs, its.PIDs...)
			want.Leaders = append(want.Leaders, its.Leaders...)
		}
	}
	if len(want.PIDs) == 0 {
		return snapshot
	}
	rest, err := e.Host.Processes.Scan(ctx, want)
	if err != nil {
		return snapshot // A stop looks for itself.
	}
	isKnown := func(p *job.Process) bool { return snapshot.Get(p.PID) != nil }
	return job.NewSnapshot(slices.Concat(snapshot.Processes, slices.DeleteFunc(rest.Processes, isKnown)))
}

// familyStep returns the job of a family, whose roots were alive at now.
func (e *Engine) familyStep(f attribute.Family, now uint64, snapshot *job.Snapshot) *plan.Step {
	step := e.ownerless(f.Roots[0], now, snapshot)
	step.Name = f.Name
	if f.Starter != "" {
		step.Doubts = []job.Gap{job.Remark.Gap(step.Label() + ": " + f.Starter)}
	}
	for _, l := range e.launchers() {
		if f.Orphan == "" && f.Roots[0].Env.Get(l.Variable) != "" {
			const text = "%s is a part of a %s job, which is not cancelled, and may be recorded as a success"
			step.Doubts = append(step.Doubts, job.Remark.Gap(fmt.Sprintf(text, step.Label(), l.Kind)))
		}
	}
	if f.Orphan == "" {
		return step
	}
	// A job that an orphan has left in its group or session is not the orphan's.
	var roots attribute.RootsRule
	for _, p := range f.Roots {
		roots = append(roots, p.ID)
	}
	step.Orphan = true
	step.Why = f.Orphan
	step.Target.Rule = attribute.Except(roots, f.SentOff)
	step.Heirs = f.Heirs
	step.Membership = attribute.Members(snapshot.Beneath(f.Roots), step.Target.Rule, e.listing())
	return step
}
