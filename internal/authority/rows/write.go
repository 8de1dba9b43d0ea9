package rows

import (
	"cmp"
	"context"
	"database/sql"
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
type change struct {
	was, now string
	// starting means that the table's application has been launching the job.
	starting bool
}

// writing is one way to end a row.
type writing struct {
	// spell returns the status to write in place of another.
	spell func(was string) string
	// app is the table's, or nil. columns are those that it is known to have.
	app     *app
	columns []string
}

// sampled is how many rows are read to learn which statuses a column has.
const sampled = 100_000

// cancel ends a row.
func (d *database) cancel(ctx context.Context, id string) (status change, err error) {
	l, err := d.prepareTable(ctx)
	if classify(err) == statementFault {
		return change{}, job.Usage(err)
	} else if err != nil {
		return change{}, err
	}
	ways, err := d.writings(ctx)
	if err != nil {
		return change{}, err
	}
	for _, w := range ways {
		status, err = d.cancelAs(ctx, l, id, w)
		if !errors.Is(err, errUnfit) && classify(err) != valueFault {
			status.starting = w.app != nil && status.was == w.app.starting
			return status, err
		}
	}
	return change{}, fmt.Errorf("%w: %w", errUnfit, err)
}

// writings returns the ways to try, in turn: an application's own word, and no other; or
// else one that the column has already, and then each spelling that an enum might take.
func (d *database) writings(ctx context.Context) (ways []writing, err error) {
	exactly := func(status string) func(string) string { return func(string) string { return status } }
	all, err := d.query(ctx, d.reader, statement{text: "SELECT * FROM " + d.table() + " WHERE 1 = 0"})
	if classify(err) == statementFault { // The role may read only some columns.
		all.columns = append(idColumns(d.spec), d.spec.StatusColumn)
	} else if err != nil {
		return nil, err
	}
	if a := appOf(d.spec, all.columns); a != nil {
		return []writing{{spell: exactly(a.word(d.spec.Ended)), app: a, columns: all.columns}}, nil
	}
	text := fmt.Sprintf("SELECT DISTINCT s FROM (SELECT %s AS s FROM %s LIMIT %d) AS sample",
		d.dialect.quote(d.spec.StatusColumn), d.table(), sampled)
	present, err := d.query(ctx, d.reader, statement{text: text})
	if err != nil && classify(err) == passing {
		return nil, err
	}
	var guesses []writing
	for i, word := range d.spec.Ended {
		for _, row := range present.rows {
			if strings.ToLower(row[0]) == word && (i == 0 || d.anyEnded) {
				ways = append(ways, writing{spell: exactly(row[0])})
			}
		}
		for _, like := range []string{"", "a", "A", "Aa"} {
			guesses = append(
				guesses,
				writing{spell: func(was string) string { return spelledLike(word, cmp.Or(like, was)) }},
			)
		}
	}
	return append(ways, guesses...), nil
}

// assignments are those of the update.
func (d *database) assignments(w writing) string {
	text := d.dialect.quote(d.spec.StatusColumn) + " = :status"
	for _, column := range w.columns {
		if value, needed := w.app.also[column]; needed {
			text += ", " + d.dialect.quote(column) + " = " + value
		}
	}
	return text
}

func (d *database) cancelAs(ctx context.Context, l *lookup, id string, w writing) (change, error) {
	var options sql.TxOptions
	// At a stricter level, PostgreSQL fails the cancel of a row whose worker is writing to it.
	if d.dialect == postgres {
		options.Isolation = sql.LevelReadCommitted
	}
	tx, err := d.writer.BeginTx(ctx, &options)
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
	if over(d.spec, was) || w.app != nil && w.app.isFinal(was) {
		return change{was: was, now: was}, nil
	}
	stored, err := d.spelling(ctx, tx, l, id)
	if err != nil {
		return change{}, err
	}
	values := l.values([]string{stored})
	values["status"] = []string{w.spell(was)}
	update := d.dialect.bind("UPDATE "+d.table()+" SET "+d.assignments(w)+" WHERE "+d.whereIDs(), values)
	result, err := tx.ExecContext(ctx, update.text, update.values...)
	if err != nil {
		return change{}, err
	}
	if changed, err := result.RowsAffected(); err == nil && changed > 1 {
		return change{}, fmt.Errorf("%d rows have that id, as the server compares ids", changed)
	}
	// A lenient MySQL stores '' for a word that its enum lacks.
	after, err := d.read(ctx, tx, l, []string{id})
	if err == nil && (len(after[id]) != 1 || normal(after[id][0]) != normal(w.spell(was))) {
		err = errUnfit
	}
	if err != nil {
		return change{}, err
	}
	return change{was: was, now: after[id][0]}, tx.Commit()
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

// explainHook has the server check the statement of a flag, where it can without running it.
func (d *database) explainHook(ctx context.Context, flag, text string, names ...string) error {
	text = strings.Trim(text, "; \t\r\n")
	verb, _, _ := strings.Cut(strings.ToUpper(text), " ")
	if strings.Contains(text, ";") || !slices.Contains([]string{"UPDATE", "INSERT", "DELETE"}, verb) {
		return nil
	}
	nulls := map[string][]string{}
	for _, name := range names {
		nulls[name] = nil
	}
	probe := d.dialect.bind("EXPLAIN "+text, nulls)
	if _, err := d.query(ctx, d.reader, probe); classify(err) == statementFault {
		return job.Usage(fmt.Errorf("%s: %w", flag, err))
	}
	return nil
}

func (d *database) execute(ctx context.Context, text string, named map[string][]string) error {
	l, err := d.prepared(ctx)
	if err == nil {
		named["id"][0], err = d.spelling(ctx, d.reader, l, named["id"][0])
	}
	if err != nil {
		return err
	}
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
