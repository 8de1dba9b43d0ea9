package engine

import (
	"cmp"
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

// choresEvery is the longest that a watch goes without looking for work that no process shows.
const choresEvery = 10 * time.Second

// notYet is the end of a stop that is under way.
const notYet uint64 = math.MaxUint64

// track is one owner's part of a watch. Each has passes of its own, so that a
// scheduler that hangs does not delay a database.
type track struct {
	*watch
	owner  plan.Owner
	traits job.Traits
	// follower is nil unless the owner keeps track of its jobs.
	follower plan.Follower
	// leftovers are the processes of the ended jobs in the latest pass.
	leftovers atomic.Pointer[[]job.ID]
	// busy is held during a pass, and guards the rest.
	busy chan struct{}

	next, nextChores time.Time
	backOff          time.Duration
	announced        bool
	// told holds the jobs that have been logged as left alone, or as what a dry run would stop.
	told map[string]bool
}

func newTrack(w *watch, owner plan.Owner) *track {
	t := &track{watch: w, owner: owner, traits: owner.Traits(), busy: make(chan struct{}, 1)}
	if followed, follows := owner.(plan.Followed); follows {
		t.follower = followed.Follower(w.Interval, w.DryRun)
	}
	return t
}

func keyOf(step plan.Step) string { return step.ID + " " + step.Subject.Scope + step.Subject.Share }

// pass asks the owner about its jobs, and starts the stops that are due.
func (t *track) pass(ctx context.Context, s plan.Survey) {
	s.Chores = !time.Now().Before(t.nextChores)
	found := t.owner.Find(ctx, s)
	if t.traits.Configured && !t.announced {
		t.announced = true
		t.watcher.Following(t.traits.Label, t.traits.Match, len(found))
	}
	if t.follower != nil {
		t.follower.Found(s.Snapshot, found)
	}
	idle := slices.DeleteFunc(slices.Clone(found), t.stoppingIn(s.Snapshot))
	triage := t.owner.Leftovers(ctx, idle, plan.Sweep{Order: t.order, Standing: true})
	if !t.DryRun {
		var failures []error
		triage.Due, failures = plan.Confirm(ctx, triage.Due)
		triage.Failures = append(triage.Failures, failures...)
	}
	t.act(context.WithoutCancel(ctx), triage)
	err := cmp.Or(triage.Failures...)
	if checker, checks := t.owner.(job.Checker); checks && len(found) == 0 {
		err = checker.Check(ctx, false)
	}
	err = cmp.Or(err, t.follow(ctx, s.Snapshot, found, triage))
	if recovered := t.backOff > 0 && err == nil; s.Chores || recovered || t.nextChores.IsZero() {
		t.chores(context.WithoutCancel(ctx), s.Snapshot, found)
	}
	if ctx.Err() == nil {
		t.watcher.Passed(t.traits.Label, len(found), cmp.Or(err, s.Snapshot.Failure()))
	}
	t.schedule(len(found) > 0, err)
}

// stoppingIn returns a test of whether a job's stop was still under way when a scan began.
func (t *track) stoppingIn(snapshot *job.Snapshot) func(plan.Step) bool {
	return func(step plan.Step) bool {
		ends, busy := t.stopping.Load(keyOf(step))
		tick, _ := ends.(uint64)
		return busy && snapshot.Began <= tick
	}
}

// follow notes what a pass has found, for those that ask later.
func (t *track) follow(ctx context.Context, snapshot *job.Snapshot, found []plan.Step, triage plan.Triage) error {
	var leftovers []job.ID
	for _, step := range found {
		if step.Verdict == job.Ended || step.Answer.Finished {
			leftovers = append(leftovers, step.IDs()...)
		}
	}
	t.leftovers.Store(&leftovers)
	if t.follower == nil {
		return nil
	}
	deferred := slices.Concat(triage.Settling, triage.Doubted)
	owed := func(step plan.Step) bool {
		isIt := func(due plan.Step) bool { return due.ID == step.ID }
		return slices.Contains(deferred, step.ID) || slices.ContainsFunc(triage.Due, isIt)
	}
	losses, err := t.follower.Passed(ctx, plan.Pass{
		Snapshot: snapshot, Found: found, Stopping: t.stoppingIn(snapshot), Owed: owed,
		HooksDue: func() { t.nextChores = time.Time{} },
	})
	for _, loss := range losses {
		loss.Job = t.labelled(loss.Job)
		t.watcher.Lost(loss)
	}
	return err
}

// finished passes on the receipt of one job.
func (t *track) finished(ctx context.Context, step plan.Step, r job.Receipt) {
	if t.follower != nil {
		t.follower.Stopped(ctx, step, r)
	}
	t.watcher.Stopped(t.labelled(step.Job), r)
}

func (t *track) schedule(asked bool, err error) {
	switch {
	case t.traits.Scheduler && asked:
		// Jitter keeps a cluster's nodes from asking in step.
		t.next = time.Now().Add(t.SchedulerInterval + rand.N(t.SchedulerInterval/4+1))
	case err != nil:
		t.backOff = min(t.backOff+t.backOff/2+t.Interval/2, maxBackOff)
		t.next = time.Now().Add(t.backOff)
	default:
		t.backOff = 0
	}
}

// chores finishes the stops that were left unfinished.
func (t *track) chores(ctx context.Context, snapshot *job.Snapshot, found []plan.Step) {
	t.nextChores = time.Now().Add(min(choresEvery, 5*t.Interval))
	if t.DryRun {
		return
	}
	x := plan.Executor{Stopper: t.stopper, Finished: func(step plan.Step, r job.Receipt) {
		switch {
		case len(r.Errors) > 0 && r.Jobs[0].Teardown == nil && len(r.Stopped) == 0:
			t.Host.Warn(errors.New(r.Errors[0]))
		case step.Target.Rule == nil: // Only its hooks were left.
			t.watcher.Stopped(t.labelled(step.Job), r)
		default:
			t.finished(ctx, step, r)
		}
	}}
	t.work.Go(func() { x.Execute(ctx, plan.Plan{Steps: unfinished(ctx, t.owner, snapshot, found, t.order)}) })
}

// act starts the stops that are due, and does not wait for them.
func (t *track) act(ctx context.Context, triage plan.Triage) {
	var paused error
	triage.Due, paused = withinLimit(triage.Due, t.MaxStops, t.Host.UID)
	if paused != nil || len(triage.Failures) == 0 { // A failure does not end a pause.
		t.watcher.Paused(t.traits.Label, paused)
	}
	before := t.told
	t.told = map[string]bool{}
	isNews := func(key string) bool {
		t.told[key] = true
		return !before[key]
	}
	for _, step := range triage.Left {
		if isNews("left " + keyOf(step)) {
			t.watcher.Left(step.Job, step.Why)
		}
	}
	if !t.DryRun {
		t.stop(ctx, triage.Due)
		return
	}
	for _, step := range triage.Due {
		if isNews("planned " + keyOf(step)) {
			preview := plan.Plan{Steps: []plan.Step{step}}.Look(ctx, t.stopper).Preview()
			t.watcher.Stopped(t.labelled(step.Job), preview)
		}
	}
}

func (t *track) stop(ctx context.Context, due []plan.Step) {
	if len(due) == 0 {
		return
	}
	for i, step := range due {
		due[i].EndedAt = cmp.Or(step.EndedAt, time.Now())
		t.stopping.Store(keyOf(step), notYet)
		if t.follower != nil {
			due[i] = t.follower.Stopping(due[i])
		}
		t.watcher.Stopping(step.Job)
	}
	x := plan.Executor{Stopper: t.stopper, Finished: func(step plan.Step, r job.Receipt) {
		t.finished(ctx, step, r)
		// A pass that began during the stop has a snapshot with this job still in it.
		// A stop that has failed is not tried again for one interval.
		ends := notYet
		if r.Outcome == job.Gone {
			ends = t.Host.Processes.Now()
		}
		t.stopping.Store(keyOf(step), ends)
		time.AfterFunc(t.Interval, func() { t.stopping.CompareAndDelete(keyOf(step), ends) })
	}}
	t.work.Go(func() { x.Execute(ctx, plan.Plan{Steps: due}) })
}
