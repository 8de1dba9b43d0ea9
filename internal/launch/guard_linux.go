package launch

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/job"
)

const (
	// guardWait bounds every wait of a supervisor on its guard.
	guardWait = time.Second
	// maxRetryPause is the longest that a guard waits before it looks again for a job that it could not see.
	maxRetryPause = 30 * time.Second
	// socketFD is where a guard inherits the control socket.
	socketFD = 3
)

// guardLink is a supervisor's end of the pipe to its guard. Each new state of
// the run goes down the pipe, so the guard needs no state folder, and the end
// of the pipe tells it of a death that no handler can: SIGKILL.
type guardLink struct {
	mu      sync.Mutex
	pipe    *os.File
	process *child.Process
	// over means that no further guard is wanted.
	over  bool
	lease *lease
}

func (g *guardLink) start(runner *child.Runner, id job.RunID, server *control.Server) (*child.Process, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.over {
		return nil, os.ErrClosed
	}
	read, write, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer read.Close()
	null, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err != nil {
		return nil, errors.Join(err, write.Close())
	}
	defer null.Close()
	files := []*os.File{read, null, null, null, null}
	if g.lease != nil && g.lease.holder != nil {
		files[leaseFD] = g.lease.holder
	}
	if server != nil {
		if socket, err := server.File(); err == nil {
			defer socket.Close()
			files[socketFD] = socket
		}
	}
	process, err := runner.Start(child.Spec{
		Path: "/proc/self/exe", Args: []string{os.Args[0], job.GuardCommand}, Files: files, Session: true,
		Env: child.SetEnv(os.Environ(), append(job.MarkerVars(), job.HookVar+"="+string(id))...),
		Tag: id.Tag().As(job.RoleGuard), Keeper: true,
	})
	if err != nil {
		return nil, errors.Join(err, write.Close())
	}
	if g.pipe != nil {
		_ = g.pipe.Close()
	}
	g.pipe = write
	g.process = process
	return process, nil
}

func (g *guardLink) tell(run job.Run) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.pipe == nil {
		return
	}
	if run.Closed {
		run.Receipt = nil // it can be large, and is in the record
	}
	// A guard that is dead or stopped must not hold up the run. The leading
	// newline ends whatever line such a write left unfinished.
	if line, err := json.Marshal(run); err == nil && g.pipe.SetWriteDeadline(time.Now().Add(guardWait)) == nil {
		_, _ = fmt.Fprintf(g.pipe, "\n%s\n", line)
	}
}

// kill ends a guard that has nothing left to do.
func (g *guardLink) kill() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.over = true
	if g.pipe != nil {
		g.lease.leaveToGuard()
		g.process.Signal(syscall.SIGKILL)
		_ = g.pipe.Close()
		g.pipe = nil
	}
}

// dismiss is kill, and waits: the guard holds the run's name too.
func (g *guardLink) dismiss() {
	g.kill()
	if g.process != nil {
		select {
		case <-g.process.Done():
		case <-time.After(guardWait):
		}
	}
}

// handOver leaves the guard with a job that was not seen to be gone. It goes on
// with the stop, and runs the teardown after that.
func (g *guardLink) handOver() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.over = true
}

// startGuard starts a guard, and another whenever that one is killed.
func (s *supervisor) startGuard() {
	process, err := s.guard.start(s.Runner, s.current().ID, s.server)
	if err != nil {
		if !errors.Is(err, os.ErrClosed) {
			const text = "no guard, so if quench is killed only cancel or sweep will stop this run: %w"
			s.Console.Warn(fmt.Errorf(text, err))
		}
		return
	}
	id, _ := s.Identify(process.PID)
	s.mu.Lock()
	s.run.Guard = id
	s.changed(s.run)
	if s.run.Main.PID != 0 && !s.settled() {
		s.saver.put(s.run)
	}
	s.mu.Unlock()
	go func() {
		<-process.Done()
		time.Sleep(guardWait)
		s.startGuard()
	}()
}

// LeaveGuard starts a guard for a run that is not over and has no keeper.
func LeaveGuard(runner *child.Runner, run job.Run) error {
	var link guardLink
	if _, err := link.start(runner, run.ID, nil); err != nil {
		return fmt.Errorf("leave a guard for %s: %w", run.ID, err)
	}
	link.tell(run)
	return link.pipe.Close()
}

// Guard is the main function of a guard. It does no more than read its pipe
// until the supervisor is gone; only then does it call open.
func Guard(ctx context.Context, open func() (Env, error)) error {
	limitOwnThreads()
	closeInherited(leaseFD)
	syscall.CloseOnExec(socketFD)
	syscall.CloseOnExec(leaseFD)
	// A logout or a scheduler may TERM every process at once. The guard leaves
	// with its supervisor, not before.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGTERM, syscall.SIGHUP, syscall.SIGINT)
	cancelled := make(chan os.Signal, 1)
	signal.Notify(cancelled, syscall.Signal(job.Cancelled))

	run := lastState(os.Stdin)
	if run.ID == "" || run.Closed {
		return nil
	}
	env, err := open()
	if err != nil {
		return err
	}
	env.Runner.HelpRun(run.ID)
	run.Guard = env.Self()
	k := newKeeper(env, run)
	k.server, _ = control.Inherit(os.NewFile(socketFD, "control")) // without it, cancel works alone
	if len(cancelled) > 0 {
		k.end(takenOver())
	}
	k.end(cause{reason: job.ReasonSupervisorLost, exitCode: job.ExitFailed})
	k.serve(k.current)
	k.guardToTheEnd(ctx)
	return nil
}

func (k *keeper) guardToTheEnd(ctx context.Context) {
	// The terminal that the run had is no longer ours to write to.
	var output *os.File
	if run := k.current(); run.Teardown != nil {
		if log, err := k.OpenLog(run); err == nil {
			output = log
			k.update(func(run *job.Run) { run.Log = log.Name() })
		}
	}
	run := k.current()
	// Only for survivors of a KILL is there nothing to do but wait.
	if run.Receipt == nil || len(run.Receipt.Survivors) == 0 {
		run = k.finish(ctx, output, false)
	}
	k.release(*run.Receipt)
	k.server = nil
	// What is left has had its KILL, and needs no second grace.
	k.end(cause{reason: job.ReasonSupervisorLost, override: job.Override{Grace: new(time.Duration)}})
	for pause := guardWait; !run.Closed; pause = min(2*pause, maxRetryPause) {
		time.Sleep(pause)
		for _, survivor := range run.Receipt.Survivors {
			if survivor.Host == "" {
				k.AwaitExit(job.ID{PID: survivor.PID, Start: survivor.Start})
			}
		}
		run = k.finish(ctx, output, false)
	}
}

// lastState returns the last state that has come whole down the pipe. It decodes no other, since most guards need none.
func lastState(pipe io.Reader) (run job.Run) {
	var last []byte
	for lines := bufio.NewReader(pipe); ; {
		line, err := lines.ReadBytes('\n')
		if json.Valid(line) {
			last = line
		}
		if err != nil {
			_ = json.Unmarshal(last, &run) // With no state, there is no run to keep.
			return run
		}
	}
}

// closeInherited closes the descriptors above keep that came from the caller.
// Whoever reads their other ends, such as ssh or $(…), would wait for us.
func closeInherited(keep int) {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		// Go opens everything of its own with close-on-exec.
		flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
		if fd > keep && err == nil && flags&unix.FD_CLOEXEC == 0 {
			_ = unix.Close(fd)
		}
	}
}
