package cli

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/quench-run/quench/internal/engine"
	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
)

// killGrace is ezpz's.
const killGrace = 3 * time.Second

func (a *app) killCommand() *cobra.Command {
	var (
		request job.CancelRequest
		policy  policyFlags
		nodes   nodeFlags
		asJSON  bool
	)
	cmd := &cobra.Command{
		Use:     "kill [STRING]",
		Short:   "Stop my processes whose command line contains STRING; a drop-in for ezpz kill",
		Example: "  quench kill train.py --dry-run\n  quench kill --all-nodes",
		Long: `Without STRING it takes what ezpz launched. Descendants of a match go with it.
Your own shell, editors, pagers, tail and grep are spared. It never asks.`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 1 {
				quoted := job.ShellQuote(strings.Join(args, " "))
				return fmt.Errorf("kill takes one STRING; to match these words together, quote them: quench kill %s",
					quoted)
			}
			return nil
		},
		RunE: func(_ *cobra.Command, args []string) error {
			request.Ezpz = len(args) == 0
			if !request.Ezpz {
				request.Text = &args[0]
			}
			request.Override = policy.override()
			if request.Override.Grace == nil {
				request.Override.Grace = new(killGrace)
			}
			if err := request.Check(); err != nil {
				return err
			}
			e, others, err := a.openFleet(nodes)
			if errors.Is(err, fleet.ErrNoNodes) && !asJSON {
				fmt.Fprintf(a.out, "  %v\n", fleet.ErrNoNodes)
			}
			if err != nil {
				return err
			}
			outliveTerminal()
			return a.kill(e, others, request, asJSON)
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&request.DryRun, "dry-run", false, "list the matches, and stop nothing")
	addNarrowing(flags, &request.Narrowing)
	flags.StringVar(&request.User, "user", "", "take the processes of this `user`, or of \"all\" (root)")
	addJSON(flags, &asJSON)
	policy.add(flags, killGrace)
	policy.addNow()
	nodes.add(flags)
	return cmd
}

func (a *app) kill(e *engine.Engine, others *job.Nodes, request job.CancelRequest, asJSON bool) (err error) {
	var receipt job.Receipt
	if others == nil {
		receipt, err = a.killHere(e, request)
	} else {
		arrived := a.asNodesArrive(asJSON, func(r job.Receipt) { report.Kill(a.page(), r, "no matches") })
		receipt, _, err = e.CancelOnNodes(a.ctx, *others, request, a.steering(), arrived)
	}
	switch {
	case err != nil:
		return err
	case asJSON:
		return a.printReceipt(receipt, true)
	case others == nil:
		report.Kill(a.page(), receipt, report.NothingToKill(request.Text, e.Host.Place.Host))
	default:
		report.FailedNodes(a.page(), receipt.Nodes)
	}
	if !receipt.OK() {
		a.code = exitFailed
	}
	return nil
}

func (a *app) killHere(e *engine.Engine, request job.CancelRequest) (job.Receipt, error) {
	p, err := e.Select(a.ctx, request, false)
	switch {
	case err != nil:
		return job.Receipt{}, err
	case request.DryRun:
		return p.Preview(), nil
	}
	return e.Execute(a.ctx, p, a.steering()), nil
}
