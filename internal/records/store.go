// Package records keeps one file for each run. Records are history and a
// shortcut: every call has a deadline, and no failure here stops a start or a kill.
package records

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/job"
)

// Version is the format that this release writes.
const Version = 1

const (
	limit = 2 * time.Second

	// A closed run has a name of its own, so that finding the open ones does
	// not mean reading the whole history.
	openSuffix   = ".json"
	closedSuffix = "+ended.json"
	logSuffix    = "+output.log"
)

// record is the content of a file.
type record struct {
	Version int `json:"version"`
	job.Run
}

// Store is one user's records of one host.
type Store struct {
	disk       Disk
	root, host string
	// as is set when root works in another user's folder.
	as   *job.Account
	gate *bounded.Gate
}

// DefaultRoot returns the state folder that an environment names, or "".
func DefaultRoot(getenv func(string) string) string {
	switch {
	case getenv("QUENCH_STATE_DIR") != "":
		return getenv("QUENCH_STATE_DIR")
	case filepath.IsAbs(getenv("XDG_STATE_HOME")):
		return filepath.Join(getenv("XDG_STATE_HOME"), "quench")
	case getenv("HOME") != "":
		return filepath.Join(getenv("HOME"), ".local", "state", "quench")
	}
	return ""
}

// New returns the caller's store. Homes are often shared, so each host has a
// folder of its own beneath root.
func New(disk Disk, root, host string) *Store {
	return &Store{disk: disk, root: root, host: strings.ReplaceAll(host, "/", "_"), gate: new(bounded.Gate)}
}

// For returns a store that root reads and writes with the rights of user only,
// so that nothing the user put there can turn root against other files.
func For(user job.Account, disk Disk, root, host string) *Store {
	s := New(disk, root, host)
	s.as = &user
	return s
}

// Root is the state folder.
func (s *Store) Root() string { return s.root }

// Account is the user whom root acts for, or nil in the caller's own store.
func (s *Store) Account() *job.Account { return s.as }

// Dir is the folder of this host.
func (s *Store) Dir() string { return filepath.Join(s.root, s.host) }

func (s *Store) path(id job.RunID, suffix string) string {
	return filepath.Join(s.Dir(), string(id)+suffix)
}

// call runs one file operation within the deadline.
func call[T any](s *Store, f func() (T, error)) (value T, err error) {
	if err := s.disk.Reachable(s.root); err != nil {
		return value, fmt.Errorf("state folder %s: %w", s.root, err)
	}
	value, err = bounded.Call(s.gate, limit, func() (none T, err error) {
		if s.root == "" {
			return none, errors.New("none is set; set QUENCH_STATE_DIR")
		}
		if s.as != nil {
			if err := s.disk.Become(s.as); err != nil {
				return none, err
			}
		}
		return f()
	})
	if err != nil {
		err = fmt.Errorf("state folder %s: %w", s.root, err)
	}
	return value, err
}

func (s *Store) do(f func() error) error {
	_, err := call(s, func() (struct{}, error) { return struct{}{}, f() })
	return err
}

// Save writes a run's record, whole or not at all.
func (s *Store) Save(run job.Run) error {
	data, err := json.Marshal(record{Version, run})
	if err != nil {
		return fmt.Errorf("encode the record of %s: %w", run.ID, err)
	}
	return s.do(func() error {
		if !run.Closed {
			return s.write(s.path(run.ID, openSuffix), data)
		}
		if err := s.write(s.path(run.ID, closedSuffix), data); err != nil {
			return err
		}
		return s.remove(s.path(run.ID, openSuffix))
	})
}

func (s *Store) write(path string, line []byte) error { return s.disk.Write(path, append(line, '\n')) }

func (s *Store) remove(path string) error { return ignoreMissing(s.disk.Remove(path)) }

// OpenLog opens the file that takes a run's output when it has no terminal.
func (s *Store) OpenLog(id job.RunID) (*os.File, error) {
	return call(s, func() (*os.File, error) { return s.disk.Append(s.path(id, logSuffix)) })
}

// Load returns a run's record. The error is fs.ErrNotExist if there is none.
func (s *Store) Load(id job.RunID) (job.Run, error) {
	return call(s, func() (job.Run, error) { return s.load(id) })
}

func (s *Store) load(id job.RunID) (run job.Run, err error) {
	// The run may be closed between the first two attempts.
	for _, suffix := range []string{closedSuffix, openSuffix, closedSuffix} {
		run, err = s.read(id, suffix)
		if !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	return run, err
}

func (s *Store) read(id job.RunID, suffix string) (job.Run, error) {
	path := s.path(id, suffix)
	data, owner, err := s.disk.Read(path)
	if err != nil {
		return job.Run{}, err
	}
	var r record
	if err := json.Unmarshal(data, &r); err != nil {
		return job.Run{}, fmt.Errorf("%s is damaged: %w", path, err)
	}
	switch {
	case r.Version > Version:
		const newer = "%s has format %d, from a newer quench; this one reads up to %d"
		return job.Run{}, fmt.Errorf(newer, path, r.Version, Version)
	case r.Version < 1 || r.ID != id || r.Closed && (r.Ending == nil || r.Receipt == nil):
		return job.Run{}, fmt.Errorf("%s is damaged: it is not the record of that run", path)
	}
	// A record names a command to run and processes to kill, so it speaks for
	// whoever owns the file, whatever it claims.
	r.UID = owner
	r.Root = s.root
	return r.Run, nil
}

// Query says which records to list.
type Query struct {
	// Name, unless empty, is the name or the whole id of the runs wanted.
	Name string
	// Closed includes the runs that are over.
	Closed bool
}

// Index returns the ids of the runs that q selects, without reading them.
func (s *Store) Index(q Query) ([]job.RunID, error) {
	names, err := call(s, func() ([]string, error) { return s.disk.Names(s.Dir()) })
	var ids []job.RunID
	for _, name := range names {
		stem, closed := strings.CutSuffix(name, closedSuffix)
		if !closed {
			stem, _ = strings.CutSuffix(name, openSuffix)
		}
		id := job.RunID(stem)
		named := q.Name == "" || q.Name == id.Name() || q.Name == stem
		if stem != name && (q.Closed || !closed) && named && id.Valid() {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids), err
}

// List returns the records that q selects, oldest first. A record that cannot
// be read is reported in the error, and hides no other.
func (s *Store) List(q Query) ([]job.Run, error) {
	const batch = 200 // each has the whole deadline
	ids, err := s.Index(q)
	runs := make([]job.Run, 0, len(ids))
	for chunk := range slices.Chunk(ids, batch) {
		some, chunkErr := call(s, func() (runs []job.Run, err error) {
			for _, id := range chunk {
				run, loadErr := s.load(id)
				err = errors.Join(err, ignoreMissing(loadErr))
				if loadErr == nil {
					runs = append(runs, run)
				}
			}
			return runs, err
		})
		runs = append(runs, some...)
		err = errors.Join(err, chunkErr)
	}
	slices.SortFunc(runs, func(a, b job.Run) int { return a.Started.Compare(b.Started) })
	return runs, err
}

// OtherHosts returns the stores of the other hosts that share this folder.
func (s *Store) OtherHosts() ([]*Store, error) {
	hosts, err := call(s, func() ([]string, error) { return s.disk.Names(s.root) })
	var stores []*Store
	for _, host := range hosts {
		if other := *s; host != s.host {
			other.host = host
			stores = append(stores, &other)
		}
	}
	return stores, err
}
