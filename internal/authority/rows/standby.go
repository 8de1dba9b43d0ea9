package rows

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// catchUp is how long a standby gets to replay what it had received when it was asked.
const catchUp = 500 * time.Millisecond

var errBehind = errors.New("it is a standby that has not replayed all that it has received, so its rows may be old")

// current fails if the server is a standby whose word may be out of date.
func (d *database) current(ctx context.Context) error {
	switch d.dialect {
	case postgres:
		return d.postgresCurrent(ctx)
	case mariadb:
		return d.mysqlCurrent(ctx)
	default:
		return nil
	}
}

// cell returns the first value that a query gives, or "".
func (d *database) cell(ctx context.Context, text string, named map[string][]string) (string, error) {
	a, err := d.query(ctx, d.reader, d.dialect.bind(text, named))
	if err != nil || len(a.rows) == 0 {
		return "", err
	}
	return a.rows[0][0], nil
}

func (d *database) postgresCurrent(ctx context.Context) error {
	standby, err := d.cell(ctx, "SELECT pg_is_in_recovery()::text", nil)
	if classify(err) == statementFault { // It only speaks PostgreSQL's protocol.
		return nil
	} else if err != nil || standby != "true" {
		return err
	}
	const receivedIfStreaming = "SELECT pg_last_wal_receive_lsn()::text FROM " +
		"pg_stat_wal_receiver WHERE status = 'streaming'"
	received, err := d.cell(ctx, receivedIfStreaming, nil)
	if err == nil && received == "" {
		return errors.New("it is a standby that is not seen to be streaming, so its rows may be old; " +
			"use the primary, or check that this role has pg_read_all_stats")
	}
	const hasReplayed = "SELECT (pg_last_wal_replay_lsn() >= :lsn::pg_lsn)::text"
	for deadline := time.Now().Add(catchUp); err == nil; time.Sleep(catchUp / 20) {
		var replayed string
		replayed, err = d.cell(ctx, hasReplayed, map[string][]string{"lsn": {received}})
		if replayed == "true" {
			return nil
		}
		if time.Now().After(deadline) {
			return errBehind
		}
	}
	return err
}

func (d *database) mysqlCurrent(ctx context.Context) error {
	server, err := d.query(ctx, d.reader, statement{text: "SELECT @@read_only, @@version"})
	if err != nil || len(server.rows) == 0 {
		return err
	}
	writable := slices.Contains([]string{"0", "OFF"}, server.rows[0][0])
	show := "SHOW REPLICA STATUS"
	if strings.Contains(server.rows[0][1], "MariaDB") { // There, the other leaves out the connections that have a name.
		show = "SHOW ALL REPLICAS STATUS"
	}
	status, err := d.query(ctx, d.reader, statement{text: show})
	if classify(err) == statementFault && writable { // Most roles on a primary may not ask.
		return nil
	}
	if err != nil {
		return fmt.Errorf("it does not say whether it is a replica that lags: %w", err)
	}
	return replicaCurrent(status, writable)
}

// replicaCurrent judges the replica status of MySQL or MariaDB. A server that can be written
// to and does not hear from its source may have taken that one's place, and so is believed.
func replicaCurrent(status answer, writable bool) error {
	for _, row := range status.rows {
		// MySQL and MariaDB name the columns differently.
		field := func(names ...string) string {
			for i, column := range status.columns {
				if slices.Contains(names, column) {
					return row[i]
				}
			}
			return ""
		}
		streaming := field("Replica_IO_Running", "Slave_IO_Running") == "Yes"
		if !streaming && !writable {
			return errors.New("it is a replica that is not streaming, so its rows may be old")
		}
		// The lag is NULL unless the replica is at work.
		if streaming && field("Seconds_Behind_Source", "Seconds_Behind_Master") != "0" {
			return errBehind
		}
	}
	return nil
}
