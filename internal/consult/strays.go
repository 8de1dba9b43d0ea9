package consult

import (
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

const strayText = "%s has left %s, which no longer matches, so no cancel of its row finds it; " +
	"to stop it: quench cancel --pid %d"

// noteStrays finds the members of each held job that are alive, and are no longer in any job. A pooled
// worker that lives has only moved on. The caller holds the lock.
func (f *follower) noteStrays(found []plan.Step) {
	placed := map[job.ID]bool{}
	for _, step := range found {
		for _, id := range step.IDs() {
			placed[id] = true
		}
		for _, p := range step.Spared {
			placed[p.ID] = true
		}
	}
	claimed := func(m job.Member) bool { return slices.Contains(m.Evidence, job.ByClaim) }
	accounted := func(m job.Member) bool { return placed[m.ID] || f.host.Processes.Probe(m.ID) == job.Dead }
	for _, j := range f.jobs {
		if j.Stage != job.Held || slices.ContainsFunc(j.step.Members, claimed) {
			continue
		}
		for _, m := range j.step.Members {
			isIt := func(stray job.Member) bool { return stray.ID == m.ID }
			if !accounted(m) && !slices.ContainsFunc(j.strays, isIt) {
				j.strays = append(j.strays, m)
				f.host.Warn(fmt.Errorf(strayText, j.step.ID, m.Describe(), m.PID))
			}
		}
		j.strays = slices.DeleteFunc(j.strays, accounted)
	}
}

// strayGaps keep the stop of a job from ending in gone while its strays live.
func (j *followed) strayGaps() (gaps []job.Gap) {
	for _, m := range j.strays {
		text := fmt.Sprintf(strayText, j.step.ID, m.Describe(), m.PID)
		gaps = append(gaps, job.Gap{Kind: job.Unproven, Process: m.Process, Text: text})
	}
	return gaps
}
