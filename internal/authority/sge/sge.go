// Package sge recognises the jobs of Grid Engine, by their variables and their
// extra group, and asks qstat about them.
package sge

import (
	"sync"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// Kind is how Grid Engine's jobs are written: sge:45, and sge:45.2 for a task of an array.
const Kind job.Kind = "sge"

const (
	shepherd = "sge_shepherd"
	execd    = "sge_execd"
	// spoolVar ends in active_jobs/JOB.TASK. JOB_ID says the same, but many programs have a variable of that name.
	spoolVar = "SGE_JOB_SPOOL_DIR"
)

// GridEngine implements job.Authority.
type GridEngine struct {
	runner  *child.Runner
	machine job.Machine
	// installed reports whether Grid Engine's commands are on the PATH.
	installed func() bool

	mu sync.Mutex
	// served are the cells that root's daemons on this machine belong to.
	served []cell
	node   node
	// named holds, for each group that has been looked up, whether it is a real one.
	named map[int]bool
	// placed holds the processes without variables that have been given to a job. The
	// evidence for that goes away with the job's other processes, as during a stop.
	placed map[job.ID]mark
	// over holds the nameless processes that cannot be of any job that runs here.
	over map[job.ID]bool
}

// New returns the authority.
func New(runner *child.Runner, machine job.Machine) *GridEngine {
	installed := func() bool {
		_, err := runner.LookPath("qconf")
		return err == nil
	}
	return &GridEngine{
		runner: runner, machine: machine, installed: sync.OnceValue(installed),
		named: map[int]bool{}, placed: map[job.ID]mark{}, over: map[job.ID]bool{},
	}
}

// Traits implements job.Authority.
func (*GridEngine) Traits() job.Traits {
	traits := authority.Scheduler(Kind)
	traits.Launcher = job.Launcher{Kind: Kind, Daemon: shepherd, Variable: spoolVar}
	traits.Labels = []string{
		spoolVar + "=", "SGE_TASK_ID=", "SGE_TASK_FIRST=", "SGE_ROOT=", "SGE_CELL=", "SGE_QMASTER_PORT=",
		"SGE_STDOUT_PATH=", "RESTARTED=",
	}
	return traits
}

// Interest implements job.Authority. The jobs' groups are added once a job or a daemon has been seen.
func (g *GridEngine) Interest() job.Interest {
	want := job.Interest{Env: []string{spoolVar + "="}}
	if g.installed() { // Elsewhere, reading every command line would be wasted.
		want.Text = []string{shepherd, execd}
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	want.GIDs = g.node.gids
	return want
}

// Attempt implements job.Retrier. The execd gives each start the next free group of its range.
func (g *GridEngine) Attempt(p *job.Process) (number int, known bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	gid := extraGroup(p, g.node.gids)
	return gid, gid != 0 && !g.isNamed(gid)
}

func isDaemon(p *job.Process) bool {
	switch p.Comm {
	case shepherd, execd, "sge_coshepherd", "sge_qmaster", "sge_shadowd":
		return true
	}
	return false
}
