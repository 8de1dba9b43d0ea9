package attribute

import (
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// A pooled worker claims one row after another, and may outlive the cancel of any.

// Departure is how a process has left a job.
type Departure struct {
	// Worker is the process itself, or the one that keeps it.
	Worker job.ID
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
	return departed || isKnown && f.Claimed.After(known.Claimed) || released && !reached
}

// UnderClaim reports whether a process with this start may have been started for the row that a worker had claimed.
func UnderClaim(claimed, started time.Time) bool {
	const rounding = 5 * job.Tick
	return started.After(claimed.Add(-rounding))
}

// KeptByWorkers returns what leaves the job with the workers that have moved on: the helpers that they had before
// their claims, and what those have started. That may be a model server's engine, or a fork server's trainer.
func (c Context) KeptByWorkers(
	snapshot *job.Snapshot, rule Rule, started func(job.ID) time.Time,
) map[job.ID]Departure {
	kept := map[job.ID]Departure{}
	for id, worker := range c.Known {
		if worker.Claimed.IsZero() || !snapshot.Has(id) {
			continue
		}
		p := snapshot.Get(id.PID)
		now := rule.Test(p)
		if !c.MovedOn(p, now) {
			continue
		}
		ofOldTask := func(other *job.Process) bool {
			ofNextTask := now.Claimed.After(worker.Claimed) && started(other.ID).After(now.Claimed.Add(-job.Tick))
			return UnderClaim(worker.Claimed, started(other.ID)) && !ofNextTask
		}
		isYounger := func(child *job.Process) bool { return UnderClaim(worker.Claimed, started(child.ID)) }
		helpers := slices.DeleteFunc(slices.Clone(snapshot.Children(p)), isYounger)
		for _, other := range snapshot.Beneath(helpers).Processes {
			if _, departed := c.Departed[other.ID]; !departed {
				kept[other.ID] = Departure{Worker: id, Doubtful: ofOldTask(other)}
			}
		}
	}
	return kept
}
