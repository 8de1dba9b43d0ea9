// Package child starts quench's own child processes and waits for them.
//
// A supervisor must reap every orphan of its job, and a wait for "any child"
// steals the results that os/exec waits for. So every child goes through one
// Runner, which hands each exit to whoever started that process.
package child

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// Runner starts processes. Its zero value is ready for use.
type Runner struct {
	mu sync.Mutex
	// waiting is nil until ReapAll; after it, it holds the unreaped children.
	waiting map[int]*Process
	started chan struct{}
	// helperOf is the run whose helpers the commands are, if any.
	helperOf job.RunID
	// mounts is /proc/self/mounts as it was at mountsAt.
	mountsMu sync.Mutex
	mounts   []*mount
	mountsAt time.Time
	// gates holds a bounded.Gate for each folder of PATH.
	gates sync.Map
	// fileLimit is the limit on open files that children get, once it has been read.
	fileLimit *unix.Rlimit
}

// Spec describes a process to start.
type Spec struct {
	Path  string
	Args  []string
	Env   []string
	Files []*os.File
	// Session puts the process in a new session, and Group in a new group.
	Session, Group bool
	Credential     *syscall.Credential
	// Tag, unless zero, is the tag that the program has from its first instruction.
	Tag job.Tag
	// Keeper means that the program is a supervisor or a guard. It forks nothing
	// at once, so it is tagged just after it has started, which is quicker.
	Keeper bool
	// Cgroup, unless empty, is the cgroup v2 folder that it starts in.
	Cgroup string
	// Processes, unless zero, lowers its limit on processes, and OOMScore is its oom_score_adj. Both need a Tag.
	Processes uint64
	OOMScore  int
}

// Process is a started child.
type Process struct {
	PID int
	// InCgroup is whether the cgroup that was asked for could be used.
	InCgroup bool

	runner *Runner
	done   chan struct{}
	status syscall.WaitStatus
}

// Start starts a process.
func (r *Runner) Start(spec Spec) (*Process, error) {
	attr := &syscall.ProcAttr{
		Env: spec.Env,
		Sys: &syscall.SysProcAttr{Setsid: spec.Session, Setpgid: spec.Group, Credential: spec.Credential},
	}
	for _, file := range spec.Files {
		attr.Files = append(attr.Files, file.Fd())
	}
	// Starting and registering happen under one lock, so the reaper cannot
	// see an exit that nobody is waiting for yet.
	r.mu.Lock()
	defer r.mu.Unlock()
	p := &Process{runner: r, done: make(chan struct{})}
	var err error
	p.PID, p.InCgroup, err = r.forkExec(spec, attr)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", spec.Path, err)
	}
	if r.waiting == nil {
		go p.wait()
		return p, nil
	}
	r.waiting[p.PID] = p
	select {
	case r.started <- struct{}{}:
	default:
	}
	return p, nil
}

func (p *Process) wait() {
	for {
		if _, err := syscall.Wait4(p.PID, &p.status, 0, nil); !errors.Is(err, syscall.EINTR) {
			close(p.done)
			return
		}
	}
}

// Child returns the process with this PID, if the runner has started it and
// reaps all children, and has not reaped this one yet.
func (r *Runner) Child(pid int) *Process {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.waiting[pid]
}

// Done is closed when the process has exited.
func (p *Process) Done() <-chan struct{} { return p.done }

// ExitCode waits for the process and returns its code, or 128 plus the signal.
func (p *Process) ExitCode() int {
	<-p.done
	return job.ExitCode(p.status)
}

// DiedOf reports whether the process has been ended by sig.
func (p *Process) DiedOf(sig syscall.Signal) bool {
	select {
	case <-p.done:
		return p.status.Signaled() && p.status.Signal() == sig
	default:
		return false
	}
}

// Signal signals the child. Until it is reaped its PID cannot be reused.
func (p *Process) Signal(sig syscall.Signal) { p.signal(p.PID, sig) }

// SignalGroup signals the process group that the child leads.
func (p *Process) SignalGroup(sig syscall.Signal) { p.signal(-p.PID, sig) }

func (p *Process) signal(target int, sig syscall.Signal) {
	p.runner.mu.Lock()
	defer p.runner.mu.Unlock()
	select {
	case <-p.done:
	default:
		_ = syscall.Kill(target, sig) // it may be exiting, which is what was wanted
	}
}
