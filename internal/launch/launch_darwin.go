package launch

import (
	"context"
	"errors"
	"fmt"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

func needsLinux() error {
	return fmt.Errorf("run needs Linux; on macOS, use `kill STRING` or `cancel --pid`: %w", errors.ErrUnsupported)
}

// Supervise needs Linux.
func Supervise(context.Context, Env, Spec) (int, error) { return job.ExitFailed, needsLinux() }

// Guard needs Linux.
func Guard(context.Context, func() (Env, error)) error { return needsLinux() }

// LeaveGuard needs Linux.
func LeaveGuard(*child.Runner, job.Run) error { return needsLinux() }

// Layers is empty; a look at the machine says that it needs Linux.
func Layers(*child.Runner) map[job.Layer]error { return nil }
