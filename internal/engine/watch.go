package engine

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/observe/proc"
	"github.com/quench-run/quench/internal/records"
)

const (
	// maxBackOff is the longest pause before a failed authority is asked again.
	maxBackOff = 15 * time.Second
	// choresEvery is how often a watch looks for work that no process shows.
	choresEvery = 10 * time.Second
	pruneEvery  = time.Hour
	// RunsLabel stands for quench's own records among the authorities.
	RunsLabel = "runs-of-quench"
)

// WatchRequest is a sweep that never ends.
type WatchRequest struct {
	SweepRequest
	// Interval is for the process table and the databases.
	Interval, SchedulerInterval time.Duration
}

// Watcher hears what a watch does. Its methods are called from many goroutines.
type Watcher interface {
	// Ready is called once, when the tables have been checked.
	Ready()
	// Following is called once for each table, with how many jobs it first matched.
	Following(table, match string, jobs int)
	// Passed is called for each pass over an authority's jobs.
	Passed(authority string, jobs int, err error)
	// Paused says whether --max-stops holds an authority's stops back.
	Paused(authority string, why error)
	// Left is called once for each ended job that is not being stopped, and why.
	Left(j job.Job, why string)
	Stopping(j job.Job)
	Stopped(r job.Receipt)
}

// track is one authority's part of a watch. Each has passes of its own, so that
// a scheduler that hangs does not delay a database.
type track struct {
	// lane is nil for quench's own runs.
	lane  *lane
	label string
	busy  chan struct{}

	next, nextChores time.Time
	backOff          time.Duration
	announced        bool
	// told holds the jobs that Left has been called for.
	told map[string]bool
}

type watch struct {
	*Engine
	WatchRequest
	watcher  Watcher
	wake     chan struct{}
	work     sync.WaitGroup
	stopping sync.Map
}

// Watch sweeps until ctx ends, and then waits for the stops in progress.
func (e *Engine) Watch(ctx context.Context, request WatchRequest, watcher Watcher) error {
	users, err := e.viewers(request.User)
	if err == nil {
		_, err = e.CheckTables(!request.DryRun) // one that is down is reported by its first pass
	}
	if err != nil {
		return err
	}
	w := &watch{Engine: e, WatchRequest: request, watcher: watcher, wake: make(chan struct{}, 1)}
	defer w.work.Wait()
	e.memo = new(proc.Memo)
	tracks := []*track{{label: RunsLabel, busy: make(chan struct{}, 1)}}
	for _, l := range e.lanes {
		tracks = append(tracks, &track{lane: l, label: l.label, busy: make(chan struct{}, 1)})
		if l.table != nil && l.table.Notify != "" {
			go w.listen(ctx, l)
		}
	}
	watcher.Ready()
	tick, prune := time.NewTicker(request.Interval), time.NewTicker(pruneEvery)
	defer tick.Stop()
	defer prune.Stop()
	for notified := false; ; {
		w.look(ctx, tracks, users, notified)
		select {
		case <-ctx.Done():
			return nil
		case <-prune.C:
			go e.prune()
		case <-w.wake:
			notified = true
		case <-tick.C:
			notified = false
		}
	}
}

func (w *watch) nudge() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

func (w *watch) listen(ctx context.Context, l *lane) {
	for pause := time.Duration(0); ctx.Err() == nil; time.Sleep(pause) {
		began := time.Now()
		if err := l.table.Listen(ctx, w.nudge); ctx.Err() == nil {
			w.warn(errors.Join(errors.New("--notify is not listening, so only polling works"), err))
		}
		if pause = min(2*pause+w.Interval/2, maxBackOff); time.Since(began) > maxBackOff {
			pause = 0
		}
	}
}

// look scans once, and starts a pass on every track that is free and due.
func (w *watch) look(ctx context.Context, tracks []*track, users job.Users, notified bool) {
	snapshot, err := w.table.Rescan(runsInterest(nil).Union(w.lanesInterest()), w.memo)
	if err != nil {
		w.watcher.Passed(RunsLabel, 0, err)
		return
	}
	runs := sync.OnceValue(func() []*found { return w.runsIn(nil, snapshot, false) })
	for _, t := range tracks {
		listens := notified && t.lane != nil && t.lane.table != nil && t.lane.table.Notify != ""
		select {
		case t.busy <- struct{}{}:
		default:
			if listens { // the pass in progress may have read the row already
				time.AfterFunc(10*time.Millisecond, w.nudge)
			}
			continue
		}
		if !listens && time.Now().Before(t.next) {
			<-t.busy
			continue
		}
		w.work.Go(func() {
			defer func() { <-t.busy }()
			if t.lane == nil {
				w.passRuns(t, runs(), users)
			} else {
				w.passLane(ctx, t, snapshot, runs)
			}
		})
	}
}

func (w *watch) passRuns(t *track, runs []*found, users job.Users) {
	var err error
	if time.Now().After(t.nextChores) { // a run whose teardown is all that is left
		t.nextChores = time.Now().Add(choresEvery)
		if recorded := w.loadRuns(records.Query{}); slices.ContainsFunc(recorded, func(run job.Run) bool { return !w.table.Alive(run.Supervisor) }) {
			var snapshot *job.Snapshot
			if snapshot, err = w.table.Scan(runsInterest(recorded)); err == nil {
				runs = w.runsIn(recorded, snapshot, false)
			}
		}
	}
	// A guard is at work already.
	runs = slices.DeleteFunc(slices.Clone(runs), func(f *found) bool { return !users.Covers(f.UID) || f.run.guard != nil })
	w.act(t, w.triage(w.idle(runs), 0, w.DryRun))
	w.watcher.Passed(t.label, len(runs), err)
}

func (w *watch) passLane(ctx context.Context, t *track, snapshot *job.Snapshot, runs func() []*found) {
	l := t.lane
	var named []*found
	if l.table != nil && l.table.ByName() {
		named = runs()
	}
	asked := len(l.subjects(snapshot))+len(named) > 0
	jobs := w.judgeLane(l, snapshot, named, asking{ctx: ctx, attribution: w.context(l.users, w.Policy)})
	if l.table != nil && !t.announced {
		t.announced = true
		w.watcher.Following(t.label, cmp.Or(l.table.Match, "name"), len(jobs))
	}
	sorted := w.triage(w.idle(jobs), 0, w.DryRun)
	if l.table != nil && len(sorted.due) > 0 && !w.DryRun { // a scheduler has only just answered
		var failed []error
		sorted.due, failed = w.confirmed(sorted.due)
		sorted.failures = append(sorted.failures, failed...)
	}
	w.act(t, sorted)
	if !asked && l.table != nil {
		sorted.failures = append(sorted.failures, l.table.Check(ctx))
	}
	var err error
	if len(sorted.failures) > 0 {
		err = sorted.failures[0]
	}
	w.chores(t, jobs, t.backOff > 0 && err == nil)
	if ctx.Err() == nil {
		w.watcher.Passed(t.label, len(jobs), err)
	}
	switch {
	case l.scheduler != nil && asked:
		// Jitter keeps a cluster's nodes from asking in step.
		t.next = time.Now().Add(w.SchedulerInterval + rand.N(w.SchedulerInterval/4+1))
	case err != nil:
		t.backOff = min(t.backOff+t.backOff/2+w.Interval/2, maxBackOff)
		t.next = time.Now().Add(t.backOff)
	default:
		t.backOff = 0
	}
}

// chores finishes the stops that were left unfinished.
func (w *watch) chores(t *track, live []*found, recovered bool) {
	if w.DryRun || !recovered && time.Now().Before(t.nextChores) {
		return
	}
	t.nextChores = time.Now().Add(min(choresEvery, 5*w.Interval))
	w.work.Go(func() {
		for _, r := range w.settleOwed(t.lane, live, cancelling{override: w.Override}) {
			if len(r.Errors) > 0 && r.Jobs[0].Teardown == nil {
				w.warn(errors.New(r.Errors[0]))
			} else {
				w.watcher.Stopped(r)
			}
		}
	})
}

func (f *found) key() string { return f.ID + " " + f.subject.Scope }

// idle leaves out the jobs that are being stopped.
func (w *watch) idle(jobs []*found) []*found {
	return slices.DeleteFunc(slices.Clone(jobs), func(f *found) bool {
		_, busy := w.stopping.Load(f.key())
		return busy
	})
}

// act starts the stops that are due, and does not wait for them.
func (w *watch) act(t *track, sorted triage) {
	var paused error
	if w.MaxStops > 0 && len(sorted.due) > w.MaxStops {
		paused, sorted.due = tooMany(len(sorted.due), w.MaxStops), nil
	}
	if paused != nil || len(sorted.failures) == 0 { // a failure does not end a pause
		w.watcher.Paused(t.label, paused)
	}
	told := map[string]bool{}
	for _, f := range sorted.left {
		if told[f.key()] = true; !t.told[f.key()] {
			w.watcher.Left(f.Job, f.Why)
		}
	}
	due := slices.DeleteFunc(sorted.due, func(f *found) bool {
		key := "planned " + f.key()
		told[key] = w.DryRun
		return t.told[key]
	})
	if t.told = told; len(due) == 0 {
		return
	}
	for _, f := range due {
		if w.stopping.Store(f.key(), true); !w.DryRun {
			w.watcher.Stopping(f.Job)
		}
	}
	w.work.Go(func() {
		c := cancelling{override: w.Override, dryRun: w.DryRun, swept: true, each: w.watcher.Stopped}
		w.stopFound(due, c)
		// A pass that began during the stop has a snapshot with these jobs still in it.
		time.AfterFunc(w.Interval, func() {
			for _, f := range due {
				w.stopping.Delete(f.key())
			}
		})
	})
}
