package rows

import (
	"cmp"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"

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
	// still reads a SQLite file without touching its folder.
	still *sql.DB
	// header stays open, as closing any descriptor of a file drops this process's locks on it.
	header   *os.File
	headerMu sync.Mutex
	// where names the database, without the password.
	where, password string
	postgres        *pgx.ConnConfig
	// schema, if set, has the tables, and is not on the connection's search path.
	schema string
	// searchPath is where the URL says that the tables are, unless that is the usual place.
	searchPath string
}

func (c *connection) redact(text string) string {
	if c.password != "" {
		text = strings.NewReplacer(c.password, "***", url.QueryEscape(c.password), "***").Replace(text)
	}
	return job.Redact(text)
}

// errBadURL never quotes the URL, as that may hold a password.
var errBadURL = errors.New("--db is not a valid URL; " +
	"in a password, write @ / # ? % and spaces as %40 %2F %23 %3F %25 %20")

// connect reads the URLs that people already have. It opens no connection.
func connect(address string, timeout time.Duration, reachable func(string) error) (*connection, error) {
	address = strings.TrimPrefix(strings.TrimSpace(address), "jdbc:")
	address = strings.TrimPrefix(address, "db+") // Celery names its result back end so.
	scheme, rest, _ := strings.Cut(address, ":")
	firstPair, _, semicolon := strings.Cut(address, ";")
	hasKeywords := strings.Contains(address, "host=") || strings.Contains(address, "dbname=") ||
		strings.Contains(address, "password=")
	// SQLAlchemy adds its own driver's name: postgresql+psycopg2.
	switch kind, _, _ := strings.Cut(strings.ToLower(scheme), "+"); {
	case address == "" && os.Getenv("PGHOST")+os.Getenv("PGDATABASE")+os.Getenv("PGSERVICE") == "":
		return nil, errors.New("--table needs --db, or the PGHOST, PGDATABASE or PGSERVICE variable")
	case strings.HasPrefix(address, "$"):
		return nil, fmt.Errorf("db is %s, and that variable is not set", address)
	case strings.HasPrefix(rest, "//") && !strings.HasPrefix(kind, "sqlite") && kind != "file" && atInPath(rest):
		return nil, errBadURL
	case kind == "postgres" || kind == "postgresql" || kind == "postgis":
		return connectPostgres("postgres:" + escapeAt(cmp.Or(rest, "//")))
	case kind == "mysql" || kind == "mariadb" || kind == "mysql2":
		return connectMySQL("mysql:"+rest, timeout)
	case kind == "sqlite" || kind == "sqlite3" || kind == "file":
		file, _, _ := strings.Cut(rest, "?")
		return connectSQLite(sqlitePath(file, reachable), timeout)
	case strings.HasPrefix(rest, "//"):
		return nil, fmt.Errorf("--db: %.20q is none of postgresql, mysql, mariadb and sqlite", kind)
	case semicolon && strings.Count(firstPair, "=") == 1:
		return nil, errors.New("--db takes a URL, such as postgresql://user:password@host/database, " +
			"and not KEY=VALUE;KEY=VALUE")
	case address == "" || hasKeywords:
		return connectPostgres(address)
	case strings.Contains(rest, "@"): // user:password@host, with no scheme
		return nil, errBadURL
	}
	return connectSQLite(address, timeout)
}

// atInPath recognises a password that contains a slash. Its two halves would be
// read as a port and a database, and then printed.
func atInPath(rest string) bool {
	rest, _, _ = strings.Cut(rest[2:], "?")
	_, path, _ := strings.Cut(rest, "/")
	return strings.Contains(path, "@")
}

// escapeAt escapes any @ inside a user or password. What follows that @ would
// otherwise be read as the host, and then printed.
func escapeAt(rest string) string {
	authority, _, _ := strings.Cut(rest, "?")
	return strings.Replace(rest, "@", "%40", max(strings.Count(authority, "@")-1, 0))
}

// clientOption reports whether a URL's parameter is another client's own, which
// the server would refuse.
func clientOption(key, _ string) bool {
	if key == "application_name" {
		return false
	}
	options := []string{
		"schema", "currentschema", "pgbouncer", "connectionlimit", "ssl", "sslcompression",
		"preparedstatementcachesize", "preparedstatements", "statementcachesize", "preparethreshold",
		"gssencmode", "encoding", "timeout", "sockettimeout", "connecttimeout", "reconnect",
		"fallbackapplicationname", "applicationname", "loadbalancehosts", "connmaxage", "uselibpqcompat",
	}
	return strings.HasPrefix(key, "pool") || strings.HasPrefix(key, "keepalives") ||
		slices.Contains(options, squash(key))
}

func connectPostgres(address string) (*connection, error) {
	// JDBC and asyncpg ask for TLS in their own ways.
	if !strings.Contains(address, "sslmode=") {
		toSSLMode := strings.NewReplacer(
			"?ssl=true", "?sslmode=require",
			"&ssl=true", "&sslmode=require",
			"ssl=require", "sslmode=require",
			"ssl=verify", "sslmode=verify",
		)
		address = toSSLMode.Replace(address)
	}
	config, err := pgx.ParseConfig(address)
	if err != nil {
		cause := errors.Unwrap(err)
		if cause != nil && !strings.Contains(cause.Error(), "parse") && !strings.Contains(cause.Error(), "invalid") {
			return nil, fmt.Errorf("--db: %w", cause)
		}
		return nil, errBadURL
	}
	if config.RuntimeParams["gssencmode"] == "require" {
		return nil, errors.New("--db: GSSAPI encryption is not supported; use sslmode=require")
	}
	if err := chooseServer(config); err != nil {
		return nil, err
	}
	// PgBouncer refuses a search path, so behind that the tables' names say the schema.
	schema := cmp.Or(config.RuntimeParams["schema"], config.RuntimeParams["currentSchema"])
	if schema != "" && schema != "public" && config.RuntimeParams["pgbouncer"] != "true" {
		config.RuntimeParams["search_path"] = schema
		schema = ""
	}
	maps.DeleteFunc(config.RuntimeParams, clientOption)
	config.RuntimeParams["application_name"] = cmp.Or(config.RuntimeParams["application_name"], "quench")
	// This mode takes one round trip, and makes no prepared statement that a pooler could lose.
	config.DefaultQueryExecMode = pgx.QueryExecModeExec
	db := stdlib.OpenDB(*config)
	return &connection{
		dialect: postgres, reader: db, writer: db, postgres: config, password: config.Password,
		schema: schema, searchPath: searchPath(schema, config.RuntimeParams),
		where: "postgresql://" + net.JoinHostPort(config.Host, strconv.Itoa(int(config.Port))) + "/" + config.Database,
	}, nil
}

// searchPath returns the schemas that a connection names in any way, or "" for public alone.
func searchPath(schema string, parameters map[string]string) string {
	inOptions := ""
	if found := regexp.MustCompile(`search[_-]path=((?:\\.|\S)+)`).FindStringSubmatch(parameters["options"]); found != nil {
		inOptions = found[1]
	}
	path := strings.NewReplacer(" ", "", `\`, "").Replace(cmp.Or(schema, parameters["search_path"], inOptions))
	if path == "public" {
		return ""
	}
	return strings.TrimSuffix(path, ",public")
}

// chooseServer honours the parameters with which other clients name a server.
func chooseServer(config *pgx.ConnConfig) error {
	for key, value := range config.RuntimeParams {
		switch squash(key) {
		case "unixsock", "unixsocket", "socket":
			dir, port, named := strings.Cut(value, "/.s.PGSQL.")
			number, err := strconv.ParseUint(port, 10, 16)
			if named && err != nil || !strings.HasPrefix(dir, "/") {
				return fmt.Errorf("--db: %s must be the full path of PostgreSQL's socket, or of its folder", key)
			}
			config.Host = dir
			config.Port = cmp.Or(uint16(number), config.Port)
			config.TLSConfig = nil
			config.Fallbacks = nil
		case "hostaddr":
			config.Host = value
			for _, fallback := range config.Fallbacks {
				fallback.Host = value
			}
		default:
			continue
		}
		delete(config.RuntimeParams, key)
	}
	return nil
}
