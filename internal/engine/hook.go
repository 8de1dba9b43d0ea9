package engine

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// hook is a user's command that runs on a job's behalf, outside the job.
type hook struct {
	job.Teardown
	name   string
	ending job.Ending
	dir    string
	env    []string
	of     job.RunID
	as     *job.Account
	output *os.File
}

func (e *Engine) runHook(ctx context.Context, h hook) job.Teardown {
	// The shell changes folder itself: on a dead mount that would otherwise
	// hang quench between fork and exec.
	const script = `cd -- "$1" || exit 126; exec /bin/sh -c "$2"`
	if h.dir == "" {
		h.dir = "."
	}
	if unread(h.output) {
		h.output = nil
	}
	if h.Exact != nil {
		h.dir, h.Command = cmp.Or(string(h.Exact.Dir), h.dir), string(h.Exact.Command)
	}
	result, err := e.runner.Run(ctx, child.Command{
		Args: []string{"/bin/sh", "-c", script, "quench-hook", h.dir, h.Command},
		Env: append([]string{
			"QUENCH_RUN_NAME=" + h.name,
			"QUENCH_EXIT_CODE=" + strconv.Itoa(h.ending.ExitCode),
			"QUENCH_REASON=" + string(h.ending.Reason),
		}, h.env...),
		Output: h.output, As: h.as, Timeout: h.Timeout, HookOf: h.of,
	})
	t := h.Teardown
	switch {
	case errors.Is(err, child.ErrTimeout):
		t.State = job.TeardownTimedOut
	case err != nil:
		e.warn(err)
		t.State, t.ExitCode = job.TeardownFailed, new(job.ExitCannotExecute)
	case result.Code != 0:
		t.State, t.ExitCode = job.TeardownFailed, &result.Code
	default:
		t.State, t.ExitCode = job.TeardownDone, &result.Code
	}
	return t
}

// unread reports whether output is a pipe with no reader, or a terminal that has
// hung up. A hook would die of its first word there.
func unread(output *os.File) bool {
	if output == nil {
		return false
	}
	fds := []unix.PollFd{{Fd: int32(output.Fd())}}
	_, _ = unix.Poll(fds, 0) // a failure reports nothing
	return fds[0].Revents&(unix.POLLERR|unix.POLLHUP) != 0
}

func isPipe(file *os.File) bool {
	info, err := file.Stat()
	return err == nil && info.Mode()&os.ModeNamedPipe != 0
}

// relay copies what is appended to a log to an output, for as long as that takes it.
func relay(log, to *os.File) (stop func()) {
	const pause, limit = 100 * time.Millisecond, time.Second
	from, err := bounded.Call(new(bounded.Gate), limit, func() (*os.File, error) {
		file, err := os.Open(log.Name())
		if err == nil {
			_, _ = file.Seek(0, io.SeekEnd) // at worst, earlier lines are repeated
		}
		return file, err
	})
	if err != nil {
		return func() {}
	}
	stopped, finished := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(finished)
		defer from.Close()
		for last := false; !last; {
			select {
			case <-stopped:
				last = true
			case <-time.After(pause):
			}
			if _, err := io.Copy(to, from); err != nil {
				return
			}
		}
	}()
	return func() {
		close(stopped)
		select {
		case <-finished:
		case <-time.After(limit):
		}
	}
}
