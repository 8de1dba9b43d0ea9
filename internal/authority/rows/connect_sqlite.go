package rows

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"
	"syscall"
	"time"

	sqlitedriver "modernc.org/sqlite"

	"github.com/quench-run/quench/internal/paths"
)

// sqlitePath reads what follows "sqlite:". To SQLAlchemy three slashes start a
// relative path, and to most others an absolute one.
func sqlitePath(rest string, reachable func(string) error) string {
	relative, threeSlashes := strings.CutPrefix(rest, "///")
	if !threeSlashes {
		return strings.TrimPrefix(rest, "//")
	}
	if reachable(relative) != nil { // Its first query will say so.
		return relative
	}
	if _, err := os.Stat(relative); err == nil {
		return relative
	}
	return strings.TrimPrefix(rest, "//")
}

func connectSQLite(file string, timeout time.Duration) (*connection, error) {
	file, err := paths.Abs(file)
	if err != nil {
		return nil, fmt.Errorf("--db: %w", err)
	}
	// With no mode, a missing file would be created.
	open := func(mode string) (*sql.DB, error) {
		path := (&url.URL{Path: file}).EscapedPath()
		dsn := fmt.Sprintf("file:%s?mode=%s&_pragma=busy_timeout(%d)", path, mode, timeout.Milliseconds())
		return sql.Open("sqlite", dsn)
	}
	reader, readErr := open("ro")
	writer, writeErr := open("rw&_txlock=immediate")
	still, stillErr := open("ro&immutable=1")
	if err := errors.Join(readErr, writeErr, stillErr); err != nil {
		return nil, fmt.Errorf("--db: %w", err)
	}
	// A kept connection would go on reading a file that has been replaced.
	reader.SetMaxIdleConns(0)
	writer.SetMaxIdleConns(0)
	still.SetMaxIdleConns(0)
	return &connection{dialect: sqlite, reader: reader, writer: writer, still: still, where: file}, nil
}

// readSQLite runs a query on a connection that cannot write.
func (c *connection) readSQLite(ctx context.Context, s statement) (answer, error) {
	const needsRollback = 776 // SQLITE_READONLY_ROLLBACK
	if c.unattendedWAL() {
		return fetch(ctx, c.still, s)
	}
	a, err := fetch(ctx, c.reader, s)
	if e, ok := errors.AsType[*sqlitedriver.Error](err); !ok || e.Code() != needsRollback {
		return a, err
	}
	// A writer has died in a transaction. Any read undoes that, but only on a connection that may write.
	if _, err := fetch(ctx, c.writer, statement{text: "PRAGMA schema_version"}); err != nil {
		return answer{}, fmt.Errorf("a writer has died, and its transaction could not be rolled back: %w", err)
	}
	return fetch(ctx, c.reader, s)
}

// unattendedWAL reports whether the file is another user's, in WAL mode, and open
// nowhere. Even a reader would create its side files, which the owner could not write.
func (c *connection) unattendedWAL() bool {
	const versionAt, wal = 18, 2
	path := c.where
	info, err := os.Stat(path)
	if err != nil || os.Geteuid() == 0 {
		return false
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); !ok || int(stat.Uid) == os.Geteuid() {
		return false
	}
	if _, err := os.Stat(path + "-wal"); err == nil {
		return false
	}
	c.headerMu.Lock()
	defer c.headerMu.Unlock()
	if old, err := c.header.Stat(); err != nil || !os.SameFile(old, info) {
		c.header, err = os.Open(path)
		if err != nil {
			return false
		}
	}
	var version [1]byte
	_, err = c.header.ReadAt(version[:], versionAt)
	return err == nil && version[0] == wal
}
