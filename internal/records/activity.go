package records

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"path/filepath"

	"github.com/quench-run/quench/internal/job"
)

// activityDir has a file for each boot and PID namespace, since PIDs and ticks mean nothing outside those.
const activityDir = "activity"

type activityRecord struct {
	Version      int               `json:"version"`
	Observations []job.Observation `json:"observations"`
}

func (s *Store) activityPath(place job.Place) string {
	name := sha256.Sum256(fmt.Append(nil, place.Boot, place.PIDNamespace))
	return filepath.Join(s.Dir(), activityDir, fmt.Sprintf("%.8x.json", name))
}

// Observations returns what earlier listings have stored. A file that is missing,
// damaged or of another version has none, which only makes idleness unknown.
func (s *Store) Observations(place job.Place) ([]job.Observation, error) {
	return call(s, func() ([]job.Observation, error) {
		data, owner, err := s.disk.Read(s.activityPath(place), s.maxRecord())
		var r activityRecord
		if err == nil && owner == s.uid && json.Unmarshal(data, &r) == nil && r.Version == Version {
			return r.Observations, nil
		}
		return nil, ignoreMissing(err)
	})
}

// SaveObservations replaces them.
func (s *Store) SaveObservations(place job.Place, observations []job.Observation) error {
	data, err := json.Marshal(activityRecord{Version, observations})
	if err != nil {
		return fmt.Errorf("encode the observations: %w", err)
	}
	return s.do(func() error { return s.write(s.activityPath(place), data) })
}
