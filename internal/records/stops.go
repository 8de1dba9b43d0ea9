package records

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// The stops of jobs that an authority has ended. Those with work left have a
// folder of their own, since a watch lists them all the time.
const (
	owedDir    = "owed"
	settledDir = "stops"
)

type stopRecord struct {
	Version int `json:"version"`
	job.StopRecord
}

func (s *Store) stopPath(dir, authority, jobID string) string {
	return filepath.Join(s.Dir(), dir, fmt.Sprintf("%.16x.json", sha256.Sum256([]byte(authority+"\x00"+jobID))))
}

// SaveStop writes the record of a stop.
func (s *Store) SaveStop(r job.StopRecord) error {
	data, err := json.Marshal(stopRecord{Version, r})
	if err != nil {
		return fmt.Errorf("encode the stop of %s: %w", r.Job, err)
	}
	to, from := settledDir, owedDir
	if r.Owed {
		to, from = from, to
	}
	return s.do(func() error {
		if err := s.write(s.stopPath(to, r.Authority, r.Job), data); err != nil {
			return err
		}
		return s.remove(s.stopPath(from, r.Authority, r.Job))
	})
}

func (s *Store) readStop(path string) (job.StopRecord, error) {
	data, owner, err := s.disk.Read(path, s.maxRecord())
	if err != nil {
		return job.StopRecord{}, err
	}
	if owner != s.uid { // It lists processes to kill, whoever's they are.
		return job.StopRecord{}, fmt.Errorf("%w: %s belongs to user %d", ErrOwner, path, owner)
	}
	return decodeStop(path, data)
}

func decodeStop(path string, data []byte) (job.StopRecord, error) {
	var r stopRecord
	if err := json.Unmarshal(data, &r); err != nil || r.Version != Version {
		return job.StopRecord{}, fmt.Errorf("%s is damaged, or from a newer quench", path)
	}
	return r.StopRecord, nil
}

// LoadStop returns the record of a job's stop, or fs.ErrNotExist.
func (s *Store) LoadStop(authority, jobID string) (job.StopRecord, error) {
	return call(s, func() (job.StopRecord, error) {
		r, err := s.readStop(s.stopPath(owedDir, authority, jobID))
		if errors.Is(err, fs.ErrNotExist) {
			return s.readStop(s.stopPath(settledDir, authority, jobID))
		}
		return r, err
	})
}

// ForgetStop removes the record of a job's stop.
func (s *Store) ForgetStop(authority, jobID string) error {
	return s.do(func() error {
		owed, settled := s.stopPath(owedDir, authority, jobID), s.stopPath(settledDir, authority, jobID)
		return errors.Join(s.remove(owed), s.remove(settled))
	})
}

// OwedStops returns the stops that have work left.
func (s *Store) OwedStops() ([]job.StopRecord, error) { return s.stopsIn(owedDir) }

// Stops returns the settled ones too.
func (s *Store) Stops() ([]job.StopRecord, error) {
	owed, owedErr := s.stopsIn(owedDir)
	settled, settledErr := s.stopsIn(settledDir)
	return append(owed, settled...), errors.Join(owedErr, settledErr)
}

func (s *Store) stopsIn(dir string) ([]job.StopRecord, error) {
	folder := filepath.Join(s.Dir(), dir)
	names, listErr := call(s, func() ([]string, error) { return s.names(folder) })
	names = slices.DeleteFunc(names, func(name string) bool { return !strings.HasSuffix(name, ".json") })
	stops, err := readEach(s, names, func(name string) (job.StopRecord, error) { return s.readStop(filepath.Join(folder, name)) })
	return stops, errors.Join(listErr, err)
}

// Append adds one line to a file, which is opened anew so that it can be rotated.
// A durable line is on the disk when Append returns.
func (s *Store) Append(path string, line []byte, durable bool) error {
	return s.do(func() error {
		file, err := s.disk.Append(path)
		if err != nil {
			return err
		}
		_, err = file.Write(line)
		if err == nil && durable {
			err = file.Sync()
		}
		return errors.Join(err, file.Close())
	})
}
