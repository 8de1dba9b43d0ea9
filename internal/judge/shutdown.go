package judge

import (
	"time"

	"github.com/quench-run/quench/internal/job"
)

// Sequel is what a cancel does about a job that its scheduler has been told of.
type Sequel int

// The sequels.
const (
	KeepWaiting Sequel = iota
	// StopTheRest is for a job that has shut down, and KillNow for one that has used up its time.
	StopTheRest
	KillNow
	LeaveRunning
)

// Shutdown is a cancel's wait for a job that its scheduler lets shut down by itself.
type Shutdown struct {
	Began    time.Time
	Policy   job.Policy
	Override job.Override
}

// Next says what follows from the scheduler's latest answer. until is the end of a wait.
func (s Shutdown) Next(a job.Answer, now time.Time) (next Sequel, until time.Time) {
	afterwards := KillNow
	switch {
	case a.Finishing || a.Verdict == job.Wanted: // The node of a DAG is removed a moment after that.
		until = s.Began.Add(s.Policy.Timeout)
		afterwards = LeaveRunning
	case a.ShutdownBy.IsZero() && !a.Failed:
		return StopTheRest, until
	case s.Override.Grace != nil: // The scheduler has sent the first signal.
		until = s.Began.Add(*s.Override.Grace)
	case a.Failed:
		until = s.Began.Add(s.Policy.Timeout)
		afterwards = LeaveRunning
	default:
		until = a.ShutdownBy
	}
	if now.Before(until) {
		return KeepWaiting, until
	}
	return afterwards, until
}
