package judge

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Replacement says whether a run may take a name, given the receipt of the cancel that was to free it.
// old are the records of the cancelled runs as they were before that, with nil for a run whose record was not read.
// The doubt, if there is one, is to be shown though the run starts.
func Replacement(name string, old []*job.Run, r job.Receipt) (doubt string, refusal error) {
	wasOver := !slices.ContainsFunc(old, func(run *job.Run) bool { return run == nil || !run.Closed })
	// What could not be verified when an old run ended must not bar the name for ever.
	nothingNew := wasOver || len(r.Stopped)+len(r.Errors) == 0
	// Another node cannot tell what has been started in a spared tmux since the run ended.
	onlyOnNodes := func(run *job.Run) bool { return run.Ranks != nil && run.Ranks.Only }
	heldElsewhere := r.Outcome == job.GPUHeld && wasOver && slices.ContainsFunc(old, onlyOnNodes)
	stale := (r.Outcome == job.Unverified || heldElsewhere) && nothingNew && !r.LeftOpen()
	why := strings.Join(slices.Concat(r.Errors, r.Notes), "; ")
	switch {
	case stale && len(r.Jobs) > 0:
		const text = "starting, though the last %s is not known to be gone: %s. To check it again: quench cancel %s"
		return fmt.Sprintf(text, name, why, r.Jobs[0].ID), nil
	case r.Outcome == job.Gone && slices.Contains(r.Notes, OverSSH) && len(r.Jobs) > 0:
		const text = "the last %s was running commands on other machines, and is gone only from this one. " +
			"To stop it there: quench cancel --hostfile FILE %s"
		return strings.Join(append(slices.Clip(r.Errors), fmt.Sprintf(text, name, r.Jobs[0].ID)), "; "), nil
	case stale || r.Outcome == job.Gone:
		return strings.Join(r.Errors, "; "), nil
	}
	return "", fmt.Errorf("not starting, since %s could not be replaced: its outcome is %s. %s", name, r.Outcome, why)
}
