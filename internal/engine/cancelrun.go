package engine

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/launch"
	"github.com/quench-run/quench/internal/records"
)

const (
	// keeperWait is how long a supervisor, a guard or another cancel gets to
	// conclude a run before this command does.
	keeperWait = time.Second
	// slack covers the steps of a stop that its plan does not time.
	slack = 30 * time.Second
)

// cancelling is how runs are to be cancelled.
type cancelling struct {
	override job.Override
	steering job.Steering
	dryRun   bool
	// reason is "cancelled" if it is empty.
	reason job.Reason
	// only, unless nil, holds the ids of the jobs that the user has agreed to.
	only []string
	// inFleet and ranksOnly are as in Request.
	inFleet, ranksOnly bool
	// swept means that the jobs are stopped on their authorities' word.
	swept bool
	// rowOptional means that a name need not be a row's.
	rowOptional bool
	// each, if set, gets each job's receipt as soon as it is complete.
	each func(job.Receipt)
	// barrier, if set, is closed when every other node has been reached.
	barrier <-chan struct{}
	// wedged means that the supervisor has been asked, and did not answer.
	wedged bool
}

func (c cancelling) agreed(id string) bool { return c.only == nil || slices.Contains(c.only, id) }

func (c cancelling) finished(r job.Receipt) {
	if c.each != nil {
		c.each(r)
	}
}

// reached returns when the other nodes have been, as a scheduler's cancel may
// close them.
func (c cancelling) reached() {
	if c.barrier != nil {
		<-c.barrier
	}
}

func (c cancelling) ending() job.Ending {
	switch c.reason {
	case "":
		return job.Ending{Reason: job.ReasonCancelled, ExitCode: job.ExitCancelled, At: time.Now()}
	case job.ReasonSupervisorLost:
		return job.Ending{Reason: c.reason, ExitCode: job.ExitFailed, At: time.Now()}
	default:
		return job.Ending{Reason: c.reason, ExitCode: job.ExitCancelled, At: time.Now()}
	}
}

func (e *Engine) address(uid int, nameHash uint32) control.Address {
	return control.Address{UID: uid, PIDNamespace: e.place.PIDNamespace, NameHash: nameHash}
}

// ask has a run's supervisor cancel it. If the supervisor dies meanwhile, the
// guard answers in its place.
func (e *Engine) ask(a control.Address, request control.Request, c cancelling) (receipt job.Receipt, err error) {
	// A teardown that cancels its own run would wait for itself.
	if hookOf := job.RunID(os.Getenv(job.HookVar)); c.dryRun || c.ranksOnly || hookOf != "" && job.NameHash(hookOf.Name()) == a.NameHash {
		return receipt, control.ErrNobody
	}
	request.Cancel, request.Override = c.ending().Reason, c.override
	for range 3 {
		if receipt, err = e.askOnce(a, &request, c.steering); !errors.Is(err, control.ErrHungUp) {
			break
		}
	}
	return receipt, err
}

func (e *Engine) askOnce(a control.Address, request *control.Request, steering job.Steering) (job.Receipt, error) {
	call, err := control.Send(a, *request)
	if err != nil {
		return job.Receipt{}, err
	}
	defer call.Close()
	// Ctrl-Z has stopped the supervisor along with its job.
	if id, _ := e.table.Identify(call.Supervisor); e.table.Suspended(id) {
		if p := e.table.Read(id.PID); p != nil && p.Tag.Keeper() {
			_ = e.kernel.Send(p.ID, job.Cont) // if this fails, so will the call
		}
	}
	run, err := call.Run()
	if err != nil {
		return job.Receipt{}, err
	}
	request.Tag = run.ID.Tag() // a retry must not reach a newer run of the name
	plan := run.Policy.With(request.Override)
	limit := max(plan.Grace, run.Policy.Grace) + 2*max(plan.Timeout, run.Policy.Timeout) + slack
	if run.Teardown != nil {
		limit += run.Teardown.Timeout
	}
	if run.BeforeStop != nil {
		limit += run.BeforeStop.Timeout
	}
	return call.Receipt(time.Now().Add(limit), steering)
}

// cancelKeeper cancels the run that a supervisor or guard keeps.
func (e *Engine) cancelKeeper(keeper *job.Process, c cancelling) job.Receipt {
	tag := keeper.Tag.Run()
	receipt, err := e.ask(e.address(keeper.UID, tag.NameHash()), control.Request{Tag: tag}, c)
	if err == nil {
		return receipt
	}
	c.wedged = errors.Is(err, control.ErrSilent)
	runs, _, err := e.findRuns(records.Query{})
	runs = slices.DeleteFunc(runs, func(v *sighted) bool { return v.tag != tag })
	receipt = merged(e.takeOver(runs, c), c.dryRun)
	if err != nil {
		receipt.Lower(job.Unverified, err.Error())
	}
	return receipt
}

// cancelRuns cancels runs at the same time, each through its keeper if it can.
func (e *Engine) cancelRuns(runs []*sighted, c cancelling) []job.Receipt {
	var kept, orphaned []*sighted
	for _, v := range runs {
		if len(v.keepers()) > 0 && !c.dryRun {
			kept = append(kept, v)
		} else {
			orphaned = append(orphaned, v)
		}
	}
	receipts := make([]job.Receipt, len(kept))
	var all sync.WaitGroup
	for i, v := range kept {
		all.Go(func() {
			keeper := *v.keepers()[0]
			keeper.Tag = v.tag // it has none where the hard limit forbids it
			receipts[i] = e.cancelKeeper(&keeper, c)
		})
	}
	rest := e.takeOver(orphaned, c)
	all.Wait()
	return append(receipts, rest...)
}

// takeOver stops runs from this process, for want of a keeper that will.
func (e *Engine) takeOver(runs []*sighted, c cancelling) []job.Receipt {
	var targets []target
	for _, v := range runs {
		plan := e.Policy
		if v.recorded {
			plan = v.run.Policy
		}
		t := e.runTarget(v.id(), v.run, v.tag, plan.With(c.override))
		if !c.dryRun && !c.ranksOnly && job.RunID(os.Getenv(job.HookVar)).Tag() != v.tag {
			t.after = e.beginTakeOver(v, &t, c)
		}
		targets = append(targets, t)
	}
	return e.stopAll(targets, c.steering, c.dryRun)
}

// beginTakeOver records the intent, and returns what must follow the stop.
func (e *Engine) beginTakeOver(v *sighted, t *target, c cancelling) func(*job.Receipt) {
	lock := e.address(v.run.UID, v.tag.NameHash())
	release, leading := control.Lock(lock)
	if !leading {
		t.plan.Signal = 0
	}
	for _, keeper := range v.keepers() {
		_ = e.kernel.Send(keeper.ID, job.Cancelled, job.Cont) // one that is gone needs no telling
	}
	ours := v.recorded && !v.run.Closed && (!judge.Elsewhere(v.run, e.place) || len(v.keepers()) > 0)
	var intent sync.WaitGroup
	if ours && v.run.Ending == nil {
		v.run.Ending = new(c.ending())
		if run := v.run; leading {
			intent.Go(func() { e.warn(v.store.Save(run)) })
		}
	}
	here, everywhere := make(chan job.Receipt), make(chan job.Receipt)
	clears := ours && leading && v.run.UID == e.uid
	if run, plan := v.run, t.plan; clears {
		go func() { everywhere <- e.stopRun(run, plan, c.steering, func() job.Receipt { return <-here }) }()
	}
	return func(r *job.Receipt) {
		defer release()
		if clears {
			here <- *r
			*r = <-everywhere
		} else if ours && leading && v.run.Nodes != nil {
			r.Lower(job.Unverified, "the other nodes of "+v.id()+" were not cleared, since only its owner logs in to them; add --hostfile")
		}
		intent.Wait()
		for deadline := time.Now().Add(keeperWait); !leading && time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
			var free func()
			free, leading = control.Lock(lock)
			free()
		}
		if r.Outcome != job.Survivors {
			e.outwaitKeepers(v, c, r)
		}
		if ours {
			e.concludeOrphan(v, r, c.steering)
		} else {
			e.noteUnconcluded(v, r, c.inFleet)
		}
	}
}

// outwaitKeepers lets a keeper that has woken up conclude its run. A wedged
// supervisor is killed: it holds the run's name, and its guard can do the rest.
func (e *Engine) outwaitKeepers(v *sighted, c cancelling, r *job.Receipt) {
	if v.supervisor != nil && !e.await(v.supervisor.ID, keeperWait) {
		if !c.wedged || e.protected(v.supervisor) != "" || e.kernel.Send(v.supervisor.ID, job.Kill) != nil {
			return
		}
		r.Notes = append(r.Notes, fmt.Sprintf("the supervisor of %s (pid %d) did not answer, and was killed", v.id(), v.supervisor.PID))
	}
	if v.guard == nil || e.await(v.guard.ID, keeperWait) {
		return
	}
	// Waiting on the guard's socket is waiting for its teardown.
	if receipt, err := e.ask(e.address(v.run.UID, v.tag.NameHash()), control.Request{Tag: v.tag}, c); err == nil && !v.recorded {
		r.Jobs, r.Errors = receipt.Jobs, append(r.Errors, receipt.Errors...)
	} else if errors.Is(err, control.ErrSilent) {
		_ = e.kernel.Send(v.guard.ID, job.Kill) // the teardown is claimed next, whatever came of this
	}
}

// concludeOrphan runs the teardown of a run whose keepers have not.
func (e *Engine) concludeOrphan(v *sighted, r *job.Receipt, steering job.Steering) {
	run := e.conclude(v.store, launch.Conclusion{Run: v.run, Receipt: *r, Output: os.Stderr, Steering: steering}, false)
	*r = *run.Receipt
	if !run.Closed && run.UID == e.uid && v.store == e.store && !slices.ContainsFunc(v.keepers(), func(p *job.Process) bool { return e.table.Alive(p.ID) }) {
		e.warn(launch.LeaveGuard(e.runner, run))
	}
}

// noteUnconcluded finishes the receipt of a run that is over, or is not this
// machine's to conclude.
func (e *Engine) noteUnconcluded(v *sighted, r *job.Receipt, inFleet bool) {
	switch run := v.run; {
	case !v.recorded:
	case run.Closed:
		r.Jobs[0].Teardown = run.Teardown
		if len(r.Stopped) == 0 && (!inFleet || run.Host == e.place.Host) {
			r.Notes = append(r.Notes, fmt.Sprintf("%s had already ended (%s, exit %d)", run.ID.Name(), run.Ending.Reason, run.Ending.ExitCode))
		}
		// A GPU or a hidden process has just been verified again. A container never can be.
		hidden := slices.DeleteFunc(slices.Clone(run.Receipt.Spared), func(s job.Spared) bool { return s.Reason != attribute.HiddenLeader })
		hiddenGone := len(hidden) > 0 && run.Place == e.place && !slices.ContainsFunc(hidden, func(s job.Spared) bool { return e.table.Hidden(s.PID) })
		if (run.GPU != nil || hiddenGone) && r.Unreleased == nil {
			run.GPU, run.Receipt.Outcome, run.Receipt.GPUFreed, run.Receipt.Notes = nil, r.Outcome, r.GPUFreed, r.Notes
			e.warn(v.store.Save(run))
		} else if run.GPU == nil && !inFleet && run.Place == e.place && run.Receipt.Outcome == job.Unverified {
			for _, note := range slices.Concat(run.Receipt.Notes, run.Receipt.Errors) {
				r.Lower(job.Unverified, note)
			}
		}
	case run.Host == e.place.Host:
		r.Lower(job.Unverified, run.ID.Name()+" began in another PID namespace, such as a container's; cancel it there")
	case inFleet: // whoever asked knows whether that host is among the nodes
		r.Jobs[0].BeganOn = run.Host
	default:
		r.Fail(runsOn(run.ID, run.Host))
		r.Outcome = r.Outcome.Worse(job.Unverified)
	}
	r.Jobs[0].Outcome = r.Outcome
}

func runsOn(id job.RunID, host string) error {
	return fmt.Errorf("%s runs on %s; cancel it there: ssh %[2]s quench cancel %[1]s", id.Name(), host)
}
