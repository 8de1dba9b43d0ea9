package records

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/job"
)

// If a teardown has its turn while the state folder is away, that folder will later
// say that it is still due. So the record goes to a spare file on this machine,
// which whoever finds the teardown due looks for first. A spare has the format of its
// record. Its name ends in random letters, so that no other user can take it beforehand.

func spareDirs() []string { return []string{"/var/tmp", "/dev/shm"} }

func (s *Store) spareStem(key string) string {
	return fmt.Sprintf("quench-%d-%.12x-", s.uid, sha256.Sum256([]byte(key)))
}

// locally runs file operations that must not wait for the state folder.
func locally[T any](s *Store, f func() (T, error)) (T, error) {
	return bounded.Call(&s.gates.spare, limit, func() (none T, err error) {
		if err := s.become(); err != nil {
			return none, err
		}
		return f()
	})
}

func (s *Store) keepSpare(key string, data []byte) error {
	_, err := locally(s, func() (none struct{}, err error) {
		for _, dir := range spareDirs() {
			name := fmt.Sprintf("%s%019d-%s.json", s.spareStem(key), time.Now().UnixNano(), rand.Text())
			err = s.write(filepath.Join(dir, name), data)
			if err == nil {
				break
			}
		}
		return none, err
	})
	return err
}

// spares returns the paths that may be spares of a key, newest first.
func (s *Store) spares(key string) (found []string) {
	for _, dir := range spareDirs() {
		names, _ := s.disk.Names(dir, maxOthersNames) // As good as empty.
		for _, name := range names {
			if strings.HasPrefix(name, s.spareStem(key)) && strings.HasSuffix(name, ".json") {
				found = append(found, filepath.Join(dir, name))
			}
		}
	}
	slices.SortFunc(found, func(a, b string) int { return strings.Compare(filepath.Base(b), filepath.Base(a)) })
	return found
}

// readSpare returns the newest spare that the store's user has written, or nil.
func (s *Store) readSpare(key string) []byte {
	data, _ := locally(s, func() ([]byte, error) { // Any user can fill these folders, so a failure blocks nothing.
		for _, path := range s.spares(key) {
			if data, owner, err := s.disk.Read(path, s.maxRecord()); err == nil && owner == s.uid {
				return data, nil
			}
		}
		return nil, nil
	})
	return data
}

func (s *Store) dropSpares(key string) {
	_, _ = locally(s, func() (none struct{}, err error) { // One that stays is only litter.
		for _, path := range s.spares(key) {
			err = errors.Join(err, s.remove(path))
		}
		return none, err
	})
}

// Spare keeps, outside the state folder, a record whose teardown has had its turn.
func (s *Store) Spare(run job.Run) error {
	data, err := json.Marshal(record{Version, run})
	if err != nil {
		return err
	}
	return s.keepSpare(string(run.ID), data)
}

// Restore returns an open record, or the spare that has overtaken it. That is moved back if it can be.
func (s *Store) Restore(open job.Run) job.Run {
	spare, err := s.decode(open.ID, "a spare record", s.readSpare(string(open.ID)), s.uid)
	if err != nil || spare.Attempt < open.Attempt {
		return open
	}
	err = s.do(func() error { return s.remove(s.path(open.ID, ticketSuffix)) })
	if err == nil && s.Save(spare) == nil {
		s.dropSpares(string(open.ID))
	}
	return spare
}

// DropSpare removes the spares of a run whose record has been saved since.
func (s *Store) DropSpare(id job.RunID) { s.dropSpares(string(id)) }

func stopKey(r job.StopRecord) string { return r.Authority + "\x00" + r.Job }

// SpareStop is Spare for the record of a stop.
func (s *Store) SpareStop(r job.StopRecord) error {
	data, err := json.Marshal(stopRecord{Version, r})
	if err != nil {
		return err
	}
	return s.keepSpare(stopKey(r), data)
}

// RestoreStop is Restore for a stop that is owed.
func (s *Store) RestoreStop(owed job.StopRecord) job.StopRecord {
	spare, err := decodeStop("a spare record", s.readSpare(stopKey(owed)))
	// A member that is younger than the spare is of a later stop.
	later := func(id job.ID) bool { return spare.Boot != owed.Boot || id.Start > spare.VerifiedAt }
	if err != nil || owed.VerifiedAt > spare.VerifiedAt || slices.ContainsFunc(owed.Members, later) {
		return owed
	}
	if s.SaveStop(spare) == nil {
		s.DropSpareStop(owed)
	}
	return spare
}

// DropSpareStop is DropSpare for the record of a stop.
func (s *Store) DropSpareStop(r job.StopRecord) { s.dropSpares(stopKey(r)) }

// LeaveNote leaves the record of a stop for another quench that is waiting on it, and may have another state folder.
func (s *Store) LeaveNote(r job.StopRecord) error {
	data, err := json.Marshal(stopRecord{Version, r})
	if err != nil {
		return err
	}
	return s.keepSpare(noteKey(r), data)
}

// TakeNote returns and removes such a record. It is blank if there is none.
func (s *Store) TakeNote(of job.StopRecord) job.StopRecord {
	note, err := decodeStop("a note", s.readSpare(noteKey(of)))
	if err == nil {
		s.dropSpares(noteKey(of))
	}
	return note
}

func noteKey(r job.StopRecord) string { return stopKey(r) + "\x00note" }
