package rows

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/quench-run/quench/internal/job"
)

// errUnfit means that a column would not take a status.
var errUnfit = errors.New("the status column takes none of the --ended statuses")

// change is a row's status before and after a cancel. now is "" if there is no row.
type change struct{ was, now string }

// cancel ends a row. An enum may spell the status in any way, so each is tried in turn.
func (d *database) cancel(ctx context.Context, id string) (status change, err error) {
	l, err := d.prepareTable(ctx)
	if classify(err) == statementFault {
		return change{}, job.Usage(err)
	} else if err != nil {
		return change{}, err
	}
	for _, word := range d.spec.Ended {
		for _, like := range []string{"", "a", "A", "Aa"} {
			spell := func(was string) string { return spelledLike(word, cmp.Or(like, was)) }
			status, err = d.cancelAs(ctx, l, id, spell)
			if !errors.Is(err, errUnfit) && classify(err) != valueFault {
				return status, err
			}
		}
	}
	return change{}, fmt.Errorf("%w: %w", errUnfit, err)
}

func (d *database) cancelAs(ctx context.Context, l *lookup, id string, spell func(was string) string) (change, error) {
	tx, err := d.writer.BeginTx(ctx, nil)
	if err != nil {
		return change{}, err
	}
	defer func() { _ = tx.Rollback() }() // it fails only after the commit
	// The row is locked from the read on, so a worker cannot finish it in between.
	locking := *l
	if d.dialect != sqlite {
		locking.text += " FOR UPDATE"
	}
	before, err := d.read(ctx, tx, &locking, []string{id})
	if len(before[id]) > 1 {
		return change{}, fmt.Errorf("%d rows have that id", len(before[id]))
	}
	if err != nil || len(before[id]) == 0 {
		return change{}, err
	}
	was := before[id][0]
	if over(d.spec, was) {
		return change{was, was}, nil
	}
	q := d.dialect.quote
	text := fmt.Sprintf("UPDATE %s SET %s = :status WHERE %s IN (:ids)",
		q(d.spec.Table), q(d.spec.StatusColumn), q(d.spec.IDColumn))
	update := d.dialect.bind(text, map[string][]string{"status": {spell(was)}, "ids": {id}})
	result, err := tx.ExecContext(ctx, update.text, update.values...)
	if err != nil {
		return change{}, err
	}
	if changed, err := result.RowsAffected(); err == nil && changed > 1 {
		return change{}, fmt.Errorf("%d rows have that id, as the server compares ids", changed)
	}
	// A lenient MySQL stores '' for a word that its enum lacks.
	after, err := d.read(ctx, tx, l, []string{id})
	if err == nil && (len(after[id]) != 1 || !slices.Contains(d.spec.Ended, normal(after[id][0]))) {
		err = errUnfit
	}
	if err != nil {
		return change{}, err
	}
	return change{was, after[id][0]}, tx.Commit()
}

// spelledLike writes a word in the letter case of another.
func spelledLike(word, like string) string {
	switch {
	case like == strings.ToLower(like):
		return word
	case like == strings.ToUpper(like):
		return strings.ToUpper(word)
	}
	return strings.ToUpper(word[:1]) + word[1:]
}

// explainOnStopped has the server check the statement, where it can without running it.
func (d *database) explainOnStopped(ctx context.Context) error {
	text := strings.Trim(d.spec.OnStopped, "; \t\r\n")
	verb, _, _ := strings.Cut(strings.ToUpper(text), " ")
	if strings.Contains(text, ";") || !slices.Contains([]string{"UPDATE", "INSERT", "DELETE"}, verb) {
		return nil
	}
	probe := d.dialect.bind("EXPLAIN "+text, map[string][]string{"id": {""}, "host": {""}, "outcome": {""}})
	clear(probe.values) // NULL suits every type
	if _, err := d.query(ctx, d.reader, probe); classify(err) == statementFault {
		return job.Usage(fmt.Errorf("--on-stopped: %w", err))
	}
	return nil
}

func (d *database) execute(ctx context.Context, text string, named map[string][]string) error {
	s := d.dialect.bind(text, named)
	conn, err := d.writer.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.ExecContext(ctx, s.text, s.values...)
	number, isInteger := integer(named["id"][0])
	if err != nil || d.dialect != sqlite || !isInteger {
		return err
	}
	// A SQLite column with no type holds 7 and '7' as different things.
	// The connection is new, so its total is that of all statements in the text.
	var changed int
	err = conn.QueryRowContext(ctx, "SELECT total_changes()").Scan(&changed)
	if err != nil || changed != 0 {
		return err
	}
	for i, name := range s.used {
		if name == "id" {
			s.values[i] = number
		}
	}
	_, err = conn.ExecContext(ctx, s.text, s.values...)
	return err
}

// Listen implements job.Notifier. It calls wake for each notification on the table's channel, and once
// when it has begun to listen. It returns when the connection is lost.
func (t *Table) Listen(ctx context.Context, wake func()) error {
	// A connection that has silently died is found by a ping.
	const quiet = 30 * time.Second
	var conn *pgx.Conn
	err := t.with(ctx, func(ctx context.Context) (err error) {
		conn, err = pgx.ConnectConfig(ctx, t.db.postgres)
		if err != nil {
			return err
		}
		_, err = conn.Exec(ctx, "LISTEN "+pgx.Identifier{t.Notify}.Sanitize())
		return err
	})
	if conn != nil {
		defer conn.Close(ctx)
	}
	for err == nil && ctx.Err() == nil {
		wake()
		waiting, cancel := context.WithTimeout(ctx, quiet)
		_, err = conn.WaitForNotification(waiting)
		if waiting.Err() != nil {
			err = t.with(ctx, conn.Ping)
		} else {
			err = t.explain(ctx, err)
		}
		cancel()
	}
	return err
}
