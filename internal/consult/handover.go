package consult

import (
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// A scheduler's job has two records: its own, and that of its earlier attempts.
// A service that the stop of either has spared may go on working through the other's.

// handover returns what the earlier stops of a job have spared.
func (o *Owner) handover(step plan.Step, r job.StopRecord) job.Handover {
	past := judge.PastStops{
		Own:       r.Handover,
		OfEarlier: strings.HasSuffix(step.ID, earlierSuffix),
		Lives:     o.host.MayLive,
		Started:   o.Machine.Started,
	}
	if o.traits.Scheduler {
		if step.Subject.Nameless && len(r.Daemons) == 0 {
			past.Own = o.Ledger.SparedAmong(r.Authority, step.Subject.Processes)
		}
		past.Other = o.Ledger.Load(otherAttempts(r)).Handover
	}
	past.Attempts, past.Reached = o.attempts(step, past.OfEarlier)
	if step.Order.Declared { // The job has been running until now.
		return past.Handover(time.Now())
	}
	return past.Handover(step.Answer.Began)
}

// attempts returns what a step's labels say of its attempts, as in judge.PastStops.
func (o *Owner) attempts(step plan.Step, ofEarlier bool) (attempts map[job.ID]int, reached int) {
	retrier, counts := o.authority.(job.Retrier)
	if !counts {
		return nil, 0
	}
	attempts = map[job.ID]int{}
	for _, p := range step.Subject.Processes {
		number, known := retrier.Attempt(p)
		isRunning := step.Answer.Earlier != nil && !step.Answer.Earlier(p)
		if !known || isRunning && ofEarlier {
			continue
		}
		reached = max(reached, number+1)
		if !isRunning {
			attempts[p.ID] = number
		}
	}
	return attempts, reached
}

// withoutHandedOn takes from a step what its job's spared daemons may have started for others, and names the holders.
func (o *Owner) withoutHandedOn(step plan.Step) plan.Step {
	taken, later := o.narrowed(step, judge.Leftover{Record: o.Ledger.Load(o.record(step))})
	taken.Doubts = slices.Concat(taken.Doubts, holdersAmong(later))
	return taken
}

// noteClientsWork records what runs beneath an ended job's spared daemons, so that it stays spared once they have gone.
func (o *Owner) noteClientsWork(step plan.Step, r job.StopRecord) {
	past, processes := o.handover(step, r), step.Processes()
	for _, p := range step.Spared {
		processes = append(processes, p.Process)
	}
	found := job.Handover{Sheltered: attribute.BeneathDaemons(processes, past)}
	switch {
	case len(found.Sheltered) == 0:
	case step.Subject.Nameless: // Nothing will lead to the earlier record once the daemons have gone.
		o.Ledger.NoteSheltered(o.record(step), past.With(found))
	default:
		o.Ledger.NoteSheltered(o.record(step), found)
	}
}

// forget drops the record of a job that is wanted again. What its stop has spared is now an earlier attempt's.
func (o *Owner) forget(step plan.Step) {
	r := o.record(step)
	if o.traits.Scheduler {
		o.Ledger.NoteSpared(otherAttempts(r), o.Ledger.Load(r).Services(o.host.MayLive))
	}
	o.Ledger.Forget(r)
}

// otherAttempts returns a blank record for the earlier attempts of a scheduler's job, or for the job of those.
func otherAttempts(r job.StopRecord) job.StopRecord {
	id, scope, _ := strings.Cut(r.Job, " ")
	id, isEarlier := strings.CutSuffix(id, earlierSuffix)
	if !isEarlier {
		id += earlierSuffix
	}
	return job.StopRecord{Authority: r.Authority, Job: id + " " + scope, ID: r.ID, UID: r.UID, Boot: r.Boot}
}
