package judge

import (
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// PastStops is what the earlier stops of a job have spared.
type PastStops struct {
	// Own is from the record of what is to be stopped now, and Other from that of the job's other attempts.
	Own, Other job.Handover
	// OfEarlier means that it is an earlier attempt that is to be stopped.
	OfEarlier bool
	// Attempts says, of each process that is to be stopped or spared, which attempt's labels it has.
	Attempts map[job.ID]int
	// Reached is as in job.Handover, for the stop that is about to begin.
	Reached int
	Lives   func(job.ID) bool
	Started func(job.ID) time.Time
}

// Handover returns what holds of those stops for a job whose latest attempt began then. The time is
// zero if the job has not run since it was queued, or if nobody knows.
func (s PastStops) Handover(began time.Time) job.Handover {
	own, other := s.Own, s.Other.Services(s.Lives)
	// Once the daemons have gone, a process that starts with the job's labels cannot have them from those.
	if !slices.ContainsFunc(own.Daemons, s.Lives) {
		own.SparedAt = 0
	}
	own.Sheltered = job.Union(own.Sheltered, s.fromServices(own.With(other)))
	// An attempt that has run since has started processes of its own.
	if !s.OfEarlier && !began.IsZero() {
		other.SparedAt = 0
		if began.After(s.Started(job.ID{Start: own.SparedAt})) {
			own.SparedAt = 0
		}
	}
	h := own.With(other)
	if s.hasNewerAttempt(h) {
		h.SparedAt = 0
	}
	h.Reached = max(h.Reached, s.Reached)
	return h
}

// fromServices returns what has started since a service was spared, with the labels
// of that service's attempt. It is the service's even if the job has run again.
func (s PastStops) fromServices(h job.Handover) (work []job.ID) {
	services := h.Services(s.Lives)
	for id, attempt := range s.Attempts {
		isOfIt := func(service job.ID) bool {
			its, known := s.Attempts[service]
			return known && its == attempt
		}
		if services.SparedAt != 0 && id.Start > services.SparedAt && slices.ContainsFunc(services.Daemons, isOfIt) {
			work = append(work, id)
		}
	}
	slices.SortFunc(work, func(a, b job.ID) int { return a.PID - b.PID })
	return work
}

// hasNewerAttempt reports whether a process that has started since has labels which no spared daemon could give it.
func (s PastStops) hasNewerAttempt(h job.Handover) bool {
	for id, attempt := range s.Attempts {
		if h.Reached > 0 && attempt >= h.Reached && id.Start > h.SparedAt {
			return true
		}
	}
	return false
}
