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
)

// A claim names no table, so this file leaves out those that can be seen to be about another.

// presetApp returns the application whose ids the table has by its preset, or the zero app.
func (t *Table) presetApp() app {
	for _, a := range apps() {
		if strings.EqualFold(a.name, t.Preset) && a.id == t.IDColumn {
			return a
		}
	}
	return app{}
}

// allClaims takes a claim of another table for released, since it still shows that its process has moved on.
func (t *Table) allClaims() []claims.Claim {
	if !t.claims {
		return nil
	}
	all, app := claims.All(t.Place), t.presetApp()
	for i, c := range all {
		all[i].Released = c.Released || app.fits != nil && !app.fits(c.ID) || t.usesAnotherFile(app, c.Process.PID)
	}
	return all
}

// usesAnotherFile reports whether a process has one of an application's SQLite files open, but not the table's.
func (t *Table) usesAnotherFile(a app, pid int) bool {
	if t.db == nil || t.db.dialect != sqlite || a.fileMark == "" {
		return false
	}
	other, err := bounded.Call(&t.db.gate, t.Timeout, func() (bool, error) {
		return holdsOnlyOthers(pid, t.db.where, a.fileMark), nil
	})
	return other || err != nil
}

func holdsOnlyOthers(pid int, file, mark string) bool {
	ours, err := os.Stat(file)
	if err != nil {
		return false
	}
	dir := filepath.Join("/proc", strconv.Itoa(pid), "fd")
	fds, _ := os.ReadDir(dir) // What may not be read shows no other file.
	var others []string
	for _, fd := range fds {
		link := filepath.Join(dir, fd.Name())
		target, _ := os.Readlink(link)
		if !slices.Contains([]string{".db", ".sqlite", ".sqlite3", filepath.Ext(file)}, filepath.Ext(target)) {
			continue
		}
		held, err := os.Stat(link)
		if err == nil && os.SameFile(held, ours) {
			return false
		}
		if err == nil && held.Mode().IsRegular() {
			others = append(others, link)
		}
	}
	return slices.ContainsFunc(others, func(link string) bool { return schemaHas(link, mark) })
}

// schemaHas looks for a text in the first pages of a SQLite file, where the tables that it began with are described.
func schemaHas(path, text string) bool {
	const firstPages = 256 << 10
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	head, _ := io.ReadAll(io.LimitReader(file, firstPages)) // What was not read has no such text.
	return bytes.Contains(head, []byte(text))
}
