package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/config"
	"github.com/quench-run/quench/internal/engine"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/service"
)

func (a *app) addSweepFlags(flags *pflag.FlagSet, request *job.SweepRequest, policy *policyFlags) *authorityFlags {
	flags.StringVar(&request.User, "user", "",
		"sweep the jobs of this `user`, or of \"all\" (default: mine; for root, all but in tables)")
	flags.IntVar(&request.MaxStops, "max-stops", 0, "stop nothing if more than this `many` jobs have ended at once")
	policy.add(flags, job.DefaultPolicy().Grace)
	policy.addNow()
	return a.addAuthorities(flags).addHooks().addSweeping()
}

func (a *app) sweepCommand() *cobra.Command {
	var (
		request job.SweepRequest
		policy  policyFlags
		nodes   nodeFlags
		stop    stopFlags
		audit   string
	)
	cmd := &cobra.Command{
		Use:   "sweep",
		Short: "Stop the leftovers: processes whose job has ended",
		Example: `  quench sweep
  quench sweep --db "$DATABASE_URL" --table runs --match env:RUN_ID --dry-run`,
		Long: `It asks Slurm, PBS, HTCondor, Grid Engine and Ray about those of their jobs that it
sees, and any table that is given. A job that is not known to have ended is left alone.
Exit 1 means a survivor, a held GPU, or an authority that could not answer.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("declare-ended") && request.Declared == "" {
				return job.Usage(errors.New("--declare-ended is empty"))
			}
			request.Override = policy.override()
			request.DryRun = stop.dryRun
			nodes.recent = true
			a.sweeping = request.Declared == ""
			e, others, err := a.openFleet(nodes)
			if err != nil {
				return err
			}
			stop.ask = !stop.dryRun && !stop.yes
			if audit != "" || request.Declared != "" {
				write := a.auditTo(e.Host, audit)
				e.Audit = func(j job.Job, r job.Receipt) { write(service.AuditLine(e.Host.Place.Host, j, r)) }
			}
			if others == nil {
				p, err := e.Leftovers(a.ctx, request, stop.ask)
				return a.stopHere(stop, p, err, e.Sweep)
			}
			return a.stopOnNodes(stop, func(dryRun bool, only job.Consent) (job.Receipt, job.Consent, error) {
				request.DryRun = dryRun
				request.Only = only
				return e.SweepOnNodes(a.ctx, *others, request, a.steering(), a.receiptsAsTheyArrive(stop, dryRun))
			})
		},
	}
	flags := cmd.Flags()
	a.addSweepFlags(flags, &request, &policy)
	flags.StringVar(&request.Declared, "declare-ended", "",
		"sweep only this `job`, such as slurm:123, at once and without asking its scheduler; for epilogs")
	flags.BoolVar(&request.CheckGPUs, "check-gpus", false,
		"then say gpu-held if a GPU has memory in use that no process can be keeping; for epilogs")
	flags.StringVar(&audit, "audit", "", "append each receipt of this node to this JSON-lines `file`, as watch does")
	stop.add(flags)
	nodes.add(flags)
	return cmd
}

func (a *app) watchCommand() *cobra.Command {
	var (
		request engine.WatchRequest
		policy  policyFlags
		given   config.Watch
		asJSON  bool
	)
	cmd := &cobra.Command{
		Use:     "watch",
		Short:   "Sweep continuously, so that a cancelled job stops within a second",
		Example: `  quench watch --db "$DATABASE_URL" --table runs --match env:RUN_ID`,
		Long:    `It never asks. Try it with --dry-run first. It logs to stderr, and keeps going through outages.`,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			e, err := a.open()
			if err != nil {
				return err
			}
			configured := a.config.Watch
			request.Override = policy.override()
			request.Interval = cmp.Or(given.Interval, configured.Interval).Duration
			request.SchedulerInterval = cmp.Or(given.SchedulerInterval, configured.SchedulerInterval).Duration
			if !cmd.Flags().Changed("max-stops") {
				request.MaxStops = configured.MaxStops
			}
			givenZero := cmd.Flags().Changed("interval") && given.Interval.Duration == 0
			if request.Interval == 0 || request.SchedulerInterval == 0 || givenZero {
				return job.Usage(errors.New("the intervals must be above 0"))
			}
			if request.StopIdle && request.Idle == 0 {
				return job.Usage(errors.New("--stop-idle needs --idle, to say after how long"))
			}
			h := e.Host
			s := service.New(service.Options{
				Log: a.console, JSON: asJSON, Host: h.Place.Host, Interval: request.Interval,
				Audit: a.auditTo(h, given.Audit), Alert: a.alertTo(cmp.Or(given.OnAlert, configured.OnAlert)),
			})
			defer s.Close()
			h.OnWarning = s.Warn
			if err := s.Serve(cmp.Or(given.Metrics, configured.Metrics)); err != nil {
				return err
			}
			outliveTerminal()
			ctx, restore := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
			defer restore()
			context.AfterFunc(ctx, restore) // a second signal does not wait for the stops in progress
			return e.Watch(ctx, request, s)
		},
	}
	flags := cmd.Flags()
	a.addSweepFlags(flags, &request.SweepRequest, &policy).addWatching()
	flags.StringVar(&given.OnAlert, "on-alert", "", "shell `command` that gets JSON on stdin for each new problem")
	flags.Var(&given.Interval, "interval", "how often to look at processes and tables (default 1s)")
	flags.Var(&given.SchedulerInterval, "scheduler-interval",
		"the least time between two questions to a scheduler (default 30s)")
	flags.StringVar(&given.Metrics, "metrics", "",
		"serve /metrics and /healthz on this `address`, such as 127.0.0.1:9477")
	flags.StringVar(&given.Audit, "audit", "",
		"append each receipt to this JSON-lines `file` (default: audit.jsonl in the state folder)")
	flags.Var(spanFlag{&request.Idle}, "idle", "warn of jobs that hold a GPU and have been idle for this long")
	flags.BoolVar(&request.StopIdle, "stop-idle", false, "stop those jobs too")
	flags.BoolVar(&request.DryRun, "dry-run", false, "log and audit what would be stopped, and stop nothing")
	flags.BoolVar(&asJSON, "json", false, "log in JSON")
	return cmd
}

// auditTo returns what appends a line to this file, or else to the usual one.
func (a *app) auditTo(h *host.Host, path string) func(line []byte) {
	path = cmp.Or(path, a.config.Watch.Audit, filepath.Join(h.Store.Dir(), "audit.jsonl"))
	return func(line []byte) { h.Warn(h.Store.Append(path, line, false)) }
}

// alertTo returns what runs a command with an alert on its input, or nil if there is no command.
func (a *app) alertTo(command string) func(line []byte) error {
	const limit = 30 * time.Second
	if command == "" {
		return nil
	}
	return func(line []byte) error {
		result, err := a.runner.Run(a.ctx, child.Command{
			Args: []string{"/bin/sh", "-c", command}, Stdin: bytes.NewReader(line), Timeout: limit,
		})
		return cmp.Or(err, result.Err("the command"))
	}
}
