// Package condor recognises HTCondor's jobs by all the means that HTCondor
// itself uses, and asks each job's own schedd about it.
package condor

import (
	"cmp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// Kind is how HTCondor's jobs are written: condor:12.0.
const Kind job.Kind = "condor"

// The daemons that start jobs, and the one that starts the starters of an execute node.
const (
	starterDaemon = "condor_starter"
	scheddDaemon  = "condor_schedd"
	startdDaemon  = "condor_startd"
)

// Condor implements job.Authority and job.Historian.
type Condor struct {
	runner  *child.Runner
	machine job.Machine
	// installed reports whether this machine has HTCondor's commands.
	installed func() bool
	// executeFolder holds the jobs' scratch folders. vacateTime is how long a job may take to shut down.
	executeFolder func() string
	vacateTime    func() time.Duration

	mu sync.Mutex
	// slots are the executions that are in sight, by their scope.
	slots    map[string]*slot
	tracking *tracking
	leaders  []int
}

// slot is one execution of a job on this machine: all that one starter began.
type slot struct {
	starter int
	// uid is whose variables or files have told the rest.
	uid int
	// id is CLUSTER.PROC, globalID the GlobalJobId and began the JobCurrentStartDate. They outlive the job's ad.
	id, globalID string
	began        int
	scratch      string
	// ofSchedd means that it is of the scheduler universe, so that this machine's schedd has started it.
	ofSchedd bool
	// by is how it is known, if that is by nothing but a group, an account or a cgroup.
	by job.Evidence
}

// New returns the authority.
func New(runner *child.Runner, machine job.Machine) *Condor {
	c := &Condor{runner: runner, machine: machine}
	c.installed = sync.OnceValue(func() bool {
		_, err := runner.LookPath("condor_q")
		return err == nil
	})
	c.executeFolder = sync.OnceValue(func() string { return c.setting("EXECUTE") })
	c.vacateTime = sync.OnceValue(func() time.Duration { return vacateTime(c.setting("MachineMaxVacateTime")) })
	return c
}

// Traits implements job.Authority.
func (*Condor) Traits() job.Traits {
	traits := authority.Scheduler(Kind)
	traits.Launcher = job.Launcher{Kind: Kind, Daemon: starterDaemon, Variable: scratchVar}
	traits.OtherLaunchers = []job.Launcher{{Kind: Kind, Daemon: scheddDaemon, Variable: scheddJobVar}}
	traits.Labels = []string{ancestorPrefix}
	for _, name := range []string{scratchVar, adVar, starterVar, slotVar, scheddJobVar, wrapperVar, gpusVar} {
		traits.Labels = append(traits.Labels, name+"=")
	}
	traits.NodeDaemons = []string{startdDaemon, scheddDaemon}
	traits.Lingers = true
	return traits
}

// Interest implements job.Authority.
func (c *Condor) Interest() job.Interest {
	c.mu.Lock()
	defer c.mu.Unlock()
	want := job.Interest{
		Env:        []string{adVar + "=", scratchVar + "=", starterVar + "=", ancestorPrefix},
		CgroupText: []string{cgroupPrefix},
		Leaders:    c.leaders,
	}
	if c.installed() { // Elsewhere, reading every process's folders and output would be wasted.
		want.Anonymous = true
		want.Folders = []string{folderPrefix}
	}
	if c.tracking != nil {
		want.GIDs = c.tracking.gids
		want.UIDs = c.tracking.uids
	}
	return want
}

func isDaemon(p *job.Process) bool {
	name, ok := strings.CutPrefix(p.Comm, "condor_")
	// The kernel cuts a process's name to 15 bytes.
	daemons := []string{
		"master", "startd", "starter", "procd", "shared_p", "schedd", "shadow", "collecto", "negotiat", "credd",
	}
	return ok && slices.Contains(daemons, name)
}

func (c *Condor) slotOf(subject job.Subject) slot {
	c.mu.Lock()
	defer c.mu.Unlock()
	return *cmp.Or(c.slots[subject.Scope], &slot{})
}
