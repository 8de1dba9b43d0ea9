package cli

import (
	"github.com/spf13/cobra"

	"github.com/quench-run/quench/internal/engine"
	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
)

func (a *app) lsCommand() *cobra.Command {
	var (
		request job.ListRequest
		nodes   nodeFlags
		asJSON  bool
	)
	cmd := &cobra.Command{
		Use:     "ls [flags] [PATTERN...]",
		Short:   "List live jobs and leftovers",
		Example: "  quench ls\n  quench ls -a 'sweep-*' --json",
		RunE: func(_ *cobra.Command, args []string) error {
			request.Patterns = args
			return gather(a, nodes, fleet.Request{List: &request}, asJSON, a.listJobs(request))
		},
	}
	cmd.Flags().BoolVarP(&request.Ended, "all", "a", false, "list ended runs too")
	addNarrowing(cmd.Flags(), &request.Narrowing)
	cmd.Flags().StringVar(&request.User, "user", "",
		"list the jobs of this `user`, or of \"all\" (default: mine; for root, all)")
	addJSON(cmd.Flags(), &asJSON)
	nodes.add(cmd.Flags())
	a.addAuthorities(cmd.Flags())
	return cmd
}

func (a *app) listJobs(request job.ListRequest) func(*engine.Engine) (report.JobList, error) {
	return func(e *engine.Engine) (report.JobList, error) {
		jobs, err := e.List(a.ctx, request)
		return report.List(jobs), err
	}
}

func (a *app) showCommand() *cobra.Command {
	var (
		user   string
		asJSON bool
	)
	cmd := &cobra.Command{
		Use:               "show JOB",
		Short:             "Show a job's processes and its receipt; with -v, the evidence for each",
		Example:           "  quench show train\n  quench show pid:4242 --json",
		Args:              oneArgument("a job from `quench ls -a`"),
		ValidArgsFunction: a.completeJobs(true),
		RunE: func(_ *cobra.Command, args []string) error {
			e, err := a.open()
			if err != nil {
				return err
			}
			j, err := e.Show(a.ctx, args[0], user)
			if err != nil {
				return err
			}
			return show(a, asJSON, report.Detail(j))
		},
	}
	cmd.Flags().StringVar(&user, "user", "", "look among the jobs of this `user`")
	addJSON(cmd.Flags(), &asJSON)
	a.addAuthorities(cmd.Flags())
	return cmd
}
