package service

import (
	"encoding/json"
	"fmt"
	"maps"
	"time"

	"github.com/quench-run/quench/internal/job"
)

const (
	// alertLife is how long a problem that has not been seen to end is not told of again.
	alertLife = 24 * time.Hour
	// maxWaiting is how many alerts may wait for a slow command.
	maxWaiting = 1000
)

// alert is what --on-alert gets.
type alert struct {
	// Kind is survivors, gpu-held, unverified, lost, idle, paused or authority-failing.
	Kind      string       `json:"kind"`
	Time      time.Time    `json:"time"`
	Host      string       `json:"host"`
	Message   string       `json:"message"`
	Job       string       `json:"job,omitempty"`
	User      string       `json:"user,omitempty"`
	Authority string       `json:"authority,omitempty"`
	Receipt   *job.Receipt `json:"receipt,omitempty"`
}

// raise queues an alert, unless that problem has been told of. The caller holds the lock.
func (s *Service) raise(a alert) {
	maps.DeleteFunc(s.raised, func(_ alert, at time.Time) bool { return time.Since(at) > alertLife })
	key := alert{Kind: a.Kind, Job: a.Job, Authority: a.Authority}
	if s.Alert == nil || !s.raised[key].IsZero() {
		return
	}
	a.Time = time.Now()
	a.Host = s.Host
	select {
	case s.alerts <- a:
		s.raised[key] = a.Time
	default:
		s.log.Warn("--on-alert is too slow, so an alert was dropped", "kind", a.Kind, "job", a.Job)
	}
}

// raiseOnce is raise for a problem that its caller reports only when it begins.
func (s *Service) raiseOnce(a alert) {
	s.raise(a)
	s.resolve(alert{Job: a.Job, Authority: a.Authority}, a.Kind)
}

// resolve lets the problems of these kinds be told of again. The caller holds the lock.
func (s *Service) resolve(about alert, kinds ...string) {
	for _, about.Kind = range kinds {
		delete(s.raised, about)
	}
}

// deliver runs the command for one alert after another, so that it delays no stop.
func (s *Service) deliver() {
	defer close(s.delivered)
	for a := range s.alerts {
		line, _ := json.Marshal(a) // It holds only plain values, so it always encodes.
		if err := s.Alert(append(line, '\n')); err != nil {
			s.Warn(fmt.Errorf("--on-alert, for %s %s%s: %w", a.Kind, a.Job, a.Authority, err))
		}
	}
}

// Close waits for the alerts that have been raised.
func (s *Service) Close() {
	close(s.alerts)
	<-s.delivered
}
