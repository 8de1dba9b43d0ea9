package engine

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

const (
	// maxBackOff is the longest pause before an owner that has failed is asked again.
	maxBackOff = 15 * time.Second
	pruneEvery = time.Hour
)

// WatchRequest is a sweep that never ends.
type WatchRequest struct {
	job.SweepRequest
	// Interval is for the process table and for the owners that are no scheduler.
	Interval, SchedulerInterval time.Duration
	// Idle, unless zero, is for how long a job may hold a GPU and do nothing. With StopIdle it is then stopped.
	Idle     time.Duration
	StopIdle bool
}

// Watcher hears what a watch does. Its methods are called from many goroutines.
type Watcher interface {
	// Ready is called once, when the owners' settings have been checked.
	Ready()
	// Following is called once for each configured owner, with how many jobs it first matched.
	Following(owner, match string, jobs int)
	// Passed is called for each pass over an owner's jobs.
	Passed(owner string, jobs int, err error)
	// Paused says whether --max-stops holds an owner's stops back.
	Paused(owner string, why error)
	// Left is called once for each ended job that is not being stopped, and why.
	Left(j job.Job, why string)
	// Idle is called when a job has become idle for too long.
	Idle(j job.Job)
	Stopping(j job.Job)
	Stopped(j job.Job, r job.Receipt)
	// Lost is called when a wanted job's processes have ended, and again when that is confirmed.
	Lost(job.Loss)
	// Measuring is called once, with the means to measure the GPUs.
	Measuring(tally func(context.Context) ([]job.Tally, error))
}

type watch struct {
	*Engine
	WatchRequest
	order   plan.Order
	watcher Watcher
	tracks  []*track
	wake    chan struct{}
	work    sync.WaitGroup
	// stopping holds the keys of the jobs that are being stopped or just have been, with the tick at which that ended.
	stopping sync.Map
}

// Watch sweeps until ctx ends, and then waits for the stops in progress.
func (e *Engine) Watch(ctx context.Context, request WatchRequest, watcher Watcher) error {
	order, err := e.sweepOrder(request.SweepRequest, false)
	if err != nil {
		return err
	}
	if _, err := e.Check(ctx, !request.DryRun); err != nil { // One that is down is reported by its first pass.
		return err
	}
	order.Watching = true
	w := &watch{Engine: e, WatchRequest: request, order: order, watcher: watcher, wake: make(chan struct{}, 1)}
	defer w.work.Wait()
	for _, owner := range e.swept() {
		w.tracks = append(w.tracks, newTrack(w, owner))
		if notifier, ok := owner.(job.Notifier); ok && owner.Traits().Notifies {
			go w.listen(ctx, notifier)
		}
	}
	watcher.Measuring(w.tally)
	watcher.Ready()
	if request.Idle > 0 {
		w.work.Go(func() { w.watchIdle(ctx) })
	}
	tick, prune := time.NewTicker(request.Interval), time.NewTicker(pruneEvery)
	defer tick.Stop()
	defer prune.Stop()
	for notified := false; ; {
		w.look(ctx, notified)
		select {
		case <-ctx.Done():
			return nil
		case <-prune.C:
			go e.Prune()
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

func (w *watch) listen(ctx context.Context, notifier job.Notifier) {
	for pause := time.Duration(0); ctx.Err() == nil; time.Sleep(pause) {
		began := time.Now()
		if err := notifier.Listen(ctx, w.nudge); ctx.Err() == nil {
			w.Host.Warn(errors.Join(errors.New("--notify is not listening, so only polling works"), err))
		}
		pause = min(2*pause+w.Interval/2, maxBackOff)
		if time.Since(began) > maxBackOff {
			pause = 0
		}
	}
}

// look scans once, and starts a pass on every track that is free and due.
func (w *watch) look(ctx context.Context, notified bool) {
	s, err := w.rescan(context.WithoutCancel(ctx))
	for _, t := range w.tracks {
		if err != nil {
			w.watcher.Passed(t.traits.Label, 0, err)
			continue
		}
		if witness, remembers := t.owner.(plan.Witness); remembers {
			witness.Saw(s)
		}
		called := notified && t.traits.Notifies
		select {
		case t.busy <- struct{}{}:
		default:
			if called { // The pass in progress may have asked before the change.
				time.AfterFunc(10*time.Millisecond, w.nudge)
			}
			continue
		}
		if !called && time.Now().Before(t.next) {
			<-t.busy
			continue
		}
		w.work.Go(func() {
			defer func() { <-t.busy }()
			t.pass(ctx, s)
		})
	}
}

func (w *watch) rescan(ctx context.Context) (plan.Survey, error) {
	var want job.Interest
	for _, owner := range w.owners {
		if !owner.Traits().Unjudged {
			want = want.Union(owner.Interest(true))
		}
	}
	snapshot, err := w.Host.Processes.Rescan(ctx, want)
	if err != nil {
		return plan.Survey{}, err
	}
	caller, err := w.Host.Caller(snapshot.Processes)
	return plan.Survey{Snapshot: snapshot, Caller: caller, Standing: true}, err
}
