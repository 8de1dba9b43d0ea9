package cli

import (
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/quench-run/quench/internal/claims"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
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
			dead := func(c claims.Claim) bool { return h.IsDead(c.Process) }
			if err := claims.Drop(h.Place, dead); err != nil {
				return err
			}
			if release {
				meant := func(row claims.Row) bool {
					return (len(args) == 0 || row.ID == args[0]) && (key == "" || row.Key == key)
				}
				return claims.Release(h.Place, p, meant)
			}
			h.Warn(claims.CheckShared())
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
