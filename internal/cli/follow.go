package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/quench-run/quench/internal/config"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/report"
	"github.com/quench-run/quench/internal/runs"
)

const logPoll = 100 * time.Millisecond

// follow returns the runs that some names and patterns mean.
func (a *app) follow(args job.Patterns, user string) ([]*runs.Followed, error) {
	if err := args.Check(); err != nil {
		return nil, err
	}
	e, err := a.open()
	if err != nil {
		return nil, err
	}
	users, err := e.Host.Users(user)
	if err != nil {
		return nil, err
	}
	return a.owners.Runs.Follow(a.ctx, args, users)
}

func (a *app) waitCommand() *cobra.Command {
	var (
		user    string
		asJSON  bool
		timeout config.Duration
	)
	cmd := &cobra.Command{
		Use:     "wait [flags] NAME...",
		Short:   "Wait until runs are over, teardown included",
		Example: "  quench wait train && ./evaluate.sh\n  quench wait --timeout 12h 'sweep-*'",
		Long: `A quoted pattern takes the last run of each name that matches. Nothing is stopped.
Exit: the run's own code, or the first that is not 0; 124 at the timeout;
125 if a run cannot be followed to its end; 2 usage; 3 no such run.`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("wait takes the names of runs, or a quoted pattern")
			}
			return nil
		},
		ValidArgsFunction: a.completeJobs(true),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, cancel := context.WithCancel(a.ctx)
			if cmd.Flags().Changed("timeout") {
				time.AfterFunc(timeout.Duration, cancel)
			}
			defer cancel()
			followed, err := a.follow(args, user)
			if err != nil {
				return err
			}
			return a.awaitAll(ctx, followed, asJSON)
		},
	}
	cmd.Flags().Var(&timeout, "timeout", "give up after this long, and leave the runs as they are (default: never)")
	cmd.Flags().Lookup("timeout").Annotations = map[string][]string{notFromEnv: nil} // QUENCH_TIMEOUT is a stop's.
	cmd.Flags().StringVar(&user, "user", "", "look among the runs of this `user` (root)")
	addJSON(cmd.Flags(), &asJSON)
	return cmd
}

func (a *app) awaitAll(ctx context.Context, followed []*runs.Followed, asJSON bool) error {
	var jobs []job.Job
	var late []string
	for _, f := range followed {
		run, err := f.Await(ctx)
		code := job.ExitFailed
		switch {
		case job.IsUsage(err):
			return err
		case errors.Is(err, context.Canceled):
			late = append(late, f.Job().Name)
			code = 0
		case err != nil:
			a.console.Warn(err)
		default:
			code = judge.ExitCode(run)
		}
		if err == nil && code != 0 {
			a.console.Warn(fmt.Errorf("%s ended with exit %d (%s)", run.ID.Name(), code, run.Ending.Reason))
		}
		if a.code == 0 {
			a.code = code
		}
		jobs = append(jobs, f.Job())
	}
	if len(late) > 0 {
		a.code = job.ExitStopped
		a.console.Warn(errors.New("gave up waiting; not over yet: " + strings.Join(late, ", ")))
	}
	if asJSON {
		return report.JSON(a.out, report.List(jobs))
	}
	return nil
}

func (a *app) logsCommand() *cobra.Command {
	var (
		user   string
		follow bool
	)
	cmd := &cobra.Command{
		Use:               "logs [-f] NAME",
		Short:             "Print the output of a run that was started with --detach or --log",
		Example:           "  quench logs train\n  quench logs -f train",
		Args:              oneArgument("a run from `quench ls -a`"),
		ValidArgsFunction: a.completeJobs(true),
		RunE: func(_ *cobra.Command, args []string) error {
			followed, err := a.follow(args, user)
			if err != nil {
				return err
			}
			if len(followed) > 1 {
				return job.Usage(fmt.Errorf("%s matches %d runs; name one", args[0], len(followed)))
			}
			return a.printLog(followed[0], follow)
		},
	}
	cmd.Flags().BoolVarP(&follow, "follow", "f", false,
		"go on printing until the run is over; Ctrl-C leaves it running")
	cmd.Flags().StringVar(&user, "user", "", "look among the runs of this `user` (root)")
	return cmd
}

func (a *app) printLog(f *runs.Followed, follow bool) error {
	log, err := f.Output()
	if err != nil {
		return err
	}
	defer log.Close()
	pass := io.Copy
	if f.Job().UID != os.Geteuid() && term.IsTerminal(int(os.Stdout.Fd())) {
		pass = copyAsText
	}
	over := make(chan error, 1)
	if follow {
		go func() {
			_, err := f.Await(a.ctx)
			over <- err
		}()
	} else {
		over <- nil
	}
	for {
		if _, err := pass(os.Stdout, log); err != nil {
			return err
		}
		select {
		case lost := <-over:
			_, err := pass(os.Stdout, log)
			return errors.Join(err, lost)
		case <-time.After(logPoll):
		}
	}
}

// copyAsText keeps another user's output from driving this terminal.
func copyAsText(to io.Writer, from io.Reader) (int64, error) {
	lines := bufio.NewReader(from)
	for {
		piece, isPrefix, err := lines.ReadLine()
		if errors.Is(err, io.EOF) {
			return 0, nil
		}
		text := report.Escape(string(piece))
		if !isPrefix {
			text += "\n"
		}
		if _, writeErr := io.WriteString(to, text); err != nil || writeErr != nil {
			return 0, errors.Join(err, writeErr)
		}
	}
}
