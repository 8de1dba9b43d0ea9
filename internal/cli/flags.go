package cli

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/quench-run/quench/internal/config"
	"github.com/quench-run/quench/internal/job"
)

// flagsFromEnv gives flags that were not typed the value of their variable:
// --grace has QUENCH_GRACE. Flags that select or confirm have none, since a
// forgotten variable must not widen a kill.
func flagsFromEnv(flags *pflag.FlagSet) error {
	names := []string{
		"config", "grace", "signal", "timeout", "teardown-timeout", "driver-timeout", "via", "fanout",
		"connect-timeout", "db-timeout", "ray", "interval", "scheduler-interval", "metrics", "audit",
	}
	for _, name := range names {
		key := "QUENCH_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
		flag, value := flags.Lookup(name), os.Getenv(key)
		if flag == nil || flag.Changed || value == "" {
			continue
		}
		if _, exempt := flag.Annotations[notFromEnv]; exempt {
			continue
		}
		if err := flags.Set(name, value); err != nil {
			return job.Usage(fmt.Errorf("%s: %w", key, err))
		}
	}
	return nil
}

// notFromEnv marks a flag that shares only its name with one that a variable may set.
const notFromEnv = "not-from-env"

// policyFlags are the flags that shape the stop ladder.
type policyFlags struct {
	flags          *pflag.FlagSet
	grace, timeout config.Duration
	signal         config.Signal
	now, shared    bool
}

func (p *policyFlags) add(flags *pflag.FlagSet, grace time.Duration) {
	defaults := config.Default()
	p.flags = flags
	p.grace.Duration = grace
	p.timeout = defaults.Timeout
	p.signal = defaults.Signal
	flags.Var(&p.grace, "grace", "time from the first signal to KILL")
	flags.Var(&p.signal, "signal", "the first signal")
	flags.Var(&p.timeout, "timeout", "how long to wait, after KILL, for the processes and GPU memory to go")
	flags.BoolVar(&p.shared, "include-shared", false,
		"also stop shared daemons that the job started, such as tmux or ssh-agent")
}

func (p *policyFlags) addNow() {
	p.flags.BoolVar(&p.now, "now", false, "send KILL at once")
}

// override returns the parts of the policy that the user gave.
func (p *policyFlags) override() job.Override {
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

// textFlag is a selector that may be given once. Letting the last one win
// would widen `--env A=1 --env B=2` to all of B=2.
type textFlag struct{ value **string }

func (textFlag) Type() string   { return "string" }
func (textFlag) String() string { return "" }

func (f textFlag) Set(text string) error {
	if *f.value != nil {
		return errors.New("it can be given only once")
	}
	*f.value = &text
	return nil
}

// idFlag is a group's number, given once. It is always decimal: the parser's
// own integers read 01000 as octal.
type idFlag struct{ value **int }

func (idFlag) Type() string   { return "int" }
func (idFlag) String() string { return "" }

func (f idFlag) Set(text string) error {
	n, err := parseID(text)
	if *f.value != nil {
		return errors.New("it can be given only once")
	}
	*f.value = &n
	return err
}

// spanFlag is a duration that narrows a selection. Zero would not, so it is refused.
type spanFlag struct{ value *time.Duration }

func (spanFlag) Type() string   { return "duration" }
func (spanFlag) String() string { return "" }

func (f spanFlag) Set(text string) error {
	span, err := config.ParseDuration(text)
	if err == nil && span <= 0 {
		return errors.New("it must be above 0")
	}
	*f.value = span
	return err
}

func addNarrowing(flags *pflag.FlagSet, n *job.Narrowing) {
	flags.Var(spanFlag{&n.OlderThan}, "older-than", "only what started at least this long ago")
	flags.Var(spanFlag{&n.Idle}, "idle", "only what has been seen idle for this long")
}

// listFlag is a selector that takes a list, repeated or separated by commas.
type listFlag struct{ value **string }

func (listFlag) Type() string   { return "string" }
func (listFlag) String() string { return "" }

func (f listFlag) Set(text string) error {
	if *f.value != nil {
		text = **f.value + "," + text
	}
	*f.value = &text
	return nil
}

// pidsFlag is PIDs, repeated or separated by commas.
type pidsFlag struct{ pids *[]int }

func (pidsFlag) Type() string   { return "pid" }
func (pidsFlag) String() string { return "" }

func (f pidsFlag) Set(text string) error {
	for word := range strings.SplitSeq(text, ",") {
		pid, err := parseID(word)
		if err != nil {
			return err
		}
		*f.pids = append(*f.pids, pid)
	}
	return nil
}

func parseID(text string) (int, error) {
	n, err := strconv.ParseUint(strings.TrimSpace(text), 10, 31)
	if err != nil {
		return 0, errors.New("it must be a whole number, above 0 and below 2^31")
	}
	return int(n), nil
}

func addJSON(flags *pflag.FlagSet, asJSON *bool) {
	flags.BoolVar(asJSON, "json", false, "print JSON")
}

// joinOptionalValues lets `--wait-gpu 5m` mean `--wait-gpu=5m`. The parser
// would take the value of a flag that can stand alone for the command to run.
func joinOptionalValues(args []string, run *pflag.FlagSet) []string {
	for i := slices.Index(args, "run") + 1; i > 0 && i+1 < len(args); i++ {
		name, isLong := strings.CutPrefix(args[i], "--")
		if !strings.HasPrefix(args[i], "-") || args[i] == "--" || args[i] == "-" {
			break // the rest is the job's
		}
		if !isLong {
			if strings.TrimLeft(name, "-dv") == "n" { // Only -n takes a value.
				i++
			}
			continue
		}
		if _, err := config.ParseDuration(args[i+1]); name == "wait-gpu" && err == nil {
			return slices.Concat(args[:i], []string{args[i] + "=" + args[i+1]}, args[i+2:])
		}
		if flag := run.Lookup(name); flag != nil && flag.NoOptDefVal == "" {
			i++
		}
	}
	return args
}
