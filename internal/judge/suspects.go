package judge

import (
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// Suspects returns the processes that a stop has left alone for want of evidence, and its facts without those.
func Suspects(f Facts) (suspects []job.ID, rest Facts) {
	rest = f
	rest.Gaps = nil
	for _, gap := range f.Gaps {
		if gap.Kind == job.Unproven && gap.Process != nil {
			suspects = append(suspects, gap.Process.ID)
		} else {
			rest.Gaps = append(rest.Gaps, gap)
		}
	}
	return suspects, rest
}

// MayHaveLeft reports whether some processes that have lost their job's id are a job's user's, and have begun during it.
func MayHaveLeft(j, lost job.Job) bool {
	return lost.Subject.Nameless && !j.Subject.Nameless && lost.UID == j.UID && !lost.Started.Before(j.Started)
}

// RunsInDoubt returns the runs inside a job that are over, and not verified.
func RunsInDoubt(f Facts) (ids []job.RunID) {
	for _, part := range f.Parts {
		for _, result := range part.Jobs {
			if id := job.RunID(result.ID); id.Valid() && result.Outcome != job.Gone && !result.Open {
				ids = append(ids, id)
			}
		}
	}
	return ids
}

// SuspectGaps returns what is still to be said, beside known, about the living suspects of a job.
// waits means that its teardown is waiting for them.
func SuspectGaps(name string, suspects []job.ID, waits bool, known []job.Gap) (gaps []job.Gap) {
	for _, id := range suspects {
		if !slices.ContainsFunc(known, func(gap job.Gap) bool { return gap.Process != nil && gap.Process.ID == id }) {
			const text = "pid %d may be of %s, and was left alone; to stop it: quench cancel --pid %[1]d"
			gaps = append(gaps, job.Unproven.Gap(fmt.Sprintf(text, id.PID, name)))
		}
	}
	if waits {
		gaps = append(gaps, job.Remark.Gap(fmt.Sprintf("the teardown of %s waits for pid %d", name, suspects[0].PID)))
	}
	return gaps
}
