package cli

import (
	"github.com/spf13/cobra"

	"github.com/quench-run/quench/internal/report"
)

func (a *app) gpuCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:     "gpu",
		Short:   "Show who holds each GPU, and how to stop the leftovers",
		Example: "  quench gpu\n  quench gpu --json",
		Long: `Holders come from each process's own descriptors and mappings, so this shows
what nvidia-smi hides. Exit 1 means that a driver failed or did not answer.`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			e, err := a.open()
			if err != nil {
				return err
			}
			devices, failures, err := e.GPUs()
			if err != nil {
				return err
			}
			if len(failures) > 0 {
				a.code = exitFailed
			}
			return show(a, asJSON, report.GPUs(e.Host(), devices, failures))
		},
	}
	addJSON(cmd.Flags(), &asJSON)
	return cmd
}
