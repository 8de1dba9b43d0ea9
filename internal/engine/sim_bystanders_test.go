package engine_test

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
)

// In these scenarios something comes of a job, or after it, that is not a part of it.

// aTeardownWithItsRowsID has another quench's teardown at work, with the id of the row that is being stopped.
func aTeardownWithItsRowsID(w *world) func(*command) {
	w.locked(func() { w.flaws++ }) // A cancel that finds nothing else rightly names it.
	j := w.startAttempt()
	hook := w.fork(w.shells[alice], "a teardown", role{}, func(p *sim.Process) {
		p.Comm, p.Args = "sh", []string{"sh", "-c", "upload"}
		p.Env = sim.Environ(p.Env, rowVar+"="+rowID, fmt.Sprint(job.HookPIDVar, "=", p.PID))
		leadSession(p)
	})
	w.fork(hook, "its upload", role{}, func(*sim.Process) {})
	w.sometime(1, func() { w.fork(hook, "its next step", role{}, func(*sim.Process) {}) })
	if w.chance(0.5) {
		return func(c *command) { c.cancel(job.Selection{Jobs: []string{j.id}}, j) }
	}
	w.sometime(1, func() { w.setStatus(rowID, job.Ended) })
	return (*command).watch
}

// aRunThatIsReplaced has a new run take a name. It may start without a word only if the old one is gone.
func aRunThatIsReplaced(w *world) func(*command) {
	r := w.startRun(w.shells[alice], "train", nil, 0)
	w.populate(r)
	r.mayLoseKeepers(0.4)
	return func(c *command) {
		if c.dryRun || c.process.UID != alice {
			c.cancel(job.Selection{Jobs: []string{"train"}}, r.truth)
			return
		}
		defer c.Exit(c.process)
		w.locked(func() { r.truth.condemned = true })
		doubt, refusal := w.runsOf(c.process).Keeping().Replace(context.Background(), "train", job.Steering{})
		w.Log(fmt.Sprintf("%v has the doubt %q and the refusal %v", c.process, doubt, refusal))
		switch {
		case !c.process.Alive():
		case doubt == "" && refusal == nil:
			w.checkGone("a replacement", []*truth{r.truth})
		case w.flawless():
			w.fail("a replacement is in doubt, though nothing is wrong")
		}
	}
}

// aStageThatStartsDuringTheTeardown has a cancelled row's worker go on to its next step, which takes the GPU again.
func aStageThatStartsDuringTheTeardown(w *world) func(*command) {
	w.interruptChance = 0
	w.locked(func() { w.flaws++ })
	stage := func() *truth {
		j := w.newJob(truth{id: "row:runs/" + rowID, name: rowID, uid: alice, hasTeardown: true, ended: true})
		j.root = w.member(w.shells[alice], j, habits{memory: 1 << 30}, giveRowID)
		return j
	}
	first := stage()
	w.setStatus(rowID, job.Ended)
	w.duringHook = sync.OnceFunc(func() {
		next := stage()
		w.locked(func() { w.roles[next.root].suspect = true }) // A receipt that is not gone may be posted beside it.
	})
	switch w.intN(3) {
	case 0:
		return w.announcingWatch()
	case 1:
		return func(c *command) { c.cancel(job.Selection{Jobs: []string{first.id}}, first) }
	}
	return func(c *command) {
		if c.sweep() == job.Gone && first.teardowns > 0 {
			w.checkGone("a sweep", w.named(func(j *truth) bool { return j.name == rowID }))
		}
	}
}

// aWaitingRunOfAnotherRow has inherited the id of a row that is cancelled, and will give its command another.
func aWaitingRunOfAnotherRow(w *world) func(*command) {
	w.Faults.NoTags = false
	j := w.startAttempt()
	tag := job.RunID("next@0123").Tag()
	supervisor := w.fork(w.Init, "a supervisor that waits for a GPU", role{}, func(p *sim.Process) {
		p.UID, p.Env, p.Tag = alice, sim.Environ("", rowVar+"="+rowID), tag.As(job.RoleDetached)
		p.Comm, p.Args = "quench", []string{"quench", "run", "--gpus", "1", "--", "env", rowVar + "=" + wantedRowID, "python"}
	})
	w.fork(supervisor, "its guard", role{}, func(p *sim.Process) {
		p.Comm, p.Args, p.Tag = "quench", []string{"quench", job.GuardCommand}, tag.As(job.RoleGuard)
	})
	query := w.fork(supervisor, "its question to the driver", role{}, func(p *sim.Process) { p.Tag = tag.As(job.RoleHook) })
	w.fork(query, "the child of that", role{}, func(*sim.Process) {})
	return func(c *command) { c.cancel(job.Selection{Jobs: []string{j.id}}, j) }
}

// aBatchJobThatRunsAnSSHD has a trainer in a session of that sshd, and nothing but its script to tie it to the job.
func aBatchJobThatRunsAnSSHD(w *world) func(*command) {
	w.interruptChance = 0 // Only the first command sees the sshd beneath the script.
	w.Faults.ReadsFail = sim.Window{}
	w.locked(func() { w.flaws++ })
	j := w.newJob(truth{id: "batch:" + batchID, name: batchID, uid: alice, hasTeardown: true})
	j.root = w.member(w.Init, j, habits{}, func(p *sim.Process) { p.UID, p.Env = alice, sim.Environ("", batchVar+"="+batchID) })
	sshd := w.fork(j.root, "its sshd", role{}, func(p *sim.Process) { p.Comm, p.Args, p.Env = "sshd", []string{"sshd"}, "" })
	w.fork(sshd, "a trainer in a session", role{}, func(p *sim.Process) { p.Memory = 1 << 30 })
	w.schedulerKills = j.root
	return func(c *command) {
		if c.cancel(job.Selection{Jobs: []string{j.id}}, j) == job.Gone {
			w.fail("a job is gone, though a trainer beneath its sshd has its GPU")
		}
	}
}

// aHelperAfterALeak has a row's worker go on to an upload, while the driver keeps the memory of its trainer.
func aHelperAfterALeak(w *world) func(*command) {
	w.interruptChance = 0
	w.locked(func() { w.flaws++ })
	j := w.newJob(truth{id: "row:runs/" + rowID, name: rowID, uid: alice, hasTeardown: true})
	j.root = w.member(w.shells[alice], j, habits{memory: 1 << 30, releaseTakes: forever}, giveRowID)
	w.setStatus(rowID, job.Ended)
	w.events.Go(func() {
		<-j.root.Died()
		if w.Faults == (sim.Faults{}) && w.sleep(time.Second/2) {
			helper := w.fork(w.shells[alice], "an upload", role{job: j, lost: true}, giveRowID)
			w.Change(helper, "ends at TERM", func(p *sim.Process) { p.OnSignal = func(job.Signal) { w.Exit(p) } })
		}
	})
	return (*command).watch
}

// aWrappedBatchJobThatLeaks is a run, which ends by itself when its scheduler is told, and takes its record with it.
func aWrappedBatchJobThatLeaks(w *world) func(*command) {
	w.interruptChance = 0
	w.Faults = sim.Faults{} // No record says what the run has held, so the first look must work.
	w.ownersFail = sim.Window{}
	w.policy.Grace = time.Second
	w.locked(func() { w.flaws++ })
	tag := job.RunID("wrapped@0123").Tag()
	j := w.newJob(truth{id: "batch:" + batchID, name: batchID, uid: alice, hasTeardown: true})
	supervisor := w.fork(w.Init, "its wrapper", role{job: j, keeper: true}, func(p *sim.Process) {
		p.Comm, p.UID, p.Env, p.Tag = "quench", alice, sim.Environ("", batchVar+"="+batchID), tag.As(job.RoleSupervisor)
	})
	leaks := habits{memory: 1 << 30, releaseTakes: forever, leavesList: w.chance(0.5)}
	j.root = w.member(supervisor, j, leaks, func(p *sim.Process) { p.Tag = tag })
	if w.chance(0.5) { // The job has a trainer of its own too, which frees its memory.
		own := w.member(w.Init, j, habits{memory: 1 << 30}, func(p *sim.Process) { p.UID, p.Env = alice, supervisor.Env })
		w.events.Go(func() {
			<-j.root.Died()
			w.Exit(own)
		})
	}
	w.schedulerKills = j.root
	w.events.Go(func() {
		<-j.root.Died()
		w.Exit(supervisor)
	})
	return func(c *command) { c.cancel(job.Selection{Jobs: []string{j.id}}, j) }
}

// aBatchJobBesideAnOldLeak dies of its scheduler's own cancel. Only a reading from before that shows whose the leak is.
func aBatchJobBesideAnOldLeak(w *world) func(*command) {
	w.interruptChance = 0
	w.policy.Grace = time.Second
	w.Kill(w.fork(w.shells[mallory], "a stranger that has leaked", role{}, func(p *sim.Process) {
		p.Memory, p.ReleaseTakes, p.LeavesList = 1<<30, forever, true
	}))
	j := w.newJob(truth{id: "batch:" + batchID, name: batchID, uid: alice, hasTeardown: true})
	j.root = w.member(w.Init, j, habits{memory: 1 << 30}, func(p *sim.Process) {
		p.UID, p.Env = alice, sim.Environ("", batchVar+"="+batchID)
	})
	w.schedulerKills = j.root
	if w.Faults.Slow != (sim.Window{}) { // A slow driver is not waited for.
		w.locked(func() { w.flaws++ })
	}
	return func(c *command) { c.cancel(job.Selection{Jobs: []string{j.id}}, j) }
}
