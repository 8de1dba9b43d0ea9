package rows

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/claims"
	"github.com/quench-run/quench/internal/job"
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

func (t *Table) allClaims() []claims.Claim {
	if !t.claims {
		return nil
	}
	fits := t.presetApp().fits
	return slices.DeleteFunc(claims.All(t.Place), func(c claims.Claim) bool { return fits != nil && !fits(c.ID) })
}

// usesAnotherFile reports whether p has a SQLite file open, but not the table's, where that shows whose worker it is.
func (t *Table) usesAnotherFile(p *job.Process) bool {
	if t.db == nil || t.db.dialect != sqlite || !t.presetApp().fileEach {
		return false
	}
	other, err := bounded.Call(&t.db.gate, t.Timeout, func() (bool, error) { return holdsOnlyOthers(p.PID, t.db.where), nil })
	return other || err != nil
}

func holdsOnlyOthers(pid int, file string) (others bool) {
	ours, err := os.Stat(file)
	if err != nil {
		return false
	}
	dir := filepath.Join("/proc", strconv.Itoa(pid), "fd")
	fds, _ := os.ReadDir(dir) // What may not be read shows no other file.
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
		others = others || err == nil && filepath.Ext(target) != ""
	}
	return others
}
