package cli

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/quench-run/quench/internal/config"
	"github.com/quench-run/quench/internal/engine"
	"github.com/quench-run/quench/internal/job"
)

// flagsFromEnv gives flags that were not typed the value of their variable:
// --grace has QUENCH_GRACE. Flags that select or confirm have none, since a
// forgotten variable must not widen a kill.
func flagsFromEnv(flags *pflag.FlagSet) error {
	for _, name := range []string{"config", "grace", "signal", "timeout", "teardown-timeout", "driver-timeout", "via", "fanout", "connect-timeout"} {
		key := "QUENCH_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
		if flag, value := flags.Lookup(name), os.Getenv(key); flag != nil && !flag.Changed && value != "" {
			if err := flags.Set(name, value); err != nil {
				return engine.Usage(fmt.Errorf("%s: %w", key, err))
			}
		}
	}
	return nil
}

// planFlags are the flags that shape the stop ladder.
type planFlags struct {
	flags          *pflag.FlagSet
	grace, timeout config.Duration
	signal         config.Signal
	now, shared    bool
}

func (p *planFlags) add(flags *pflag.FlagSet, grace time.Duration) {
	defaults := config.Default()
	p.flags, p.grace.Duration, p.timeout, p.signal = flags, grace, defaults.Timeout, defaults.Signal
	flags.Var(&p.grace, "grace", "time from the first signal to KILL")
	flags.Var(&p.signal, "signal", "the first signal")
	flags.Var(&p.timeout, "timeout", "how long to wait, after KILL, for the processes and GPU memory to go")
	flags.BoolVar(&p.shared, "include-shared", false, "also stop shared daemons that the job started, such as tmux or ssh-agent")
}

func (p *planFlags) addNow() {
	p.flags.BoolVar(&p.now, "now", false, "send KILL at once")
}

// override returns the parts of the plan that the user gave.
func (p *planFlags) override() job.Override {
	o := job.Override{IncludeShared: p.shared}
	if p.flags.Changed("grace") {
		o.Grace = &p.grace.Duration
	}
	if p.now {
		o.Grace = new(time.Duration)
	}
	if p.flags.Changed("signal") {
		o.Signal = &p.signal.Signal
	}
	if p.flags.Changed("timeout") {
		o.Timeout = &p.timeout.Duration
	}
	return o
}

// given returns value if its flag was set, and otherwise nil.
func given[T string | int](flags *pflag.FlagSet, name string, value T) *T {
	if !flags.Changed(name) {
		return nil
	}
	return &value
}

func addJSON(flags *pflag.FlagSet, asJSON *bool) {
	flags.BoolVar(asJSON, "json", false, "print JSON")
}

// joinOptionalValues lets `--wait-gpu 5m` mean `--wait-gpu=5m`. The parser
// would take the value of a flag that can stand alone for the command to run.
func joinOptionalValues(args []string) []string {
	i := slices.Index(args, "--wait-gpu")
	if i < 0 || i+1 == len(args) || slices.Contains(args[:i], "--") {
		return args
	}
	if _, err := config.ParseDuration(args[i+1]); err != nil {
		return args
	}
	return slices.Concat(args[:i], []string{args[i] + "=" + args[i+1]}, args[i+2:])
}
