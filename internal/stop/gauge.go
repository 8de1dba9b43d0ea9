package stop

import (
	"context"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/job"
)

const (
	firstPoll, lastPoll = 50 * time.Millisecond, time.Second
	// maxFailures is how many failed queries in a row end a verification.
	maxFailures = 4
)

// Gauge reads the drivers for all jobs of one stop. It has one query in flight
// at a time: fifty jobs cost no more than one, and a hung driver gets no second.
type Gauge struct {
	read   func(context.Context) job.Reading
	ctx    context.Context
	cancel context.CancelFunc

	mu     sync.Mutex
	latest *query
}

type query struct {
	began   time.Time
	done    chan struct{}
	reading job.Reading
}

// NewGauge returns a gauge, which the caller must close.
func NewGauge(read func(context.Context) job.Reading) *Gauge {
	ctx, cancel := context.WithCancel(context.Background())
	return &Gauge{read: read, ctx: ctx, cancel: cancel}
}

// Close abandons a query that is still in flight.
func (g *Gauge) Close() {
	g.cancel()
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.latest != nil {
		select {
		case <-g.latest.done:
		case <-time.After(firstPoll): // only for its KILL to be sent
		}
	}
}

// Since returns a reading that was begun no earlier than t, or false at deadline.
func (g *Gauge) Since(t, deadline time.Time) (job.Reading, bool) {
	for {
		q := g.current(t)
		select {
		case <-q.done:
			if !q.began.Before(t) {
				return q.reading, true
			}
		case <-time.After(time.Until(deadline)):
			return job.Reading{}, false
		}
	}
}

// Finished returns the latest reading, unless that is still in flight.
func (g *Gauge) Finished() (job.Reading, bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.latest != nil {
		select {
		case <-g.latest.done:
			return g.latest.reading, true
		default:
		}
	}
	return job.Reading{}, false
}

func (g *Gauge) current(since time.Time) *query {
	g.mu.Lock()
	defer g.mu.Unlock()
	if q := g.latest; q != nil {
		select {
		case <-q.done:
			if !q.began.Before(since) {
				return q
			}
		default:
			return q
		}
	}
	q := &query{began: time.Now(), done: make(chan struct{})}
	g.latest = q
	go func() {
		q.reading = g.read(g.ctx)
		close(q.done)
	}()
	return q
}

// Verify polls until the claim has been released, or until deadline. It
// returns the claim with all that it has learnt about it.
func (g *Gauge) Verify(claim job.GPUClaim, deadline time.Time, steering job.Steering) (Release, job.GPUClaim) {
	last := Release{Outcome: job.Unverified, Failed: true, Why: "the GPU driver did not answer in time"}
	failures := 0
	for pause := firstPoll; ; pause = min(2*pause, lastPoll) {
		steering.Report(job.Progress{Waiting: "the GPU driver to release the memory", Until: deadline})
		reading, ok := g.Since(time.Now(), deadline)
		if !ok {
			return last, claim
		}
		// Without a reading from before, a late release can be measured from here.
		learnt := Before(claim, reading)
		if len(claim.Shares) == 0 {
			claim.Shares = learnt.Shares
		}
		if len(claim.Baselines) == 0 {
			claim.Baselines, claim.Late = learnt.Baselines, true
		}
		next := Released(claim, reading)
		if failures++; !next.Failed {
			failures = 0
		}
		steady := last.Outcome == job.Gone && (next.Freed == nil || last.Freed != nil && *next.Freed <= *last.Freed)
		if last = next; last.Outcome == job.Gone && (last.Settled || steady) || failures == maxFailures || time.Until(deadline) < pause {
			return last, claim
		}
		time.Sleep(pause)
	}
}
