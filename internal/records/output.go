package records

import (
	"os"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/job"
)

// A record may name files outside the state folder. Those too are opened with its user's rights only.

// OpenLog opens the file that takes a run's output when it has no terminal.
func (s *Store) OpenLog(run job.Run) (*os.File, error) {
	own := s.path(run.ID, logSuffix)
	if run.Log == "" || run.Log == own {
		return call(s, func() (*os.File, error) { return s.disk.Append(own) })
	}
	return outside(s, run.Log, func() (*os.File, error) { return s.disk.Append(run.Log) })
}

// ReadLog opens a run's log for reading.
func (s *Store) ReadLog(run job.Run) (*os.File, error) {
	return outside(s, run.Log, func() (*os.File, error) {
		file, _, err := openRegular(run.Log)
		return file, err
	})
}

// WriteAside replaces a file of the user's, whole or not at all.
func (s *Store) WriteAside(path string, data []byte) error {
	_, err := outside(s, path, func() (struct{}, error) { return struct{}{}, s.disk.Write(path, data) })
	return err
}

func outside[T any](s *Store, path string, f func() (T, error)) (none T, err error) {
	if err := s.disk.Reachable(path); err != nil {
		return none, err
	}
	return bounded.Call(&s.gates.aside, limit, func() (T, error) {
		if err := s.become(); err != nil {
			return none, err
		}
		return f()
	})
}
