package judge

import (
	"fmt"

	"github.com/quench-run/quench/internal/job"
)

// RunFacts is what was found out about a quench run.
type RunFacts struct {
	// Record is nil if none was found.
	Record *job.Run
	// Supervisor is Dead only on a fresh look at that very process. A scan that missed it is no proof.
	Supervisor job.Liveness
	// Guard is whether its guard is alive.
	Guard bool
	Here  job.Place
}

// Elsewhere reports whether the run's PIDs cannot be seen from here.
func Elsewhere(run job.Run, here job.Place) bool {
	return run.Host != here.Host || run.Boot == here.Boot && run.PIDNamespace != here.PIDNamespace
}

// Run judges a quench run, and says why.
func Run(f RunFacts) (job.Verdict, string) {
	r := f.Record
	switch {
	case f.Supervisor == job.Alive && r != nil && r.Ending != nil:
		return job.Wanted, fmt.Sprintf("stopping (%s)", r.Ending.Reason)
	case f.Supervisor == job.Alive:
		return job.Wanted, "running"
	case r == nil && f.Guard:
		return job.Unknown, "no record of this run, and only its guard was seen"
	case r == nil:
		return job.Unknown, "no record of this run"
	case r.Closed:
		return job.Ended, ending(*r)
	case r.Host != f.Here.Host:
		return job.Unknown, "began on " + r.Host
	case r.Boot != f.Here.Boot && r.Ending == nil:
		return job.Ended, "the machine has restarted"
	case r.Boot != f.Here.Boot:
		return job.Ended, ending(*r)
	case r.PIDNamespace != f.Here.PIDNamespace:
		return job.Unknown, "began in another PID namespace"
	case f.Supervisor != job.Dead:
		return job.Unknown, "its supervisor could not be read"
	}
	return job.Ended, ending(*r)
}

func ending(run job.Run) string {
	if run.Ending == nil {
		return "its supervisor died"
	}
	return fmt.Sprintf("%s, exit %d", run.Ending.Reason, run.Ending.ExitCode)
}

// ConcludedInside returns, as parts, the runs that an earlier receipt of the job with
// this id has concluded. No later stop finds them again, yet their outcomes still count.
func ConcludedInside(id string, earlier job.Receipt) (parts []job.Receipt) {
	for _, result := range earlier.Jobs {
		if result.ID == id || result.Open {
			continue
		}
		f := Recorded(result.Outcome)
		f.Teardown = result.Teardown
		if result.Outcome != job.Gone {
			const text = "%s, a run inside it, ended as %s; to check it again: quench cancel %[1]s"
			f = f.With(job.Remark.Gap(fmt.Sprintf(text, result.ID, result.Outcome)))
		}
		parts = append(parts, Receipt(result.ID, f))
	}
	return parts
}

// RunsOn is the gap of a cancel that has not reached the machine on which a run began.
func RunsOn(id job.RunID, host string) job.Gap {
	const text = "%s runs on %s; cancel it there: ssh %[2]s quench cancel %[1]s"
	return job.RunsElsewhere.Gap(fmt.Sprintf(text, id.Name(), host))
}
