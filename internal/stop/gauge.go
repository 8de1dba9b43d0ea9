package stop

import (
	"context"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

const (
	firstPoll, lastPoll = 50 * time.Millisecond, time.Second
	// maxFailures is how many failed queries in a row end a verification.
	maxFailures = 4
	// doubtWait is how long memory that may not be the job's at all is given to go.
	doubtWait = 10 * time.Second
	cutShort  = "the verification was cut short by Ctrl-C"
)

// Gauge reads the drivers for all jobs of one stop. It has one query in flight
// at a time: fifty jobs cost no more than one, and a hung driver gets no second.
type Gauge struct {
	read   func(context.Context) job.Reading
	ctx    context.Context
	cancel context.CancelFunc

	mu      sync.Mutex
	latest  *query
	queries int
	// stoppedAt is when the last job of the stop was done with.
	stoppedAt time.Time
}

type query struct {
	number  int
	done    chan struct{}
	reading job.Reading
}

// NewGauge returns a gauge, which the caller must close.
func NewGauge(ctx context.Context, read func(context.Context) job.Reading) *Gauge {
	ctx, cancel := context.WithCancel(ctx)
	return &Gauge{read: read, ctx: ctx, cancel: cancel}
}

// Close abandons a query that is still in flight.
func (g *Gauge) Close() {
	g.cancel()
	g.mu.Lock()
	latest := g.latest
	g.mu.Unlock()
	if latest != nil {
		select {
		case <-latest.done:
		case <-time.After(firstPoll): // That is enough for its KILL to be sent.
		}
	}
}

// AllStopped says that no job of the stop is left that could give memory back later.
func (g *Gauge) AllStopped() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.stoppedAt = time.Now()
}

func (g *Gauge) sinceStopped() time.Duration {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.stoppedAt.IsZero() {
		return 0
	}
	return time.Since(g.stoppedAt)
}

// drain waits, until deadline, for a query that is in flight. It returns how long the answer took to come.
func (g *Gauge) drain(ctx context.Context, deadline time.Time) time.Duration {
	began := time.Now()
	g.mu.Lock()
	latest := g.latest
	g.mu.Unlock()
	if latest == nil {
		return 0
	}
	select {
	case <-latest.done:
		return time.Since(began)
	case <-time.After(time.Until(deadline)):
	case <-ctx.Done():
	}
	return 0
}

// After returns a reading that is begun after this call, or false at deadline.
// Callers that wait at the same time share one.
func (g *Gauge) After(ctx context.Context, deadline time.Time) (job.Reading, bool) {
	g.mu.Lock()
	begun := g.queries
	g.mu.Unlock()
	for {
		q := g.current(begun)
		select {
		case <-q.done:
			if q.number > begun {
				return q.reading, true
			}
		case <-time.After(time.Until(deadline)):
			return job.Reading{}, false
		case <-ctx.Done():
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

// current returns the query in flight, or the latest if it came after the first few, or else a new one.
func (g *Gauge) current(few int) *query {
	g.mu.Lock()
	defer g.mu.Unlock()
	if q := g.latest; q != nil {
		select {
		case <-q.done:
			if q.number > few {
				return q
			}
		default:
			return q
		}
	}
	g.queries++
	q := &query{number: g.queries, done: make(chan struct{})}
	g.latest = q
	go func() {
		q.reading = g.read(g.ctx)
		close(q.done)
	}()
	return q
}

// Verify polls until the claim has been released, or until deadline. It
// returns the claim with all that it has learnt about it.
func (g *Gauge) Verify(claim job.GPUClaim, deadline time.Time, steering job.Steering) (judge.Release, job.GPUClaim) {
	last := judge.Release{Outcome: job.Unverified, Failed: true, Why: "the GPU driver did not answer in time"}
	ctx, over := steering.Await(g.ctx, job.Progress{Waiting: "the GPU driver to release the memory", Until: deadline})
	defer over()
	// A slow driver may still be answering for the time before the stop, which must not use up the time after it.
	deadline = deadline.Add(g.drain(ctx, deadline))
	failures := 0
	for pause := firstPoll; ; pause = min(2*pause, lastPoll) {
		reading, ok := g.After(ctx, deadline)
		if ctx.Err() != nil {
			return judge.Release{Outcome: job.Unverified, Why: cutShort}, claim
		}
		if !ok {
			return last, claim
		}
		claim = judge.Late(claim, reading)
		next := judge.Released(claim, reading)
		failures++
		if !next.Failed {
			failures = 0
		}
		inDoubt := next.Outcome == job.Unverified && !next.Failed && g.sinceStopped() >= doubtWait
		if next.Outcome == job.Gone || inDoubt || failures == maxFailures || time.Until(deadline) < pause {
			return next, claim
		}
		last = next
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}
