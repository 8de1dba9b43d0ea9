package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/quench-run/quench/internal/claims"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/pattern"
	"github.com/quench-run/quench/internal/stop"
)

func (a *app) claimCommand() *cobra.Command {
	var (
		pid     *int
		key     string
		release bool
	)
	cmd := &cobra.Command{
		Use:     "claim [flags] ID",
		Short:   "Say which row a process works for, where its id exists only inside it",
		Example: "  subprocess.run([\"quench\", \"claim\", run_id], check=True)\n  quench claim --release",
		Long: `With --match claim, that process and its descendants are then the row's job.
A claim lasts until the process ends, makes another, or releases it.
If two tables can have the same id, give --key KEY here, and --match claim:KEY there.`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 && !release {
				return job.Usage(errors.New("give the id to claim, or --release"))
			}
			if err := claims.CheckKey(key); err != nil && cmd.Flags().Changed("key") {
				return err
			}
			e, err := a.open()
			if err != nil {
				return err
			}
			h := e.Host
			p, err := claimant(h, pid, release)
			if err != nil {
				return err
			}
			dead := func(c claims.Claim) bool { return h.Processes.Probe(c.Process) == job.Dead }
			if err := claims.Drop(h.Place, dead); err != nil {
				return err
			}
			if release {
				meant := func(c claims.Claim) bool {
					return c.Process == p.ID && (len(args) == 0 || c.ID == args[0]) && (key == "" || c.Key == key)
				}
				return claims.Release(h.Place, meant)
			}
			return makeClaim(a.ctx, h, p, claims.Row{ID: args[0], Key: key})
		},
	}
	cmd.Flags().Var(
		idFlag{&pid},
		"pid",
		"the `process` that works for the row (default: the one that runs this command)",
	)
	cmd.Flags().StringVar(&key, "key", "", "a `name` for the row's table; only --match claim:NAME then sees the claim")
	cmd.Flags().BoolVar(&release, "release", false, "end the claim, as a pooled worker does after each task")
	return cmd
}

// makeClaim returns once the next tick has begun. Start times then tell what a process starts
// under the claim from what it had before.
func makeClaim(ctx context.Context, h *host.Host, p *job.Process, row claims.Row) error {
	last, tick := claims.Last(h.Place, p), h.Processes.Now()+1
	if err := claims.Make(h.Place, p.ID, row, last, tick); err != nil {
		return err
	}
	err := stop.Stopper{Host: h}.MoveOn(ctx, p.ID, last.Tenure)
	for h.Processes.Now() < tick {
		time.Sleep(time.Millisecond)
	}
	return err
}

// claimant returns the process with this PID, or else the caller.
func claimant(h *host.Host, given *int, releases bool) (*job.Process, error) {
	pid := os.Getppid()
	// A shell that execs its last command hands quench its own claim.
	if releases && given == nil {
		self, _ := h.Read(os.Getpid())
		if self != nil && claims.Last(h.Place, self).ID != "" {
			return self, nil
		}
	}
	if given != nil {
		pid = *given
	}
	p, err := h.Read(pid)
	if p != nil && given == nil && hasAdoptedUs(p) {
		return nil, job.Usage(errors.New("its caller has gone on without it, as after & or sh's &>; give --pid"))
	}
	onlyPassesItOn := func(p *job.Process) bool {
		unclaimed := releases && beginsWithItsOnlyClaim(p) && claims.Last(h.Place, p).ID == ""
		return onlyRunsQuench(p) || p.Program() == "timeout" || unclaimed
	}
	for p != nil && given == nil && onlyPassesItOn(p) {
		pid = p.PPID
		p, err = h.Read(pid)
	}
	switch {
	case err != nil:
		return nil, err
	case p == nil:
		return nil, job.NotFoundError{Name: job.PIDJob(pid), Hint: "that process is gone"}
	case pid <= 1 || p.Kernel:
		return nil, job.Usage(fmt.Errorf("%s cannot be a row's job; give --pid", p.Describe()))
	case p.UID != h.UID && h.UID != 0:
		return nil, job.Usage(fmt.Errorf("%s is another user's", p.Describe()))
	}
	return p, nil
}

// hasAdoptedUs reports whether this quench has inherited what its parent cannot have given it. One such thing is
// another's process group, though a shell gives a pipeline one of its own. The other is an ignored SIGINT, which
// a shell sets for a command in the background.
func hasAdoptedUs(parent *job.Process) bool {
	group := syscall.Getpgrp()
	inAnothersGroup := parent.PGID != group && group != os.Getpid()
	inBackground := signal.Ignored(os.Interrupt) && !parent.Ignores(job.Int)
	return (inAnothersGroup || inBackground) && !parent.IsShell()
}

// trimmings matches a time limit, what joins two streams, and a last word that only hides a failure.
var trimmings = pattern.Lazy(`^timeout \S+ |[<>]&|&>|\|\|\s*(true|:|exit \d+)\s*$|;\s*$`)

// quenchLine returns the command line of a shell that begins with quench, as in a call of os.system; or "".
func quenchLine(p *job.Process) string {
	line, _ := job.FlagValue(p.Args, "-c")
	line = strings.TrimSpace(trimmings().ReplaceAllString(strings.TrimSpace(line), " "))
	program, _, _ := strings.Cut(line, " ")
	if !p.IsShell() || path.Base(program) != path.Base(os.Args[0]) {
		return ""
	}
	return line
}

// onlyRunsQuench reports whether p is such a shell, and ends with this command.
func onlyRunsQuench(p *job.Process) bool {
	line := quenchLine(p)
	return line != "" && !strings.ContainsAny(line, ";&|\n")
}

// beginsWithItsOnlyClaim reports whether p is such a shell, and has nothing of its own to release.
func beginsWithItsOnlyClaim(p *job.Process) bool {
	words := strings.Fields(quenchLine(p))
	return len(words) > 1 && words[1] == "claim" && !slices.Contains(words[2:], "claim")
}
