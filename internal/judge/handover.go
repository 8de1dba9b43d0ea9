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
	Lives     func(job.ID) bool
	Started   func(job.ID) time.Time
}

// Handover returns what holds of those stops for a job whose latest attempt began then. The time is
// zero if the job has not run since it was queued, or if nobody knows.
func (s PastStops) Handover(began time.Time) job.Handover {
	own, other := s.Own, s.Other.Services(s.Lives)
	// Once the daemons have gone, a process that starts with the job's labels cannot have them from those.
	if !slices.ContainsFunc(own.Daemons, s.Lives) {
		own.SparedAt = 0
	}
	// An attempt that has run since has started processes of its own.
	if !s.OfEarlier && !began.IsZero() {
		other.SparedAt = 0
		if began.After(s.Started(job.ID{Start: own.SparedAt})) {
			own.SparedAt = 0
		}
	}
	return own.With(other)
}
