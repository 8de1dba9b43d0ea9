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
	// Began is zero while the run waits for its first GPUs, and Ended until it has been concluded.
	Began, Ended time.Time
	// OverSSH means that it is known to have run ssh or pdsh.
	OverSSH bool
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
	if run.Closed {
		launch.Ended = run.Concluded
	}
	return launch
}

// Suspects returns the gaps that one node's unmarked holders leave in the outcome of a run.
func (l Launch) Suspects(host string, holders []job.Unmarked) (gaps []job.Gap) {
	const text = "pid %d (%s) on %s holds a GPU, started during the run and has no marker, so it may be a rank; " +
		"to stop it: %s"
	const ofShell = "pid %d (%s) on %s gives the run's marker to its commands, and may start more; to stop it: %s"
	for _, h := range holders {
		command := job.CommandOn(host, fmt.Sprint("quench cancel --pid ", h.PID))
		during := !l.Began.IsZero() && !h.Started.Before(l.Began) && (l.Ended.IsZero() || h.Started.Before(l.Ended))
		switch {
		case h.Marks == "" && during && l.mayHaveStarted(h):
			gaps = append(gaps, job.Unproven.Gap(fmt.Sprintf(text, h.PID, h.Comm, host, command)))
		case h.Marks != "" && h.Marks == l.ID:
			gaps = append(gaps, job.Unproven.Gap(fmt.Sprintf(ofShell, h.PID, h.Comm, host, command)))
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
	if len(f.Suspects) == 0 && !slices.ContainsFunc(f.Ranks, unclear) {
		return nil
	}
	return &job.RankDoubt{Suspected: len(f.Suspects) > 0, Only: localOutcome(f) == job.Gone}
}
