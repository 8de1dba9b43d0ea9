package records

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

type sightingsRecord struct {
	Version   int            `json:"version"`
	Sightings []job.Sighting `json:"sightings"`
}

func (s *Store) sightingsPath(place job.Place, scheduler string) string {
	return strings.TrimSuffix(s.activityPath(place), ".json") + "-" + scheduler + ".json"
}

// Sightings returns the members of one scheduler's jobs that a watch has stored. They
// are evidence for a kill, so a file that is damaged or another user's has none.
func (s *Store) Sightings(place job.Place, scheduler string) ([]job.Sighting, error) {
	return call(s, func() ([]job.Sighting, error) {
		data, owner, err := s.disk.Read(s.sightingsPath(place, scheduler), s.maxRecord())
		var r sightingsRecord
		if err == nil && owner == s.uid && json.Unmarshal(data, &r) == nil && r.Version == Version {
			return r.Sightings, nil
		}
		return nil, ignoreMissing(err)
	})
}

// SaveSightings replaces them.
func (s *Store) SaveSightings(place job.Place, scheduler string, sightings []job.Sighting) error {
	data, err := json.Marshal(sightingsRecord{Version, sightings})
	if err != nil {
		return fmt.Errorf("encode the sightings: %w", err)
	}
	return s.do(func() error { return s.write(s.sightingsPath(place, scheduler), data) })
}
