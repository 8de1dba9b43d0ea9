// Package cli parses the command line, calls the engine, and chooses the exit code.
package cli

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/quench-run/quench/internal/authority/all"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/config"
	"github.com/quench-run/quench/internal/engine"
	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/recovery"
	"github.com/quench-run/quench/internal/report"
)

// Exit codes of every command but run, whose own are in package job.
const (
	exitFailed   = 1
	exitUsage    = 2
	exitNotFound = 3
)

// shortLivedGC lets a command that exits soon finish with hardly a collection.
const shortLivedGC = 400

// app is what all commands share.
type app struct {
	out     *bufio.Writer
	console *report.Console
	runner  child.Runner
	// ctx never ends: a command that can be interrupted makes a context of its own.
	ctx context.Context
	// owners are those of the engine that was opened last.
	owners *all.Owners
	// configPath is --config.
	configPath    string
	config        config.Config
	driverTimeout config.Duration
	// flags are those of the command that is running.
	flags          *pflag.FlagSet
	authorityFlags []*authorityFlags
	// parsed means that the command line was understood.
	parsed bool
	// nodesShown means that each node's receipt was printed as it arrived.
	nodesShown bool
	// code is the exit code, where a command has chosen one.
	code int
}

// Main runs quench with these arguments, and returns its exit code.
func Main(args []string) int {
	a := &app{ctx: context.Background(), out: bufio.NewWriter(os.Stdout)}
	a.console = report.NewConsole(a.out, os.Stderr, terminalWidth(os.Stderr))
	defer a.console.Flush()
	if len(args) == 1 && args[0] == job.GuardCommand {
		return a.guard()
	}
	if len(args) == 1 && args[0] == fleet.NodeCommand {
		return a.node()
	}
	if len(args) == 2 && args[0] == recovery.FallbackCommand && os.Args[0] == "@quench" {
		if recovery.Fallback(args[1]) != nil {
			return exitFailed
		}
		return 0
	}
	root := a.root()
	if len(args) > 0 && strings.HasPrefix(args[0], cobra.ShellCompRequestCmd) {
		completeFlags(root)
	}
	run, _, _ := root.Find([]string{"run"}) // it is always there
	run.Flags().AddFlagSet(root.PersistentFlags())
	root.SetArgs(joinOptionalValues(args, run.Flags()))
	root.SetOut(a.out)
	cmd, err := root.ExecuteC()
	a.console.Flush()
	if flushErr := a.out.Flush(); err == nil {
		err = flushErr
	}
	if err == nil {
		return a.code
	}
	for line := range strings.SplitSeq(strings.TrimSpace(err.Error()), "\n") {
		if line != "" {
			a.console.Print("quench: " + report.Escape(strings.TrimSpace(line)) + "\n")
		}
	}
	if !a.parsed {
		a.console.Print(fmt.Sprintf("quench: see `%s --help`\n", cmd.CommandPath()))
	}
	return a.exitCode(cmd, err)
}

// exitCode is the one place where an error becomes an exit code.
func (a *app) exitCode(cmd *cobra.Command, err error) int {
	switch {
	case a.code != 0:
		return a.code
	case cmd.Name() == "run": // 1 and 2 would read as the job's own
		return job.ExitFailed
	case job.IsUsage(err) || !a.parsed:
		return exitUsage
	case job.IsNotFound(err):
		return exitNotFound
	}
	return exitFailed
}

// Commands returns the tree of commands, for writing manuals from.
func Commands() *cobra.Command { return new(app).root() }

func (a *app) root() *cobra.Command {
	root := &cobra.Command{
		Use:   "quench",
		Short: "Cancelled means gone: stop every process of a job, and no other",
		Example: `  quench run --name train -- torchrun --nproc-per-node 8 train.py
  quench cancel train`,
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			a.parsed = true
			a.flags = cmd.Flags()
			if cmd.Name() != "watch" && cmd.Name() != "run" {
				debug.SetGCPercent(shortLivedGC)
			}
			return flagsFromEnv(cmd.Flags())
		},
	}
	root.SetHelpTemplate(helpTemplate)
	root.PersistentFlags().StringVar(&a.configPath, "config", "", "read this `file` instead of the usual config.toml")
	root.PersistentFlags().Var(&a.driverTimeout, "driver-timeout",
		"how long a listing waits for the GPU driver (default 5s)")
	root.AddCommand(
		a.freeCommand(),
		a.runCommand(), a.cancelCommand(), a.killCommand(), a.lsCommand(), a.showCommand(), a.gpuCommand(),
		a.sweepCommand(), a.watchCommand(), a.whyCommand(), a.doctorCommand(), a.recoverCommand(), a.topCommand(),
		a.logsCommand(), a.waitCommand(), a.fleetCommand(), a.claimCommand(), a.completionCommand(),
	)
	root.SetHelpCommand(helpCommand())
	return root
}

const helpTemplate = `{{with .Example}}Example:
{{.}}

{{end}}{{.Short}}.{{with .Long}}

{{.}}{{end}}

Usage:
  {{if .HasAvailableSubCommands}}{{.CommandPath}} COMMAND{{else}}{{.UseLine}}{{end}}
{{if .HasAvailableSubCommands}}
Commands:{{range .Commands}}{{if .IsAvailableCommand}}
  {{rpad .Name .NamePadding}} {{.Short}}{{end}}{{end}}
{{end}}
Flags:
{{.Flags.FlagUsages}}`

// open loads the configuration, and returns the engine with the authorities of the command that is running.
func (a *app) open() (*engine.Engine, error) {
	if err := a.loadConfig(); err != nil {
		return nil, err
	}
	i := slices.IndexFunc(a.authorityFlags, func(f *authorityFlags) bool { return f.flags == a.flags })
	if i < 0 {
		return a.engine(nil, "")
	}
	return a.consult(a.authorityFlags[i])
}

func (a *app) loadConfig() (err error) {
	a.config, err = config.Load(a.configPath, &a.runner)
	if errors.Is(err, config.ErrUnreachable) {
		a.console.Warn(err)
	} else if err != nil {
		return job.Usage(err)
	}
	return nil
}

// engine returns the engine of this machine. With authorities, it asks those about the jobs of user.
func (a *app) engine(authorities *job.Authorities, user string) (*engine.Engine, error) {
	h, err := host.Open(host.Settings{
		Policy: a.config.Policy(), Keep: a.config.Keep.Duration, OnWarning: a.console.Warn,
		DriverTimeout: cmp.Or(a.driverTimeout, a.config.DriverTimeout).Duration, TeardownLimit: a.teardownLimit(),
	}, &a.runner)
	if err != nil {
		return nil, err
	}
	a.owners = all.Open(h, &a.runner)
	if authorities != nil {
		if err := a.owners.Consult(*authorities, user); err != nil {
			return nil, err
		}
	}
	return engine.New(a.owners.Runs.Stopper(), a.owners.Fleet, a.owners.List), nil
}

// teardownLimit is what --teardown-timeout or the configuration says.
func (a *app) teardownLimit() time.Duration {
	limit := a.config.TeardownTimeout
	if a.flags != nil && a.flags.Changed("teardown-timeout") {
		given, _ := a.flags.Lookup("teardown-timeout").Value.(*config.Duration)
		limit = *given
	}
	return cmp.Or(limit.Duration, job.DefaultTeardownTimeout)
}

// steering catches Ctrl-C only during a verification or a teardown, so that it still gets a receipt.
// Before that, Ctrl-C ends the command, and the next one takes up the stop.
func (a *app) steering() job.Steering {
	steering := job.Steering{Progress: a.console.Progress}
	if !signal.Ignored(os.Interrupt) {
		steering.OnInterrupt = func(ctx context.Context) (context.Context, context.CancelFunc) {
			return signal.NotifyContext(ctx, os.Interrupt)
		}
	}
	return steering
}

// texter is a result that can also be written for people.
type texter interface{ Text(io.Writer) }

// show writes a result as JSON or as text.
func show[T texter](a *app, asJSON bool, result T) error {
	if asJSON {
		return report.JSON(a.out, result)
	}
	result.Text(a.out)
	return nil
}

func terminalWidth(file *os.File) int {
	const assumed = 80
	width, _, err := term.GetSize(int(file.Fd()))
	if err == nil && width < 10 {
		return assumed
	}
	return max(width, 0)
}
