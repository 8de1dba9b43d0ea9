package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"

	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/reserve"
)

// awaitsThisCommand reports whether the live run with the spec's name cannot end before this quench has:
// because this is a part of one of its hooks, or of its job and is not to be detached.
func awaitsThisCommand(env Env, spec Spec) bool {
	inHook := job.RunID(os.Getenv(job.HookVar)).Name() == spec.Name
	outer := job.RunID(os.Getenv(job.MarkerVar))
	// A tmux window or a submitted job inherits the marker too, but has another origin.
	inJob := outer.Name() == spec.Name && env.Origin(outer) == job.Origin(os.Getenv(job.OriginVar))
	address := control.Address{
		UID: os.Geteuid(), PIDNamespace: env.Place().PIDNamespace, NameHash: job.NameHash(spec.Name),
	}
	return (inHook || inJob && !spec.Detach) && control.Listens(address)
}

// replace cancels the run that has this one's name. A typing mistake must not cost that run.
func (s *supervisor) replace(ctx context.Context) error {
	name := s.run.ID.Name()
	if _, err := exec.LookPath(s.spec.Command[0]); err != nil && !errors.Is(err, exec.ErrDot) {
		return fmt.Errorf("not replacing %s: %w", name, err)
	}
	if s.spec.GPUs > 0 {
		candidates, err := s.look(ctx)
		if err := cmp.Or(err, reserve.CheckCount(s.spec.GPUs, candidates)); err != nil {
			return fmt.Errorf("not replacing %s: %w", name, err)
		}
	}
	doubt, err := s.Replace(ctx, name, job.Steering{Progress: s.Console.Progress})
	if doubt != "" && s.launcher != nil {
		s.launcher.warning = doubt
	} else if doubt != "" {
		s.Console.Warn(errors.New(doubt))
	}
	return err
}

// showReplacing lets a cancel of the name know that there is more to it than the run that answers.
func (s *supervisor) showReplacing() (stop func()) {
	hash := job.ReplacingHash(s.run.ID.Name())
	return control.Show(control.Address{UID: s.run.UID, PIDNamespace: s.run.PIDNamespace, NameHash: hash})
}
