package cli

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/top"
)

func (a *app) topCommand() *cobra.Command {
	var user string
	cmd := &cobra.Command{
		Use:     "top",
		Short:   "Watch GPUs and jobs live, and cancel from there",
		Example: "  quench top",
		Long: `Keys: j/k move, space marks, c shows the plan of a cancel, f that of a free, and y
carries a plan out. w asks why, / filters, ? helps, q quits. It honours NO_COLOR.`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			if terminalWidth(os.Stdout) == 0 {
				return job.Usage(errors.New("top needs a terminal; for a script, use `quench ls` or `quench gpu`"))
			}
			e, err := a.open()
			if err != nil {
				return err
			}
			return top.Run(a.ctx, e, user, os.Getenv("NO_COLOR") == "")
		},
	}
	cmd.Flags().StringVar(&user, "user", "",
		"show the jobs of this `user`, or of \"all\" (default: mine, and all on GPUs)")
	a.addAuthorities(cmd.Flags())
	return cmd
}
