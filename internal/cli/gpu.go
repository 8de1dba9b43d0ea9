package cli

import (
	"github.com/spf13/cobra"

	"github.com/quench-run/quench/internal/engine"
	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/report"
)

func (a *app) gpuCommand() *cobra.Command {
	var (
		nodes  nodeFlags
		asJSON bool
	)
	cmd := &cobra.Command{
		Use:     "gpu",
		Short:   "Show who holds each GPU, and how to stop the leftovers",
		Example: "  quench gpu\n  quench gpu --json",
		Long: `Holders come from each process's own descriptors and mappings, so this shows
what nvidia-smi hides. Exit 1 means that a driver failed or did not answer.`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return gather(a, nodes, fleet.Request{GPUs: true}, asJSON, a.listGPUs)
		},
	}
	cmd.Flags().String("user", "", "give verdicts for the rows and batch jobs of this `user`, or of \"all\" (root)")
	addJSON(cmd.Flags(), &asJSON)
	nodes.add(cmd.Flags())
	a.addAuthorities(cmd.Flags())
	return cmd
}

func (a *app) listGPUs(e *engine.Engine) (report.GPUList, error) {
	overview, err := e.Overview(a.ctx, "all", true)
	return report.GPUs(e.Host.Place.Host, e.Host.UID, overview.Devices, overview.Errors), err
}
