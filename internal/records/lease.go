package records

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// A quench in another container, or on another machine, cannot see a run's keepers.
// But it can see their lock on the run's lease, which the kernel drops when they die.
const leaseSuffix = "+lease"

// namesDir has a folder for each key of a machine, with an empty file for each name
// that the machine has had. No host's name starts with a dot.
const namesDir = ".names"

// TakeLease returns the run's lease, locked for as long as any process has the file open.
func (s *Store) TakeLease(id job.RunID) (*os.File, error) {
	return call(s, func() (*os.File, error) { return s.disk.Lock(s.path(id, leaseSuffix)) })
}

// Lease says whether a run's keepers are alive, as far as its lease tells.
func (s *Store) Lease(id job.RunID) job.Liveness {
	locked, err := call(s, func() (bool, error) { return s.disk.Locked(s.path(id, leaseSuffix)) })
	switch {
	case err != nil:
		return job.Uncertain
	case locked:
		return job.Alive
	}
	return job.Dead
}

// NoteHost records that the machine with this key has the store's host name.
func (s *Store) NoteHost(key string) error {
	return s.do(func() error {
		path := filepath.Join(s.root, namesDir, key, s.host)
		if _, err := s.disk.Modified(path); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return s.disk.Write(path, nil)
	})
}

// FormerHosts returns the stores of the other names that the machine with this key has had.
func (s *Store) FormerHosts(key string) ([]*Store, error) {
	return s.hostsIn(filepath.Join(s.root, namesDir, key))
}

// OtherHosts returns the stores of the other hosts that share this folder.
func (s *Store) OtherHosts() ([]*Store, error) { return s.hostsIn(s.root) }

func (s *Store) hostsIn(dir string) (stores []*Store, err error) {
	hosts, err := call(s, func() ([]string, error) { return s.names(dir) })
	for _, host := range slices.Sorted(slices.Values(hosts)) {
		if host != s.host && host != namesDir {
			stores = append(stores, s.On(host))
		}
	}
	return stores, err
}

// pruneNames removes the names that were noted under a key which lasts for one boot, as each container's does.
func (s *Store) pruneNames(keep time.Duration) {
	keys, _ := s.names(filepath.Join(s.root, namesDir)) // As good as empty.
	for _, key := range keys {
		dir := filepath.Join(s.root, namesDir, key)
		if noted, err := s.disk.Modified(dir); err != nil || !strings.Contains(key, "-") || time.Since(noted) <= keep {
			continue
		}
		hosts, _ := s.names(dir)
		for _, host := range hosts {
			_ = s.remove(filepath.Join(dir, host)) // What stays is only litter.
		}
		_ = s.remove(dir)
	}
}
