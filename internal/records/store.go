// Package records keeps one file for each run. Records are history and a
// shortcut: every call has a deadline, and no failure here stops a start or a kill.
package records

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/job"
)

// Version is the format that this release writes.
const Version = 1

const (
	limit = 2 * time.Second

	// maxOwnRecord is far above the receipt of any real job. Root reads far less of another user's.
	maxOwnRecord, maxOthersRecord = 256 << 20, 1 << 20
	maxOwnNames, maxOthersNames   = 1 << 24, 100_000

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
	uid        int
	root, host string
	// as is set when root works in another user's folder.
	as    *job.Account
	gates *gates
	// trusted means that root has seen that no user controls its folder.
	trusted *atomic.Bool
}

// gates are for the state folder, for the spares, and for other files of the user's.
type gates struct{ state, spare, aside bounded.Gate }

// ErrOwner means that a record's file is not its user's, so that anyone may have written it.
var ErrOwner = errors.New("its record has an unexpected owner")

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
func New(disk Disk, uid int, root, host string) *Store {
	s := &Store{disk: disk, uid: uid, root: root, gates: new(gates), trusted: new(atomic.Bool)}
	return s.On(host)
}

// For returns a store that root reads and writes with the rights of user only,
// so that nothing the user put there can turn root against other files.
func For(user job.Account, disk Disk, root, host string) *Store {
	s := New(disk, user.UID, root, host)
	s.as = &user
	return s
}

// At returns the same user's store in another state folder.
func (s *Store) At(root string) *Store {
	other := *s
	other.root = root
	other.trusted = new(atomic.Bool)
	return &other
}

// On returns the store of another host in the same state folder, or with "" this one.
func (s *Store) On(host string) *Store {
	if host == "" || host == s.host {
		return s
	}
	other := *s
	other.host = strings.ReplaceAll(host, "/", "_")
	return &other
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
		return errors.Join(s.remove(s.path(run.ID, openSuffix)), s.remove(s.path(run.ID, leaseSuffix)))
	})
}

func (s *Store) write(path string, line []byte) error { return s.disk.Write(path, append(line, '\n')) }

func (s *Store) remove(path string) error { return ignoreMissing(s.disk.Remove(path)) }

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
	data, owner, err := s.disk.Read(path, s.maxRecord())
	if err != nil {
		return job.Run{}, err
	}
	return s.decode(id, path, data, owner)
}

func (s *Store) decode(id job.RunID, path string, data []byte, owner int) (job.Run, error) {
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
	// A record names a command to run and processes to kill. So it speaks only for the owner of
	// its file, and only in that user's folder or in root's.
	case r.UID != owner || owner != s.uid && s.uid != 0:
		const text = "%w: %s is of user %d, and its file belongs to user %d"
		return job.Run{}, fmt.Errorf(text, ErrOwner, path, r.UID, owner)
	}
	r.Root = s.root
	r.Folder = s.host
	return r.Run, nil
}

// Query says which records to list.
type Query struct {
	// Name, unless empty, is the name or the whole id of the runs wanted.
	Name string
	// Patterns, unless empty, select the runs wanted.
	Patterns job.Patterns
	// Closed includes the runs that are over.
	Closed bool
}

// Index returns the ids of the runs that q selects, without reading them.
func (s *Store) Index(q Query) ([]job.RunID, error) {
	names, err := call(s, func() ([]string, error) { return s.names(s.Dir()) })
	var ids []job.RunID
	for _, name := range names {
		stem, closed := strings.CutSuffix(name, closedSuffix)
		if !closed {
			stem, _ = strings.CutSuffix(name, openSuffix)
		}
		id := job.RunID(stem)
		named := q.Name == "" || q.Name == id.Name() || q.Name == stem
		matches := len(q.Patterns) == 0 || q.Patterns.Match(id)
		if stem != name && (q.Closed || !closed) && named && matches && id.Valid() {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids), err
}

// List returns the records that q selects, oldest first. A record that cannot
// be read is reported in the error, and hides no other.
func (s *Store) List(q Query) ([]job.Run, error) {
	ids, indexErr := s.Index(q)
	runs, err := readEach(s, ids, s.load)
	slices.SortFunc(runs, func(a, b job.Run) int { return a.Started.Compare(b.Started) })
	return runs, errors.Join(indexErr, err)
}
