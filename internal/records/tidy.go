package records

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// Tidy removes what a quench leaves when it is killed between two writes: half
// a record, the open record of a closed run, and the ticket or claim of a run
// that is closed or never began. It keeps what abandoned does not give up.
func (s *Store) Tidy(abandoned func(id job.RunID, written time.Time) bool) error {
	return s.do(func() error {
		names, err := readNames(s.Dir())
		present := make(map[string]bool, len(names))
		for _, name := range names {
			present[name] = true
		}
		for _, name := range names {
			stem, _, _ := strings.Cut(name, "+")
			id := strings.TrimSuffix(stem, openSuffix)
			closed := present[id+closedSuffix]
			turn := name == id+ticketSuffix || strings.HasPrefix(name, id+claimInfix)
			debris := strings.HasSuffix(name, ".tmp") || name == id+openSuffix && closed || turn && (closed || !present[id+openSuffix])
			if !debris || !job.RunID(id).Valid() {
				continue
			}
			path := filepath.Join(s.Dir(), name)
			if info, statErr := os.Lstat(path); statErr == nil && abandoned(job.RunID(id), info.ModTime()) {
				err = errors.Join(err, ignoreMissing(os.Remove(path)))
			}
		}
		return err
	})
}
