package cli

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/quench-run/quench/internal/config"
	"github.com/quench-run/quench/internal/engine"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/launch"
)

// pruneOdds makes one run in this many prune old records, so that the folder
// stays bounded for users who only ever run.
const pruneOdds = 50

type runOptions struct {
	spec                                launch.Spec
	watch                               watchFlags
	nodes                               nodeFlags
	policy                              policyFlags
	gpus                                *int
	teardown, as                        string
	teardownTimeout, timeLimit, waitGPU config.Duration
}

func (a *app) runCommand() *cobra.Command {
	o := runOptions{teardownTimeout: config.Default().TeardownTimeout}
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND...",
		Short: "Run a command, and leave nothing behind however it ends",
		Example: `  quench run --name train --teardown './bundle.sh' -- torchrun --nproc-per-node 8 train.py
  quench run --stall 10m --fail-on 'CUDA error' --restart 3 -- python train.py`,
		Long: `The job keeps the real terminal and streams, and its exit status comes back.
Otherwise: 143 cancelled; 124 a time limit, stall or error line; 125 quench
failed, or a job that exited 0 left something behind; 126 cannot execute;
127 not found.`,
		RunE: func(cmd *cobra.Command, args []string) error {
			e, nodes, err := a.openFleet(o.nodes)
			if err != nil {
				return err
			}
			o.spec.Nodes = nodes
			if err := o.complete(cmd.Flags(), args, e, a.config); err != nil {
				return err
			}
			a.console.Shared = true
			if rand.IntN(pruneOdds) == 0 {
				go e.Prune()
			}
			a.code, err = launch.Supervise(a.ctx, a.keeping(e), o.spec)
			return err
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	flags.BoolVar(&o.spec.NoContainers, "no-containers", false,
		"do not follow the Docker containers that the job starts")
	flags.StringVarP(&o.spec.Name, "name", "n", "",
		"`name` for cancel and show: letters, digits and ._- (default: generated)")
	o.policy.add(flags, job.DefaultPolicy().Grace)
	flags.StringVar(&o.teardown, "teardown", "", "shell `command` to run once, after the job is gone, however it ended")
	flags.Var(&o.teardownTimeout, "teardown-timeout", "time limit of the teardown")
	flags.Var(&o.timeLimit, "time-limit", "stop the job after this long")
	flags.Var(idFlag{&o.gpus}, "gpus",
		"wait for this `number` of clean GPUs, reserve them, and show the job only those")
	flags.Var(&o.waitGPU, "wait-gpu",
		"wait this long at most for --gpus; alone, wait for and reserve all GPUs that the job can see")
	flags.StringVar(&o.spec.Log, "log", "", "add the job's output to this `file`")
	flags.StringVar(&o.spec.Receipt, "receipt", "", "write the receipt to this `file`, as JSON, when the run ends")
	flags.Lookup("wait-gpu").NoOptDefVal = "1h"
	flags.BoolVar(&o.spec.Interactive, "interactive", false, "leave Ctrl-C to the job, for a debugger or a REPL")
	flags.BoolVarP(&o.spec.Detach, "detach", "d", false,
		"run in the background with output to a log file, and print the name")
	flags.BoolVar(&o.spec.DieWithParent, "die-with-parent", false,
		"stop the job when the process that started quench exits")
	flags.BoolVar(&o.spec.Transparent, "transparent", false,
		"pass every signal on to the job, and end just as it does; for a scheduler's job wrapper")
	flags.Var(idFlag{&o.spec.TrackGID}, "track-gid", "give the job this unused `group`, which it cannot drop (root)")
	flags.StringVar(&o.as, "as", "", "run the job as this otherwise idle `account`, and stop all that it runs (root)")
	o.watch.add(flags, &o.spec)
	o.nodes.add(flags)
	return cmd
}

// complete checks the flags and fills in the spec.
func (o *runOptions) complete(flags *pflag.FlagSet, args []string, e *engine.Engine, c config.Config) error {
	spec := &o.spec
	spec.Command = args
	spec.Policy = e.Host.Policy.With(o.policy.override())
	spec.TimeLimit = o.timeLimit.Duration
	if flags.Changed("wait-gpu") {
		spec.WaitGPU = &o.waitGPU.Duration
	}
	switch {
	case len(args) == 0:
		return errors.New("no command; write it after --, as in: quench run -- python train.py")
	case spec.Detach && (spec.DieWithParent || spec.Interactive):
		return errors.New("--detach cannot go with --die-with-parent or --interactive")
	case spec.Transparent && (spec.Detach || flags.Changed("restart")):
		return errors.New("--transparent cannot go with --detach or --restart")
	case (flags.Changed("as") || spec.TrackGID != nil) && os.Geteuid() != 0:
		return errors.New("--as and --track-gid need root")
	case spec.TrackGID != nil && *spec.TrackGID == 0:
		return errors.New("--track-gid must be a group number above 0")
	case o.gpus != nil && *o.gpus == 0:
		return errors.New("--gpus must be at least 1")
	case flags.Changed("teardown-timeout") && o.teardownTimeout.Duration == 0:
		return errors.New("--teardown-timeout must be above 0")
	}
	if err := job.CheckName(spec.Name); err != nil && flags.Changed("name") {
		return fmt.Errorf("--name: %w", err)
	}
	if o.gpus != nil {
		spec.GPUs = *o.gpus
	}
	if err := errors.Join(o.watch.complete(spec), completeFiles(flags, spec)); err != nil {
		return err
	}
	spec.Teardown = teardownOf(flags, o.teardown, o.teardownTimeout, c)
	if !flags.Changed("as") {
		return nil
	}
	account, err := e.Host.Accounts.Lookup(o.as)
	if err == nil && account.UID == 0 {
		err = errors.New("every process of the account is stopped with the job, so it cannot be root")
	}
	if err != nil {
		return fmt.Errorf("--as: %w", err)
	}
	spec.As = &account
	return nil
}

func teardownOf(flags *pflag.FlagSet, command string, timeout config.Duration, c config.Config) *job.Teardown {
	if command == "" {
		return nil
	}
	if !flags.Changed("teardown-timeout") {
		timeout = c.TeardownTimeout
	}
	if timeout.Duration == 0 {
		timeout.Duration = job.DefaultTeardownTimeout
	}
	return &job.Teardown{Command: command, Timeout: timeout.Duration, State: job.TeardownPending}
}

// keeping makes this process a run's keeper, and returns what it works with.
func (a *app) keeping(e *engine.Engine) launch.Env {
	return launch.Env{
		Services: a.owners.Runs.Keeping(), Console: a.console, Runner: &a.runner, Candidates: e.Candidates,
	}
}

// guard is the main function of the process that outlives a killed supervisor.
func (a *app) guard() int {
	err := launch.Guard(a.ctx, func() (launch.Env, error) {
		a.config = config.Default() // the run's own settings came down the pipe
		e, err := a.engine(nil, "")
		if err != nil {
			return launch.Env{}, err
		}
		return a.keeping(e), nil
	})
	if err != nil {
		return exitFailed
	}
	return 0
}
