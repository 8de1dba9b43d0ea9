package service

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// Serve serves /metrics and /healthz in the background, if there is an address.
func (s *Service) Serve(address string) error {
	if address == "" {
		return nil
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("--metrics: %w", err)
	}
	routes := http.NewServeMux()
	routes.HandleFunc("GET /metrics", func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		fmt.Fprint(w, s.metrics(), s.gpuMetrics(request.Context()))
	})
	health := func(w http.ResponseWriter, _ *http.Request) {
		if problem := s.problem(); problem != "" {
			http.Error(w, problem, http.StatusServiceUnavailable)
		} else {
			fmt.Fprintln(w, "ok")
		}
	}
	routes.HandleFunc("GET /healthz", health)
	routes.HandleFunc("GET /health", health)
	server := &http.Server{
		Handler:           routes,
		ReadHeaderTimeout: 10 * time.Second,
		WriteTimeout:      10 * time.Second,
		IdleTimeout:       time.Minute,
	}
	go func() { s.Warn(server.Serve(listener)) }()
	return nil
}

// problem says why the watch is not doing its job, or returns "".
func (s *Service) problem() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	var latest time.Time
	for _, name := range slices.Sorted(maps.Keys(s.authorities)) {
		a := s.authorities[name]
		if problem := cmp.Or(a.paused, a.failure); problem != "" {
			return name + ": " + problem
		}
		if a.last.After(latest) {
			latest = a.last
		}
	}
	if time.Since(latest) > time.Minute+3*s.Interval {
		return "no pass has finished lately"
	}
	return ""
}

// metrics writes Prometheus's text format by hand: its client library would
// add two milliseconds to the start of every quench command.
func (s *Service) metrics() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	var out exposition
	family := out.family
	each := func(name string, value func(*authority) int64) {
		for _, label := range slices.Sorted(maps.Keys(s.authorities)) {
			fmt.Fprintf(&out, "%s{authority=\"%s\"} %d\n", name, escape(label), value(s.authorities[label]))
		}
	}
	passes := family("passes_total", "counter", "Passes over an authority's jobs.")
	each(passes, func(a *authority) int64 { return int64(a.passes) })
	failures := family("pass_failures_total", "counter", "Passes in which it could not answer.")
	each(failures, func(a *authority) int64 { return int64(a.failures) })
	lastPass := family("last_pass_timestamp_seconds", "gauge", "When its last pass ended.")
	each(lastPass, func(a *authority) int64 { return a.last.Unix() })
	jobs := family("jobs", "gauge", "Its jobs on this host.")
	each(jobs, func(a *authority) int64 { return int64(a.jobs) })
	paused := family("paused", "gauge", "1 while --max-stops holds its stops back.")
	each(paused, func(a *authority) int64 { return int64(min(len(a.paused), 1)) })
	stops := family("stops_total", "counter", "Stops, by outcome.")
	for _, outcome := range []job.Outcome{job.Gone, job.Planned, job.Unverified, job.GPUHeld, job.Survivors} {
		fmt.Fprintf(&out, "%s{outcome=\"%s\"} %d\n", stops, outcome, s.stops[outcome])
	}
	fmt.Fprintln(&out, family("processes_stopped_total", "counter", "Processes stopped."), s.processes)
	fmt.Fprintln(&out, family("gpu_freed_bytes_total", "counter", "GPU memory verified free."), s.freed)
	fmt.Fprintln(
		&out,
		family("lost_total", "counter", "Rows that stayed live after their processes had ended."),
		s.lost,
	)
	return out.String()
}

// gpuMetrics asks the driver, so a watch that nobody scrapes never does.
func (s *Service) gpuMetrics(ctx context.Context) string {
	tally := s.tally.Load()
	if tally == nil {
		return ""
	}
	s.measuring.Lock()
	defer s.measuring.Unlock()
	tallies, err := (*tally)(ctx)
	var out exposition
	each := func(name, help string, value func(job.Tally) int64) {
		name = out.family(name, "gauge", help)
		for _, t := range tallies {
			fmt.Fprintf(&out, "%s{gpu=\"%d\",user=\"%s\"} %d\n", name, t.GPU, escape(t.User), value(t))
		}
	}
	each("gpu_held_bytes", "GPU memory that jobs hold.", func(t job.Tally) int64 { return t.Held })
	each("gpu_leftover_bytes", "The part of ended and orphaned jobs.", func(t job.Tally) int64 { return t.Leftover })
	each("gpu_idle_bytes", "The part of idle jobs.", func(t job.Tally) int64 { return t.Idle })
	failing := out.family("gpu_driver_failing", "gauge", "1 while the GPUs cannot be measured.")
	fmt.Fprintln(&out, failing, min(len(text(err)), 1))
	return out.String()
}

// exposition is text in Prometheus's format.
type exposition struct{ strings.Builder }

// family begins a metric, and returns its full name.
func (e *exposition) family(name, kind, help string) string {
	fmt.Fprintf(e, "# HELP quench_%s %s\n# TYPE quench_%[1]s %[3]s\n", name, help, kind)
	return "quench_" + name
}

func escape(label string) string {
	return strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`).Replace(label)
}
