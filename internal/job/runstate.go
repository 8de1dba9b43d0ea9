package job

import (
	"fmt"
	"slices"
)

// RunState is how far a run has come.
//
//	starting -> running -> stopping -> concluding -> closed
//	   ^  |                   ^          ^  |  |       ^
//	   |  +-------------------+          |  v  |       |
//	   |                            lingering  v       |
//	   +----------------------------------- resting ---+
type RunState string

// The states of a run.
const (
	// Starting means that the job's main process does not exist yet.
	Starting RunState = "starting"
	Running  RunState = "running"
	// Stopping means that the run has a reason to end, and its job is going down the ladder.
	Stopping RunState = "stopping"
	// Concluding means that the stop is over, and the teardown has its turn.
	Concluding RunState = "concluding"
	// Lingering means that the job was not seen to be gone, so the teardown waits.
	Lingering RunState = "lingering"
	// Resting is the pause before a restart.
	Resting RunState = "resting"
	Closed  RunState = "closed"
)

// Check refuses a move that the diagram does not have.
func (s RunState) Check(next RunState) error {
	moves := map[RunState][]RunState{
		Starting:   {Running, Stopping},
		Running:    {Stopping},
		Stopping:   {Concluding},
		Concluding: {Closed, Lingering, Resting},
		Lingering:  {Concluding},
		// A guard that takes over in the pause concludes the run once more.
		Resting: {Starting, Closed, Concluding},
	}
	if !slices.Contains(moves[s], next) {
		return fmt.Errorf("a run cannot go from %s to %s", s, next)
	}
	return nil
}

// State derives the state of a run from its record.
func (r Run) State() RunState {
	switch {
	case r.Closed:
		return Closed
	case r.Teardown != nil && r.Teardown.State == TeardownRunning:
		return Concluding
	case r.Receipt != nil && r.Receipt.LeftOpen():
		return Lingering
	case r.Receipt != nil:
		return Resting
	case r.Ending != nil:
		return Stopping
	case r.Main.PID == 0:
		return Starting
	}
	return Running
}
