// Package service is the outside of `quench watch`: its log, audit file,
// metrics and health.
package service

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/quench-run/quench/internal/job"
)

// repeatAfter is how long the same warning stays out of the log.
const repeatAfter = 10 * time.Minute

// Options shape a Service.
type Options struct {
	Log  io.Writer
	JSON bool
	Host string
	// Interval is how often a healthy watch makes a pass.
	Interval time.Duration
	Audit    func(line []byte)
	// Alert, if set, runs the user's command with this input.
	Alert func(line []byte) error
}

// authority is what is known of one authority's passes.
type authority struct {
	passes, failures, jobs int
	last                   time.Time
	failure, paused        string
}

// Service implements engine.Watcher.
type Service struct {
	Options
	log       *slog.Logger
	alerts    chan alert
	delivered chan struct{}
	tally     atomic.Pointer[func(context.Context) ([]job.Tally, error)]
	// measuring keeps scrapes from asking the driver at the same time.
	measuring sync.Mutex

	mu          sync.Mutex
	authorities map[string]*authority
	stops       map[job.Outcome]int
	processes   int
	freed       int64
	lost        int
	warned      map[string]time.Time
	raised      map[alert]time.Time
}

// New returns a service.
func New(o Options) *Service {
	var handler slog.Handler = slog.NewTextHandler(o.Log, nil)
	if o.JSON {
		handler = slog.NewJSONHandler(o.Log, nil)
	}
	s := &Service{
		Options:     o,
		log:         slog.New(handler),
		authorities: map[string]*authority{},
		stops:       map[job.Outcome]int{},
		warned:      map[string]time.Time{},
		raised:      map[alert]time.Time{},
		alerts:      make(chan alert, maxWaiting),
		delivered:   make(chan struct{}),
	}
	go s.deliver()
	return s
}

func (s *Service) authority(name string) *authority {
	if s.authorities[name] == nil {
		s.authorities[name] = &authority{last: time.Now()}
	}
	return s.authorities[name]
}

// Ready implements engine.Watcher.
func (s *Service) Ready() {
	s.log.Info("watching", "host", s.Host, "interval", s.Interval.String())
	if _, err := daemon.SdNotify(true, daemon.SdNotifyReady); err != nil {
		s.Warn(err)
	}
}

// Following implements engine.Watcher.
func (s *Service) Following(table, match string, jobs int) {
	log := s.log.With("authority", table, "match", match, "jobs", jobs)
	if jobs == 0 {
		log.Info("following a table, but no process matches yet; " +
			"if its jobs are running here, check --match and --user")
	} else {
		log.Info("following a table")
	}
}

// Warn logs a problem, unless it has done so lately.
func (s *Service) Warn(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for text, at := range s.warned {
		if time.Since(at) > repeatAfter {
			delete(s.warned, text)
		}
	}
	// A user's damaged records must not fill root's log.
	const maxWarnings = 200
	if text := fmt.Sprintf("%.1000s", err); s.warned[text].IsZero() && len(s.warned) < maxWarnings {
		s.warned[text] = time.Now()
		s.log.Warn(text)
	}
}

func text(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

// Passed implements engine.Watcher. It logs only what has changed.
func (s *Service) Passed(name string, jobs int, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	a := s.authority(name)
	if err != nil {
		a.failures++
	}
	if err != nil && a.failure == "" {
		s.log.Error("cannot judge some jobs, so they are left alone", "authority", name, "error", err)
		s.raiseOnce(alert{Kind: "authority-failing", Authority: name, Message: err.Error()})
	} else if err == nil && a.failure != "" {
		s.log.Info("answering again", "authority", name)
	}
	a.passes++
	a.jobs = jobs
	a.last = time.Now()
	a.failure = text(err)
}

// Paused implements engine.Watcher.
func (s *Service) Paused(name string, why error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	a := s.authority(name)
	if why != nil && a.paused != text(why) {
		s.log.Error("paused", "authority", name, "error", why)
		s.raise(alert{Kind: "paused", Authority: name, Message: why.Error()})
	} else if why == nil && a.paused != "" {
		s.resolve(alert{Authority: name}, "paused")
		s.log.Info("resumed", "authority", name)
	}
	a.paused = text(why)
}

// Left implements engine.Watcher.
func (s *Service) Left(j job.Job, why string) {
	s.log.Info("left alone", "job", j.ID, "processes", len(j.Processes()), "why", why)
}

// Idle implements engine.Watcher.
func (s *Service) Idle(j job.Job) {
	s.log.Warn("idle, and holding a GPU", "job", j.ID, "name", j.Name, "user", j.User, "why", j.Why)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.raiseOnce(alert{Kind: "idle", Job: j.ID, User: j.User, Message: j.Why})
}

// Stopping implements engine.Watcher.
func (s *Service) Stopping(j job.Job) {
	s.log.Info("stopping", "job", j.ID, "processes", len(j.Processes()), "why", j.Why)
}

// Lost implements engine.Watcher.
func (s *Service) Lost(loss job.Loss) {
	j := loss.Job
	if !loss.Confirmed {
		s.log.Warn("its processes have ended, but its row has not", "job", j.ID, "user", j.User, "why", j.Why)
		return
	}
	s.log.Error("lost", "job", j.ID, "user", j.User, "why", j.Why)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lost++
	s.raiseOnce(
		alert{Kind: "lost", Job: j.ID, User: j.User, Message: j.ID + " has no process, and still has the " + j.Why},
	)
}

// Measuring implements engine.Watcher.
func (s *Service) Measuring(tally func(context.Context) ([]job.Tally, error)) { s.tally.Store(&tally) }

// Stopped implements engine.Watcher.
func (s *Service) Stopped(j job.Job, r job.Receipt) {
	s.Audit(AuditLine(s.Host, j, r))
	log := s.log.With("outcome", r.Outcome, "processes", len(r.Stopped))
	if len(r.Jobs) > 0 {
		log = log.With("job", r.Jobs[0].ID)
	}
	if len(r.Jobs) > 0 && r.Jobs[0].User != "" {
		log = log.With("user", r.Jobs[0].User)
	}
	if r.GPUFreed != nil && *r.GPUFreed > 0 {
		log = log.With("gpu_freed_bytes", *r.GPUFreed)
	}
	switch {
	case r.DryRun:
		log.Info("would stop")
	case r.OK():
		log.Info("stopped")
	default:
		log.Error("not all is gone or done", "survivors", len(r.Survivors), "notes", r.Notes, "errors", r.Errors)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stops[r.Outcome]++
	switch {
	case r.DryRun:
	case r.Outcome == job.Gone:
		s.resolve(alert{Job: j.ID}, string(job.Survivors), string(job.GPUHeld), string(job.Unverified))
	default:
		message := strings.Join(slices.Concat([]string{j.ID + ": " + string(r.Outcome)}, r.Notes, r.Errors), "; ")
		s.raise(alert{Kind: string(r.Outcome), Job: j.ID, User: j.User, Message: message, Receipt: &r})
	}
	if !r.DryRun {
		s.processes += len(r.Stopped)
	}
	if r.GPUFreed != nil {
		s.freed += *r.GPUFreed
	}
}
