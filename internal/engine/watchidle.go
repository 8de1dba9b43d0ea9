package engine

import (
	"context"
	"errors"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

// idleTrack is the name under which a watch reports its look for idle jobs.
const idleTrack = "idle jobs"

// watchIdle warns of the jobs that hold a GPU and do nothing, and stops them if it is told to.
// A GPU's work is known only at the moments of asking, so it asks many times within the limit.
func (w *watch) watchIdle(ctx context.Context) {
	const looks, longestPause = 10, time.Minute
	pause := max(min(w.Idle/looks, longestPause), w.Interval)
	for told := map[string]bool{}; ; {
		told = w.passIdle(context.WithoutCancel(ctx), told)
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// passIdle returns the jobs that are idle. Those that were so before have been told of already.
func (w *watch) passIdle(ctx context.Context, before map[string]bool) map[string]bool {
	v, err := w.surveyAndObserve(ctx, surveying{owners: w.supervisors(), choosing: true, idleness: true})
	if err != nil {
		w.Host.Warn(err)
		return before
	}
	w.Host.Warn(errors.Join(v.driverErrors...))
	order := w.order
	order.Automatic = false // No owner has ended these jobs.
	idle := map[string]bool{}
	var p plan.Plan
	for _, step := range v.steps {
		if !order.Users.Covers(step.UID) || !step.Proven() || step.Leftover() {
			continue
		}
		step.Why = step.IdleNote()
		if key := step.Activity.Now.Members; takeNarrowed(&p, step.Under(order), job.Narrowing{Idle: w.Idle}) {
			idle[key] = true
			if !before[key] {
				w.watcher.Idle(step.Job)
			}
		}
	}
	if w.StopIdle {
		w.stopIdle(ctx, p.Steps, before)
	}
	return idle
}

func (w *watch) stopIdle(ctx context.Context, steps []plan.Step, told map[string]bool) {
	steps, paused := withinLimit(steps, w.MaxStops, w.Host.UID)
	w.watcher.Paused(idleTrack, paused)
	for _, step := range steps {
		step.EndedAt = time.Now().Add(-job.OrZero(step.Activity.Idle))
		p := plan.Plan{Steps: []plan.Step{step}}
		key := idleTrack + step.Activity.Now.Members
		if w.DryRun && !told[step.Activity.Now.Members] {
			w.watcher.Stopped(step.Job, p.Look(ctx, w.stopper).Preview())
		}
		if _, busy := w.stopping.LoadOrStore(key, notYet); w.DryRun || busy {
			continue
		}
		w.watcher.Stopping(step.Job)
		w.work.Go(func() {
			defer w.stopping.Delete(key)
			w.watcher.Stopped(step.Job, w.Execute(ctx, p, job.Steering{}))
		})
	}
}
