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

// A claim names no table, so this file leaves out those that can be seen to be about another.

// presetApp returns the application whose ids the table has by its preset, or the zero app.
func (t *Table) presetApp() app {
	for _, a := range apps() {
		if strings.EqualFold(a.name, t.Preset) && a.id == t.IDColumn && t.Query == "" {
			return a
		}
	}
	return app{}
}

// allClaims leaves out the claims of other tables. That of a worker which has been seen
// to claim a row of this one counts as released instead, since it shows that it has moved on.
func (t *Table) allClaims() (all []claims.Claim) {
	if !t.claims {
		return nil
	}
	t.workersMu.Lock()
	defer t.workersMu.Unlock()
	app, workers := t.presetApp(), map[job.ID]bool{}
	for _, c := range claims.All(t.Place) {
		anothers := app.fits != nil && !app.fits(c.ID) || !c.Released && t.usesAnotherFile(app, c.Process.PID)
		if anothers && !t.workers[c.Process] {
			continue
		}
		c.Released = c.Released || anothers
		workers[c.Process] = true
		all = append(all, c)
	}
	t.workers = workers
	return all
}

// usesAnotherFile reports whether a process has one of an application's SQLite files open, but not the table's.
func (t *Table) usesAnotherFile(a app, pid int) bool {
	if t.db == nil || t.db.dialect != sqlite || a.fileMark == "" {
		return false
	}
	other, err := bounded.Call(&t.db.gate, t.Timeout, func() (bool, error) {
		files := databasesOf(pid)
		isOurs := func(link string) bool { return sameFile(link, t.db.where) }
		isApps := func(link string) bool { return t.isFileOf(a, link) }
		return !slices.ContainsFunc(files, isOurs) && slices.ContainsFunc(files, isApps), nil
	})
	return other || err != nil
}

// databasesOf returns the links to those of a process's open files that are named like SQLite's, or like its logs.
func databasesOf(pid int) (links []string) {
	dir := filepath.Join("/proc", strconv.Itoa(pid), "fd")
	fds, _ := os.ReadDir(dir) // What may not be read shows no other file.
	for _, fd := range fds {
		link := filepath.Join(dir, fd.Name())
		target, _ := os.Readlink(link)
		if slices.Contains([]string{".db", ".sqlite", ".sqlite3"}, filepath.Ext(strings.TrimSuffix(target, "-wal"))) {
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
	for _, other := range t.Beside {
		if sameFile(link, other.DB) {
			return strings.EqualFold(other.Preset, a.name)
		}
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
