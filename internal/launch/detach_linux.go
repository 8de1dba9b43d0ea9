package launch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

const (
	// detachedVar tells a supervisor that it is the detached copy, and its id.
	detachedVar = "QUENCH_DETACHED_RUN"
	answerFD    = 3
)

// started is a detached supervisor's answer to the command that launched it.
type started struct {
	Code    int
	Error   string
	Log     string
	Warning string
	// Waiting is what is in the way of its GPUs, if anything is.
	Waiting string
}

// launcher is the pipe to the command that waits for that answer.
type launcher struct {
	pipe *os.File
	// warning goes with the answer.
	warning string
}

func (l *launcher) answer(a started) {
	if l != nil && l.pipe != nil {
		a.Warning = l.warning
		_ = json.NewEncoder(l.pipe).Encode(a) // it may have been interrupted; the run goes on
		_ = l.pipe.Close()
		l.pipe = nil
	}
}

// tellLauncher lets `run --detach` return, once the next command would find the run's record.
func (s *supervisor) tellLauncher(waiting string) {
	if s.launcher != nil && s.launcher.pipe != nil {
		s.saver.wait(recordWait)
		s.launcher.answer(started{Log: s.current().Log, Waiting: waiting})
	}
}

// detach runs this same command again in a session of its own, and waits until
// that copy has started the job.
func detach(ctx context.Context, env Env, id job.RunID, replaces bool) (int, error) {
	// A replacement may wait for a long time, and Ctrl-C calls it off as it does in the foreground.
	interrupts := make(chan os.Signal, 1)
	if replaces && !signal.Ignored(syscall.SIGINT) {
		signal.Notify(interrupts, syscall.SIGINT)
		defer signal.Stop(interrupts)
	}
	var supervisor *child.Process
	read, write, err := os.Pipe()
	if err != nil {
		return job.ExitFailed, fmt.Errorf("detach: %w", err)
	}
	defer read.Close()
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err == nil {
		defer null.Close()
		self, _ := os.Executable() // unlike /proc/self/exe, it keeps the program's name
		environ := child.SetEnv(os.Environ(), append(job.MarkerVars(), job.HookVar, job.OriginVar)...)
		environ = child.SetEnv(environ, detachedVar+"="+string(id), job.MarkerVar+"="+string(id))
		supervisor, err = env.Runner.Start(child.Spec{
			Path: self, Args: os.Args, Env: environ, Files: []*os.File{null, null, null, write}, Session: true,
			Tag: id.Tag().As(job.RoleDetached), Keeper: true,
		})
	}
	err = errors.Join(err, write.Close())
	if err != nil {
		return job.ExitFailed, fmt.Errorf("detach: %w", err)
	}
	var answer started
	answered := make(chan error, 1)
	go func() { answered <- json.NewDecoder(read).Decode(&answer) }()
	select {
	case err = <-answered:
	case <-interrupts:
		supervisor.Signal(syscall.SIGTERM)
		env.Console.Warn(errors.New("interrupted, so the new run does not start"))
		dieOf(env, syscall.SIGINT)
		return job.Int.ExitCode(), nil
	}
	if err != nil && replaces {
		<-supervisor.Done()
		if supervisor.DiedOf(syscall.SIGTERM) {
			return job.ExitCancelled, errors.New("not starting, since it was cancelled while it waited for the old run")
		}
	}
	if err != nil {
		return job.ExitFailed, fmt.Errorf("the detached supervisor died before it started the job: %w", err)
	}
	if answer.Error != "" {
		return answer.Code, errors.New(answer.Error)
	}
	if answer.Warning != "" {
		env.Console.Warn(errors.New(answer.Warning))
	}
	if answer.Waiting != "" {
		env.Console.Warn(errors.New("waiting for " + answer.Waiting))
	}
	env.Console.Detached(id, answer.Log)
	warnOfLogout(ctx, env)
	return 0, nil
}

// inheritDetached returns the id and launcher that detach passed on, if it did.
func inheritDetached() (job.RunID, *launcher) {
	id := job.RunID(os.Getenv(detachedVar))
	if !id.Valid() {
		return "", nil
	}
	_ = os.Unsetenv(detachedVar) // it fails only on a malformed name
	closeInherited(answerFD)
	syscall.CloseOnExec(answerFD)
	return id, &launcher{pipe: os.NewFile(answerFD, "launcher")}
}
