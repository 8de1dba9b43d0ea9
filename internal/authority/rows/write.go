package rows

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
)

// errUnfit means that a column would not take a status.
var errUnfit = errors.New("the status column takes none of the --ended statuses")

// cancel ends a row, and returns its status afterwards; "" if there is no row.
// An enum may spell the status in any way, so each is tried in turn.
func (d *database) cancel(ctx context.Context, id string) (status string, err error) {
	l, err := d.prepareTable(ctx)
	if classify(err) == statementFault {
		return "", MisconfiguredError{err}
	} else if err != nil {
		return "", err
	}
	for _, word := range d.spec.Ended {
		for _, spelling := range []string{word, strings.ToUpper(word), strings.ToUpper(word[:1]) + word[1:]} {
			if status, err = d.cancelAs(ctx, l, id, spelling); !errors.Is(err, errUnfit) && classify(err) != valueFault {
				return status, err
			}
		}
	}
	return "", fmt.Errorf("%w: %w", errUnfit, err)
}

func (d *database) cancelAs(ctx context.Context, l *lookup, id, spelling string) (string, error) {
	tx, err := d.writer.BeginTx(ctx, nil)
	if err != nil {
		return "", err
	}
	defer func() { _ = tx.Rollback() }() // it fails only after the commit
	// The row is locked from the read on, so a worker cannot finish it in between.
	locking := *l
	if d.dialect != sqlite {
		locking.text += " FOR UPDATE"
	}
	before, err := d.read(ctx, tx, &locking, []string{id})
	if len(before[id]) > 1 {
		return "", fmt.Errorf("%d rows have that id", len(before[id]))
	}
	if err != nil || len(before[id]) == 0 {
		return "", err
	}
	if status := before[id][0]; slices.Contains(d.spec.Ended, normal(status)) || slices.Contains(d.spec.Finished, normal(status)) {
		return status, nil
	}
	q := d.dialect.quote
	update := d.dialect.bind(fmt.Sprintf("UPDATE %s SET %s = :status WHERE %s IN (:ids)", q(d.spec.Table), q(d.spec.StatusColumn), q(d.spec.IDColumn)),
		map[string][]string{"status": {spelling}, "ids": {id}})
	result, err := tx.ExecContext(ctx, update.text, update.values...)
	if err != nil {
		return "", err
	}
	if changed, err := result.RowsAffected(); err == nil && changed > 1 {
		return "", fmt.Errorf("%d rows have that id, as the server compares ids", changed)
	}
	// A lenient MySQL stores '' for a word that its enum lacks.
	after, err := d.read(ctx, tx, l, []string{id})
	if err == nil && (len(after[id]) != 1 || !slices.Contains(d.spec.Ended, normal(after[id][0]))) {
		err = errUnfit
	}
	if err != nil {
		return "", err
	}
	return after[id][0], tx.Commit()
}

func (d *database) execute(ctx context.Context, text string, named map[string][]string) error {
	s := d.dialect.bind(text, named)
	_, err := d.writer.ExecContext(ctx, s.text, s.values...)
	return err
}

// Listen calls wake for each notification on the table's channel, and once
// when it has begun to listen. It returns when the connection is lost.
func (t *Table) Listen(ctx context.Context, wake func()) error {
	// A connection that has silently died is found by a ping.
	const quiet = 30 * time.Second
	var conn *pgx.Conn
	err := t.with(ctx, func(ctx context.Context) (err error) {
		if conn, err = pgx.ConnectConfig(ctx, t.db.postgres); err == nil {
			_, err = conn.Exec(ctx, "LISTEN "+pgx.Identifier{t.Notify}.Sanitize())
		}
		return err
	})
	if conn != nil {
		defer conn.Close(ctx)
	}
	for err == nil && ctx.Err() == nil {
		wake()
		waiting, cancel := context.WithTimeout(ctx, quiet)
		if _, err = conn.WaitForNotification(waiting); waiting.Err() != nil {
			err = t.with(ctx, conn.Ping)
		} else {
			err = t.explain(ctx, err)
		}
		cancel()
	}
	return err
}
