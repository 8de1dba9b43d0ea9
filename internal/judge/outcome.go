package judge

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// weight is what one kind of gap means.
type weight struct {
	// best is the best outcome that a stop with such a gap can have.
	best job.Outcome
	// inPlan means that it lowers the outcome of a plan too.
	inPlan bool
	// failure means that it is listed among the errors, and not the notes.
	failure bool
	// open means that the job may still have processes here, so that its teardown waits.
	open bool
}

// weigh is the one table of gaps. A kind that is missing from it weighs the most.
func weigh(kind job.GapKind) weight {
	switch kind {
	case job.Remark, job.ReadRefused, job.OverSSH:
		return weight{best: job.Gone}
	case job.StepFailed:
		return weight{best: job.Gone, failure: true}
	case job.Requeued: // The attempt that was cancelled is gone, but hooks would hit the next.
		return weight{best: job.Gone, open: true}
	case job.Unproven, job.HandedOff, job.NotAsked, job.EngineFailed:
		return weight{best: job.Unverified}
	case job.Hidden:
		return weight{best: job.Unverified, inPlan: true}
	case job.OwnerFailed, job.RunsElsewhere:
		return weight{best: job.Unverified, failure: true}
	case job.NodeFailed:
		return weight{best: job.Unverified, inPlan: true, failure: true}
	case job.ReadStuck, job.OwnWorkSpared, job.NewcomerSpared, job.ContainerSpared:
		return weight{best: job.Unverified, open: true}
	case job.HolderSpared, job.MemoryLeaked:
		return weight{best: job.GPUHeld}
	case job.Restarted:
		return weight{best: job.Survivors, open: true}
	default:
		return weight{best: job.Unverified, inPlan: true, open: true}
	}
}

// Outcome is Unverified unless the facts show otherwise.
func Outcome(f Facts) job.Outcome {
	outcome := localOutcome(f)
	if f.RanksUnasked {
		outcome = outcome.Worse(job.Unverified)
	}
	for _, rank := range f.Ranks {
		outcome = outcome.Worse(rank.Outcome)
	}
	for _, gap := range f.Suspects {
		outcome = outcome.Worse(weigh(gap.Kind).best)
	}
	return outcome
}

func localOutcome(f Facts) job.Outcome {
	outcome := ownOutcome(f)
	for _, gap := range f.Gaps {
		if w := weigh(gap.Kind); w.inPlan || !f.Preview {
			outcome = outcome.Worse(w.best)
		}
	}
	for _, part := range f.Parts {
		outcome = outcome.Worse(part.Outcome)
		for _, result := range part.Jobs {
			outcome = outcome.Worse(result.Outcome)
		}
	}
	if len(f.Settling) > 0 {
		outcome = outcome.Worse(job.Planned)
	}
	return outcome
}

// ownOutcome goes by the job's own processes and memory alone.
func ownOutcome(f Facts) job.Outcome {
	switch {
	case f.Preview && f.looked():
		return job.Planned
	case f.Preview:
		return job.Unverified
	case f.anyMember(job.Alive):
		return job.Survivors
	case !f.looked() || f.anyMember(job.Uncertain):
		return job.Unverified
	case f.Claim == nil || f.GPU.Outcome == job.Gone:
		return job.Gone
	case f.GPU.Outcome == job.GPUHeld && len(f.Claim.Nodes)+len(f.Claim.Shares) > 0:
		return job.GPUHeld
	}
	return job.Unverified
}

// Cleared reports whether a complete scan has found no process of the job on
// this machine. Only then may its teardown run, and its record be closed.
func Cleared(f Facts) bool {
	return !f.Preview && f.looked() && !f.anyMember(job.Alive) && !f.anyMember(job.Uncertain) &&
		!slices.ContainsFunc(f.Gaps, func(gap job.Gap) bool { return weigh(gap.Kind).open }) &&
		!slices.ContainsFunc(f.Parts, job.Receipt.LeftOpen)
}

// ownNotes explains ownOutcome.
func ownNotes(id string, f Facts) (notes []string) {
	const blind = "could not see that %s is gone: %v"
	switch f.LastScan {
	case NoScan:
		notes = append(notes, fmt.Sprintf(blind, id, "nothing looked for it"))
	case ScanFailed:
		notes = append(notes, fmt.Sprintf(blind, id, f.ScanError))
	case ScanUnsettled:
		notes = append(notes, fmt.Sprintf(blind, id, "processes were being created faster than they could be followed"))
	case ScanComplete, ScanByParts:
	}
	for _, m := range f.Members {
		if m.Liveness == job.Uncertain && !f.Preview {
			notes = append(notes, m.Describe()+" could not be seen to have died")
		}
	}
	switch {
	case f.Unreleased() == nil || f.GPU.Why == "":
	case ownOutcome(f) == job.GPUHeld:
		const advice = "%s. See who holds it with `quench gpu`, and how to get it back with `quench recover --gpu %d`"
		notes = append(notes, fmt.Sprintf(advice, f.GPU.Why, f.GPU.Index))
	default:
		notes = append(notes, unverifiedMemory+f.GPU.Why+". Check with `quench gpu` and `quench doctor`")
	}
	return append(notes, f.GPU.Notes...)
}

// TeardownGaps returns the gap that a teardown leaves, unless it has gone well.
func TeardownGaps(name string, t *job.Teardown) []job.Gap {
	if t == nil {
		return nil
	}
	var what string
	switch t.State {
	case job.TeardownFailed:
		what = "failed"
		if t.ExitCode != nil {
			what = fmt.Sprintf("failed with exit %d", *t.ExitCode)
		}
	case job.TeardownTimedOut:
		what = fmt.Sprintf("was killed after %v; --teardown-timeout allows it more", t.Timeout)
	case job.TeardownInterrupted:
		what = "was interrupted: its quench died, so it may not have finished. " +
			"It is not repeated; if need be, run it by hand: " + t.Command
		if t.CutShort {
			what = "was cut short by Ctrl-C. It is not repeated; if need be, run it by hand: " + t.Command
		}
	case job.TeardownRunning:
		what = "is still running, under another quench"
	default:
		return nil
	}
	return []job.Gap{job.StepFailed.Gap("the teardown of " + name + " " + what)}
}

const unverifiedMemory = "the processes are gone, but their GPU memory could not be verified: "

// OnlyMemoryInDoubt reports whether a receipt says nothing but that GPU memory could not be verified.
func OnlyMemoryInDoubt(r job.Receipt) bool {
	other := func(note string) bool { return !strings.HasPrefix(note, unverifiedMemory) }
	return len(r.Errors) == 0 && !slices.ContainsFunc(r.Notes, other)
}
