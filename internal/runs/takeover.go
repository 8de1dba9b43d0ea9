package runs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/launch"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/records"
	"github.com/quench-run/quench/internal/stop"
)

// keeperWait is how long a supervisor, a guard or another cancel gets to
// conclude a run before this command does.
const keeperWait = time.Second

// takeover is the stop of a run by a quench that is not its keeper, for want of a keeper that will.
type takeover struct {
	*Owner
	step     plan.Step
	target   stop.Target
	run      job.Run
	steering job.Steering
	// wedged means that the supervisor has been asked, and did not answer.
	wedged bool
	// leading means that this quench is the one to record the stop.
	leading bool
	lock    control.Address
	release func()
	// ours means that the run is open, and this machine's to conclude.
	ours   bool
	intent sync.WaitGroup
	// ranks is set if this quench clears the run's other nodes.
	ranks *ranks
}

// takeOver records the intent to stop a run, and returns the rest.
func (o *Owner) takeOver(ctx context.Context, step plan.Step, wedged bool, steering job.Steering) plan.Task {
	t := &takeover{Owner: o, step: step, target: step.Target, run: *step.Target.Run, steering: steering, wedged: wedged}
	tag := tagOf(t.target)
	// A rank may be reached both by its run's keeper and by a cancel on all nodes. Only one of them asks it to end.
	stopAsking, asking := o.host.Locks.TryLock(o.host.Address(t.run.UID, job.NameHash(string(tag.ID()))))
	if !asking {
		t.target.Policy.Signal = 0
	}
	// The run's keeper, which has asked for this or is waiting for this hook, does the rest.
	if step.Order.RanksOnly || job.RunID(o.host.Getenv(job.HookVar)).Tag() == tag {
		return plan.Task{Step: step, Target: &t.target, Finish: func(f judge.Facts) job.Receipt {
			stopAsking()
			return judge.Receipt(step.ID, f.With(o.ladderGaps(ctx, t.target, f)...))
		}}
	}
	t.target.Unfinished = job.Union(t.target.Unfinished, o.abandonedInside(t.run))
	t.lock = o.host.Address(t.run.UID, tag.NameHash())
	t.release, t.leading = o.host.Locks.TryLock(t.lock)
	if t.target.Enclosed == nil {
		o.Stopper().TellKeepers(t.run)
	}
	t.ours = step.Run != nil && !t.run.Closed && o.store(t.run) != nil && !judge.Elsewhere(t.run, o.host.Place)
	if t.ours && t.run.Ending == nil {
		t.run.Ending = new(ending(step.Order))
		t.recordIntent()
	}
	asksAgain := t.run.Closed && t.run.Ranks != nil && t.run.Nodes != nil
	// Each quench asks for itself, since the one that leads may be root, or may die.
	if t.run.UID == o.host.UID && (t.ours || asksAgain) {
		t.ranks = o.clearNodes(t.run, t.target.Policy, steering)
	}
	return plan.Task{Step: step, Target: &t.target, Finish: func(f judge.Facts) job.Receipt {
		defer stopAsking()
		return t.finish(ctx, f)
	}}
}

// abandonedInside returns the open runs that began inside one, and have lost their
// supervisors. No process may be left that ties them to it.
func (o *Owner) abandonedInside(outer job.Run) (ids []job.RunID) {
	store := o.store(outer)
	if store == nil || outer.ID == "" {
		return nil
	}
	open, _ := store.List(records.Query{}) // Whatever has found the outer run has warned of a failure.
	for _, run := range open {
		if run.Within != outer.ID || run.UID != outer.UID || run.Place != o.host.Place {
			continue
		}
		if run.Supervisor.PID == 0 || o.host.IsDead(run.Supervisor) {
			ids = append(ids, run.ID)
		}
	}
	return ids
}

func (t *takeover) recordIntent() {
	if run := t.run; t.leading {
		t.intent.Go(func() { t.host.Warn(t.store(run).Save(run)) })
	}
}

func (t *takeover) finish(ctx context.Context, f judge.Facts) job.Receipt {
	defer t.release()
	f = f.With(t.ladderGaps(ctx, t.target, f)...)
	f.Host = t.host.Place.Host
	if t.ranks != nil {
		f = t.withRanks(ctx, f, t.run, t.ranks)
	}
	t.intent.Wait()
	t.awaitLeader()
	if t.leavesNodes() && !t.nodesVerified() {
		const text = "only its owner logs in to the other nodes of %s, and can verify them with: quench cancel %[1]s"
		f = f.With(job.Remark.Gap(fmt.Sprintf(text, t.step.ID)))
		f.RanksUnasked = true
	}
	if judge.Cleared(f) {
		f = t.outwaitKeepers(ctx, f)
	}
	if t.ours {
		return t.conclude(ctx, f)
	}
	return judge.Receipt(t.step.ID, t.withoutConcluding(ctx, f))
}

// leavesNodes reports whether an open run has other nodes, to which this quench may not log in.
func (t *takeover) leavesNodes() bool { return t.ours && t.ranks == nil && t.run.HasOtherNodes() }

// nodesVerified reports whether the run's owner has concluded it meanwhile, with no doubt about its nodes.
func (t *takeover) nodesVerified() bool {
	now, err := t.store(t.run).Load(t.run.ID)
	return err == nil && now.Closed && now.Ranks == nil
}

// awaitLeader gives the quench that leads the stop a moment to conclude it. If only that one
// may be able to clear the run's other nodes, it gets the time for that too.
func (t *takeover) awaitLeader() {
	limit := keeperWait
	if t.leavesNodes() && !t.wedged {
		limit += t.run.Policy.Grace + t.run.Policy.Timeout + slack
	}
	for deadline := time.Now().Add(limit); !t.leading && time.Now().Before(deadline); {
		release, free := t.host.Locks.TryLock(t.lock)
		release()
		if free {
			return
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// outwaitKeepers lets a keeper that has woken up conclude its run. A wedged
// supervisor is killed: it holds the run's name, and its guard can do the rest.
func (t *takeover) outwaitKeepers(ctx context.Context, f judge.Facts) judge.Facts {
	supervisor, guard := t.run.Supervisor, t.run.Guard
	if supervisor.PID != 0 && !t.host.Await(supervisor, keeperWait) {
		if !t.wedged || !t.Stopper().KillKeeper(supervisor, t.run) {
			return f
		}
		const text = "the supervisor of %s (pid %d) did not answer, and was killed"
		f = f.With(job.Remark.Gap(fmt.Sprintf(text, t.step.ID, supervisor.PID)))
	}
	if guard.PID == 0 || t.host.Await(guard, keeperWait) {
		return f
	}
	// Waiting on the guard's socket is waiting for its teardown.
	receipt, err := t.ask(ctx, t.run.UID, &control.Request{Tag: tagOf(t.target)}, t.step.Order, t.steering)
	if errors.Is(err, control.ErrSilent) {
		t.Stopper().KillKeeper(guard, t.run) // The teardown is claimed next, whatever came of this.
	}
	if err != nil || t.step.Run != nil || len(receipt.Jobs) == 0 {
		return f
	}
	f.Teardown = receipt.Jobs[0].Teardown
	for _, failure := range receipt.Errors {
		f = f.With(job.StepFailed.Gap(failure))
	}
	return f
}

// conclude runs the teardown of a run whose keepers have not.
func (t *takeover) conclude(ctx context.Context, f judge.Facts) job.Receipt {
	store := t.store(t.run)
	given := launch.Conclusion{Run: t.run, Facts: f, Output: os.Stderr, Steering: t.steering}
	run := t.Owner.conclude(ctx, store, given, false)
	keeperLives := slices.ContainsFunc([]job.ID{t.run.Supervisor, t.run.Guard}, func(id job.ID) bool {
		return id.PID != 0 && t.host.MayLive(id)
	})
	// A guard would go on to stop the part of the job that has called this quench.
	inside := job.OwnWorkSpared.In(f.Gaps)
	if !run.Closed && store == t.host.Store && !run.Deserted && !keeperLives && !inside {
		t.host.Warn(t.LeaveGuard(run))
	}
	return *run.Receipt
}
