package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/quench-run/quench/internal/authority/rows"
	"github.com/quench-run/quench/internal/config"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
)

func (a *app) fleetCommand() *cobra.Command {
	var (
		given          config.Table
		schema, asJSON bool
	)
	cmd := &cobra.Command{
		Use:     "fleet",
		Short:   "List the watches that announce themselves, silent ones first",
		Example: "  quench fleet --db \"$DATABASE_URL\"\n  quench fleet --schema | psql \"$DATABASE_URL\"",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			if err := a.loadConfig(); err != nil {
				return err
			}
			given.DB = cmp.Or(given.DB, os.Getenv("QUENCH_DB"))
			if given.DB == "" && len(a.config.Tables) == 1 {
				given.DB = a.config.Tables[0].DB
			}
			spec := given.Spec(nil)
			if schema {
				text, err := rows.Schema(spec.DB)
				fmt.Fprint(a.out, text)
				return err
			}
			if spec.DB == "" && os.Getenv("PGHOST")+os.Getenv("PGDATABASE")+os.Getenv("PGSERVICE") == "" {
				return job.Usage(errors.New("say which database with --db"))
			}
			notice, err := rows.Fleet(a.ctx, spec, a.runner.Reachable)
			if err != nil {
				return err
			}
			return show(a, asJSON, report.NewFleet(notice))
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&given.DB, "db", "", "the runs database: a PostgreSQL or MySQL `URL`, or a SQLite path")
	flags.Var(&given.DBTimeout, "db-timeout", "time limit of each query (default 5s)")
	flags.BoolVar(
		&schema,
		"schema",
		false,
		"print the SQL that makes the quench_ tables; for PostgreSQL, unless --db is given",
	)
	addJSON(flags, &asJSON)
	return cmd
}
