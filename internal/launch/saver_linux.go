package launch

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/job"
)

// saveDelay lets a short run, or a quick stop, get by with its final record alone.
const saveDelay = 30 * time.Millisecond

// saver writes a run's record in the background. Only the latest state
// matters, so a slow disk skips states instead of falling behind.
type saver struct {
	env   Env
	lease *lease
	// refused means that a write has failed outright, and taken that one may have worked.
	refused, taken atomic.Bool

	mu     sync.Mutex
	latest *job.Run
	ticket bool
	// idle is closed when the writer has nothing left; nil if none is at work.
	idle  chan struct{}
	start *time.Timer
}

func newSaver(env Env) *saver { return &saver{env: env, lease: &lease{}} }

// unrecorded reports whether the state folder is known never to have heard of the run.
func (s *saver) unrecorded() bool { return s.refused.Load() && !s.taken.Load() }

func (s *saver) put(run job.Run) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.latest = &run
	if s.idle == nil {
		s.idle = make(chan struct{})
		s.start = time.AfterFunc(saveDelay, s.write)
	}
}

// putWithTicket also makes the run's teardown available to be claimed.
func (s *saver) putWithTicket(run job.Run) {
	s.mu.Lock()
	s.ticket = true
	s.mu.Unlock()
	s.put(run)
}

func (s *saver) write() {
	for {
		s.mu.Lock()
		run := s.latest
		s.latest = nil
		if run == nil {
			close(s.idle)
			s.idle = nil
			s.mu.Unlock()
			return
		}
		ticket := s.ticket
		s.ticket = false
		s.mu.Unlock()
		s.lease.take(func() (*os.File, error) { return s.env.TakeLease(run.ID) })
		var err error
		if ticket {
			err = s.env.IssueTicket(run.ID)
		}
		if err == nil {
			err = s.env.Save(*run)
		}
		if err == nil || errors.Is(err, bounded.ErrHung) {
			s.taken.Store(true)
		}
		if err != nil {
			s.refused.Store(true)
			s.env.Console.Warn(err)
		}
	}
}

// wait returns when all has been written, or after limit.
func (s *saver) wait(limit time.Duration) {
	s.mu.Lock()
	idle := s.idle
	if idle != nil && s.start.Stop() {
		if s.latest == nil {
			close(idle)
			s.idle = nil
		} else {
			go s.write()
		}
	}
	s.mu.Unlock()
	if idle != nil {
		select {
		case <-idle:
		case <-time.After(limit):
		}
	}
}

// discard drops what is not written yet, and waits for a write in progress,
// which has a deadline of its own. Nothing older can then land on a later record.
func (s *saver) discard() {
	s.mu.Lock()
	s.latest = nil
	s.mu.Unlock()
	s.wait(time.Minute)
}
