// Package cli parses the command line, calls the engine, and chooses the exit code.
package cli

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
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
	verbose        bool
	// parsed means that the command line was understood.
	parsed bool
	// nodesShown means that each node's receipt was printed as it arrived.
	nodesShown bool
	// sweeping means that the receipt is about whatever a sweep has found, and not about jobs that were named.
	sweeping bool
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
	if len(args) > 0 && meant(args[0]) != "" {
		a.console.Print(fmt.Sprintf("quench: there is no command %q; %s\n", args[0], meant(args[0])))
		return exitUsage
	}
	if len(args) > 1 && args[0] == "-v" {
		a.console.Print("quench: before a command, -v means --version; to see more, write it after the command\n")
		return exitUsage
	}
	root := a.root(args)
	if len(args) > 0 && strings.HasPrefix(args[0], cobra.ShellCompRequestCmd) {
		completeFlags(root)
	}
	if run, _, err := root.Find([]string{"run"}); err == nil {
		run.Flags().AddFlagSet(root.PersistentFlags())
		args = joinOptionalValues(args, run.Flags())
	}
	root.SetArgs(args)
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
func Commands() *cobra.Command { return new(app).root(nil) }

// root returns the tree of commands. If args begin with one, it builds no other, since every start would pay for that.
func (a *app) root(args []string) *cobra.Command {
	root := &cobra.Command{
		Use:   "quench",
		Short: "Cancelled means gone: stop every process of a job, and no other",
		Example: `  quench free
  quench run --name train -- torchrun --nproc-per-node 8 train.py
  quench cancel train`,
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			a.parsed = true
			a.flags = cmd.Flags()
			a.console.Style = a.styleOf(os.Stderr)
			if cmd.Name() != "watch" && cmd.Name() != "run" {
				debug.SetGCPercent(shortLivedGC)
			}
			return flagsFromEnv(cmd.Flags())
		},
	}
	root.SetHelpFunc(a.help)
	root.PersistentFlags().StringVar(&a.configPath, "config", "", "read this `file` instead of the usual config.toml")
	root.PersistentFlags().Var(&a.driverTimeout, "driver-timeout",
		"how long a listing waits for the GPU driver (default 5s)")
	commands := a.commands()
	if i := slices.IndexFunc(commands, func(c command) bool { return len(args) > 0 && c.name == args[0] }); i >= 0 {
		commands = commands[i : i+1]
	}
	for _, c := range commands {
		cmd := c.build()
		// Before a command, -v is --version.
		cmd.Flags().BoolVarP(&a.verbose, "verbose", "v", false, "also show evidence, tokens, UUIDs and rare advice")
		root.AddCommand(cmd)
	}
	root.SetHelpCommand(a.helpCommand())
	return root
}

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
type texter interface{ Text(report.Page) }

// show writes a result as JSON or as text.
func show[T texter](a *app, asJSON bool, result T) error {
	if asJSON {
		return report.JSON(a.out, result)
	}
	result.Text(a.page())
	return nil
}

// page is stdout, for text.
func (a *app) page() report.Page { return report.Page{Writer: a.out, Style: a.styleOf(os.Stdout)} }

func (a *app) styleOf(stream *os.File) report.Style {
	wanted := os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
	return report.Style{Verbose: a.verbose, Colour: wanted && term.IsTerminal(int(stream.Fd()))}
}

func terminalWidth(file *os.File) int {
	const assumed = 80
	width, _, err := term.GetSize(int(file.Fd()))
	if err == nil && width < 10 {
		return assumed
	}
	return max(width, 0)
}
