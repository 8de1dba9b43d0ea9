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

const strayText = "%s has left %s, " + judge.NoLongerMatches + "; to stop it: quench cancel --pid %d"

// Found implements plan.Follower. It notes the members of each held job that are alive, and are no longer in any job.
func (f *follower) Found(snapshot *job.Snapshot, found []plan.Step) {
	if !snapshot.Complete() {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	placed, rows := map[job.ID]bool{}, map[job.ID]string{}
	for _, step := range found {
		row := f.idOf(step)
		for _, id := range step.IDs() {
			placed[id] = true
			rows[id] = row
		}
		for _, p := range step.Spared {
			placed[p.ID] = true
		}
	}
	dead := func(m job.Member) bool { return f.host.IsDead(m.ID) }
	accounted := func(m job.Member) bool { return placed[m.ID] || dead(m) }
	for _, j := range f.jobs {
		j.strays = slices.DeleteFunc(j.strays, accounted)
		settled := func(m job.Member) bool { return rows[m.ID] == j.ID || dead(m) }
		j.lingering = slices.DeleteFunc(j.lingering, settled)
		if j.Stage != job.Held {
			continue
		}
		for _, m := range j.step.Members {
			isIt := func(other job.Member) bool { return other.ID == m.ID }
			if settled(m) || slices.ContainsFunc(slices.Concat(j.strays, j.lingering), isIt) {
				continue
			}
			switch worker, pooled := f.workerOf(m, j.step.Members); {
			case pooled && f.trainsFor(worker, m):
				j.lingering = append(j.lingering, m)
			case !pooled && !placed[m.ID]:
				j.strays = append(j.strays, m)
			}
		}
	}
}

// workerOf returns the pooled worker that a member is, or is still beneath. That has only moved on.
func (f *follower) workerOf(m job.Member, members []job.Member) (worker job.Member, pooled bool) {
	pid := m.PID
	for range members {
		p := f.Machine.Read(pid)
		i := slices.IndexFunc(members, func(other job.Member) bool { return p != nil && other.ID == p.ID })
		if i < 0 {
			break
		}
		if slices.Contains(members[i].Evidence, job.ByClaim) {
			return members[i], true
		}
		pid = p.PPID
	}
	return job.Member{}, false
}

// trainsFor reports whether a member holds a GPU, and has started under its worker's claim.
func (f *follower) trainsFor(worker, m job.Member) bool {
	return m.ID != worker.ID && worker.Claimed.Covers(m.ID) && len(f.host.Holds(m.Process)) > 0
}

// judgeLingering asks why a worker has left a row. If that is cancelled, failed or queued again,
// what lingers keeps the job on the board. Once the task has succeeded, what the worker keeps is for the next.
func (f *follower) judgeLingering(ctx context.Context) {
	f.mu.Lock()
	var due []*followed
	var subjects []job.Subject
	for _, j := range f.jobs {
		if len(j.lingering) > 0 && !j.blamed {
			due = append(due, j)
			subjects = append(subjects, job.Subject{Key: j.step.Subject.Key})
		}
	}
	f.mu.Unlock()
	answers := f.asker.Ask(ctx, subjects)
	f.mu.Lock()
	defer f.mu.Unlock()
	for i, j := range due {
		switch answer := answers[i]; {
		case answer.Failed: // It is asked about again.
		case answer.Verdict == job.Ended && !answer.Finished, answer.Unsuccessful, answer.Waiting:
			j.blamed = true
		case answer.Verdict == job.Wanted && !answer.Finished: // How the task has ended is still to be written.
		default:
			j.lingering = nil
		}
	}
}

// suspects are the strays, and what lingers once that is blamed on the job.
func (j *followed) suspects() []job.Member {
	if j.blamed {
		return slices.Concat(j.strays, j.lingering)
	}
	return j.strays
}

// keepSurvivors makes strays of what has outlived the stop of a job that is wanted again.
func (j *followed) keepSurvivors() {
	for _, s := range j.Receipt.Survivors {
		p := &job.Process{ID: job.ID{PID: s.PID, Start: s.Start}, Args: []string{s.Command}}
		if !slices.ContainsFunc(j.strays, func(m job.Member) bool { return m.ID == p.ID }) {
			j.strays = append(j.strays, job.Member{Process: p})
		}
	}
}

// recallStrays gives a job that is new to this watch the strays that the ledger has.
func (f *follower) recallStrays(j *followed) {
	j.noted = f.Ledger.Load(f.record(j.step)).Suspects
	for _, id := range j.noted {
		p, _ := f.host.Read(id.PID) // Without it, the process is known by its number.
		if p == nil || p.ID != id {
			p = &job.Process{ID: id}
		}
		// It may be beneath a worker that is another row's by now, so only this row can account for it.
		j.lingering = append(j.lingering, job.Member{Process: p})
		j.blamed = true
	}
}

// followStrays adds the GPU holders that strays have started since, unless those are in a job.
func (f *follower) followStrays(ctx context.Context, found []plan.Step) {
	var pids []int
	f.mu.Lock()
	for _, j := range f.jobs {
		for _, m := range j.suspects() {
			pids = append(pids, m.PID)
		}
	}
	f.mu.Unlock()
	if len(pids) == 0 {
		return
	}
	snapshot, err := f.host.Processes.Scan(ctx, job.Interest{PIDs: pids, Full: true, Holds: true})
	if err != nil {
		return // The next pass looks again.
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, j := range f.jobs {
		var tops []*job.Process
		for _, m := range j.suspects() {
			if snapshot.Has(m.ID) {
				tops = append(tops, snapshot.Get(m.PID))
			}
		}
		for _, p := range snapshot.Beneath(tops).Processes {
			listed := slices.ContainsFunc(j.suspects(), func(m job.Member) bool { return m.ID == p.ID })
			placed := slices.ContainsFunc(found, func(step plan.Step) bool { return slices.Contains(step.IDs(), p.ID) })
			if attribute.MayUseGPU(p) && !listed && !placed {
				j.strays = append(j.strays, job.Member{Process: p})
			}
		}
	}
}

// noteStrays warns of the new strays, and tells the ledger, so that any stop of their jobs knows of them.
func (f *follower) noteStrays() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, j := range f.jobs {
		var ids []job.ID
		var warnings []error
		for _, m := range j.suspects() {
			if !slices.Contains(j.noted, m.ID) && !f.isExiting(m) {
				ids = append(ids, m.ID)
				warnings = append(warnings, fmt.Errorf(strayText, j.step.ID, m.Describe(), m.PID))
			}
		}
		if len(ids) == 0 || !f.dryRun && !f.Ledger.NoteSuspects(f.record(j.step), ids) {
			continue
		}
		j.noted = append(j.noted, ids...)
		for _, warning := range warnings {
			f.host.Warn(warning)
		}
	}
}

// isExiting reports whether a member has lost its id only because the kernel has taken its memory away.
func (f *follower) isExiting(m job.Member) bool {
	p, _ := f.host.Read(m.PID) // It is looked at again in the next pass.
	return p == nil || p.Dying || len(p.Args) == 0
}

// strayGaps keep the stop of a job from ending in gone while its strays live.
func (j *followed) strayGaps() (gaps []job.Gap) {
	for _, m := range slices.Concat(j.strays, j.lingering) {
		text := fmt.Sprintf(strayText, j.step.ID, m.Describe(), m.PID)
		gaps = append(gaps, job.Gap{Kind: job.Unproven, Process: m.Process, Text: text})
	}
	return gaps
}
