package cli

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/quench-run/quench/internal/engine"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
)

// stopFlags are common to the commands that stop processes.
type stopFlags struct{ dryRun, yes, json bool }

func (s *stopFlags) add(flags *pflag.FlagSet) {
	flags.BoolVar(&s.dryRun, "dry-run", false, "show what would be stopped, and stop nothing")
	flags.BoolVarP(&s.yes, "yes", "y", false, "do not ask")
	addJSON(flags, &s.json)
}

// stopper plans or carries out a stop: unless only is nil, of just those jobs.
type stopper func(dryRun bool, only []string) (job.Receipt, error)

// stopping runs a stop, after showing its plan and asking if it is broad.
func (a *app) stopping(f stopFlags, broad bool, stop stopper) error {
	var only []string
	if broad && !f.dryRun && !f.yes {
		plan, err := stop(true, nil)
		if err != nil {
			return err
		}
		if err := a.confirm(plan); err != nil {
			return err
		}
		only = []string{}
		for _, j := range plan.Jobs {
			only = append(only, j.ID)
		}
	}
	if !f.dryRun {
		outliveTerminal()
	}
	receipt, err := stop(f.dryRun, only)
	if _, notFound := errors.AsType[engine.NotFoundError](err); err != nil && (!notFound || len(receipt.Jobs) == 0) {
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
	if asJSON {
		return report.JSON(a.out, receipt)
	}
	if len(receipt.Nodes) > 0 && a.nodesShown {
		report.Overall(a.out, receipt)
	} else {
		report.Receipt(a.out, receipt)
	}
	return nil
}

// receiptsAsTheyArrive prints each node's receipt, unless it is only for the question.
func (a *app) receiptsAsTheyArrive(f stopFlags, dryRun bool) func(job.NodeResult, job.Receipt) {
	a.nodesShown = true
	return a.asNodesArrive(f.json || dryRun && !f.dryRun, func(r job.Receipt) {
		if report.Lines(a.out, r); len(r.Stopped)+len(r.Survivors) == 0 && r.OK() {
			fmt.Fprintln(a.out, "  no process to stop")
		}
	})
}

// confirm shows a plan and returns nil if the user agrees to it.
func (a *app) confirm(plan job.Receipt) error {
	canAsk := term.IsTerminal(int(os.Stdin.Fd()))
	if canAsk && len(plan.Stopped) == 0 && len(plan.Jobs) == 0 {
		return nil
	}
	var text strings.Builder
	report.Receipt(&text, plan)
	a.console.Print(text.String())
	// A script is told even when the plan is empty, not first on the day it matters.
	if !canAsk {
		return engine.Usage(errors.New("this selection needs confirming, and there is no terminal to ask on; add --yes"))
	}
	a.console.Print("Stop them? [y/N] ")
	a.console.Flush()
	answer, _ := bufio.NewReader(os.Stdin).ReadString('\n') // no answer is a no
	if !slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer))) {
		return errors.New("not confirmed; nothing was stopped")
	}
	return nil
}
