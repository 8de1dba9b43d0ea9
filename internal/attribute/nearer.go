package attribute

import (
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// A run records where it began. For any other job, its oldest process with the
// label or a claim stands in for that record, for as long as it is known.

// oldestLabelled returns that process, or nil.
func (w *walk) oldestLabelled() (oldest *job.Process) {
	if !w.byVariable() {
		return nil
	}
	consider := func(p *job.Process, evidence []job.Evidence) {
		// A new title may have wiped a claimant's variables, which then do not say where it began.
		claims := slices.Contains(evidence, job.ByClaim) && !Retitled(p)
		labelled := (claims || slices.Contains(evidence, job.ByMarker)) && w.Users.Take(p)
		if labelled && (oldest == nil || p.Start < oldest.Start || p.Start == oldest.Start && p.PID < oldest.PID) {
			oldest = p
		}
	}
	for _, p := range w.snapshot.Processes {
		consider(p, w.rule.Test(p).Evidence)
	}
	for _, m := range w.Known {
		consider(m.Process, m.Evidence)
	}
	return oldest
}

func (w *walk) byVariable() bool {
	_, byOwner := w.rule.(OwnerRule)
	_, byEnv := w.rule.(EnvRule)
	return byOwner || byEnv
}

// nearerOwner returns why p may have its label from something that the job has
// merely started or submitted, or "".
func (w *walk) nearerOwner(p *job.Process, f Finding) string {
	if w.oldest == nil || w.oldest.ID == p.ID || !onlyLabels(f.Evidence) || w.IncludeShared {
		return ""
	}
	servers := job.WindowOf(p.Env)
	closed := slices.ContainsFunc(servers, func(pid int) bool { return slices.Contains(w.snapshot.DeadServers, pid) })
	if closed && !slices.Equal(servers, job.WindowOf(w.oldest.Env)) {
		return ClosedWindow
	}
	rule, _ := w.rule.(OwnerRule)
	for _, l := range rule.Launchers {
		if id := p.Env.Get(l.Variable); id != "" && id != w.oldest.Env.Get(l.Variable) {
			return submittedJob
		}
	}
	return ""
}
