package attribute

import (
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// A pooled worker claims one row after another, and may outlive the cancel of any.

// Departure is how a process has left a job.
type Departure struct {
	// Doubtful means that it may be the job's all the same.
	Doubtful bool
}

const ofAHelper = "was started under the claim, but by a helper of a worker that has moved on, which may still need it"

// MovedOn reports whether a pooled worker has left the job: by another claim since it was last a member,
// or by releasing its claim before any stop had reached it.
func (c Context) MovedOn(p *job.Process, f Finding) bool {
	known, isKnown := c.Known[p.ID]
	released := f.Standing != Claimed && slices.Contains(known.Evidence, job.ByClaim)
	reached := c.Begun || p.Tag.Adopted() && !p.Tag.OfMovedOn()
	_, departed := c.Departed[p.ID]
	return departed || isKnown && f.nextClaim(known).After(known.Claimed) || released && !reached
}

// nextClaim returns the claim by which a member may have left its job. That of another
// table's row counts only for a worker, since any child of a job may make those for its own ends.
func (f Finding) nextClaim(known job.Member) job.Tenure {
	if known.Claimed.IsZero() || f.Elsewhere.IsZero() {
		return f.Claimed
	}
	return f.Elsewhere
}

// Helpers returns the children that a worker had before a claim, with all that is beneath those.
func Helpers(snapshot *job.Snapshot, worker job.ID, claimed job.Tenure) []*job.Process {
	underClaim := func(child *job.Process) bool { return claimed.Covers(child.ID) }
	older := slices.DeleteFunc(slices.Clone(snapshot.Children(snapshot.Get(worker.PID))), underClaim)
	return snapshot.Beneath(older).Processes
}

// KeptByWorkers returns the helpers that leave the job with the workers that have moved on. What
// one has started under the claim may be a model server's engine, or a fork server's trainer.
func (c Context) KeptByWorkers(snapshot *job.Snapshot, rule Rule) map[job.ID]Departure {
	kept := map[job.ID]Departure{}
	for id, worker := range c.Known {
		if worker.Claimed.IsZero() || !snapshot.Has(id) {
			continue
		}
		now := rule.Test(snapshot.Get(id.PID))
		if !c.MovedOn(snapshot.Get(id.PID), now) {
			continue
		}
		next := now.nextClaim(worker)
		for _, p := range Helpers(snapshot, id, worker.Claimed) {
			ofNextTask := next.After(worker.Claimed) && p.Start >= next.Latest
			if _, departed := c.Departed[p.ID]; !departed {
				kept[p.ID] = Departure{Doubtful: worker.Claimed.Covers(p.ID) && !ofNextTask}
			}
		}
	}
	return kept
}
