// Package rows is the authority of a runs table: a row's status says whether
// the processes that carry its id are still wanted.
package rows

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// Kind is how a row's job is written: row:runs/7.
const Kind job.Kind = "row"

const (
	defaultTimeout = 5 * time.Second
	maxIDLength    = 1024
)

// DefaultEnded are the statuses that end a job.
func DefaultEnded() []string { return []string{"cancelled", "canceled", "aborted", "killed"} }

// DefaultFinished are the statuses that a cancel leaves as they are.
func DefaultFinished() []string {
	return []string{
		"completed", "complete", "succeeded", "success", "successful", "done", "finished", "passed",
		"failed", "failure", "error", "errored", "crashed", "timeout", "timed_out", "expired",
		"stopped", "terminated", "skipped", "archived",
	}
}

// source is where statuses come from.
type source interface {
	// statuses returns, for each id that has any, the statuses of its rows. NULL is "".
	statuses(ctx context.Context, ids []string) (map[string][]string, error)
}

// Table implements job.Authority.
type Table struct {
	job.Table
	source source
	// db is nil for a status command.
	db *database
	// envKey or argFlag is set, unless jobs are matched by their run's name.
	envKey, argFlag string
	// Sole means that no other table is configured, so that an id alone can name a row.
	Sole bool
}

// Open checks a table's settings. It does not connect.
func Open(spec job.Table, runner *child.Runner) (*Table, error) {
	t := &Table{Table: spec}
	t.IDColumn = cmp.Or(t.IDColumn, "id")
	t.StatusColumn = cmp.Or(t.StatusColumn, "status")
	t.Timeout = cmp.Or(t.Timeout, defaultTimeout)
	t.Ended = normalAll(t.Ended, DefaultEnded())
	t.Finished = normalAll(t.Finished, DefaultFinished())
	err := t.parseMatch()
	switch {
	case err != nil:
	case slices.Contains(t.Ended, ""):
		err = errors.New("--ended has an empty status")
	case t.StatusCommand != "" && (t.DB != "" || t.Query != "" || t.OnStopped != "" || t.Notify != ""):
		err = errors.New("--status-command takes the place of a database, " +
			"so it cannot go with --db, --query, --on-stopped or --notify")
	case t.StatusCommand != "":
		t.source = command{runner, t.StatusCommand}
	case t.Table.Table == "" && t.Query == "":
		err = errors.New("--db needs --table or --query")
	default:
		t.db, err = openDatabase(t.Table, runner.Reachable)
		t.source = t.db
		if err == nil && t.db.dialect == sqlite {
			// The path is kept in full, because another node works in another folder.
			t.DB = t.db.where
		}
	}
	if err != nil {
		return nil, job.Usage(err)
	}
	return t, nil
}

func normal(status string) string { return strings.ToLower(strings.TrimSpace(status)) }

// squash leaves out the letter case and the separators that spellings differ in.
func squash(word string) string {
	return strings.NewReplacer("_", "", "-", "", " ", "").Replace(strings.ToLower(word))
}

func normalAll(statuses, otherwise []string) (all []string) {
	for _, status := range statuses {
		all = append(all, normal(status))
	}
	if statuses == nil {
		return otherwise
	}
	return all
}

func (t *Table) parseMatch() error {
	switch kind, value, _ := strings.Cut(cmp.Or(t.Match, "name"), ":"); {
	case kind == "name" && value == "":
	case kind == "env" && value != "" && !strings.Contains(value, "="):
		t.envKey = value
	case kind == "arg" && value != "" && t.Program == "":
		return errors.New("--match arg: needs --program, or it would also stop a plot of the same run")
	case kind == "arg" && value != "":
		t.argFlag = value
	default:
		return fmt.Errorf("--match %q is none of: name, env:KEY, arg:FLAG", t.Match)
	}
	if t.Program != "" {
		t.Program = path.Base(t.Program)
	}
	return nil
}

// byName reports whether the jobs are quench runs that are named after their rows.
func (t *Table) byName() bool { return t.envKey == "" && t.argFlag == "" }

// label is the table's name in a job's id.
func label(spec job.Table) string {
	if spec.StatusCommand != "" {
		return cmp.Or(spec.Table, "command")
	}
	return cmp.Or(spec.Table, "query")
}

// Prefix starts the ids of a table's jobs.
func Prefix(spec job.Table) string { return string(Kind) + ":" + label(spec) + "/" }

// Traits implements job.Authority.
func (t *Table) Traits() job.Traits {
	identity := t.StatusCommand
	if t.db != nil {
		identity = t.db.where + " " + cmp.Or(t.Table.Table, t.Query)
	}
	return job.Traits{
		Kind: Kind, Label: label(t.Table), Identity: identity, Prefix: Prefix(t.Table),
		Configured: true, BareIDs: t.Sole && t.Table.Table != "", Match: cmp.Or(t.Match, "name"), ByName: t.byName(),
		ReusesIDs: true, Reports: t.OnStopped != "", Notifies: t.Notify != "",
	}
}

// Interest implements job.Authority.
func (t *Table) Interest() job.Interest {
	switch {
	case t.envKey != "":
		return job.Interest{Env: []string{t.envKey + "="}, ContainerEnv: true}
	case t.argFlag != "":
		return job.Interest{Text: []string{t.argFlag}}
	}
	return job.Interest{}
}

// Recognise implements job.Authority.
func (t *Table) Recognise(snapshot *job.Snapshot) map[int]job.Recognition {
	found, traits := map[int]job.Recognition{}, t.Traits()
	for _, p := range snapshot.Processes {
		id, evidence := p.Env.Get(t.envKey), job.ByMarker
		if t.argFlag != "" {
			id, _ = job.FlagValue(p.Args, t.argFlag)
			evidence = job.ByArgument
		}
		switch {
		case id == "" || t.byName():
		case t.Program == "" || t.Runs(p):
			found[p.PID] = job.Recognition{Key: traits.KeyOf(id), Evidence: []job.Evidence{evidence}}
		default: // not enough to be the job, but enough to be no other's
			found[p.PID] = job.Recognition{Key: traits.KeyOf(id)}
		}
	}
	return found
}

// Runs implements job.Matcher. It reports whether p's executable, or the script that it interprets, is the program.
func (t *Table) Runs(p *job.Process) bool {
	return t.Program != "" && p.Runs(t.Program)
}

// Ask implements job.Authority. Only a positive answer ends a job.
func (t *Table) Ask(ctx context.Context, subjects []job.Subject) []job.Answer {
	traits := t.Traits()
	var ids []string
	for _, s := range subjects {
		// An id comes from another person's process, so it is checked before it is used.
		id := traits.IDOf(s.Key)
		if len(id) <= maxIDLength && strings.ToValidUTF8(id, "") == id && !strings.ContainsAny(id, "\n\r") {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	ctx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	statuses, err := t.source.statuses(ctx, slices.Compact(ids))
	if err != nil {
		return authority.AllFail(subjects, t.explain(ctx, err))
	}
	answers := make([]job.Answer, len(subjects))
	for i, s := range subjects {
		answers[i] = t.judge(statuses[traits.IDOf(s.Key)])
	}
	return answers
}

func (t *Table) judge(statuses []string) job.Answer {
	if len(statuses) == 0 {
		return job.Answer{Verdict: job.Unknown, Why: "no row in " + label(t.Table)}
	}
	// Of several rows, any that is live keeps the job.
	for _, status := range statuses {
		if normal(status) == "" {
			return job.Answer{Verdict: job.Unknown, Why: "its status is NULL or empty"}
		}
		if !slices.Contains(t.Ended, normal(status)) {
			answer := job.Answer{Verdict: job.Wanted, Why: "status " + strings.TrimSpace(status)}
			answer.Finished = !slices.ContainsFunc(statuses, func(status string) bool { return !over(t.Table, status) })
			if slices.Contains(t.Finished, normal(status)) {
				answer.Why += ", not in --ended"
			}
			return answer
		}
	}
	return job.Answer{Verdict: job.Ended, Why: "status " + strings.TrimSpace(statuses[0])}
}

// over reports whether a status says that a job has ended or finished. FINISHED_OK and timedout count too.
func over(spec job.Table, status string) bool {
	return slices.Contains(spec.Ended, normal(status)) || slices.ContainsFunc(spec.Finished, func(word string) bool {
		respelled := squash(word) != "" && squash(status) == squash(word)
		return normal(status) == word || strings.HasPrefix(normal(status), word+"_") || respelled
	})
}

// explain names the table in an error, and takes the password out of it.
func (t *Table) explain(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	// A connection is tried with and without TLS, and mostly fails twice in the same words.
	text := strings.Join(strings.Fields(strings.Join(slices.Compact(strings.Split(err.Error(), "\n")), " ")), " ")
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		text = fmt.Sprintf("no answer within --db-timeout %v", t.Timeout)
		if t.db != nil {
			text += "; the table may be locked"
		}
	}
	if t.db != nil {
		text = t.db.where + ": " + t.db.redact(text)
	}
	plain := fmt.Errorf("%s: %s", label(t.Table), text)
	if job.IsUsage(err) {
		return job.Usage(plain)
	}
	return plain
}

// with runs something on the database, within the time limit.
func (t *Table) with(ctx context.Context, f func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	if t.db.dialect != sqlite {
		return t.explain(ctx, f(ctx))
	}
	// SQLite heeds no deadline while it waits for its file.
	err := t.db.reachable(t.db.where)
	if err == nil {
		err = bounded.Do(&t.db.whole, 2*t.Timeout, func() error { return f(ctx) })
	}
	return t.explain(ctx, err)
}
