package launch

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/launch/watchdog"
)

// recordWait is how long a start waits for its record to reach a slow disk.
const recordWait = 250 * time.Millisecond

type supervisor struct {
	*keeper
	spec     Spec
	terminal terminal
	guard    guardLink
	// launcher is set in a detached supervisor, until it has been answered.
	launcher *launcher
	// reservations would be closed by the garbage collector if they were dropped.
	reservations []func()
	main         atomic.Pointer[child.Process]
	// starting keeps a signal from being lost between the job's start and main's being set.
	starting sync.Mutex
	dog      atomic.Pointer[watchdog.Watchdog]
	// interrupted means that Ctrl-C has been left to the job, which is then not restarted.
	interrupted atomic.Bool
	// finished means that the job has said that its work is done, and so is not restarted either.
	finished atomic.Bool
	// gpus are those that it has reserved, for all of its attempts.
	gpus []job.Candidate
	// output takes the job's output in place of quench's own streams, if it is set.
	output *os.File
	// passed is closed when all watched output has been passed on.
	passed   <-chan struct{}
	samplers sync.WaitGroup
}

// Supervise runs a job to its end, and returns the exit code of `quench run`.
// An error comes with the code that it calls for.
func Supervise(ctx context.Context, env Env, spec Spec) (int, error) {
	id, launcher := inheritDetached()
	if launcher == nil {
		id = newID(spec.Name, spec.Command[0])
		if spec.Replace && awaitsThisCommand(env, spec) {
			const text = "not starting, since %s is waiting for this very command; to run it again, use --restart"
			return job.ExitFailed, fmt.Errorf(text, spec.Name)
		}
		if spec.Detach {
			return detach(ctx, env, id, spec.Replace)
		}
	}
	limitOwnThreads()
	dir, _ := syscall.Getwd() // a deleted folder only fails the teardown
	spec.Teardown = spec.Teardown.In(dir)
	spec.BeforeStop = spec.BeforeStop.In(dir)
	s := &supervisor{spec: spec, launcher: launcher, terminal: openTerminal()}
	s.keeper = newKeeper(env, job.Run{
		ID: id, Place: env.Place(), UID: os.Geteuid(), Command: spec.Command, Dir: dir, Origin: env.Origin(id),
		Started: time.Now(), Policy: spec.Policy, Nodes: spec.Nodes, Detached: spec.Detach,
		Teardown: spec.Teardown, BeforeStop: spec.BeforeStop, ReceiptFile: spec.Receipt,
	})
	if outer := job.RunID(os.Getenv(job.MarkerVar)); outer.Valid() && !spec.Detach {
		s.run.Within = outer
	}
	if err := s.prepare(ctx); err != nil {
		s.launcher.answer(started{Code: job.ExitFailed, Error: err.Error()})
		return job.ExitFailed, err
	}
	return s.supervise(ctx), nil
}

// prepare claims the name and sets up every layer that the machine allows.
func (s *supervisor) prepare(ctx context.Context) (err error) {
	run, parent := &s.run, os.Getppid()
	if err := s.openOutput(); err != nil {
		return err
	}
	role := job.RoleSupervisor
	if s.launcher != nil {
		role = job.RoleDetached
	}
	if s.spec.Replace {
		_ = child.SetTag(0, run.ID.Tag().As(role)) // Without it, a cancel cannot find this run until it begins.
		defer s.showReplacing()()
		if err := s.replace(ctx); err != nil {
			return err
		}
	}
	signals := s.catchSignals()
	address := control.Address{UID: run.UID, PIDNamespace: run.PIDNamespace, NameHash: job.NameHash(run.ID.Name())}
	s.server, err = control.Listen(address)
	if errors.Is(err, control.ErrNameTaken) {
		return NameTaken(run.ID.Name())
	} else if err != nil {
		s.Console.Warn(err)
	}
	if err := errors.Join(s.reserve(), s.Admit(ctx, s.spec)); err != nil {
		return err
	}
	if err := s.redirectOutput(); err != nil {
		return err
	}
	run.Supervisor = s.Self()
	// A shell that execs quench hands it its own children, such as the tee of
	// `> >(tee log)`. Their orphans could not be told from the job's.
	var info unix.Siginfo
	childless := errors.Is(unix.Waitid(unix.P_ALL, 0, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil), unix.ECHILD)
	s.Runner.ReapAll()
	s.Runner.HelpRun(run.ID)

	layer := func(l job.Layer, works bool) {
		if works {
			run.Layers = append(run.Layers, l)
		}
	}
	layer(job.LayerSubreaper, childless && unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == nil)
	layer(job.LayerTag, child.SetTag(0, run.ID.Tag().As(role)) == nil)
	layer(job.LayerMarker, true)
	layer(job.LayerGID, s.spec.TrackGID != nil)
	layer(job.LayerAccount, s.spec.As != nil)
	s.startRelay()
	s.saver.lease = newLease()
	s.guard.lease = s.saver.lease
	s.changed = s.guard.tell
	s.unguard = s.guard.kill
	s.settle = s.settleExitCode
	// If PID 1 dies the kernel kills its whole namespace, so it needs no guard.
	if os.Getpid() != 1 {
		s.startGuard()
	}
	s.serve(s.describe)
	go s.handleSignals(signals)
	if s.spec.DieWithParent {
		go s.followParent(parent)
	}
	return nil
}

// describe waits for a start that is in progress. Whoever has seen the job running
// must not then be told that it has no main process and no cgroup.
func (s *supervisor) describe() job.Run {
	s.starting.Lock()
	defer s.starting.Unlock()
	return s.current()
}

// reserve keeps other runs off this one's group and account, until it exits.
func (s *supervisor) reserve() error {
	var wanted []string
	if s.spec.TrackGID != nil {
		wanted = append(wanted, fmt.Sprintf("--track-gid %d", *s.spec.TrackGID))
	}
	if s.spec.As != nil {
		wanted = append(wanted, fmt.Sprintf("--as %d", s.spec.As.UID))
	}
	for _, what := range wanted {
		release, won := control.Lock(control.Address{PIDNamespace: s.run.PIDNamespace, NameHash: job.NameHash(what)})
		s.reservations = append(s.reservations, release)
		if !won {
			return fmt.Errorf("%s: another run has it already", what)
		}
	}
	return nil
}

func (s *supervisor) followParent(pid int) {
	// The parent may have died, and its PID been reused, before it is identified.
	if pid == 0 {
		return // The parent is outside this PID namespace.
	}
	if id, liveness := s.Identify(pid); liveness != job.Dead && os.Getppid() == pid {
		s.AwaitExit(id)
	}
	s.end(cause{reason: job.ReasonSignalled, exitCode: job.Term.ExitCode()})
}

func (s *supervisor) supervise(ctx context.Context) int {
	run := s.attempts(ctx)
	if run.Closed {
		s.guard.dismiss()
	} else {
		s.guard.handOver()
	}
	s.Console.Ended(run)
	s.release(*run.Receipt)
	if s.passed != nil { // a slow reader gets all of the output, unless the run is told to end
		select {
		case <-s.passed:
		case <-s.over:
		}
	}
	code := judge.ExitCode(run)
	if s.spec.Transparent {
		code = run.Ending.ExitCode
	}
	sig := syscall.Signal(code - job.Signal(0).ExitCode())
	// After Ctrl-C a shell reports 130 either way, but goes on with its loop or script if a command merely exits.
	forShell := func() bool { return sig == syscall.SIGINT && !signal.Ignored(sig) && s.IsShell(os.Getppid()) }
	main := s.main.Load()
	if main == nil && forShell() || main != nil && main.DiedOf(sig) && (s.spec.Transparent || forShell()) {
		dieOf(s.Env, sig)
	}
	return code
}
