package stop

import (
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// A run's supervisor and guard are no members of it, and get no ladder. These are
// the only signals that they are sent.

// WakeKeeper continues the supervisor with this PID, if Ctrl-Z has suspended it along with its job.
func (s Stopper) WakeKeeper(pid int) {
	id, _ := s.Host.Processes.Identify(pid)
	if !s.Host.Processes.Suspended(id) {
		return
	}
	if p, _ := s.Host.Read(pid); p != nil && p.ID == id && p.Tag.Keeper() {
		_ = s.Host.Signals.Send(id, job.Cont) // If this fails, the keeper will not answer.
	}
}

// TellKeepers tells a run's keepers that another quench has taken over its stop.
func (s Stopper) TellKeepers(run job.Run) {
	for _, id := range []job.ID{run.Supervisor, run.Guard} {
		if s.keeps(id, run) {
			_ = s.Host.Signals.Send(id, job.Cancelled, job.Cont) // One that is gone needs no telling.
		}
	}
}

// DismissKeeper ends a supervisor that has not begun its run, unless it is a part of the caller.
func (s Stopper) DismissKeeper(run job.Run) {
	caller, err := s.Host.WholeCaller()
	if err == nil && !slices.Contains(caller.All(), run.Supervisor) && s.keeps(run.Supervisor, run) {
		_ = s.Host.Signals.Send(run.Supervisor, job.Term, job.Cont) // The next look shows whether it has gone.
	}
}

// KillKeeper kills a keeper of the run that has stopped answering, unless it is
// a part of the caller. It reports whether the signal was sent.
func (s Stopper) KillKeeper(id job.ID, run job.Run) bool {
	caller, err := s.Host.WholeCaller()
	if err != nil || slices.Contains(caller.All(), id) || !s.keeps(id, run) {
		return false
	}
	return s.Host.Signals.Send(id, job.Kill) == nil
}

// keeps checks a record's word for a keeper against the process itself. It cannot
// ask for the tag, since on some machines none can be set.
func (s Stopper) keeps(id job.ID, run job.Run) bool {
	p, _ := s.Host.Read(id.PID)
	return p != nil && p.ID == id && p.UID == run.UID && !p.Kernel && (id == run.Supervisor || id == run.Guard)
}
