package records

import (
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// Tidy removes what a quench leaves when it is killed between two writes: half
// a record, the open record of a closed run, and the ticket, claim or lease of a run
// that is closed or never began. It keeps what abandoned does not give up.
func (s *Store) Tidy(abandoned func(id job.RunID, written time.Time) bool) error {
	return s.do(func() error {
		names, err := s.names(s.Dir())
		present := make(map[string]bool, len(names))
		for _, name := range names {
			present[name] = true
		}
		for _, name := range names {
			stem, _, _ := strings.Cut(name, "+")
			id := strings.TrimSuffix(stem, openSuffix)
			closed := present[id+closedSuffix]
			turn := name == id+ticketSuffix || name == id+leaseSuffix || strings.HasPrefix(name, id+claimInfix)
			spentTurn := turn && (closed || !present[id+openSuffix])
			debris := strings.HasSuffix(name, ".tmp") || name == id+openSuffix && closed || spentTurn
			if !debris || !job.RunID(id).Valid() {
				continue
			}
			path := filepath.Join(s.Dir(), name)
			if written, statErr := s.disk.Modified(path); statErr == nil && abandoned(job.RunID(id), written) {
				err = errors.Join(err, s.remove(path))
			}
		}
		return err
	})
}

// Prune removes the files of runs that ended more than keep ago.
func (s *Store) Prune(keep time.Duration) error {
	return s.do(func() error {
		names, err := s.names(s.Dir())
		open := map[string]bool{}
		for _, name := range names {
			open[strings.TrimSuffix(name, openSuffix)] = true
		}
		names = slices.DeleteFunc(names, func(name string) bool {
			id, rest, ok := strings.Cut(strings.Replace(name, openSuffix+"+", "+", 1), "+")
			return !ok || !job.RunID(id).Valid() || open[id] && !strings.HasSuffix(rest, ".tmp")
		})
		for _, dir := range []string{settledDir, owedDir, activityDir} {
			stops, _ := s.names(filepath.Join(s.Dir(), dir)) // as good as empty
			for _, name := range stops {
				names = append(names, filepath.Join(dir, name))
			}
		}
		s.pruneNames(keep)
		deadline := time.Now().Add(limit / 2) // the next call goes on from here
		for _, name := range names {
			path := filepath.Join(s.Dir(), name)
			if written, statErr := s.disk.Modified(path); statErr == nil && time.Since(written) > keep {
				err = errors.Join(err, s.remove(path))
			}
			if time.Now().After(deadline) {
				break
			}
		}
		return err
	})
}
