package stop

import (
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// Asked says which members get no polite signal from the ladder, since they have had one or need none.
// A second signal may cut a checkpoint short.
type Asked struct {
	// Users are those whose processes are asked by another quench.
	Users []int
	// Clients end by themselves when the rest of the job does.
	Clients []job.ID
	// Termed are the process groups that the job's scheduler has sent TERM at TermedAt, in ticks since boot.
	Termed   []int
	TermedAt uint64

	// interrupted is the process group that has had Ctrl-C from the terminal.
	interrupted int
}

// covers reports whether p is to be spared the polite signal. That includes what
// has joined a termed group since, which may be the work of a trap.
func (a Asked) covers(p *job.Process, polite job.Signal) bool {
	return slices.Contains(a.Users, p.UID) || slices.Contains(a.Clients, p.ID) || a.hadTerm(p, polite) || a.hadCtrlC(p)
}

// hadTerm reports whether the scheduler has sent p's group the very signal that the ladder would.
func (a Asked) hadTerm(p *job.Process, polite job.Signal) bool {
	return polite == job.Term && slices.Contains(a.Termed, p.PGID)
}

func (a Asked) hadCtrlC(p *job.Process) bool {
	return a.interrupted != 0 && p.PGID == a.interrupted && !p.Ignores(job.Int)
}

// missedTerm reports whether p was there when its parent, a shell, had a TERM that it does not pass on.
func (a Asked) missedTerm(p, parent *job.Process, polite job.Signal) bool {
	return parent.IsShell() && a.hadTerm(parent, polite) && p.Start <= a.TermedAt
}
