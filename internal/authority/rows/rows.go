// Package rows is the authority of a runs table: a row's status says whether
// the processes that carry its id are still wanted.
package rows

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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
		"stopped", "terminated", "skipped", "archived", "fail", "pruned", "revoked",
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
	matcher
	// Place is where the claims that count were made.
	Place job.Place
	// Sole means that no other table is configured, so that an id alone can name a row.
	Sole bool
	// Beside are all tables that this quench has.
	Beside []job.Table
}

// Open checks a table's settings. It does not connect.
func Open(spec job.Table, runner *child.Runner) (*Table, error) {
	spec, err := WithPreset(spec)
	if err != nil {
		return nil, job.Usage(err)
	}
	t := &Table{Table: spec}
	t.IDColumn = cmp.Or(t.IDColumn, "id")
	t.StatusColumn = cmp.Or(t.StatusColumn, "status")
	t.Timeout = cmp.Or(t.Timeout, defaultTimeout)
	t.Ended = normalAll(t.Ended, DefaultEnded())
	t.Finished = normalAll(t.Finished, DefaultFinished())
	err = t.parseMatch()
	switch {
	case err != nil:
	case slices.Contains(t.Ended, ""):
		err = errors.New("--ended has an empty status")
	case t.StatusCommand != "" && (t.DB != "" || t.Query != "" || t.OnStopped+t.Notify+t.OnLost != "" || spec.Announce):
		err = errors.New("--status-command takes the place of a database, " +
			"so it cannot go with --db, --query, --on-stopped, --on-lost, --announce or --notify")
	case t.StatusCommand != "":
		t.source = command{runner, t.StatusCommand}
	case t.Table.Table == "" && t.Query == "":
		err = errors.New("--db needs --table or --query")
	case t.Table.Table == "" && spec.Announce:
		err = errors.New("--announce needs --table beside --query, since a cancel looks for the watches of its table")
	default:
		t.db, err = openDatabase(t.Table, runner.Reachable)
		t.source = t.db
		if err == nil {
			t.db.anyEnded = spec.Ended == nil
		}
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
	identity, former := t.identities()
	return job.Traits{
		Kind: Kind, Label: label(t.Table), Identity: identity, FormerIdentity: former, Prefix: Prefix(t.Table),
		Configured: true, BareIDs: t.Sole && t.Table.Table != "", Match: t.describeMatch(), ByName: t.byName(),
		ReusesIDs: true, Reports: t.OnStopped != "", Notifies: t.Notify != "",
	}
}

// identities returns what the table is called in records, and what it was called there if that differs.
func (t *Table) identities() (identity, former string) {
	identity = t.StatusCommand
	if t.db != nil {
		identity = t.db.where + " " + cmp.Or(t.Table.Table, t.Query)
	}
	if t.claimKey != "" { // Each key's query may give the same ids to other rows of one table.
		identity += " by " + t.claimKey
	}
	namesItsSchema := t.Query == "" && strings.Contains(t.Table.Table, ".")
	if t.db == nil || t.db.searchPath == "" || namesItsSchema {
		return identity, ""
	}
	return identity + " in " + t.db.searchPath, identity
}

// Ask implements job.Authority. Only a positive answer ends a job.
func (t *Table) Ask(ctx context.Context, subjects []job.Subject) []job.Answer {
	traits := t.Traits()
	var ids []string
	for _, s := range subjects {
		// An id comes from another person's process, so it is checked before it is used.
		id := traits.IDOf(s.Key)
		if len(id) <= maxIDLength && plainID(id) {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	statuses, err := t.read(ctx, slices.Compact(ids))
	if err != nil {
		return authority.AllFail(subjects, err)
	}
	answers := make([]job.Answer, len(subjects))
	for i, s := range subjects {
		answers[i] = t.judge(statuses[traits.IDOf(s.Key)])
	}
	return answers
}

// read returns the statuses of some ids, within the time limit.
func (t *Table) read(ctx context.Context, ids []string) (map[string][]string, error) {
	ctx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	if t.db != nil {
		if err := t.db.current(ctx); err != nil {
			return nil, t.explain(ctx, err)
		}
	}
	statuses, err := t.source.statuses(ctx, ids)
	return statuses, t.explain(ctx, err)
}

func plainID(id string) bool {
	return strings.ToValidUTF8(id, "") == id && !strings.ContainsAny(id, "\n\r")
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
			answer.Unsuccessful = answer.Finished && unsuccessful(status)
			answer.Waiting = !slices.ContainsFunc(statuses, func(status string) bool { return !waiting(status) })
			return t.qualified(answer, normal(status))
		}
	}
	return job.Answer{Verdict: job.Ended, Why: "status " + strings.TrimSpace(statuses[0])}
}

// qualified completes the answer for a status that is not in --ended.
func (t *Table) qualified(answer job.Answer, status string) job.Answer {
	if answer.Finished && t.ReapFinished > 0 {
		answer.Verdict = job.Ended
		return answer
	}
	if slices.Contains(t.Finished, status) {
		answer.Why += ", not in --ended"
	}
	stems := []string{"cancel", "revok", "abort", "kill", "terminat", "stopp"}
	if slices.ContainsFunc(stems, func(stem string) bool { return strings.Contains(status, stem) }) {
		ended := job.ShellQuote(strings.Join(append(slices.Clone(t.Ended), status), ","))
		answer.Hint = "looks cancelled; to stop such jobs, add --ended " + ended
	}
	return answer
}

// waiting reports whether a status says that a job has not started.
func waiting(status string) bool {
	words := []string{
		"pending",
		"queued",
		"enqueued",
		"scheduled",
		"waiting",
		"created",
		"new",
		"submitted",
		"notstarted",
	}
	return slices.Contains(words, squash(status))
}

// unsuccessful reports whether a finished status says that the job has failed.
func unsuccessful(status string) bool {
	stems := []string{"fail", "error", "crash", "terminat", "stopp"}
	return slices.ContainsFunc(stems, func(stem string) bool { return strings.Contains(normal(status), stem) })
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
