package rows

import (
	"cmp"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	_ "modernc.org/sqlite" // registers the driver

	"github.com/quench-run/quench/internal/job"
)

type dialect int

const (
	postgres dialect = iota
	mariadb
	sqlite
)

// connection is how to reach a database.
type connection struct {
	dialect dialect
	// reader and writer differ only for SQLite, which is opened read-only.
	reader, writer *sql.DB
	// where names the database, without the password.
	where, password string
	postgres        *pgx.ConnConfig
}

func (c *connection) redact(text string) string {
	if c.password != "" {
		text = strings.NewReplacer(c.password, "***", url.QueryEscape(c.password), "***").Replace(text)
	}
	return job.Redact(text)
}

// errBadURL never quotes the URL, as that may hold a password.
var errBadURL = errors.New("--db is not a valid URL; in a password, write @ / # ? % and spaces as %40 %2F %23 %3F %25 %20")

// connect reads the URLs that people already have. It opens no connection.
func connect(address string, timeout time.Duration) (*connection, error) {
	address = strings.TrimPrefix(strings.TrimSpace(address), "jdbc:")
	scheme, rest, _ := strings.Cut(address, ":")
	// SQLAlchemy adds its own driver's name: postgresql+psycopg2.
	switch kind, _, _ := strings.Cut(strings.ToLower(scheme), "+"); {
	case address == "" && os.Getenv("PGHOST")+os.Getenv("PGDATABASE")+os.Getenv("PGSERVICE") == "":
		return nil, errors.New("--table needs --db, or the PGHOST, PGDATABASE or PGSERVICE variable")
	case kind == "postgres" || kind == "postgresql":
		return connectPostgres("postgres:" + cmp.Or(rest, "//"))
	case kind == "mysql" || kind == "mariadb" || kind == "mysql2":
		return connectMySQL("mysql:"+rest, timeout)
	case kind == "sqlite" || kind == "sqlite3" || kind == "file":
		file, _, _ := strings.Cut(rest, "?")
		return connectSQLite(sqlitePath(file), timeout)
	case strings.HasPrefix(rest, "//"):
		return nil, fmt.Errorf("--db: %.20q is none of postgresql, mysql, mariadb and sqlite", kind)
	case address == "" || strings.Contains(address, "host=") || strings.Contains(address, "dbname=") || strings.Contains(address, "password="):
		return connectPostgres(address)
	case strings.Contains(rest, "@"): // user:password@host, with no scheme
		return nil, errBadURL
	}
	return connectSQLite(address, timeout)
}

func connectPostgres(address string) (*connection, error) {
	config, err := pgx.ParseConfig(address)
	if err != nil {
		if cause := errors.Unwrap(err); cause != nil && !strings.Contains(cause.Error(), "parse") && !strings.Contains(cause.Error(), "invalid") {
			return nil, fmt.Errorf("--db: %w", cause)
		}
		return nil, errBadURL
	}
	// Other clients' own parameters, which the server would refuse.
	if schema := cmp.Or(config.RuntimeParams["schema"], config.RuntimeParams["currentSchema"]); schema != "" {
		config.RuntimeParams["search_path"] = schema
	}
	for _, key := range []string{"schema", "currentSchema", "pgbouncer", "connection_limit", "pool_timeout", "ssl", "prepared_statement_cache_size"} {
		delete(config.RuntimeParams, key)
	}
	config.RuntimeParams["application_name"] = cmp.Or(config.RuntimeParams["application_name"], "quench")
	// One round trip, with no prepared statement for a pooler to lose.
	config.DefaultQueryExecMode = pgx.QueryExecModeExec
	db := stdlib.OpenDB(*config)
	return &connection{
		dialect: postgres, reader: db, writer: db, postgres: config, password: config.Password,
		where: "postgresql://" + net.JoinHostPort(config.Host, strconv.Itoa(int(config.Port))) + "/" + config.Database,
	}, nil
}

func connectMySQL(address string, timeout time.Duration) (*connection, error) {
	u, err := url.Parse(address)
	if err != nil {
		return nil, errBadURL
	}
	query, config := u.Query(), mysql.NewConfig()
	password, _ := u.User.Password()
	config.User, config.Passwd = cmp.Or(u.User.Username(), query.Get("user")), cmp.Or(password, query.Get("password"), os.Getenv("MYSQL_PWD"))
	config.Net, config.Addr = "tcp", net.JoinHostPort(cmp.Or(u.Hostname(), "localhost"), cmp.Or(u.Port(), "3306"))
	if socket := cmp.Or(query.Get("unix_socket"), query.Get("socket")); socket != "" {
		config.Net, config.Addr = "unix", socket
	}
	modes := map[string]string{"disabled": "false", "required": "skip-verify", "verify_ca": "true", "verify_identity": "true"}
	config.TLSConfig = cmp.Or(query.Get("tls"), modes[strings.ToLower(cmp.Or(query.Get("ssl-mode"), query.Get("sslmode"), query.Get("ssl_mode")))], "preferred")
	config.DBName, config.Timeout, config.Logger = strings.TrimPrefix(u.Path, "/"), timeout, &mysql.NopLogger{}
	// The server would go on waiting for a lock after the client has given up.
	seconds := strconv.Itoa(int(timeout.Seconds()) + 1)
	config.Params = map[string]string{"lock_wait_timeout": seconds, "innodb_lock_wait_timeout": seconds}
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return nil, fmt.Errorf("--db: %w", err)
	}
	db := sql.OpenDB(connector)
	return &connection{dialect: mariadb, reader: db, writer: db, password: config.Passwd, where: "mysql://" + config.Addr + "/" + config.DBName}, nil
}

// sqlitePath reads what follows "sqlite:". To SQLAlchemy three slashes start a
// relative path, and to most others an absolute one.
func sqlitePath(rest string) string {
	relative, threeSlashes := strings.CutPrefix(rest, "///")
	if _, err := os.Stat(relative); threeSlashes && err == nil {
		return relative
	}
	return strings.TrimPrefix(rest, "//")
}

func connectSQLite(file string, timeout time.Duration) (*connection, error) {
	file, err := filepath.Abs(file)
	if err != nil {
		return nil, fmt.Errorf("--db: %w", err)
	}
	// With no mode, a missing file would be created.
	open := func(mode string) (*sql.DB, error) {
		return sql.Open("sqlite", fmt.Sprintf("file:%s?mode=%s&_pragma=busy_timeout(%d)", (&url.URL{Path: file}).EscapedPath(), mode, timeout.Milliseconds()))
	}
	reader, readErr := open("ro")
	writer, writeErr := open("rw&_txlock=immediate")
	if err := errors.Join(readErr, writeErr); err != nil {
		return nil, fmt.Errorf("--db: %w", err)
	}
	// A kept connection would go on reading a file that has been replaced.
	reader.SetMaxIdleConns(0)
	writer.SetMaxIdleConns(0)
	return &connection{dialect: sqlite, reader: reader, writer: writer, where: file}, nil
}
