package rows

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// This file implements job.Board with three tables beside the user's. Their times
// are milliseconds since 1970, by the database's clock.

const (
	boardVersion = "1"
	// boardKeep is how long the board remembers what is over, and a watch that is silent.
	boardKeep = 7 * 24 * time.Hour
	// maxBoardID fits in a key of every database, and maxListed keeps a stored receipt small.
	maxBoardID, maxListed = 255, 32
)

// schema returns the statements that make the tables. In them, as in all below, ~ stands for the start of their names.
func (d dialect) schema() []string {
	exact := map[dialect]string{mariadb: " CHARACTER SET utf8mb4 COLLATE utf8mb4_bin"}[d]
	long := map[dialect]string{mariadb: "MEDIUM"}[d]
	return []string{
		`CREATE TABLE IF NOT EXISTS ~nodes (
  node VARCHAR(32) PRIMARY KEY, place VARCHAR(32) NOT NULL, host VARCHAR(255) NOT NULL, account VARCHAR(255) NOT NULL,
  source VARCHAR(255) NOT NULL, beat_ms BIGINT NOT NULL, last_seen_ms BIGINT NOT NULL
)` + exact,
		`CREATE TABLE IF NOT EXISTS ~jobs (
  job_id VARCHAR(255) NOT NULL, node VARCHAR(32) NOT NULL, stage VARCHAR(16) NOT NULL,
  outcome VARCHAR(16) NOT NULL, receipt ` + long + `TEXT NOT NULL, updated_ms BIGINT NOT NULL,
  PRIMARY KEY (job_id, node)
)` + exact,
		"CREATE TABLE IF NOT EXISTS ~schema (version INTEGER PRIMARY KEY)",
		"INSERT INTO ~schema (version) VALUES (" + boardVersion + ") " + d.onConflict(
			"version",
		) + " version = " + boardVersion,
	}
}

func (d dialect) onConflict(key string) string {
	if d == mariadb {
		return "ON DUPLICATE KEY UPDATE"
	}
	return "ON CONFLICT (" + key + ") DO UPDATE SET"
}

func (d dialect) now() string {
	return map[dialect]string{
		postgres: "(extract(epoch FROM clock_timestamp()) * 1000)::bigint",
		mariadb:  "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)",
		sqlite:   "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
	}[d]
}

func (d *database) boardSQL(text string) string {
	stem := "quench_"
	if d.schema != "" {
		stem = d.dialect.quote(d.schema) + "." + stem
	}
	return strings.NewReplacer("~", stem, "NOW", d.dialect.now()).Replace(text)
}

// Schema returns the SQL that makes the board's tables, for the kind of database that an address names.
func Schema(address string) (string, error) {
	d := &database{connection: &connection{dialect: postgres}}
	if address != "" {
		var err error
		d, err = openDatabase(job.Table{DB: address, Timeout: defaultTimeout}, func(string) error { return nil })
		if err != nil {
			return "", job.Usage(err)
		}
	}
	return d.boardSQL(strings.Join(d.dialect.schema(), ";\n")) + ";\n", nil
}

// hasBoard reports whether the tables are there, and fails if they are a newer quench's.
func (d *database) hasBoard(ctx context.Context) (bool, error) {
	if d.boardSeen.Load() {
		return true, nil
	}
	version, err := d.cell(ctx, d.boardSQL("SELECT MAX(version) FROM ~schema"), nil)
	switch {
	case classify(err) == statementFault || err == nil && version == "":
		return false, nil
	case err == nil && version != boardVersion:
		return false, job.Usage(fmt.Errorf("the quench_ tables have version %.10s; upgrade this quench", version))
	}
	d.boardSeen.Store(err == nil)
	return err == nil, err
}

func (d *database) makeBoard(ctx context.Context) error {
	if has, err := d.hasBoard(ctx); has || err != nil {
		return err
	}
	for _, text := range d.dialect.schema() {
		_, err := d.writer.ExecContext(ctx, d.boardSQL(text))
		if classify(err) != passing { // Another watch may have been making the same table.
			_, err = d.writer.ExecContext(ctx, d.boardSQL(text))
		}
		if classify(err) == statementFault {
			const text = "--announce cannot make its tables: %w; have them made from `quench fleet " +
				"--schema`, and grant this role their use"
			return job.Usage(fmt.Errorf(text, err))
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (d *database) write(ctx context.Context, text string, values map[string]string) error {
	s := d.dialect.bind(d.boardSQL(text), single(values))
	_, err := d.writer.ExecContext(ctx, s.text, s.values...)
	if classify(err) == statementFault {
		d.boardSeen.Store(false) // The tables may have been dropped.
	}
	return err
}

func single(values map[string]string) map[string][]string {
	named := map[string][]string{}
	for name, value := range values {
		named[name] = []string{value}
	}
	return named
}

// Spellings implements job.Board.
func (*Table) Spellings(id string) []string { return spellings(id) }

// Canonical implements job.Board.
func (*Table) Canonical(id string) string {
	if forms := uuidForms(id); forms != nil {
		return forms[0]
	}
	if len(id) > maxBoardID || !plainID(id) {
		return fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(id)))
	}
	return id
}

// Announce implements job.Board.
func (t *Table) Announce(ctx context.Context, by job.Post, changes []job.Holding) error {
	d := t.db
	beat := "INSERT INTO ~nodes (node, place, host, account, source, beat_ms, last_seen_ms) " +
		"VALUES (:node, :place, :host, :account, :source, :beat, NOW) " +
		d.dialect.onConflict("node") + " host = :host, beat_ms = :beat, last_seen_ms = NOW"
	hold := "INSERT INTO ~jobs (job_id, node, stage, outcome, receipt, updated_ms) " +
		"VALUES (:id, :node, :stage, :outcome, :receipt, NOW) " +
		d.dialect.onConflict(
			"job_id, node",
		) + " stage = :stage, outcome = :outcome, receipt = :receipt, updated_ms = NOW"
	err := t.with(ctx, func(ctx context.Context) error {
		if err := d.makeBoard(ctx); err != nil {
			return err
		}
		return d.write(ctx, beat, map[string]string{
			"node":    by.Key,
			"place":   by.Place,
			"host":    by.Host,
			"account": by.User,
			"source":  strings.ToLower(label(t.Table)),
			"beat":    fmt.Sprint(by.Beat.Milliseconds()),
		})
	})
	for i := 0; i < len(changes) && err == nil; i++ {
		h := changes[i]
		values := map[string]string{"id": h.ID, "node": by.Key, "stage": string(h.Stage), "outcome": "", "receipt": ""}
		if h.Receipt != nil {
			values["outcome"] = string(h.Receipt.Outcome)
			values["receipt"] = encodeReceipt(*h.Receipt)
		}
		err = t.with(ctx, func(ctx context.Context) error { return d.write(ctx, hold, values) })
	}
	return err
}

// encodeReceipt keeps the start of each list of processes.
func encodeReceipt(r job.Receipt) string {
	type stored struct {
		job.Receipt
		Stopped   []job.Stopped  `json:"stopped"`
		Survivors []job.Survivor `json:"survivors"`
		Spared    []job.Spared   `json:"spared"`
	}
	// It holds only plain values, so it always encodes.
	text, _ := json.Marshal(stored{
		r, r.Stopped[:min(len(r.Stopped), maxListed)], r.Survivors[:min(len(r.Survivors), maxListed)],
		r.Spared[:min(len(r.Spared), maxListed)],
	})
	return string(text)
}

const postColumns = "n.node, n.place, n.host, n.account, n.source, n.beat_ms, n.last_seen_ms"

func milliseconds(cell string) int64 {
	n, _ := strconv.ParseInt(cell, 10, 64) // The column holds only integers.
	return n
}

func postOf(row []string) job.Post {
	return job.Post{
		Key: row[0], Place: row[1], Host: row[2], User: row[3], Table: row[4],
		Beat: time.Duration(milliseconds(row[5])) * time.Millisecond, LastSeen: time.UnixMilli(milliseconds(row[6])),
	}
}

// notice reads the holdings that meet a condition, and unless posts is empty, the watches that meet that.
func (t *Table) notice(ctx context.Context, where, posts string, values map[string]string) (job.Notice, error) {
	var n job.Notice
	if t.db == nil {
		return n, nil
	}
	d := t.db
	err := t.with(ctx, func(ctx context.Context) error {
		if has, err := d.hasBoard(ctx); !has {
			return err
		}
		if err := d.current(ctx); err != nil {
			return err
		}
		now, err := d.cell(ctx, "SELECT "+d.dialect.now(), nil)
		text := "SELECT " + postColumns + ", j.job_id, j.stage, j.receipt, j.updated_ms " +
			"FROM ~jobs j JOIN ~nodes n ON n.node = j.node WHERE " + where + " ORDER BY n.host, j.job_id"
		held, heldErr := d.query(ctx, d.reader, d.dialect.bind(d.boardSQL(text), single(values)))
		var all answer
		if err = errors.Join(err, heldErr); err == nil && posts != "" {
			text = "SELECT " + postColumns + " FROM ~nodes n WHERE " + posts
			all, err = d.query(ctx, d.reader, d.dialect.bind(d.boardSQL(text), single(values)))
		}
		read := job.Notice{Now: time.UnixMilli(milliseconds(now))}
		for _, row := range all.rows {
			read.Posts = append(read.Posts, postOf(row))
		}
		for _, row := range held.rows {
			h := job.Holding{
				By:      postOf(row),
				ID:      row[7],
				Stage:   job.Stage(row[8]),
				Updated: time.UnixMilli(milliseconds(row[10])),
			}
			if json.Unmarshal([]byte(row[9]), &h.Receipt) != nil {
				h.Receipt = nil // Without one, the node still holds the job.
			}
			read.Holdings = append(read.Holdings, h)
		}
		n = read
		return err
	})
	if err != nil {
		return job.Notice{}, err
	}
	return n, nil
}

// Own implements job.Board.
func (t *Table) Own(ctx context.Context, by job.Post) (job.Notice, error) {
	const where = "j.node = :node AND (j.stage IN ('held', 'stopping') OR j.outcome = 'unverified')"
	return t.notice(ctx, where, "", map[string]string{"node": by.Key})
}

// Holders implements job.Board.
func (t *Table) Holders(ctx context.Context, id string) (job.Notice, error) {
	// A watch may have named PostgreSQL's usual schema, or left it out.
	bare := strings.TrimPrefix(strings.ToLower(label(t.Table)), "public.")
	values := map[string]string{"id": t.Canonical(id), "bare": bare, "full": "public." + bare}
	const ofTable = "n.source IN (:bare, :full)"
	return t.notice(ctx, "j.job_id = :id AND "+ofTable, ofTable+" AND n.last_seen_ms < NOW - 5 * n.beat_ms", values)
}

// Fleet returns every watch of a database, with the jobs that it holds or has failed to stop.
func Fleet(ctx context.Context, spec job.Table, reachable func(string) error) (job.Notice, error) {
	t := &Table{Table: job.Table{DB: spec.DB, Table: "quench_nodes", Timeout: max(spec.Timeout, defaultTimeout)}}
	var err error
	t.db, err = openDatabase(t.Table, reachable)
	if err != nil {
		return job.Notice{}, job.Usage(err)
	}
	return t.notice(ctx, "j.stage IN ('held', 'stopping') OR j.outcome NOT IN ('', 'gone')", "1 = 1", nil)
}

// Prune implements job.Board. A job is kept for as long as its watch holds it, and is itself kept.
func (t *Table) Prune(ctx context.Context) error {
	old := fmt.Sprint(" < NOW - ", boardKeep.Milliseconds())
	return t.with(ctx, func(ctx context.Context) error {
		return errors.Join(
			t.db.write(ctx, "DELETE FROM ~nodes WHERE last_seen_ms"+old, nil),
			t.db.write(ctx, "DELETE FROM ~jobs WHERE updated_ms"+old+
				" AND (stage NOT IN ('held', 'stopping') OR node NOT IN (SELECT node FROM ~nodes))", nil),
		)
	})
}
