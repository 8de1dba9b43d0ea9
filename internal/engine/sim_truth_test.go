package engine_test

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
)

// verdictLife is the longest that may pass between an owner's last "ended" and
// a job's first signal. It covers a slow scan, a slow driver and failing reads.
const verdictLife = 3500 * time.Millisecond

// lookTakes is the longest that one scan takes.
const lookTakes = 130 * time.Millisecond

// truth is one job, or one attempt at it, as it really is.
type truth struct {
	// id is what a receipt calls it, and name what its teardown does.
	id, name string
	uid      int
	// outer is the job that it was started in, and goes with.
	outer *truth
	root  *sim.Process

	// condemned means that it may be signalled whatever its owner says: a user has named it, or its stop has begun.
	condemned bool
	// late means that it began after a cancel which may or may not reach it.
	late bool
	// ended means that its owner says so now, and endedUntil is when it last did.
	ended      bool
	endedUntil time.Time

	// saveTakes is how long its scheduler lets it shut down, and savesUntil is when that time ends.
	saveTakes  time.Duration
	savesUntil time.Time

	hasTeardown bool
	teardowns   int
}

// role is what a process really is.
type role struct {
	// job is nil for a stranger.
	job *truth
	// keeper means that it is the supervisor or guard of job, and no member.
	keeper bool
	// lost means that nothing ties the member to its job any more, through no act of quench's.
	lost bool
	// suspect means that quench can only suspect the member. It keeps a job from being gone, though it is left alone.
	suspect bool
	// protected means that the member is a part of quench's caller.
	protected bool
	asked     int
}

func (j *truth) doomed() bool {
	return j != nil && (j.condemned || j.ended || time.Since(j.endedUntil) < verdictLife || j.outer.doomed())
}

func (j *truth) isRun() bool { return strings.Contains(j.id, "@") }

func (j *truth) within(outer *truth) bool { return j != nil && (j == outer || j.outer.within(outer)) }

// fail records a broken promise.
func (w *world) fail(text string) {
	w.Log("VIOLATION: " + text)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.violations = append(w.violations, text)
}

// acted checks one signal, or one tag, against the truth.
func (w *world) acted(by, on *sim.Process, signal job.Signal) {
	if problem := w.judgeAct(by, on, signal); problem != "" {
		w.fail(fmt.Sprintf("%v sent %v to %v, %s", by, signal, on, problem))
	}
	// Without tags, a KILL loses the children that no look has shown.
	if signal == job.Kill && w.Faults.NoTags && !on.Unkillable {
		unseen := lookTakes
		if w.Faults.ScanFails != (sim.Window{}) || w.Faults.ReadsFail != (sim.Window{}) {
			unseen = forever
		}
		w.loseChildren(on, unseen)
	}
}

func (w *world) judgeAct(by, on *sim.Process, signal job.Signal) (problem string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	r := w.roles[on]
	switch {
	case w.dryRuns[by]:
		return "in a dry run"
	case signal == 0 || signal == job.Cont:
		return ""
	case r == nil || r.job == nil:
		return "a stranger"
	case r.protected && w.isCommand[by]:
		return "a part of its caller"
	case !r.job.doomed():
		return "whose job is wanted"
	case time.Now().Before(r.job.savesUntil) && w.ownersFail == sim.Window{} && !w.policy.Immediate():
		return "whose job is still shutting down"
	}
	r.job.condemned = true
	if signal == job.Term {
		r.asked++
	}
	if signal == job.Term && r.asked > 1 && !w.mayAskTwice && w.flaws == 0 {
		return "which has been asked already"
	}
	return ""
}

// extent is how much of a job has to have gone.
type extent int

const (
	itsProvenMembers extent = iota
	itsProcesses
	itsMemoryToo
)

// remains describes what is left of a job, or returns "".
func (w *world) remains(j *truth, of extent) (left string) {
	w.Look(func([]*sim.Process) {
		w.mu.Lock()
		defer w.mu.Unlock()
		for _, p := range w.processes {
			r := w.roles[p]
			switch {
			case !r.job.within(j) || r.keeper || r.lost || j.late || r.suspect && of == itsProvenMembers:
			case p.Alive():
				left = p.String() + " lives"
			case of == itsMemoryToo && p.HoldsMemory() && !w.masked(p):
				left = p.String() + " still has its memory"
			}
		}
	})
	return left
}

// masked reports whether a process's unlisted memory has taken the place of another job's, which
// has been released late. A device's totals are then the same as if its own had been. The caller holds the lock.
func (w *world) masked(p *sim.Process) bool {
	return p.LeavesList && slices.ContainsFunc(w.processes, func(other *sim.Process) bool {
		late := other.LeavesList && other.ReleaseTakes > 0 && !other.Alive() && !other.HoldsMemory()
		return late && w.roles[other].job != w.roles[p].job
	})
}

// hook checks a teardown against the truth.
func (w *world) hook(by *sim.Process, name string, as *job.Account) {
	attempts := w.named(func(j *truth) bool { return j.name == name && j.hasTeardown })
	for _, j := range attempts {
		if left := w.remains(j, itsProcesses); left != "" {
			w.fail(fmt.Sprintf("the teardown of %s ran while %s", name, left))
		}
	}
	w.mu.Lock()
	problem := ""
	i := slices.IndexFunc(attempts, func(j *truth) bool { return j.teardowns == 0 })
	switch {
	case w.dryRuns[by]:
		problem = "in a dry run"
	case i < 0:
		problem = "twice"
	case name == rowID && w.rowStatus != job.Ended && !w.rowNamedByForce:
		problem = "though its row is wanted"
	case attempts[i].isRun() && by.UID != attempts[i].uid && (as == nil || as.UID != attempts[i].uid):
		problem = "under another account"
	default:
		attempts[i].teardowns++
	}
	w.mu.Unlock()
	if problem != "" {
		w.fail("the teardown of " + name + " ran " + problem)
	}
	if w.duringHook != nil {
		w.duringHook()
	}
	time.Sleep(30 * time.Millisecond)
}

func (w *world) named(has func(*truth) bool) []*truth {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(w.jobs), func(j *truth) bool { return !has(j) })
}

// checkGone fails if any of these jobs is not.
func (w *world) checkGone(who string, jobs []*truth) {
	of := itsProcesses
	if w.memoryCounts {
		of = itsMemoryToo
	}
	for _, j := range jobs {
		if left := w.remains(j, of); left != "" {
			w.fail(fmt.Sprintf("%s says that %s is gone, but %s", who, j.id, left))
		}
	}
}

// checkReceipt compares a receipt with the truth. meant are the jobs that its whole outcome speaks for.
func (w *world) checkReceipt(who string, r job.Receipt, meant []*truth) {
	w.Log(fmt.Sprintf("%s reports %s %q %q, and has spared %v", who, r.Outcome, r.Notes, r.Errors, r.Spared))
	if r.Outcome == job.Gone {
		w.checkGone(who, meant)
	}
	worst := job.Gone
	for _, result := range r.Jobs {
		worst = worst.Worse(result.Outcome)
		if result.Outcome == job.Gone && result.User != fmt.Sprint(mallory) {
			w.checkGone(who, w.named(func(j *truth) bool { return j.id == result.ID && j.condemned }))
		}
	}
	if worst.Worse(r.Outcome) != r.Outcome {
		w.fail(fmt.Sprintf("%s reports %s, though one of its jobs is %s", who, r.Outcome, worst))
	}
	if w.flawless() && !r.OK() && (r.Outcome != job.GPUHeld || !w.hasLostHolder()) {
		w.fail(fmt.Sprintf("%s reports %s, though nothing is wrong", who, r.Outcome))
	}
}

// hasLostHolder reports whether the scheduler's job has left a process on the GPU that nothing ties to it.
func (w *world) hasLostHolder() (has bool) {
	w.Look(func(live []*sim.Process) {
		w.mu.Lock()
		defer w.mu.Unlock()
		has = slices.ContainsFunc(live, func(p *sim.Process) bool {
			r := w.roles[p]
			return r != nil && r.lost && r.job.name == batchID && p.Memory > 0
		})
	})
	return has
}
