package cli

import (
	"github.com/spf13/cobra"

	"github.com/quench-run/quench/internal/engine"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
)

func (a *app) freeCommand() *cobra.Command {
	var (
		request engine.FreeRequest
		policy  policyFlags
		stop    stopFlags
	)
	cmd := &cobra.Command{
		Use:     "free [GPU...]",
		Short:   "Get my GPUs back: stop my leftovers and orphans on them",
		Example: "  quench free\n  quench free 0,1 --dry-run\n  quench free --idle 2h",
		Long: `It shows what it will stop and what it leaves, and asks. An orphan is a worker whose
launcher is dead, or a process that keeps a dead one's memory. Healthy jobs are left alone.
GPUs are indexes, UUIDs or lists of those; the default is all.
Exit 0 means that what it took is gone, or that there was nothing of mine to take.`,
		RunE: func(_ *cobra.Command, args []string) error {
			request.GPUs = args
			request.Override = policy.override()
			request.DryRun = stop.dryRun
			stop.ask = !stop.dryRun && !stop.yes
			return a.free(request, stop)
		},
	}
	flags := cmd.Flags()
	flags.Var(spanFlag{&request.Idle}, "idle", "also stop my jobs that have been seen idle for this long")
	flags.StringVar(&request.User, "user", "", "act for this `user`, or for \"all\" (root)")
	policy.add(flags, job.DefaultPolicy().Grace)
	policy.addNow()
	stop.add(flags)
	a.addAuthorities(flags).addHooks().addSweeping()
	return cmd
}

func (a *app) free(request engine.FreeRequest, stop stopFlags) error {
	e, err := a.open()
	if err != nil {
		return err
	}
	p, devices, err := e.Free(a.ctx, request, stop.ask)
	if err == nil && stop.ask {
		err = a.confirm(p.Preview())
	}
	if err != nil {
		return err
	}
	var receipt job.Receipt
	if stop.dryRun {
		receipt = p.Preview()
	} else {
		outliveTerminal()
		receipt = e.Execute(a.ctx, p, a.steering())
	}
	if !stop.dryRun && len(p.Steps) > 0 {
		devices = e.Reread(a.ctx, devices)
	}
	if !receipt.OK() {
		a.code = exitFailed
	}
	return show(a, stop.json, report.NewFreed(receipt, devices))
}
