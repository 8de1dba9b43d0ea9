package cli

import (
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/spf13/pflag"

	"github.com/quench-run/quench/internal/config"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/launch"
)

// watchFlags are the flags of run that notice a broken job, and restart it.
type watchFlags struct {
	stall, startWithin, backoff, beforeStopTimeout config.Duration
	beforeStop, restart                            string
	progress, failOn, doneOn                       []string
}

func (w *watchFlags) add(flags *pflag.FlagSet, spec *launch.Spec) {
	w.backoff.Duration = time.Second
	w.beforeStopTimeout.Duration = 30 * time.Second
	flags.Var(&w.stall, "stall",
		"stop the job after this long without progress: output, or a change to a followed file")
	flags.Var(&w.startWithin, "start-within", "the allowance for the first progress, instead of --stall")
	flags.StringArrayVar(&w.progress, "progress", nil,
		"count as progress only lines that match this `regex` with a changed capture (repeatable)")
	flags.StringArrayVar(&w.failOn, "fail-on", nil,
		"stop the job when its output or a followed file matches this `regex` (repeatable)")
	flags.StringArrayVar(&w.doneOn, "done-on", nil,
		"after a match of this `regex`, give the job the grace to exit, then stop it as a success (repeatable)")
	flags.StringArrayVar(&spec.Watch.Follow, "follow", nil, "also watch the files that match this `glob` (repeatable)")
	flags.StringVar(&w.beforeStop, "before-stop", "",
		"shell `command` to run while the processes still live, with QUENCH_PIDS")
	flags.Var(&w.beforeStopTimeout, "before-stop-timeout", "time limit of that command")
	flags.StringVar(&w.restart, "restart", "0", "restart up to `N|always` times after a failure, a stall or a match")
	flags.Var(&w.backoff, "backoff", "pause before the first restart; it doubles")
	flags.BoolVar(&spec.Replace, "replace", false, "first cancel the live run of this --name")
}

func (w *watchFlags) complete(spec *launch.Spec) (err error) {
	watch := &spec.Watch
	watch.Stall = w.stall.Duration
	watch.StartWithin = w.startWithin.Duration
	spec.Backoff = w.backoff.Duration
	watch.FailOn, err = compileAll("--fail-on", w.failOn)
	if err != nil {
		return err
	}
	watch.DoneOn, err = compileAll("--done-on", w.doneOn)
	if err != nil {
		return err
	}
	watch.Progress, err = compileAll("--progress", w.progress)
	if err != nil {
		return err
	}
	watch.Follow, err = globsOf(watch.Follow)
	if err != nil {
		return err
	}
	spec.Restarts = launch.Always
	if w.restart != "always" {
		spec.Restarts, err = parseID(w.restart)
		if err != nil {
			return fmt.Errorf("--restart %q is neither a number nor \"always\"", w.restart)
		}
	}
	if w.beforeStop != "" {
		spec.BeforeStop = &job.Teardown{Command: w.beforeStop, Timeout: w.beforeStopTimeout.Duration}
	}
	switch {
	case len(watch.Progress) > 0 && watch.Stall+watch.StartWithin == 0:
		return errors.New("--progress needs --stall")
	case len(watch.Follow) > 0 && !watch.Wanted():
		return errors.New("--follow needs --stall, --fail-on or --done-on")
	case spec.Replace && spec.Name == "":
		return errors.New("--replace needs --name")
	case w.beforeStopTimeout.Duration == 0:
		return errors.New("--before-stop-timeout must be above 0")
	}
	return nil
}

func compileAll(flag string, patterns []string) (all []*regexp.Regexp, err error) {
	for _, pattern := range patterns {
		re, err := compile(flag, pattern)
		if err != nil {
			return nil, err
		}
		all = append(all, re)
	}
	return all, nil
}

func compile(flag, pattern string) (*regexp.Regexp, error) {
	re, err := regexp.Compile(pattern)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	if re.MatchString("") && (flag != "--progress" || pattern == "") {
		return nil, fmt.Errorf("%s %q matches anything", flag, pattern)
	}
	return re, nil
}
