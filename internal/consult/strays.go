package consult

import (
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

const strayText = "%s has left %s, which no longer matches, so no cancel of its row finds it; " +
	"to stop it: quench cancel --pid %d"

// Found implements plan.Follower. It notes the members of each held job that are alive, and are no longer in any job.
func (f *follower) Found(snapshot *job.Snapshot, found []plan.Step) {
	if !snapshot.Complete() {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	placed := map[job.ID]bool{}
	for _, step := range found {
		for _, id := range step.IDs() {
			placed[id] = true
		}
		for _, p := range step.Spared {
			placed[p.ID] = true
		}
	}
	accounted := func(m job.Member) bool { return placed[m.ID] || f.host.Processes.Probe(m.ID) == job.Dead }
	for _, j := range f.jobs {
		j.strays = slices.DeleteFunc(j.strays, accounted)
		if j.Stage != job.Held {
			continue
		}
		for _, m := range j.step.Members {
			isIt := func(stray job.Member) bool { return stray.ID == m.ID }
			if !accounted(m) && !slices.ContainsFunc(j.strays, isIt) && !f.withItsWorker(m, j.step.Members) {
				j.strays = append(j.strays, m)
				f.host.Warn(fmt.Errorf(strayText, j.step.ID, m.Describe(), m.PID))
			}
		}
	}
}

// withItsWorker reports whether a member is a pooled worker, or is still beneath one. That has only moved on.
func (f *follower) withItsWorker(m job.Member, members []job.Member) bool {
	pid := m.PID
	for range members {
		p := f.Machine.Read(pid)
		i := slices.IndexFunc(members, func(other job.Member) bool { return p != nil && other.ID == p.ID })
		if i < 0 {
			return false
		}
		if slices.Contains(members[i].Evidence, job.ByClaim) {
			return true
		}
		pid = p.PPID
	}
	return false
}

// strayGaps keep the stop of a job from ending in gone while its strays live.
func (j *followed) strayGaps() (gaps []job.Gap) {
	for _, m := range j.strays {
		text := fmt.Sprintf(strayText, j.step.ID, m.Describe(), m.PID)
		gaps = append(gaps, job.Gap{Kind: job.Unproven, Process: m.Process, Text: text})
	}
	return gaps
}
