package records

import (
	"errors"
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/bounded"
)

// This file is how a store reaches its disk: in time, with its user's rights, and within limits of size.

// call runs one file operation within the deadline.
func call[T any](s *Store, f func() (T, error)) (value T, err error) {
	if err := s.disk.Reachable(s.root); err != nil {
		return value, fmt.Errorf("state folder %s: %w", s.root, err)
	}
	value, err = bounded.Call(&s.gates.state, limit, func() (none T, err error) {
		if s.root == "" {
			return none, errors.New("none is set; set QUENCH_STATE_DIR")
		}
		if err := errors.Join(s.become(), s.checkControl()); err != nil {
			return none, err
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

// readEach reads many records, a batch at a time, so that the deadline does not limit their number.
// One that cannot be read is reported in the error, and hides no other.
func readEach[Name, Record any](s *Store, names []Name, read func(Name) (Record, error)) (all []Record, err error) {
	const batch = 200
	all = make([]Record, 0, len(names))
	for chunk := range slices.Chunk(names, batch) {
		some, chunkErr := call(s, func() (records []Record, err error) {
			for _, name := range chunk {
				record, readErr := read(name)
				err = errors.Join(err, ignoreMissing(readErr))
				if readErr == nil {
					records = append(records, record)
				}
			}
			return records, err
		})
		all = append(all, some...)
		err = errors.Join(err, chunkErr)
	}
	return all, err
}

// Aside does some reading outside the state folder, with the rights of the store's user.
func (s *Store) Aside(read func() error) error {
	return bounded.Do(&s.gates.aside, limit/2, func() error {
		if err := s.become(); err != nil {
			return err
		}
		return read()
	})
}

func (s *Store) become() error {
	if s.as == nil {
		return nil
	}
	return s.disk.Become(s.as)
}

// controlledBy is the error for a folder of root's on whose path a user owns something.
type controlledBy int

func (uid controlledBy) Error() string {
	return fmt.Sprintf("user %d controls it, so root keeps no records there; set QUENCH_STATE_DIR", int(uid))
}

func (s *Store) checkControl() error {
	if s.uid != 0 || s.trusted.Load() {
		return nil
	}
	uid, err := s.disk.Controller(s.root)
	if uid != 0 {
		return controlledBy(uid)
	}
	s.trusted.Store(err == nil)
	return err
}

// Controller returns the user who is known to control a folder of root's, or 0.
func (s *Store) Controller() int {
	if s.uid != 0 || s.trusted.Load() {
		return 0
	}
	uid, _ := errors.AsType[controlledBy](s.do(func() error { return nil }))
	return int(uid)
}

func (s *Store) maxRecord() int64 {
	if s.as != nil {
		return maxOthersRecord
	}
	return maxOwnRecord
}

func (s *Store) names(dir string) ([]string, error) {
	if s.as != nil {
		return s.disk.Names(dir, maxOthersNames)
	}
	return s.disk.Names(dir, maxOwnNames)
}
