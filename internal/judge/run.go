package judge

import (
	"fmt"
	"slices"
	"time"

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
	// Disowned means that there is a record, which anyone may have written.
	Disowned bool
	Here     job.Place
}

// Run judges a quench run, and says why.
func Run(f RunFacts) (job.Verdict, string) {
	r := f.Record
	switch {
	case r != nil && r.Closed: // Its supervisor may still be exiting, or passing output to a slow reader.
		return job.Ended, ending(*r)
	case f.Supervisor == job.Alive && r != nil && r.State() == job.Resting:
		return job.Wanted, fmt.Sprintf("waiting to restart (%s)", ending(*r))
	case f.Supervisor == job.Alive && r != nil && r.Ending != nil:
		return job.Wanted, fmt.Sprintf("stopping (%s)", r.Ending.Reason)
	case f.Supervisor == job.Alive && r != nil && r.Waiting != "":
		return job.Wanted, "waiting for " + r.Waiting
	case f.Supervisor == job.Alive:
		return job.Wanted, "running"
	case r == nil && f.Disowned:
		return job.Unknown, "its record has an unexpected owner"
	case r == nil && f.Guard:
		return job.Unknown, "no record of this run, and only its guard was seen"
	case r == nil:
		return job.Unknown, "no record of this run"
	case Elsewhere(*r, f.Here):
		return job.Unknown, Whereabouts(*r, f.Here)
	case r.Deserted && r.Ending != nil:
		return job.Ended, ending(*r)
	case r.Deserted && r.Boot != f.Here.Boot:
		return job.Ended, "the machine has restarted"
	case r.Deserted:
		return job.Ended, "its container has restarted"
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

// doubtLife is for how long after its end a run is set against what is found on its GPUs and
// nodes by a cancel that does not name it. Later, other jobs have had those, and would be blamed on it.
const doubtLife = time.Hour

// Recent reports whether a run is open, or has ended within doubtLife.
func Recent(run job.Run, now time.Time) bool {
	return !run.Closed || now.Sub(run.Concluded) < doubtLife
}

// InDoubt reports whether a run has been concluded here without its GPU memory or its other nodes being verified.
func InDoubt(run job.Run, here job.Place) bool {
	if !run.Closed || run.Place != here || run.Receipt == nil {
		return false
	}
	inner := func(r job.Result) bool { return r.ID != string(run.ID) && r.Outcome != job.Gone }
	doubted := run.GPU != nil || slices.ContainsFunc(run.Receipt.Jobs, inner)
	return run.Ranks != nil || run.Receipt.Outcome == job.GPUHeld || run.Receipt.Outcome == job.Unverified && doubted
}

// ExitCode is that of a run which has been concluded.
func ExitCode(run job.Run) int {
	r := run.Receipt
	leftSomething := !run.Closed || r.Outcome == job.Survivors || r.Outcome == job.GPUHeld || len(r.Errors) > 0
	mayHaveRanks := run.Ranks != nil && run.Ranks.Suspected
	if run.Ending.ExitCode == 0 && (leftSomething || mayHaveRanks) {
		return job.ExitFailed
	}
	return run.Ending.ExitCode
}

// EndsRun reports whether a run is over whose main process is dying, and is held for this reason.
// A debugger or a thaw lets it go on, and a disk may be taking its core dump, which a KILL would cut short.
func EndsRun(d job.Diagnosis) bool {
	return (d.Cause == job.CauseUninterruptible || d.Cause == job.CauseKernelSpin) && !d.In(job.CulpritDisk)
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

// OfUser returns a receipt that speaks for one user's runs alone, whatever their keeper has written in it.
func OfUser(r job.Receipt, user string) job.Receipt {
	r.Jobs = slices.Clone(r.Jobs)
	for i := range r.Jobs {
		r.Jobs[i].User = user
	}
	return r
}

// RunsOn is the gap of a cancel that has not reached the machine on which a run began.
func RunsOn(id job.RunID, host string) job.Gap {
	const text = "%s runs on %s; cancel it there: ssh %[2]s quench cancel %[1]s"
	return job.RunsElsewhere.Gap(fmt.Sprintf(text, id.Name(), host))
}
