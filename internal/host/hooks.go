package host

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"strconv"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// shell is the real Hooks.
type shell struct{ runner *child.Runner }

func (s shell) Run(ctx context.Context, h Hook) (job.Teardown, error) {
	// The shell changes folder itself: on a dead mount that would otherwise
	// hang quench between fork and exec.
	const script = `cd -- "$1" || exit 126; export ` + job.HookPIDVar + `=$$; exec /bin/sh -c "$2"`
	dir, command := cmp.Or(h.Dir, "."), h.Command
	if h.Exact != nil {
		dir = cmp.Or(string(h.Exact.Dir), dir)
		command = string(h.Exact.Command)
	}
	if Unread(h.Output) {
		h.Output = nil
	}
	if h.As != nil { // Root's current folder may be closed to the user.
		dir = filepath.Join("/", dir)
	}
	if h.Output != nil {
		done := keepFlowing(h.Output)
		defer done()
	}
	result, err := s.runner.Run(ctx, child.Command{
		Args: []string{"/bin/sh", "-c", script, "quench-hook", dir, command},
		Env: append([]string{
			"QUENCH_RUN_NAME=" + h.Name,
			"QUENCH_EXIT_CODE=" + strconv.Itoa(h.Ending.ExitCode),
			"QUENCH_REASON=" + string(h.Ending.Reason),
		}, h.Env...),
		Unset:  []string{"PWD="}, // A shell looks at that folder as it starts.
		Output: h.Output, As: h.As, Timeout: h.Timeout, HookOf: h.Of,
	})
	switch {
	case errors.Is(err, child.ErrTimeout) && ctx.Err() != nil:
		h.CutShort = true
		return h.Reached(job.TeardownInterrupted, nil), nil
	case errors.Is(err, child.ErrTimeout):
		return h.Reached(job.TeardownTimedOut, nil), nil
	case err != nil:
		return h.Reached(job.TeardownFailed, new(job.ExitCannotExecute)), err
	case result.Code != 0:
		return h.Reached(job.TeardownFailed, &result.Code), nil
	}
	return h.Reached(job.TeardownDone, &result.Code), nil
}
