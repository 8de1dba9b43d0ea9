package engine

import (
	"cmp"
	"context"
	"errors"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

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
	if unread(h.output, 0) {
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

// unread reports whether output is, or within patience becomes, a pipe with no
// reader or a terminal that has hung up. A hook would die of its first word there.
func unread(output *os.File, patience time.Duration) bool {
	if output == nil {
		return false
	}
	if info, err := output.Stat(); err != nil || info.Mode()&os.ModeNamedPipe == 0 {
		patience = 0
	}
	fds := []unix.PollFd{{Fd: int32(output.Fd())}}
	for deadline := time.Now().Add(patience); ; {
		if _, err := unix.Poll(fds, int(max(time.Until(deadline), 0).Milliseconds())); !errors.Is(err, unix.EINTR) {
			return fds[0].Revents&(unix.POLLERR|unix.POLLHUP) != 0
		}
	}
}
