package proc

import (
	"fmt"
	"maps"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

func stuckGap(p *job.Process) job.Gap {
	text := fmt.Sprintf("could not be read, so it may belong to the job; see: quench why %d", p.PID)
	return job.ReadStuck.About(p, text)
}

func refusedGap(p *job.Process) job.Gap {
	const text = "hides its environment, and was not considered; if it is the job's: quench cancel --pid %d"
	return job.ReadRefused.About(p, fmt.Sprintf(text, p.PID))
}

func notAnswering(pid int) error { return fmt.Errorf("read /proc/%d: no answer in time", pid) }

// fail records a read that failed, if err is set.
func (s *scan) fail(pid int, err error) {
	if err != nil && s.failures[pid] == nil {
		s.failures[pid] = err
	}
}

// failure sums up the reads that failed, or returns nil.
func (s *scan) failure() error {
	if len(s.failures) == 0 {
		return nil
	}
	first := s.failures[slices.Min(slices.Collect(maps.Keys(s.failures)))]
	if len(s.failures) == 1 {
		return first
	}
	return fmt.Errorf("%w, and %d more reads failed", first, len(s.failures)-1)
}

// withholdUnplaced drops each process that was read only in part, and all
// beneath it. It may be a shared daemon, and then they are no members.
// It returns the PIDs of them all.
func (s *scan) withholdUnplaced() []int {
	withheld := map[int]bool{}
	for pid := range s.failures {
		if pid != 0 {
			withheld[pid] = true
		}
	}
	for changed := len(withheld) > 0; changed; {
		changed = false
		for pid, p := range s.found {
			if withheld[pid] || withheld[p.PPID] {
				withheld[pid] = true
				delete(s.found, pid)
				changed = true
			}
		}
	}
	return slices.Collect(maps.Keys(withheld))
}

// dropReplacedParents drops each process whose PID may have gone to another during
// the scan, if a child was born since. That child would pass for its own.
func (s *scan) dropReplacedParents(began uint64, lastPID int) (dropped bool) {
	wrapped := lastPID < s.lastPID
	for _, p := range s.found {
		parent := s.found[p.PPID]
		if parent == nil || p.Start < began {
			continue
		}
		now, liveness := s.table.Identify(parent.PID)
		if liveness == job.Alive && now != parent.ID || liveness == job.Dead && wrapped && parent.PID <= lastPID {
			delete(s.found, parent.PID)
			dropped = true
		}
	}
	return dropped
}

// markUnreadChildren marks each process that may have a child which the scan could not read.
func (s *scan) markUnreadChildren() {
	if len(s.failures) == 0 {
		return
	}
	r := s.table.reader()
	defer r.release()
	missed := func(pid int) bool {
		_, liveness := s.table.Identify(pid)
		return s.found[pid] == nil && liveness != job.Dead
	}
	for _, p := range s.found {
		r.failure = nil
		p.UnreadChild = !s.table.hasChildren || slices.ContainsFunc(r.children(p), missed) || r.failure != nil
	}
}

func (s *scan) gaps() (gaps []job.Gap) {
	if err := s.failure(); err != nil {
		gaps = append(gaps, job.ReadFailed.Gap("some processes could not be seen: "+err.Error()))
	}
	for _, pid := range slices.Sorted(maps.Keys(s.unreadable)) {
		gaps = append(gaps, s.unreadable[pid])
	}
	return gaps
}
