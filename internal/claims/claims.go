// Package claims ties processes to ids that exist only inside them.
//
// A claim is a symbolic link whose name has the process, and whose target is the id, with
// any key on a second line. That is made in one step, and has an owner. It is in a folder of the
// machine's, so that a watch finds it whatever the worker's home is. Its name ends at random, so
// nobody can take that first.
// A claim that is released stays, under another name, to show that its process has had it.
package claims

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"unicode"
	"unicode/utf8"

	"github.com/quench-run/quench/internal/job"
)

const (
	dir = "/var/tmp"
	// prefix has the version of the format.
	prefix         = "quench-claim1-"
	releasedSuffix = ".released"
	maxLength      = 255
)

// Row is what a process claims. Only a table that matches by the same Key takes the ID for one of its own.
type Row struct{ ID, Key string }

// Claim is one process's row.
type Claim struct {
	Process job.ID
	Row
	// UID has made it. It counts only for that user's process, unless that is root.
	UID int
	job.Tenure
	Released bool
	path     string
}

// IsOf reports whether the claim is p's.
func (c Claim) IsOf(p *job.Process) bool {
	return c.Process == p.ID && (c.UID == p.UID || c.UID == 0)
}

// stem starts the names of the claims whose PIDs mean something at a place.
func stem(place job.Place) string {
	return fmt.Sprintf("%s%.6x-", prefix, sha256.Sum256(fmt.Append(nil, place.Boot, place.PIDNamespace)))
}

// All returns the claims at a place.
func All(place job.Place) (all []Claim) {
	entries, _ := os.ReadDir(dir) // Without the folder, no claim can have been made.
	for _, entry := range entries {
		rest, isClaim := strings.CutPrefix(entry.Name(), stem(place))
		if !isClaim {
			continue
		}
		c := Claim{path: filepath.Join(dir, entry.Name()), Released: strings.HasSuffix(rest, releasedSuffix)}
		_, nameErr := fmt.Sscanf(rest, "%d-%d-%d-%d-", &c.Process.PID, &c.Process.Start, &c.First, &c.Latest)
		var stat syscall.Stat_t
		statErr := syscall.Lstat(c.path, &stat)
		target, linkErr := os.Readlink(c.path)
		if errors.Join(nameErr, statErr, linkErr) == nil {
			c.ID, c.Key, _ = strings.Cut(target, "\n")
			c.UID = int(stat.Uid)
			all = append(all, c)
		}
	}
	return all
}

// Last returns a process's latest claim, or the zero Claim.
func Last(place job.Place, p *job.Process) (last Claim) {
	for _, c := range All(place) {
		if c.IsOf(p) && c.After(last.Tenure) {
			last = c
		}
	}
	return last
}

// isLine reports whether a text will do as an id or a key.
func isLine(text string) bool {
	return strings.TrimSpace(text) != "" && len(text) <= maxLength && utf8.ValidString(text) &&
		!strings.ContainsFunc(text, unicode.IsControl)
}

// CheckKey refuses a key that no claim can have.
func CheckKey(key string) error {
	if !isLine(key) {
		return job.Usage(fmt.Errorf("a claim's key is 1 to %d bytes of text on one line", maxLength))
	}
	return nil
}

// Make gives a process a row from a tick on, in place of its last claim. Its key, if it has one, has been checked.
func Make(place job.Place, process job.ID, row Row, last Claim, tick uint64) error {
	if !isLine(row.ID) {
		return job.Usage(fmt.Errorf("an id is 1 to %d bytes of text on one line", maxLength))
	}
	first := tick
	if last.Row == row {
		first = last.First
	}
	target := row.ID
	if row.Key != "" {
		target += "\n" + row.Key
	}
	name := fmt.Sprintf("%s%d-%d-%d-%d-%s", stem(place), process.PID, process.Start, first, tick, rand.Text())
	path := filepath.Join(dir, name)
	if err := os.Symlink(target, path); err != nil {
		return err
	}
	// The earlier claim goes second, so that no look finds the process with neither.
	return Drop(place, func(c Claim) bool { return c.Process == process && c.path != path })
}

// Release ends a process's claim, if that is the one which is meant.
func Release(place job.Place, p *job.Process, meant func(Row) bool) error {
	live := func(c Claim) bool { return c.Process == p.ID && !c.Released && meant(c.Row) }
	// A user cannot rename root's link, so a later one of their own takes its place.
	if last := Last(place, p); live(last) && !mayChange(last) {
		if err := Make(place, p.ID, last.Row, last, last.Latest+1); err != nil {
			return err
		}
	}
	return change(place, live, func(path string) error { return os.Rename(path, path+releasedSuffix) })
}

// Drop removes some of the claims that the caller may remove.
func Drop(place job.Place, chosen func(Claim) bool) error { return change(place, chosen, os.Remove) }

func mayChange(c Claim) bool { return c.UID == os.Geteuid() || os.Geteuid() == 0 }

func change(place job.Place, chosen func(Claim) bool, do func(path string) error) (err error) {
	for _, c := range All(place) {
		if !mayChange(c) || !chosen(c) {
			continue
		}
		if failure := do(c.path); !errors.Is(failure, fs.ErrNotExist) {
			err = errors.Join(err, failure)
		}
	}
	return err
}
