package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/report"
)

// stopFlags are common to the commands that stop processes.
type stopFlags struct {
	dryRun, yes, json bool
	// ask means that the plan is shown first, and the user asked.
	ask bool
}

func (s *stopFlags) add(flags *pflag.FlagSet) {
	flags.BoolVar(&s.dryRun, "dry-run", false, "show what would be stopped, and stop nothing")
	flags.BoolVarP(&s.yes, "yes", "y", false, "do not ask")
	addJSON(flags, &s.json)
}

// executor carries out a plan.
type executor func(context.Context, plan.Plan, job.Steering) job.Receipt

// stopHere shows a plan, asks, or carries it out. err is what kept other jobs out of it.
func (a *app) stopHere(f stopFlags, p plan.Plan, err error, execute executor) error {
	if err != nil && (f.ask || len(p.Steps) == 0) {
		return err
	}
	if f.dryRun {
		return errors.Join(err, a.printReceipt(p.Preview(), f.json))
	}
	if f.ask {
		if err := a.confirm(p.Preview()); err != nil {
			return err
		}
	}
	outliveTerminal()
	return errors.Join(err, a.printReceipt(execute(a.ctx, p, a.steering()), f.json))
}

// nodesStop plans or carries out a stop on many nodes. Unless only is nil, it is of just what that covers.
type nodesStop func(dryRun bool, only job.Consent) (job.Receipt, job.Consent, error)

// stopOnNodes is stopHere for many nodes. No node keeps a plan, so each is told what the user has agreed to.
func (a *app) stopOnNodes(f stopFlags, stop nodesStop) error {
	var only job.Consent
	if f.ask {
		preview, consent, err := stop(true, nil)
		if err != nil {
			return err
		}
		if err := a.confirm(preview); err != nil {
			return err
		}
		only = consent
	}
	if !f.dryRun {
		outliveTerminal()
	}
	receipt, _, err := stop(f.dryRun, only)
	if err != nil && (!job.IsNotFound(err) || len(receipt.Jobs) == 0) {
		return err
	}
	return errors.Join(err, a.printReceipt(receipt, f.json))
}

// outliveTerminal keeps a stop from being left half done by a dropped
// connection or a closed pipe. Catching, unlike ignoring, is not inherited.
func outliveTerminal() { signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP, syscall.SIGPIPE) }

func (a *app) printReceipt(receipt job.Receipt, asJSON bool) error {
	if !receipt.OK() {
		a.code = exitFailed
	}
	switch {
	case asJSON:
		return report.JSON(a.out, receipt)
	case len(receipt.Nodes) > 0 && a.nodesShown:
		report.Overall(a.page(), receipt)
	case a.sweeping:
		report.Swept(a.page(), receipt)
	default:
		report.Receipt(a.page(), receipt)
	}
	return nil
}

// receiptsAsTheyArrive prints each node's receipt, unless it is only for the question.
func (a *app) receiptsAsTheyArrive(f stopFlags, dryRun bool) func(job.NodeResult, job.Receipt) {
	a.nodesShown = true
	return a.asNodesArrive(f.json || dryRun && !f.dryRun, func(r job.Receipt) {
		report.Lines(a.page(), r)
		if len(r.Stopped)+len(r.Survivors) == 0 && r.OK() {
			fmt.Fprintln(a.out, "  no process to stop")
		}
	})
}

// confirm shows a plan and returns nil if the user agrees to it.
func (a *app) confirm(preview job.Receipt) error {
	canAsk := term.IsTerminal(int(os.Stdin.Fd()))
	if canAsk && len(preview.Stopped) == 0 && len(preview.Jobs) == 0 {
		return nil
	}
	var text strings.Builder
	report.Receipt(report.Page{Writer: &text, Style: a.console.Style}, preview)
	a.console.Print(text.String())
	// A script is told even when the plan is empty, not first on the day it matters.
	if !canAsk {
		return job.Usage(errors.New("this selection needs confirming, and there is no terminal to ask on; add --yes"))
	}
	a.console.Print("Stop them? [y/N] ")
	a.console.Flush()
	answer, _ := bufio.NewReader(os.Stdin).ReadString('\n') // no answer is a no
	if !slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer))) {
		return errors.New("not confirmed; nothing was stopped")
	}
	return nil
}
