package rows

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/claims"
	"github.com/quench-run/quench/internal/job"
)

// This file tells the claims of a table's rows from those of another's.

func (t *Table) allClaims() []claims.Claim {
	if !t.claims {
		return nil
	}
	return claims.All(t.Place)
}

// isAnothers reports whether a claim is of another table. Without a key on either side, only the table's preset can
// show that, and not beside a query, which may make up any ids.
func (t *Table) isAnothers(c claims.Claim) bool {
	if c.Key != "" || t.claimKey != "" {
		return c.Key != t.claimKey
	}
	a, known := appNamed(t.Preset)
	if !known || t.Query != "" {
		return false
	}
	return a.fits != nil && a.id == t.IDColumn && !a.fits(c.ID) || t.usesAnotherFile(a, c.Process.PID)
}

// usesAnotherFile reports whether a process has one of an application's SQLite files open, but not the table's.
func (t *Table) usesAnotherFile(a app, pid int) bool {
	if t.db == nil || a.fileMark == "" {
		return false
	}
	other, err := bounded.Call(&t.db.gate, t.Timeout, func() (bool, error) {
		extensions := []string{".db", ".db3", ".sqlite", ".sqlite3"}
		if t.db.dialect == sqlite {
			extensions = append(extensions, filepath.Ext(t.db.where))
		}
		files := databasesOf(pid, extensions)
		isOurs := func(link string) bool { return sameFile(link, t.db.where) }
		isApps := func(link string) bool { return t.isFileOf(a, link) }
		return !slices.ContainsFunc(files, isOurs) && slices.ContainsFunc(files, isApps), nil
	})
	return other || err != nil
}

// databasesOf returns the links to those of a process's open files with these extensions, and to their logs.
func databasesOf(pid int, extensions []string) (links []string) {
	dir := filepath.Join("/proc", strconv.Itoa(pid), "fd")
	fds, _ := os.ReadDir(dir) // What may not be read shows no other file.
	for _, fd := range fds {
		link := filepath.Join(dir, fd.Name())
		target, _ := os.Readlink(link)
		if slices.Contains(extensions, filepath.Ext(strings.TrimSuffix(target, "-wal"))) {
			links = append(links, link)
		}
	}
	return links
}

func sameFile(a, b string) bool {
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

// isFileOf does not open the file of another table, since closing it would drop that table's locks.
func (t *Table) isFileOf(a app, link string) bool {
	tables := slices.DeleteFunc(slices.Clone(t.Beside), func(other job.Table) bool { return !sameFile(link, other.DB) })
	if len(tables) > 0 {
		return slices.ContainsFunc(tables, func(other job.Table) bool { return strings.EqualFold(other.Preset, a.name) })
	}
	info, err := os.Stat(link)
	return err == nil && info.Mode().IsRegular() && schemaHas(link, a.fileMark)
}

// schemaHas looks for a text in the first pages of a SQLite file, where the tables that it began with are described.
func schemaHas(path, text string) bool {
	const firstPages = 512 << 10
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	head, _ := io.ReadAll(io.LimitReader(file, firstPages)) // What was not read has no such text.
	return bytes.Contains(head, []byte(text))
}
