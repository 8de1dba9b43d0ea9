package cli

import (
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"github.com/quench-run/quench/internal/job"
)

func (a *app) cancelCommand() *cobra.Command {
	var (
		request   job.CancelRequest
		policy    policyFlags
		tables    *authorityFlags
		nodes     nodeFlags
		stop      stopFlags
		variables []string
		local     bool
	)
	cmd := &cobra.Command{
		Use:   "cancel [flags] [JOB...]",
		Short: "Stop jobs, verify that they are gone, and run their teardown",
		Example: `  quench cancel train
  quench cancel 'sweep-*'
  quench cancel slurm:123
  quench cancel --db "$DATABASE_URL" --table runs --match env:RUN_ID 7
  quench cancel --pid 4242
  quench cancel --env RUN_ID=7 --dry-run`,
		Long: `A run is stopped with its own grace, signal and timeout unless they are given.
Names and --pid act at once. Any other selection shows its plan, and asks.
Exit: 0 gone; 1 a survivor, a held GPU, unverified, or a failed step; 2 usage;
3 no such job.`,
		ValidArgsFunction: a.completeJobs(false),
		RunE: func(_ *cobra.Command, args []string) error {
			request.Jobs = args
			request.Override = policy.override()
			request.Rows = tables.namesTable()
			request.DryRun = stop.dryRun
			nodes.jobs = args
			if len(variables) > 0 {
				request.Env = &variables[0]
				request.AlsoEnv = variables[1:]
			}
			if local && nodes.wanted() {
				return job.Usage(errors.New("--local cannot go with --all-nodes or --hostfile"))
			}
			e, others, err := a.openFleet(nodes)
			if err != nil {
				return err
			}
			if !request.Rows && slices.ContainsFunc(args, e.IsPattern) {
				request.Patterns = args
				request.Jobs = nil
				nodes.jobs = nil
			}
			if err := request.Check(); err != nil {
				return err
			}
			if others == nil && !local && len(request.PIDs) == 0 && !request.Rows {
				others, err = a.ownNodes(e, nodes)
			}
			if err != nil {
				return err
			}
			if request.Wait > 0 && (others != nil || len(args) == 0 || len(a.owners.Fleet.Authorities.Tables) == 0) {
				return job.Usage(
					errors.New("--wait is for a row, with --db and --table, and takes the place of --all-nodes"),
				)
			}
			stop.ask = request.Broad() && !stop.dryRun && !stop.yes
			if others == nil {
				p, err := e.Select(a.ctx, request, stop.ask)
				return a.stopHere(stop, p, err, e.Execute)
			}
			return a.stopOnNodes(stop, func(dryRun bool, only job.Consent) (job.Receipt, job.Consent, error) {
				request.DryRun = dryRun
				request.Only = only
				return e.CancelOnNodes(a.ctx, *others, request, a.steering(), a.receiptsAsTheyArrive(stop, dryRun))
			})
		},
	}
	flags := cmd.Flags()
	flags.Var(pidsFlag{&request.PIDs}, "pid", "this `process`, its descendants, and a group or session that it leads")
	flags.StringArrayVar(&variables, "env", nil,
		"processes with this `KEY[=VALUE]` in their environment, and their descendants; repeated, all of them")
	flags.Var(
		spanFlag{&request.Wait},
		"wait",
		"wait this long for each node that has announced a row's job to verify it",
	)
	flags.Var(idFlag{&request.GID}, "gid", "processes that have this `group`")
	flags.Var(textFlag{&request.Account}, "account", "processes of this `user`")
	flags.Var(listFlag{&request.GPU}, "gpu", "my jobs that provably use these `GPUs`: indexes, UUIDs, or all")
	flags.BoolVar(&request.All, "all", false, "all of my runs")
	addNarrowing(flags, &request.Narrowing)
	flags.StringVar(&request.User, "user", "", "act on the jobs of this `user`, or of \"all\" (root)")
	policy.add(flags, job.DefaultPolicy().Grace)
	policy.addNow()
	stop.add(flags)
	nodes.add(flags)
	flags.BoolVar(&local, "local", false, "stay on this node, though a scheduler's job has others")
	tables = a.addAuthorities(flags).addHooks()
	flags.StringSliceVar(&tables.table.Finished, "finished", nil,
		"`statuses` never to overwrite (default: completed, failed and the like)")
	return cmd
}
