package attribute

import (
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// A pooled worker claims one row after another, and may outlive the cancel of any.

// MovedOn reports whether a pooled worker has left the job: by another claim since it was last a member,
// or by releasing its claim before any stop had reached it.
func (c Context) MovedOn(p *job.Process, f Finding) bool {
	known, isKnown := c.Known[p.ID]
	released := f.Standing != Claimed && slices.Contains(known.Evidence, job.ByClaim)
	reached := c.Begun || p.Tag.Adopted() && !p.Tag.OfMovedOn()
	return c.Departed[p.ID] || isKnown && f.Claimed.After(known.Claimed) || released && !reached
}

// UnderClaim reports whether a process with this start may have been started for the row that a worker had claimed.
func UnderClaim(claimed, started time.Time) bool {
	const rounding = 5 * job.Tick
	return started.After(claimed.Add(-rounding))
}

// KeptByWorkers returns what the workers that have moved on had started before their claims, such as a model server.
func (c Context) KeptByWorkers(snapshot *job.Snapshot, rule Rule, started func(job.ID) time.Time) []*job.Process {
	var kept []*job.Process
	for id, worker := range c.Known {
		p := snapshot.Get(id.PID)
		if worker.Claimed.IsZero() || !snapshot.Has(id) || !c.MovedOn(p, rule.Test(p)) {
			continue
		}
		for _, descendant := range snapshot.Beneath(snapshot.Children(p)).Processes {
			if !UnderClaim(worker.Claimed, started(descendant.ID)) {
				kept = append(kept, descendant)
			}
		}
	}
	return kept
}
