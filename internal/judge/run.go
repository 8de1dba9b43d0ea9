// Package judge turns what is known about a job into a verdict. Only a positive
// sign ends a job: whatever is missing or fails is unknown.
package judge

import (
	"fmt"

	"github.com/quench-run/quench/internal/job"
)

// RunFacts is what was found out about a quench run.
type RunFacts struct {
	// Record is nil if none was found.
	Record            *job.Run
	Supervisor, Guard bool // whether each is alive
	Here              job.Place
}

// Elsewhere reports whether the run's PIDs cannot be seen from here.
func Elsewhere(run job.Run, here job.Place) bool {
	return run.Host != here.Host || run.Boot == here.Boot && run.PIDNamespace != here.PIDNamespace
}

// Run judges a quench run, and says why.
func Run(f RunFacts) (job.Verdict, string) {
	r := f.Record
	switch {
	case f.Supervisor && r != nil && r.Ending != nil:
		return job.Wanted, fmt.Sprintf("stopping (%s)", r.Ending.Reason)
	case f.Supervisor:
		return job.Wanted, "running"
	case r != nil && r.Ending != nil && (r.Closed || !Elsewhere(*r, f.Here)):
		return job.Ended, fmt.Sprintf("%s, exit %d", r.Ending.Reason, r.Ending.ExitCode)
	case f.Guard:
		return job.Ended, "its supervisor died"
	case r == nil:
		return job.Unknown, "no record of this run"
	case r.Host != f.Here.Host:
		return job.Unknown, "began on " + r.Host
	case r.Boot != f.Here.Boot:
		return job.Ended, "the machine has restarted"
	case r.PIDNamespace != f.Here.PIDNamespace:
		return job.Unknown, "began in another PID namespace"
	}
	return job.Ended, "its supervisor died"
}
