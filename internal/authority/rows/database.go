package rows

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5/pgconn"
	sqlitedriver "modernc.org/sqlite"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/job"
)

// batch is how many ids one query carries.
const batch = 400

// database is a source that is asked in SQL.
type database struct {
	*connection
	spec job.Table
	// anyEnded means that the user has not said which status a cancel is to write.
	anyEnded bool
	// boardSeen means that the tables of the board have been found.
	boardSeen atomic.Bool
	// These are for SQLite, whose file may be on a dead mount.
	gate, whole bounded.Gate
	reachable   func(path string) error

	mu sync.Mutex
	// lookup is nil until the table has been checked.
	lookup *lookup
}

func openDatabase(spec job.Table, reachable func(string) error) (*database, error) {
	c, err := connect(spec.DB, spec.Timeout, reachable)
	if err != nil {
		return nil, err
	}
	if spec.Notify != "" && c.dialect != postgres {
		return nil, errors.New("--notify needs PostgreSQL")
	}
	c.reader.SetMaxOpenConns(4)
	return &database{connection: c, spec: spec, reachable: reachable}, nil
}

// querier is a database or a transaction.
type querier interface {
	QueryContext(ctx context.Context, text string, values ...any) (*sql.Rows, error)
}

// answer is a query's columns, and its rows as text. NULL is "".
type answer struct {
	columns, types []string
	rows           [][]string
}

func (d *database) query(ctx context.Context, q querier, s statement) (answer, error) {
	if d.dialect != sqlite {
		return fetch(ctx, q, s)
	}
	return bounded.Call(&d.gate, 2*d.spec.Timeout, func() (answer, error) {
		if q == querier(d.reader) {
			return d.readSQLite(ctx, s)
		}
		return fetch(ctx, q, s)
	})
}

func fetch(ctx context.Context, q querier, s statement) (a answer, err error) {
	rows, err := q.QueryContext(ctx, s.text, s.values...)
	if err != nil {
		return a, err
	}
	defer rows.Close()
	types, err := rows.ColumnTypes()
	cells, targets := make([]sql.NullString, len(types)), make([]any, len(types))
	for i, t := range types {
		a.columns = append(a.columns, t.Name())
		a.types = append(a.types, strings.ToUpper(t.DatabaseTypeName()))
		targets[i] = &cells[i]
	}
	for err == nil && rows.Next() {
		err = rows.Scan(targets...)
		row := make([]string, len(cells))
		for i, cell := range cells {
			row[i] = cell.String
		}
		a.rows = append(a.rows, row)
	}
	return a, errors.Join(err, rows.Err())
}

// fault says whose fault an error is.
type fault int

const (
	passing fault = iota // the server's or the network's
	statementFault
	valueFault
)

func classify(err error) fault {
	if e, ok := errors.AsType[*pgconn.PgError](err); ok {
		if e.Code == "22012" || e.Code == "22023" { // a division by zero or a bad setting is no id's doing
			return passing
		}
		byClass := map[string]fault{"42": statementFault, "3F": statementFault, "22": valueFault, "23": valueFault}
		return byClass[e.Code[:2]]
	}
	if e, ok := errors.AsType[*mysql.MySQLError](err); ok {
		// Mixed collations, an unfit string, a failed check.
		if slices.Contains([]uint16{1265, 1267, 1270, 1271, 1300, 1366, 3819, 3854, 3988, 4025}, e.Number) {
			return valueFault
		}
		return map[string]fault{"42": statementFault, "3D": statementFault, "22": valueFault}[string(e.SQLState[:2])]
	}
	if e, ok := errors.AsType[*sqlitedriver.Error](err); ok {
		const generic, constraint, notADatabase = 1, 19, 26
		byCode := map[int]fault{generic: statementFault, notADatabase: statementFault, constraint: valueFault}
		return byCode[e.Code()&0xff]
	}
	return passing
}

func (d *database) check(ctx context.Context) error {
	_, err := d.prepared(ctx)
	return err
}

func (d *database) prepared(ctx context.Context) (*lookup, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.lookup != nil {
		return d.lookup, nil
	}
	if d.dialect == sqlite {
		if err := d.reachable(d.where); err != nil {
			return nil, err
		}
		err := bounded.Do(&d.gate, d.spec.Timeout, func() error {
			_, err := os.Stat(d.where)
			return err
		})
		if errors.Is(err, os.ErrNotExist) {
			return nil, job.Usage(errors.New("there is no such file"))
		}
	}
	prepare := d.prepareTable
	if d.spec.Query != "" {
		prepare = d.prepareQuery
	}
	var err error
	d.lookup, err = prepare(ctx)
	if classify(err) == statementFault {
		err = job.Usage(err)
	}
	return d.lookup, err
}

func (d *database) prepareTable(ctx context.Context) (*lookup, error) {
	probe := func(columns string) (answer, error) {
		text := "SELECT " + columns + " FROM " + d.table() + " WHERE 1 = 0"
		return d.query(ctx, d.reader, statement{text: text})
	}
	// A role may be allowed to read only these two columns. All columns are asked for
	// only when that fails, so that the error can name them.
	a, err := probe(d.columns())
	if classify(err) == statementFault {
		a, err = probe("*")
	}
	if classify(err) == statementFault {
		return nil, fmt.Errorf("%w; the tables are: %s", err, d.tables(ctx))
	} else if err != nil {
		return nil, err
	}
	column := func(name string) int {
		return slices.IndexFunc(a.columns, func(c string) bool {
			return c == name || d.dialect != postgres && strings.EqualFold(c, name)
		})
	}
	for _, name := range append(idColumns(d.spec), d.spec.StatusColumn) {
		if column(name) < 0 {
			return nil, job.Usage(fmt.Errorf("no column %q; the columns are: %s", name, strings.Join(a.columns, ", ")))
		}
	}
	l := &lookup{text: "SELECT " + d.columns() + " FROM " + d.table() + " WHERE " + d.whereIDs()}
	for _, name := range idColumns(d.spec) {
		l.idTypes = append(l.idTypes, a.types[column(name)])
	}
	return l, nil
}

// table is the user's, quoted.
func (d *database) table() string {
	if d.schema != "" && !strings.Contains(d.spec.Table, ".") {
		return d.dialect.quote(d.schema + "." + d.spec.Table)
	}
	return d.dialect.quote(d.spec.Table)
}

// columns are those of the id, and then the status.
func (d *database) columns() string {
	columns := append(idColumns(d.spec), d.spec.StatusColumn)
	for i, column := range columns {
		columns[i] = d.dialect.quote(column)
	}
	return strings.Join(columns, ", ")
}

func (d *database) tables(ctx context.Context) string {
	queries := map[dialect]string{
		postgres: "SELECT CASE WHEN table_schema = current_schema() THEN table_name::text " +
			"ELSE table_schema || '.' || table_name END " +
			"FROM information_schema.tables WHERE table_schema NOT IN ('pg_catalog', 'information_schema') " +
			"ORDER BY 1 LIMIT 50",
		mariadb: "SELECT table_name FROM information_schema.tables WHERE table_schema = DATABASE() ORDER BY 1 LIMIT 50",
		sqlite:  "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY 1 LIMIT 50",
	}
	// A failure is ignored, because the list only adds detail to another error.
	a, _ := d.query(ctx, d.reader, statement{text: queries[d.dialect]})
	if len(a.rows) == 0 {
		return "none"
	}
	return strings.Join(slices.Concat(a.rows...), ", ")
}

// prepareQuery takes a query with :ids, with :id, or with neither.
func (d *database) prepareQuery(ctx context.Context) (*lookup, error) {
	equalsAny := regexp.MustCompile(`(?i)=\s*ANY\s*\(\s*:ids\s*(::\s*\w+\s*\[\]\s*)?\)`)
	text := equalsAny.ReplaceAllLiteralString(strings.TrimRight(d.spec.Query, "; \t\r\n"), " IN (:ids)")
	probe := d.dialect.bind("SELECT * FROM ("+text+"\n) AS q WHERE 1 = 0", map[string][]string{"ids": {""}, "id": {""}})
	clear(probe.values) // NULL suits every type
	a, err := d.query(ctx, d.reader, probe)
	if err != nil {
		return nil, err
	}
	if len(a.columns) < 2 {
		return nil, job.Usage(errors.New("--query must select the id and then the status"))
	}
	if len(probe.used) == 0 {
		text = fmt.Sprintf("SELECT * FROM (%s\n) AS q WHERE %s IN (:ids)", text, d.dialect.quote(a.columns[0]))
	}
	return &lookup{text: text, each: probe.uses("id"), idTypes: a.types[:1]}, nil
}

func (d *database) statuses(ctx context.Context, ids []string) (map[string][]string, error) {
	l, err := d.prepared(ctx)
	if err != nil {
		return nil, err
	}
	return d.read(ctx, d.reader, l, ids)
}

func (d *database) read(ctx context.Context, q querier, l *lookup, ids []string) (map[string][]string, error) {
	byStored, err := d.readStored(ctx, q, l, ids)
	// Comparing as text undoes the server's own leniency: 07 is not 7.
	statuses := map[string][]string{}
	for _, id := range ids {
		for _, stored := range l.stored(id) {
			statuses[id] = append(statuses[id], byStored[stored]...)
		}
	}
	return statuses, err
}

// readStored returns the statuses by each id as the database has it.
func (d *database) readStored(ctx context.Context, q querier, l *lookup, ids []string) (map[string][]string, error) {
	var fit []string
	for _, id := range ids {
		fit = append(fit, l.stored(id)...)
	}
	size := batch
	if l.each {
		size = 1
	}
	byStored := map[string][]string{}
	for some := range slices.Chunk(fit, size) {
		if err := d.readBatch(ctx, q, l, some, byStored); err != nil {
			return nil, err
		}
	}
	return byStored, nil
}

// spelling returns an id as its row has it.
func (d *database) spelling(ctx context.Context, q querier, l *lookup, id string) (string, error) {
	if uuidForms(id) == nil {
		return id, nil
	}
	byStored, err := d.readStored(ctx, q, l, []string{id})
	for _, stored := range l.stored(id) {
		if len(byStored[stored]) > 0 {
			return stored, nil
		}
	}
	return id, err
}

// readBatch halves a batch that has a value which the server refuses, so that
// one malformed id spoils nothing else.
func (d *database) readBatch(ctx context.Context, q querier, l *lookup, ids []string, into map[string][]string) error {
	a, err := d.query(ctx, q, d.dialect.bind(l.text, l.values(ids)))
	if classify(err) == valueFault {
		if len(ids) == 1 {
			return nil
		}
		half := len(ids) / 2
		return errors.Join(d.readBatch(ctx, q, l, ids[:half], into), d.readBatch(ctx, q, l, ids[half:], into))
	}
	// A server that ignores letter case returns one row for several spellings, which may be in several batches.
	found := map[string][]string{}
	for _, row := range a.rows {
		for i, kind := range l.idTypes {
			if kind == "BPCHAR" {
				row[i] = strings.TrimRight(row[i], " ")
			}
		}
		id := strings.Join(row[:len(l.idTypes)], idSeparator)
		found[id] = append(found[id], row[len(l.idTypes)])
	}
	maps.Copy(into, found)
	return err
}
