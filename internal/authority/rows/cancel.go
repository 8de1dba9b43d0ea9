package rows

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// Check implements job.Checker. It connects, and looks for the table and its columns.
func (t *Table) Check(ctx context.Context, hooks bool) error {
	if t.db == nil {
		return nil
	}
	if err := t.with(ctx, t.db.check); err != nil || !hooks {
		return err
	}
	return t.with(ctx, func(ctx context.Context) error {
		err := errors.Join(
			t.db.explainHook(ctx, "--on-stopped", t.OnStopped, "id", "host", "outcome"),
			t.db.explainHook(ctx, "--on-lost", t.OnLost, "id", "host", "exit_code"),
		)
		if err != nil || !t.Table.Announce {
			return err
		}
		return t.db.makeBoard(ctx)
	})
}

func (t *Table) updatable() bool { return t.db != nil && t.Table.Table != "" }

// Resolve implements job.Authority. An id stands for its own row, if there is one.
func (t *Table) Resolve(ctx context.Context, id string, _ []job.Subject) (job.Resolution, error) {
	if !t.updatable() {
		return job.Resolution{IDs: spellings(id)}, t.Check(ctx, false)
	}
	var statuses map[string][]string
	err := t.with(ctx, func(ctx context.Context) (err error) {
		statuses, err = t.db.statuses(ctx, []string{id})
		return err
	})
	// A query may leave out rows that the table has.
	if err == nil && len(statuses[id]) == 0 && t.Query == "" {
		err = job.ErrNoSuchJob
	}
	return job.Resolution{IDs: spellings(id)}, err
}

// missingRow is a job.ErrNoSuchJob with words of its own.
type missingRow string

func (e missingRow) Error() string { return string(e) }
func (missingRow) Unwrap() error   { return job.ErrNoSuchJob }

// Cancel implements job.Authority. It sets a row's status, unless that has finished or ended already.
func (t *Table) Cancel(ctx context.Context, id string, _ []job.Subject) (job.Cancellation, error) {
	status, err := t.end(ctx, id)
	if err == nil && status.now == "" {
		err = missingRow(fmt.Sprintf("%s has no row %s", label(t.Table), id))
	}
	if err != nil {
		return job.Cancellation{}, fmt.Errorf("the record was not updated: %w", err)
	}
	row := fmt.Sprintf("row %s of %s", id, label(t.Table))
	done := job.Cancellation{
		Note:  fmt.Sprintf("%s has the status %s; it was %s", row, status.now, cmp.Or(status.was, "NULL")),
		Ended: slices.Contains(t.Ended, normal(status.now)) && t.Query == "",
	}
	switch {
	case status.was == status.now:
		done.Note = fmt.Sprintf("%s keeps its status, %s", row, status.now)
		done.Was = job.RowFinished
		if slices.Contains(t.Ended, normal(status.was)) {
			done.Was = job.RowEnded
		}
	case waiting(status.was) && !status.starting:
		done.Was = job.RowWaiting
	}
	done.Finished = done.Was == job.RowFinished && t.Query == ""
	done.Unsuccessful = done.Was == job.RowFinished && unsuccessful(status.was)
	return done, nil
}

// end writes a row's status. One that can only be read must have ended already.
func (t *Table) end(ctx context.Context, id string) (status change, err error) {
	if t.updatable() {
		err = t.with(ctx, func(ctx context.Context) (err error) {
			status, err = t.db.cancel(ctx, id)
			return err
		})
		return status, err
	}
	read, err := t.read(ctx, []string{id})
	if err != nil || len(read[id]) != 1 || !slices.Contains(t.Ended, normal(read[id][0])) {
		return status, errors.New("only a --table can be updated")
	}
	return change{was: read[id][0], now: read[id][0]}, nil
}

// Unmatched implements job.Matcher.
func (t *Table) Unmatched(id string) []string {
	const none = "no process here matches %s by --match %s; a watch on its node, or --all-nodes, stops it there"
	advice := []string{fmt.Sprintf(none, id, t.describeMatch())}
	if t.Match == "" {
		advice = append(advice, "if the job was not started with `quench run --name "+id+
			"`, cancel it again with --match env:KEY or --match arg:FLAG")
	}
	return advice
}

// Report implements job.Reporter. It runs the on-stopped statement.
func (t *Table) Report(ctx context.Context, id, host string, outcome job.Outcome) error {
	values := map[string][]string{"id": {id}, "host": {host}, "outcome": {string(outcome)}}
	return t.with(ctx, func(ctx context.Context) error { return t.db.execute(ctx, t.OnStopped, values) })
}

// ReportLost implements job.Board. It runs the on-lost statement, if there is one.
func (t *Table) ReportLost(ctx context.Context, id, host string, exitCode *int) error {
	if t.OnLost == "" {
		return nil
	}
	values := map[string][]string{"id": {id}, "host": {host}, "exit_code": nil}
	if exitCode != nil {
		values["exit_code"] = []string{fmt.Sprint(*exitCode)}
	}
	return t.with(ctx, func(ctx context.Context) error { return t.db.execute(ctx, t.OnLost, values) })
}
