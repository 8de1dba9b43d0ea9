package ledger

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

const (
	// intentWait is how long a stop waits for its intent to reach the disk.
	intentWait = 100 * time.Millisecond
	lockPoll   = 20 * time.Millisecond
	// lockSlack covers the steps of another quench's stop that come before and after its teardown.
	lockSlack = 5 * time.Second
)

// Entry is one stop that is under way.
type Entry struct {
	// Record is as it stood when the stop began.
	Record job.StopRecord
	// Leading means that this quench has the stop's lock. Asking means that it is the one to ask
	// the job to end, which it also is while the lock is held only for an earlier stop's teardown.
	Leading, Asking bool
	// Asked are the users whose processes another quench asks all the same.
	Asked []int

	ledger *Ledger
	shares []share
	// onlyRuns means that the job has been nothing but runs, whose own teardowns stand for its.
	onlyRuns bool
	// superseded is when an earlier stop of the job was verified, if this is a new one.
	superseded           uint64
	release, stopWaiting func()
	recorded             chan struct{}
}

// Begin records the intent to stop a job of which this has been found, without waiting on the disk.
// onlyRuns means that it has never been seen to have a process outside a run.
func (l *Ledger) Begin(blank job.StopRecord, found job.Membership, onlyRuns bool, hooks Hooks) *Entry {
	members := found.Members
	e := &Entry{ledger: l, shares: l.sharesOf(members), recorded: make(chan struct{}), stopWaiting: func() {}}
	if len(members) == 0 {
		e.shares = l.sharesOfOwed(blank)
	}
	e.Leading = e.lock(blank)
	if partner, has := e.partner(); has && !e.Leading {
		e.stopWaiting, _ = l.tryWaiting(blank, partner.uid) // If another has it, that shows as much.
	}
	r := l.Load(blank)
	e.Asking = e.Leading
	if r.Unstarted { // It has started after all.
		r = blank
	}
	// Processes from before a verified stop belong to that stop. A later one makes this a new stop.
	later := func(m job.Member) bool { return m.Start >= r.VerifiedAt && l.host.MayLive(m.ID) }
	if r.VerifiedAt != 0 && slices.ContainsFunc(members, later) {
		e.superseded = r.VerifiedAt
		e.Asking = e.Leading || r.Teardown == job.TeardownRunning
		blank.FirstVerifiedAt = cmp.Or(r.FirstVerifiedAt, r.VerifiedAt)
		blank.Handover = r.Handover
		blank.Suspects = r.Suspects
		blank.RunsInDoubt = r.RunsInDoubt
		r = blank
	}
	e.Record = r
	// A stop that is under way may have taken the rest already.
	e.onlyRuns = onlyRuns && !r.Owed
	if e.onlyRuns {
		r.Teardown = cmp.Or(r.Teardown, job.TeardownDone)
	}
	for _, keeper := range found.Keepers {
		r.Runs = job.Union(r.Runs, []job.RunID{keeper.Tag.Run().ID()})
	}
	r = hooks.due(r)
	r.Owed = true
	r.ForgetMembers()
	for _, m := range slices.Concat(members, l.Remembered(e.Record)) {
		r.Remember(m)
	}
	go func() {
		defer close(e.recorded)
		if e.Leading {
			l.Save(r)
		}
	}()
	return e
}

// Resume takes up an unfinished stop. It returns nil if another quench is at it, or has finished it.
func (l *Ledger) Resume(owed job.StopRecord) *Entry {
	shares := l.sharesOfOwed(owed)
	e := &Entry{
		Leading: true, Asking: true, ledger: l, shares: shares, recorded: make(chan struct{}), stopWaiting: func() {},
	}
	if !e.lock(owed) {
		return nil
	}
	e.Record = l.Load(job.StopRecord{Authority: owed.Authority, Job: owed.Job})
	if !e.Record.Owed {
		e.release()
		return nil
	}
	close(e.recorded)
	return e
}

// TakesOver reports whether the quench that began this stop has left it unfinished.
func (e *Entry) TakesOver() bool { return e.Leading && Unfinished(e.Record) }

// AwaitIntents gives the records of these stops a moment to be written.
func AwaitIntents(entries []*Entry) {
	limit := time.After(intentWait)
	for _, e := range entries {
		select {
		case <-e.recorded:
		case <-limit:
			return
		}
	}
}

// Finish records how the stop of the job with this id came out, and runs the
// hooks that are due. It returns the facts with what came of those.
func (e *Entry) Finish(ctx context.Context, id string, f judge.Facts, hooks Hooks) judge.Facts {
	<-e.recorded
	defer e.stopWaiting()
	if !e.Leading && !e.awaitLock(ctx, id, hooks) {
		if hooks.any() {
			return f.With(job.StepFailed.Gap("the hooks of " + id + " were left to the quench that leads its stop"))
		}
		return f
	}
	defer e.release()
	e.stopWaiting()
	l := e.ledger
	r := l.Load(blankOf(e.Record))
	if e.superseded != 0 && r.VerifiedAt == e.superseded { // The quench that led keeps another ledger.
		r = e.Record
	}
	if job.Requeued.In(f.Gaps) {
		l.Drop(r)
		return f.With(hooks.skipped(id)...)
	}
	var suspects []job.ID
	rest := f
	if hooks.AwaitsSuspects {
		suspects, rest = judge.Suspects(f)
	}
	before := r
	if e.Leading || r.Outcome == "" {
		r = l.concluded(r, rest)
	}
	// The quench that led the stop may not have known of these.
	r = l.withSuspects(r, suspects)
	r.Reported = before.Reported && r.Outcome == before.Outcome
	return e.runHooks(ctx, id, r, f, hooks)
}

// awaitLock waits until the quench that leads the stop has finished, or died.
// Without hooks there is nothing to take over from it.
func (e *Entry) awaitLock(ctx context.Context, id string, hooks Hooks) (won bool) {
	l := e.ledger
	deadline := time.Now().Add(l.host.TeardownLimit + lockSlack)
	ctx, over := hooks.Steering.Await(ctx, job.Progress{Job: id, Waiting: job.TheTeardown, Until: deadline})
	defer over()
	for ; ctx.Err() == nil; time.Sleep(lockPoll) {
		// A user can hold up root's hooks for a while, but cannot keep them from running.
		late := time.Now().After(deadline)
		if late {
			e.shares = nil
		}
		won = e.lock(e.Record)
		if won || !hooks.any() || late {
			break
		}
	}
	return won
}

// concluded returns a record with the result of a stop that has just ended.
func (l *Ledger) concluded(r job.StopRecord, f judge.Facts) job.StopRecord {
	r.Outcome = judge.Outcome(f)
	r.GPU = f.Unreleased()
	r.OnlySuspects = false
	r.Unstarted = false
	r.UnprovenSince = time.Time{}
	r.Handover = r.With(f.Handover)
	r.Runs = judge.Receipt("", f).OpenInside("")
	r.RunsInDoubt = judge.RunsInDoubt(f)
	if judge.Cleared(f) {
		r.VerifiedAt = cmp.Or(r.VerifiedAt, l.host.Processes.Now())
		r.ForgetMembers()
		r.Adopted = 0
		return r
	}
	r.FirstVerifiedAt = cmp.Or(r.FirstVerifiedAt, r.VerifiedAt)
	r.VerifiedAt = 0
	// A pooled worker, and what it had before its claim, stay members only if the stop has not let them go.
	r.Members = slices.DeleteFunc(slices.Clone(r.Members), func(id job.ID) bool {
		return slices.ContainsFunc(r.Workers, func(w job.Worker) bool { return w.ID == id || !w.Claimed.Covers(id) })
	})
	for _, m := range f.Members {
		if m.Liveness != job.Dead {
			r.Remember(m.Member)
		}
	}
	return r
}
