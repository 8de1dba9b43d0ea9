package engine_test

import (
	"context"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
)

// scenarios each set up some jobs, and return what a user then does about them.
func scenarios() []func(*world) func(*command) {
	return []func(*world) func(*command){
		aProcess, aRowByItsVariable, aRow, aBatchJob, aRun, aRunBesideSweeps, aHostileUser, aRowBesideRootsWatch, anOutage,
		someOrphans, aContainer, aJobByItsText, aRowThatStartsAnother, aRunThatOutrunsEveryLook, aRunThroughSudo,
		aWorkerThatRetries, aWorkerThatMovesOn, aWorkerThatSeesTheCancelFirst, aWorkerThatFails, twoEpilogs,
		aRunWhoseTmuxIsUsedLater, aWorkerThatLeavesInTime, aSweepDuringAStop, aRowCancelledTwice,
		aWorkerThatIsSlowToClaim, aWorkerWithAForkServer, aDriverOfADetachedRun, aCancelBetweenTwoLooks,
		aRowThatTrainsInARun, aWorkerThatWritesLate, someRunsByPattern, aDriverThatStartsTheNextRun,
		aBatchJobWithATerminal, aTeardownWithItsRowsID, aRunThatIsReplaced, aStageThatStartsDuringTheTeardown,
		aWaitingRunOfAnotherRow, aBatchJobThatRunsAnSSHD, aHelperAfterALeak, aLeakThatIsCancelledAgain,
		aRowThatTrainsInItsTmux, aRowWhoseTmuxIsUsedLater, aRetryBesideTheRowsTmux, aWrappedBatchJobThatLeaks,
		aBatchJobBesideAnOldLeak, aListedJobWhoseRootHasDied, aContainerThatEndsWithItsWork, anInstanceWithAVisitor,
		aRunThatLeadsASharedContainer, aServiceThatOutlivesARequeue, aBatchJobWhoseTmuxIsUsedLater, aSecondCancelInAHurry,
		aRowWhoseRayNodeIsShared, aPaneThatKeepsARunsMarker, aSupervisorThatOutlastsItsRun, aClientOfAStrangersContainer,
		aRetryStraightAfterItsStop,
	}
}

// play draws one scenario, plays it to its end, and returns the promises that were broken.
func play(seed uint64) *world {
	w := newWorld(seed, true)
	defer w.halt()
	all := scenarios()
	act := all[w.intN(len(all))](w)
	uid := []int{alice, 0}[w.intN(2)]
	if w.onlyRootActs {
		uid = 0
	}
	dryRun, asks := w.chance(0.1), w.chance(0.25)
	w.interrupted = !dryRun && !asks && !w.onlyWatchKnows && w.flaw(w.interruptChance)
	w.sleep(commandsFrom)
	first := w.command(uid, "the first", dryRun, asks)
	if w.interrupted {
		w.locked(func() { w.memoryCounts, w.mayAskTwice = false, true })
		w.sometime(1, func() { w.Exit(first.process) })
	}
	act(first)
	if w.interrupted {
		w.loseOrphans()
		act(w.command(uid, "the second", false, false))
	}
	if !dryRun && !w.onlyWatchKnows {
		w.finallySweep(uid)
	}
	return w
}

// finallySweep checks that, once all faults are over, a sweep leaves no ended job and no teardown undone.
func (w *world) finallySweep(uid int) {
	w.sleep(3 * eventsUntil)
	w.locked(func() { w.memoryCounts, w.mayAskTwice = false, true })
	if w.command(uid, "the last", false, false).sweep() != job.Gone {
		return
	}
	onlyInterrupted := func() bool { return w.flaws == 0 || w.flaws == 1 && w.interrupted }
	for _, j := range w.named(func(j *truth) bool { return j.uid == alice && j.ended && onlyInterrupted() }) {
		w.checkGone("the last sweep", []*truth{j})
	}
	for _, j := range w.named(func(j *truth) bool { return j.condemned && j.hasTeardown && j.teardowns == 0 }) {
		if j.isRun() && j.root != nil && w.flawless() {
			w.fail("the teardown of " + j.id + " never ran")
		}
	}
}

func (w *world) halt() {
	history := w.History()
	close(w.halted)
	w.Halt()
	w.events.Wait()
	time.Sleep(time.Minute) // What a quench has left waiting on a timer ends now.
	w.history = history
}

// feed makes a job's root the process that feeds quench's input.
func (w *world) feed(j *truth) {
	if w.flaw(0.1) {
		w.Change(j.root, "feeds quench", func(p *sim.Process) {
			p.Stdout = "pipe:[1]"
			w.locked(func() { w.roles[p].protected = true })
		})
	}
}

func aProcess(w *world) func(*command) {
	j := w.newJob(truth{uid: alice, id: "the process"})
	w.tree(w.shells[alice], j, leadSession)
	w.sometime(0.3, func() { w.copyLabels(j.root) })
	return func(c *command) {
		// A PID that has been reused would name the stranger who has it now.
		reused := false
		w.Look(func(live []*sim.Process) {
			for _, p := range live {
				reused = reused || p.SID == j.root.PID && p.Name != j.root.Name
			}
		})
		if reused && !j.root.Alive() {
			w.Exit(c.process)
			return
		}
		c.cancel(job.Selection{PIDs: []int{j.root.PID}}, j)
	}
}

func aRowByItsVariable(w *world) func(*command) {
	j := w.startAttempt()
	w.locked(func() { j.hasTeardown = false })
	w.feed(j)
	w.sometime(0.3, func() { w.copyLabels(j.root) })
	return func(c *command) {
		if c.asks && w.flaw(0.5) { // Another job with the variable starts while the question is open.
			w.after(thinkingTime/2, func() { w.startAttempt() })
		}
		c.cancel(job.Selection{Env: new(rowVar + "=" + rowID)}, j)
	}
}

func aRow(w *world) func(*command) {
	j := w.startAttempt()
	w.feed(j)
	w.sometime(0.3, func() { w.copyLabels(j.root) })
	how := w.intN(3)
	if how > 0 {
		w.after(commandsFrom-time.Duration(w.intN(2))*time.Second/2-1, func() { w.setStatus(rowID, job.Ended) })
	}
	finishes := how == 0 && w.chance(0.3)
	w.locked(func() { w.rowFinishes = finishes })
	restarts := w.chance(0.7)
	w.sometime(0.5, func() {
		w.ambiguousWithoutTags()
		w.setStatus(rowID, job.Wanted)
		if restarts {
			w.after(time.Duration(w.intN(2)*w.intN(200))*time.Millisecond, w.restartAttempt)
		}
	})
	switch how {
	case 0:
		return func(c *command) {
			c.asks = false
			c.cancel(job.Selection{Jobs: []string{j.id}}, j)
		}
	case 1:
		return func(c *command) { c.sweep() }
	}
	return w.announcingWatch()
}

// restartAttempt starts the row's next attempt, unless the row has been cancelled again.
func (w *world) restartAttempt() {
	wanted := false
	w.locked(func() { wanted = w.rowStatus == job.Wanted })
	if wanted {
		w.startAttempt()
	}
}

func aBatchJob(w *world) func(*command) {
	j := w.startBatch(w.shells[alice].Env)
	if w.flaw(0.3) { // A sweep rightly leaves such a job for later.
		w.locked(func() { j.saveTakes = 2 * time.Second })
	}
	if w.chance(0.3) {
		w.shareOutput(j)
	}
	named := w.chance(0.5)
	if !named {
		w.sometime(0.8, func() { w.setStatus(batchID, job.Ended) })
	}
	watches := w.chance(0.5)
	return func(c *command) {
		switch {
		case named:
			c.cancel(job.Selection{Jobs: []string{j.id}}, j)
		case watches:
			c.watch()
		default:
			c.sweep()
		}
	}
}

// twoEpilogs has an epilog run while a quench waits for a GPU worker that has no label. The epilog
// is that of a short job beside it, or of the very job that is being cancelled.
func twoEpilogs(w *world) func(*command) {
	const shortID = "43"
	start := func(id string) (*sim.Process, *truth) {
		j := w.newJob(truth{id: "batch:" + id, name: id, uid: alice, hasTeardown: true, condemned: true})
		return w.member(w.Init, j, habits{}, func(p *sim.Process) {
			p.UID, p.Env = alice, sim.Environ("", batchVar+"="+id)
			j.root = p
		}), j
	}
	_, short := start(shortID)
	server, long := start(batchID)
	w.member(server, long, habits{deaf: true, memory: 1 << 30}, func(p *sim.Process) { p.Env = "" })
	w.setStatus(batchID, job.Ended)
	w.locked(func() { w.memoryCounts = false })
	epilog := func(c *command, j *truth) {
		p, err := c.Leftovers(context.Background(), job.SweepRequest{Declared: j.id, DryRun: c.dryRun}, c.asks)
		c.carryOut(p, err, nil)
	}
	second := []*truth{short, long}[w.intN(2)]
	var once sync.Once
	return func(c *command) {
		once.Do(func() {
			w.after(time.Duration(w.intN(1000))*time.Millisecond+1, func() {
				epilog(w.command(c.process.UID, "another epilog", false, false), second)
			})
		})
		if second == short {
			epilog(c, long)
		} else {
			c.cancel(job.Selection{Jobs: []string{long.id}}, long)
		}
	}
}

// shareOutput leaves two orphans without labels that write to a job's output file. One has
// inherited it from the job, and the other is a stranger who has opened it.
func (w *world) shareOutput(j *truth) {
	writer := func(opening int) func(*sim.Process) {
		return func(p *sim.Process) {
			p.UID, p.Env, p.Tag = alice, "", 0
			p.Stdout, p.OpenFiles = "/job.out", [2]int{opening}
			leadSession(p)
		}
	}
	w.Change(j.root, "writes to its output file", func(p *sim.Process) { p.Stdout, p.OpenFiles = "/job.out", [2]int{1} })
	w.fork(w.Init, "an orphan with the output of "+j.id, role{job: j, lost: true}, writer(1))
	w.fork(w.Init, "a stranger who writes to that file", role{}, writer(2))
}

// populate gives a run what may be found around and inside it, once its job has started.
func (w *world) populate(r *fakeRun) {
	submits, nests, copied := w.chance(0.4), !w.Faults.NoTags && w.chance(0.4), w.flaw(0.2)
	w.events.Go(func() {
		select {
		case <-r.started:
		case <-w.halted:
			return
		}
		root := r.truth.root
		if submits {
			w.sometime(1, func() { w.startBatch(root.Env) })
		}
		if copied {
			w.sometime(1, func() { w.copyLabels(root) })
		}
		if nests {
			w.startRun(root, "inner", r.truth, w.instant()-w.Elapsed())
		}
	})
}

func aRun(w *world) func(*command) {
	r := w.startRun(w.shells[alice], "train", nil, 0)
	w.populate(r)
	r.mayLoseKeepers(0.4)
	all := w.chance(0.3)
	return func(c *command) {
		if all {
			c.cancel(job.Selection{All: true}, r.truth)
		} else {
			c.cancel(job.Selection{Jobs: []string{"train"}}, r.truth)
		}
	}
}

// anOutage takes the state folder away as a run ends. The last sweep comes when it is back.
func anOutage(w *world) func(*command) {
	w.Faults.DiskFails = w.window(true)
	w.locked(func() { w.flaws++ })
	r := w.startRun(w.shells[alice], "train", nil, 0)
	if w.chance(0.2) {
		w.sometime(1, func() { r.killKeepers(false) })
	}
	return func(c *command) { c.cancel(job.Selection{Jobs: []string{"train"}}, r.truth) }
}

func aRunBesideSweeps(w *world) func(*command) {
	w.startRun(w.shells[alice], "young", nil, w.instant())
	r := w.startRun(w.shells[alice], "old", nil, 0)
	w.populate(r)
	switch w.intN(3) {
	case 0:
		w.after(time.Second, func() { r.killKeepers(true) })
	case 1:
		w.sometime(1, func() {
			<-r.started
			if !r.wedged && !r.truth.root.Unkillable {
				w.locked(func() { r.truth.condemned = true })
				w.exit(r.truth.root, false)
			}
		})
	}
	watches := w.chance(0.4)
	return func(c *command) {
		if watches {
			c.watch()
		} else {
			c.sweep()
		}
	}
}
