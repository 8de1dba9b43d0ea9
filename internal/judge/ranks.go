package judge

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// Launch is how a run may have reached other nodes.
type Launch struct {
	ID job.RunID
	// User is empty for the caller's own run.
	User string
	// Began is zero while the run waits for its first GPUs, and Ended until its processes have gone.
	Began, Ended time.Time
	// OverSSH means that it is known to have run ssh or pdsh.
	OverSSH bool
	// MayStart means that its supervisor may start its command once more, though it has no process now.
	MayStart bool
	// Inner are the ids of the runs that have ended with it.
	Inner []string
}

// LaunchOf describes a run, given the gaps that its stop has left on its own node.
func LaunchOf(run job.Run, gaps []job.Gap) Launch {
	words := strings.Fields(strings.Join(run.Command, " "))
	isSSH := func(word string) bool { return path.Base(word) == "ssh" || path.Base(word) == "pdsh" }
	launch := Launch{ID: run.ID, Began: cmp.Or(run.Launched, run.Started)}
	if run.Waiting != "" && run.Attempt <= 1 {
		launch.Began = time.Time{}
	}
	launch.OverSSH = run.OverSSH || job.OverSSH.In(gaps) || slices.ContainsFunc(words, isSSH)
	succeeded := run.Ending != nil && run.Ending.ExitCode == 0
	launch.MayStart = !run.Closed && run.Supervisor.PID != 0 && (run.Waiting != "" || run.MayRestart && !succeeded)
	if run.Closed {
		launch.Ended = cmp.Or(run.Cleared, run.Concluded) // Earlier releases did not record the first.
	}
	return launch
}

// Suspects returns the gaps that one node's unmarked holders leave in the outcome of a run.
func (l Launch) Suspects(host string, holders []job.Unmarked) (gaps []job.Gap) {
	for _, h := range holders {
		during := !l.Began.IsZero() && !h.Started.Before(l.Began) && (l.Ended.IsZero() || h.Started.Before(l.Ended))
		if !h.Marks && h.User == l.User && during && l.mayHaveStarted(h) {
			const what = "holds a GPU, started during the run and has no marker, so it may be a rank"
			gaps = append(gaps, suspectOn(host, h, what))
		}
	}
	return gaps
}

// MarkingShells returns the gaps that one node's shells leave, which may start more of the runs that it was asked about.
func MarkingShells(host string, all []job.Unmarked) (gaps []job.Gap) {
	for _, p := range all {
		if p.Marks {
			gaps = append(gaps, suspectOn(host, p, "gives the run's marker to its commands, and may start more"))
		}
	}
	return gaps
}

func suspectOn(host string, p job.Unmarked, what string) job.Gap {
	command := job.CommandOn(host, fmt.Sprint("quench cancel --pid ", p.PID))
	return job.Unproven.Gap(fmt.Sprintf("pid %d (%s) on %s %s; to stop it: %s", p.PID, p.Comm, host, what, command))
}

// RanksLeft returns the gaps that one node's plan shows in runs of which a cancel has stopped only a part.
func RanksLeft(plan job.Receipt) (gaps []job.Gap) {
	for _, failure := range plan.Errors {
		gaps = append(gaps, job.NotAsked.Gap("on "+failure))
	}
	for _, p := range plan.Stopped {
		const text = "%s has processes on %s that were not selected; to stop them: quench cancel --hostfile FILE %s"
		gaps = append(gaps, job.Unproven.Gap(fmt.Sprintf(text, job.RunID(p.Job).Name(), p.Host, p.Job)))
	}
	return gaps
}

// GoingOn returns a gap for each of those runs that may start its command again. A plan lists them as errors,
// which is what RanksLeft reads on the node that has asked.
func GoingOn(launches []Launch) (gaps []job.Gap) {
	for _, l := range launches {
		if l.MayStart {
			const text = "%s itself was not selected, and may restart; to end it: quench cancel %s"
			gaps = append(gaps, job.StepFailed.Gap(fmt.Sprintf(text, l.ID.Name(), l.ID)))
		}
	}
	return gaps
}

// mayHaveStarted wants both signs on the run's own node, where a login through a tunnel looks like an ssh from there.
func (l Launch) mayHaveStarted(h job.Unmarked) bool {
	if h.Here {
		return l.OverSSH && h.FromCaller
	}
	return l.OverSSH || h.FromCaller
}

// RanksInDoubt returns what the stop of a run has left open on its other nodes, or nil.
func RanksInDoubt(f Facts) *job.RankDoubt {
	unclear := func(rank job.Receipt) bool { return rank.Outcome != job.Gone }
	if !f.RanksUnasked && len(f.Suspects) == 0 && !slices.ContainsFunc(f.Ranks, unclear) {
		return nil
	}
	return &job.RankDoubt{Suspected: len(f.Suspects) > 0, Only: localOutcome(f) == job.Gone}
}

// EndedWith returns the ids of the runs that began inside one, and have ended with it. parts are those of its stop,
// if that is at hand. What an earlier run has left on other nodes may be serving others by now, and a run from
// another window or scheduler's job has only inherited the marker. runs must be in the order in which they began.
func EndedWith(outer job.Run, runs []job.Run, parts []job.Receipt) (ids []string) {
	stopped := map[job.Tag]bool{}
	for _, part := range parts {
		for _, result := range part.Jobs {
			stopped[job.RunID(result.ID).TagMeant()] = true
		}
	}
	inside := map[job.RunID]bool{outer.ID: true}
	// A run that is another's very command ends just before it, and takes it along.
	commands := map[job.ID]bool{outer.Main: outer.Main.PID != 0}
	for _, run := range runs {
		if !inside[run.Within] || run.UID != outer.UID || !run.Origin.SameWindowAndJob(outer.Origin) {
			continue
		}
		inside[run.ID] = true
		isCommand := commands[run.Supervisor]
		commands[run.Main] = isCommand && run.Main.PID != 0
		endedSince := outer.Ending != nil && !run.Concluded.Before(outer.Ending.At)
		beganAfter := outer.Closed && run.Started.After(cmp.Or(outer.Cleared, outer.Concluded))
		ended := run.Closed && (isCommand || endedSince) && !beganAfter || stopped[run.ID.Tag()]
		if ended && !run.HasOtherNodes() { // One with nodes has asked them itself.
			ids = append(ids, string(run.ID))
		}
	}
	return ids
}
