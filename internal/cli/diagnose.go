package cli

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/config"
	"github.com/quench-run/quench/internal/diagnose"
	"github.com/quench-run/quench/internal/engine"
	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/launch"
	"github.com/quench-run/quench/internal/recovery"
	"github.com/quench-run/quench/internal/report"
)

func (a *app) whyCommand() *cobra.Command {
	var (
		user   string
		asJSON bool
	)
	cmd := &cobra.Command{
		Use:               "why PID|JOB",
		Short:             "Explain why a process will not die, and what to try next",
		Example:           "  quench why 4242\n  sudo quench why train --json",
		Args:              oneArgument("a PID, or a job from `quench ls`"),
		ValidArgsFunction: a.completeJobs(false),
		RunE: func(_ *cobra.Command, args []string) error {
			if runtime.GOOS != "linux" {
				return fmt.Errorf("why needs Linux: %w", errors.ErrUnsupported)
			}
			e, err := a.open()
			if err != nil {
				return err
			}
			diagnoses, err := e.Why(a.ctx, args[0], user)
			if err != nil {
				return err
			}
			return show(a, asJSON, report.Diagnoses{Processes: diagnoses})
		},
	}
	cmd.Flags().StringVar(&user, "user", "", "look among the jobs of this `user`")
	addJSON(cmd.Flags(), &asJSON)
	a.addAuthorities(cmd.Flags())
	return cmd
}

func (a *app) doctorCommand() *cobra.Command {
	var (
		nodes          nodeFlags
		asJSON, strays bool
	)
	cmd := &cobra.Command{
		Use:     "doctor",
		Short:   "Check the machine: tracking layers, driver, Xids, leftovers, unkillable processes",
		Example: "  quench doctor\n  sudo quench doctor --json",
		Long:    "It changes nothing. Exit 0 is healthy and 1 needs attention, so it serves as a node health check.",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return gather(a, nodes, fleet.Request{Doctor: true, Strays: strays}, asJSON, a.checkHealth(strays))
		},
	}
	cmd.Flags().BoolVar(&strays, "strays", false, "also report what uses a GPU outside any scheduler's job")
	addJSON(cmd.Flags(), &asJSON)
	nodes.add(cmd.Flags())
	a.addAuthorities(cmd.Flags())
	return cmd
}

func (a *app) checkHealth(strays bool) func(*engine.Engine) (report.Health, error) {
	return func(e *engine.Engine) (report.Health, error) {
		m := diagnose.Machine{Layers: launch.Layers(&a.runner)}
		if strays {
			m.Schedulers = e.Schedulers()
		}
		checks, err := diagnose.Examine(a.ctx, e.Host, m, func() (job.Overview, error) { return e.Everything(a.ctx) })
		return report.NewHealth(version(), append(checks, e.CheckConfigured(a.ctx)...)), err
	}
}

// longestSettle keeps a rung that has not helped from using up all of --timeout.
const longestSettle = 20 * time.Second

func (a *app) recoverCommand() *cobra.Command {
	var (
		request recovery.Request
		subject recovery.Subject
		policy  policyFlags
		stop    stopFlags
		gpu     *string
		upTo    string
		after   = config.Duration{Duration: 5 * time.Minute}
	)
	cmd := &cobra.Command{
		Use:   "recover --gpu N|UUID",
		Short: "Get a GPU back: stop its leftovers, reset it, and if allowed reload or reboot",
		Example: "  sudo quench recover --gpu 0                       # the plan\n" +
			"  sudo quench recover --gpu 0 --up-to sysrq --yes",
		Long: `It acts only with --yes, and checks after each rung whether the GPU is back.
It refuses a rung that would hit a job that is wanted or unknown.`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			request.UpTo = job.Rung(upTo)
			switch {
			case gpu == nil || *gpu == "":
				return job.Usage(errors.New("say which GPU with --gpu; `quench gpu` lists them"))
			case !slices.Contains(job.Rungs(), request.UpTo):
				return job.Usage(fmt.Errorf("--up-to %q is none of %v", upTo, job.Rungs()))
			case after.Duration == 0:
				return job.Usage(errors.New("--sysrq-after must be above 0"))
			}
			request.Act = stop.yes && !stop.dryRun
			request.SysRqAfter = after.Duration
			e, err := a.open()
			if err != nil {
				return err
			}
			request.Settle = min(e.Host.Policy.With(policy.override()).Timeout, longestSettle)
			if request.Act {
				request.Interrupted = a.outliveLogin()
			}
			subject.GPU = *gpu
			subject.Host = e.Host
			subject.Runner = &a.runner
			subject.Jobs = &engine.Occupants{Engine: e, Override: policy.override(), Steering: a.steering()}
			result, err := recovery.Recover(request, subject.Machine(a.ctx, a.steering()))
			if err != nil {
				return err
			}
			if result.Outcome != job.RecoveryBack && result.Outcome != job.RecoveryPlanned {
				a.code = exitFailed
			}
			return show(a, stop.json, report.Recovery(result))
		},
	}
	flags := cmd.Flags()
	flags.Var(textFlag{&gpu}, "gpu", "the GPU's `index or UUID`")
	flags.StringVar(&upTo, "up-to", string(job.RungReset), "the last `rung`: stop, reset, reload, reboot or sysrq")
	flags.StringArrayVar(&subject.Sacrifice, "sacrifice", nil,
		"stop this `job` too, though it may be wanted (repeatable)")
	flags.Var(&after, "sysrq-after", "how long the orderly reboot may take before it is forced")
	policy.add(flags, job.DefaultPolicy().Grace)
	policy.addNow()
	stop.add(flags)
	flags.Lookup("yes").Usage = "carry the plan out"
	a.addAuthorities(flags)
	return cmd
}

// outliveLogin lets a rung that has stopped daemons get to start them again, however many signals
// a dropped connection sends. It returns what is closed at the first that asks quench to end.
func (a *app) outliveLogin() <-chan struct{} {
	outliveTerminal()
	if os.Geteuid() == 0 {
		cgroup.LeaveLogin()
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM, syscall.SIGQUIT)
	interrupted := make(chan struct{})
	go func() {
		<-signals
		close(interrupted)
		a.console.Warn(errors.New("interrupted; finishing the rung that has begun"))
	}()
	return interrupted
}

// oneArgument is cobra.ExactArgs(1), with an error that says what is wanted.
func oneArgument(what string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) != 1 {
			return fmt.Errorf("%s takes one argument: %s", cmd.Name(), what)
		}
		return nil
	}
}
