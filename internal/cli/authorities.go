package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/quench-run/quench/internal/authority/all"
	"github.com/quench-run/quench/internal/authority/rows"
	"github.com/quench-run/quench/internal/config"
	"github.com/quench-run/quench/internal/engine"
	"github.com/quench-run/quench/internal/job"
)

// authorityFlags say whom a command asks about jobs. Each command that judges
// jobs has one set, which open reads.
type authorityFlags struct {
	flags                      *pflag.FlagSet
	table                      config.Table
	ray                        string
	only, matches              []string
	teardownTimeout, lostAfter config.Duration
}

func (a *app) addAuthorities(flags *pflag.FlagSet) *authorityFlags {
	f := &authorityFlags{flags: flags}
	t := &f.table
	flags.StringVar(&t.DB, "db", "", "the runs database: a PostgreSQL or MySQL `URL`, or a SQLite path")
	flags.StringVar(&t.Table, "table", "", "the runs `table`")
	flags.StringVar(&t.Preset, "preset", "", "the table of this `application`: "+strings.Join(rows.Presets(), ", "))
	flags.StringArrayVar(
		&f.matches,
		"match",
		nil,
		"`how` a process names its row: name (of its run; the default), env:KEY (repeatable), arg:FLAG or claim[:KEY]",
	)
	flags.StringVar(&t.Program, "program", "",
		"base `name` of the job's executable or script, or several with commas; arg: needs it")
	flags.StringVar(&t.IDColumn, "id-column", "", "the `column` of ids (default id)")
	flags.StringVar(&t.StatusColumn, "status-column", "", "the `column` of statuses (default status)")
	flags.StringSliceVar(&t.Ended, "ended", nil,
		"`statuses` that end a job (default "+strings.Join(rows.DefaultEnded(), ",")+")")
	flags.StringVar(&t.Query, "query", "", "`SQL` that selects id and status for the ids in (:ids), instead of --table")
	flags.StringVar(&t.StatusCommand, "status-command", "",
		"shell `command` that takes ids on stdin and prints \"id status\" lines, instead of --db")
	flags.Var(&t.DBTimeout, "db-timeout", "time limit of each query (default 5s)")
	flags.StringVar(&f.ray, "ray", "", "`URL` of Ray's dashboard (default: the local raylet's)")
	a.authorityFlags = append(a.authorityFlags, f)
	return f
}

// addHooks adds the flags of the commands that stop such jobs.
func (f *authorityFlags) addHooks() *authorityFlags {
	f.flags.StringVar(&f.table.OnStopped, "on-stopped", "",
		"`SQL` to run after a row's job is verified, with :id, :host and :outcome")
	f.flags.StringVar(&f.table.Teardown, "teardown", "",
		"shell `command` to run once after each job that quench did not start")
	f.flags.Var(&f.teardownTimeout, "teardown-timeout", "time limit of the teardown (default 5m)")
	return f
}

// addSweeping adds the flags of sweep and watch.
func (f *authorityFlags) addSweeping() *authorityFlags {
	f.flags.StringSliceVar(&f.only, "only", nil, "sweep only these `kinds` of job: "+strings.Join(all.Kinds(), ", "))
	f.flags.Var(&f.table.Settle, "settle",
		"leave an ended job this long to shut down by itself (default 0 for a table, 1m for a scheduler)")
	f.flags.Var(spanFlag{&f.table.ReapFinished.Duration}, "reap-finished",
		"also stop a finished or failed row's job that has gone on holding a GPU for this long")
	return f
}

// addWatching adds the flags of watch.
func (f *authorityFlags) addWatching() {
	t := &f.table
	f.flags.StringVar(&t.Notify, "notify", "", "also wake on this PostgreSQL LISTEN `channel`")
	f.flags.BoolVar(
		&t.Announce,
		"announce",
		false,
		"keep a heartbeat, the ids held here and the receipts in quench_ tables",
	)
	f.flags.StringVar(&t.OnLost, "on-lost", "",
		"`SQL` to run once for a row that stays live after its processes have ended, with :id, :host and :exit_code")
	f.flags.Var(&f.lostAfter, "lost-after", "how long such a row gets to be updated (default 30s)")
}

// namesTable reports whether the command line itself names a table.
func (f *authorityFlags) namesTable() bool {
	return slices.ContainsFunc([]string{"db", "table", "query", "status-command", "preset"}, f.flags.Changed)
}

func (f *authorityFlags) sweeps() bool { return f.flags.Lookup("settle") != nil }

// authorities lays the flags over the configuration.
func (f *authorityFlags) authorities(c config.Config) (job.Authorities, error) {
	given := f.table
	if f.flags.Changed("db") && given.DB == "" {
		return job.Authorities{}, errors.New("--db is empty; is its variable set?")
	}
	if err := config.CheckEnded(given.Ended); err != nil && f.flags.Changed("ended") {
		return job.Authorities{}, fmt.Errorf("--%w", err)
	}
	given.Table = tableOf(given)
	tables, err := f.pick(given, c.Tables)
	if err != nil {
		return job.Authorities{}, err
	}
	needTable := []string{
		"match", "program", "id-column", "status-column", "ended", "finished", "on-stopped", "notify",
		"announce", "on-lost", "lost-after", "reap-finished",
	}
	if i := slices.IndexFunc(needTable, f.flags.Changed); len(tables) == 0 && i >= 0 {
		stray := "--" + needTable[i]
		return job.Authorities{}, errors.New(stray + " needs a table: give --db and --table, or --status-command")
	}
	if len(tables) == 0 && slices.Equal(f.only, []string{string(rows.Kind)}) {
		return job.Authorities{}, errors.New("--only row needs a table: give --db and --table, or --status-command")
	}
	teardown := func(configured string) *job.Teardown {
		return teardownOf(f.flags, cmp.Or(given.Teardown, configured), f.teardownTimeout, c)
	}
	a := job.Authorities{
		Ray:      cmp.Or(f.ray, c.Schedulers.Ray),
		Settle:   c.Schedulers.Settle.Duration,
		Teardown: teardown(c.Schedulers.Teardown),
	}
	for _, kind := range f.only {
		a.Only = append(a.Only, job.Kind(kind))
	}
	if f.namesTable() { // then --teardown and --settle are the table's
		a.Teardown = teardownOf(f.flags, c.Schedulers.Teardown, f.teardownTimeout, c)
	} else if f.flags.Changed("settle") {
		a.Settle = given.Settle.Duration
	}
	// A fault in the file must not keep a node from listing, cancelling or ending a job.
	a.Optional = !f.namesTable() && (!f.sweeps() || f.flags.Changed("declare-ended"))
	for _, t := range tables {
		if given.DB == "" && cmp.Or(given.StatusCommand, t.StatusCommand) == "" && (t.DB == "" || len(c.Tables) == 1) {
			t.DB = cmp.Or(os.Getenv("QUENCH_DB"), t.DB)
		}
		t = f.over(t)
		t.Table = tableOf(t)
		t.Announce = t.Announce && f.flags.Lookup("announce") != nil // Only a watch writes.
		a.Tables = append(a.Tables, t.Spec(teardown(t.Teardown)))
	}
	return a, nil
}

// pick returns the configured tables that the flags are about, or a blank one if they describe their own.
// One table's processes must never be judged by another's rows.
func (f *authorityFlags) pick(given config.Table, configured []config.Table) ([]config.Table, error) {
	dbOf := func(t config.Table) string { return cmp.Or(t.Spec(nil).DB, os.Getenv("QUENCH_DB")) }
	elsewhere := func(t config.Table) bool { return given.DB != "" && dbOf(t) != given.DB }
	tables := slices.DeleteFunc(slices.Clone(configured), func(t config.Table) bool {
		// Several applications call their table runs, as many teams do.
		namesake := given.Preset != "" && !strings.EqualFold(t.Preset, given.Preset) && dbOf(t) != "" && elsewhere(t)
		return given.Table != "" && tableOf(t) != given.Table || namesake
	})
	onlyDB := given.DB != "" && given.Table == ""
	onlyQuery := given.Query != "" && given.Table == ""
	switch {
	case given.StatusCommand != "" || len(tables) == 0 && f.namesTable() || onlyDB && len(tables) > 1:
		return []config.Table{{}}, nil
	case onlyQuery && len(tables) > 1:
		return nil, errors.New("several tables are configured; say with --table which one --query is for, or give --db")
	case onlyQuery && !slices.Equal(matchOf(f.over(tables[0])), matchOf(tables[0])):
		return []config.Table{{DB: tables[0].DB, Match: tables[0].Match, AlsoMatch: tables[0].AlsoMatch}}, nil
	case given.DB != "" && len(tables) > 1:
		tables = slices.DeleteFunc(tables, elsewhere)
		if len(tables) == 0 {
			return nil, fmt.Errorf("several tables named %s are configured, "+
				"and --db is the database of none; give one of theirs, or --config /dev/null", given.Table)
		}
	}
	return tables, nil
}

// tableOf returns the name of a table, which its preset may give. Opening it reports a preset that is wrong.
func tableOf(t config.Table) string {
	spec, _ := rows.WithPreset(job.Table{Table: t.Table, Preset: t.Preset})
	return spec.Table
}

// matchOf returns all that says which processes are a table's. Its preset may give some of that.
func matchOf(t config.Table) []string {
	spec, _ := rows.WithPreset(job.Table{Match: t.Match, AlsoMatch: t.AlsoMatch, Preset: t.Preset})
	return append([]string{t.Program, cmp.Or(spec.Match, "name")}, spec.AlsoMatch...)
}

func (f *authorityFlags) over(t config.Table) config.Table {
	given := f.table
	for field, value := range map[*string]string{
		&t.DB: given.DB, &t.StatusCommand: given.StatusCommand, &t.Table: given.Table, &t.IDColumn: given.IDColumn,
		&t.StatusColumn: given.StatusColumn, &t.Query: given.Query, &t.Preset: given.Preset, &t.Program: given.Program,
		&t.OnStopped: given.OnStopped, &t.Notify: given.Notify, &t.OnLost: given.OnLost,
	} {
		*field = cmp.Or(value, *field)
	}
	if len(f.matches) > 0 {
		t.Match = f.matches[0]
		t.AlsoMatch = f.matches[1:]
	}
	if f.flags.Changed("announce") {
		t.Announce = given.Announce
	}
	if f.flags.Changed("lost-after") {
		t.LostAfter = &f.lostAfter
	}
	t.ReapFinished = cmp.Or(given.ReapFinished, t.ReapFinished)
	if given.Ended != nil {
		t.Ended = given.Ended
	}
	if given.Finished != nil {
		t.Finished = given.Finished
	}
	if f.flags.Changed("settle") {
		t.Settle = given.Settle
	}
	t.DBTimeout = cmp.Or(given.DBTimeout, t.DBTimeout)
	return t
}

// consult returns the engine with the authorities that a command's flags and the configuration name.
func (a *app) consult(f *authorityFlags) (*engine.Engine, error) {
	authorities, err := f.authorities(a.config)
	if err != nil {
		return nil, job.Usage(err)
	}
	if len(authorities.Tables) == 0 && os.Getenv("QUENCH_DB") != "" && f.sweeps() {
		a.console.Warn(errors.New("QUENCH_DB is set, but no row is looked at without --table or --query"))
	}
	user, _ := a.flags.GetString("user") // Not every command has it.
	e, err := a.engine(&authorities, user)
	// The commands that stop jobs check their tables when they are ready to.
	if err == nil && f.namesTable() && a.flags.Lookup("on-stopped") == nil {
		_, err = e.Check(a.ctx, false)
	}
	return e, err
}
