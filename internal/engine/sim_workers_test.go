package engine_test

import (
	"context"
	"fmt"
	"time"

	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
)

// These scenarios have a pooled worker, which outlives the cancel of its row. Its claim is in its variables.

// startWorker returns a worker that has claimed the row, and has a trainer that ignores TERM.
func (w *world) startWorker(parent *sim.Process, onTerm func(worker *sim.Process)) (*sim.Process, *truth) {
	j := w.newJob(truth{id: "row:runs/" + rowID, name: rowID, uid: alice, hasTeardown: true})
	worker := w.fork(parent, "a pooled worker", role{job: j}, func(p *sim.Process) {
		p.Env = withClaim(p.Env, rowID, p.Start)
		p.OnSignal = func(job.Signal) { w.after(20*time.Millisecond+1, func() { onTerm(p) }) }
		p.Memory = 1 << 30
		j.root = p
	})
	w.fork(worker, "the trainer of the first task", role{job: j}, func(p *sim.Process) {
		p.Env = ""
		p.Memory = 1 << 30
	})
	w.ambiguousWithoutTags()
	return worker, j
}

// pool returns a worker's parent. That may be of a run, whose tag the worker then keeps.
func (w *world) pool() *sim.Process {
	if w.chance(0.5) || w.Faults.NoTags {
		return w.shells[alice]
	}
	return w.fork(w.shells[alice], "a pool", role{}, func(p *sim.Process) { p.Tag = job.RunID("pool@1").Tag() })
}

// withClaim returns variables with a claim from a tick on.
func withClaim(env job.Environ, id string, tick uint64) job.Environ {
	first := tick
	if env.Get(rowVar) == id {
		first = tenureIn(env).First
	}
	return sim.Environ(env, rowVar+"="+id, fmt.Sprintf("%s=%d %d", claimVar, first, tick))
}

func tenureIn(env job.Environ) (t job.Tenure) {
	_, _ = fmt.Sscan(env.Get(claimVar), &t.First, &t.Latest) // It stays zero without a claim.
	return t
}

// claim does what `quench claim` does. From then on the worker is of that job, or with none, a stranger.
func (w *world) claim(worker *sim.Process, id string, j *truth) {
	quench := w.fork(worker, "quench claim", role{job: j}, func(p *sim.Process) { p.Env = "" })
	if quench == nil {
		return
	}
	var last job.Tenure
	w.Change(worker, "claims row "+id, func(p *sim.Process) {
		last = tenureIn(p.Env)
		p.Env = withClaim(p.Env, id, quench.Start)
		w.locked(func() { *w.roles[p] = role{job: j} })
	})
	w.Exit(quench)
	// The worker waits for this, which fails only while reads do.
	_ = w.runsOf(worker).Stopper().MoveOn(context.Background(), worker.ID, last)
}

func (w *world) releaseClaim(worker *sim.Process) {
	w.Change(worker, "releases its claim", func(p *sim.Process) { p.Env = sim.Environ(p.Env, rowVar+"=") })
}

// backToPool has a worker end its task by itself.
func (w *world) backToPool(worker *sim.Process) {
	w.locked(func() { *w.roles[worker] = role{} })
	w.releaseClaim(worker)
}

// startHelper has a worker start a process in the background, which has nothing of it but its tag.
func (w *world) startHelper(worker *sim.Process, r role) {
	withoutID := func(p *sim.Process) { p.Env = "" }
	if shell := w.fork(worker, "a shell of the next task", r, withoutID); shell != nil {
		w.fork(shell, "its background helper", r, withoutID)
		w.Exit(shell)
	}
}

// mayMoveOn is false for a worker that is too slow for the grace, or that no look shows. It gets its KILL as any other.
func (w *world) mayMoveOn() bool { return w.policy.Grace > 0 && w.Faults.ScanFails == (sim.Window{}) }

// aWorkerThatRetries answers TERM by claiming its row again, once that has been requeued.
func aWorkerThatRetries(w *world) func(*command) {
	w.startWorker(w.shells[alice], func(worker *sim.Process) {
		if !w.mayMoveOn() {
			return
		}
		w.setStatus(rowID, job.Wanted)
		second := w.newJob(truth{id: "row:runs/" + rowID, name: rowID, uid: alice, root: worker})
		w.claim(worker, rowID, second)
		w.fork(worker, "a child of the second attempt", role{job: second}, func(*sim.Process) {})
		if w.chance(0.5) {
			w.startHelper(worker, role{job: second})
		}
		if w.Faults == (sim.Faults{}) && w.sleep(w.policy.Grace*time.Duration(w.intN(3))/3) {
			w.releaseClaim(worker)
		}
	})
	w.after(commandsFrom-1, func() { w.setStatus(rowID, job.Ended) })
	return w.announcingWatch()
}

// aWorkerThatMovesOn answers TERM with a task of another row, which may be over before any look, and then idles.
// The stop may be interrupted, and another cancel may come at any time.
func aWorkerThatMovesOn(w *world) func(*command) {
	w.interruptChance = 0.5
	w.locked(func() { w.memoryCounts, w.mayAskTwice = false, true })
	_, j := w.startWorker(w.shells[alice], func(worker *sim.Process) {
		if !w.mayMoveOn() || w.Faults.ReadsFail != (sim.Window{}) {
			return
		}
		w.claim(worker, wantedRowID, nil)
		w.startHelper(worker, role{})
		w.sleep(time.Duration(w.intN(2)*w.intN(1000)) * time.Millisecond)
		w.releaseClaim(worker)
	})
	selection := job.Selection{Jobs: []string{j.id}}
	repeats := w.chance(0.5)
	return func(c *command) {
		// Without tags, only the ledger of the first cancel's user has the trainer.
		if repeats && (!w.Faults.NoTags || c.process.UID == alice) {
			w.after(time.Duration(400+w.intN(2000))*time.Millisecond+1, func() {
				w.command(alice, "a repeated cancel", false, false).cancel(selection, j)
			})
		}
		repeats = false
		c.asks = false
		c.cancel(selection, j)
	}
}

// aWorkerThatSeesTheCancelFirst leaves its row before the watch has read that, and keeps its trainer as a child.
func aWorkerThatSeesTheCancelFirst(w *world) func(*command) {
	worker, j := w.startWorker(w.shells[alice], w.Exit)
	if w.chance(0.5) {
		w.fork(w.shells[alice], "another worker of the row", role{job: j}, func(p *sim.Process) {
			p.Env = withClaim(p.Env, rowID, p.Start)
		})
	}
	// Only a watch that has seen the trainer under the claim knows whose it is.
	if w.Faults == (sim.Faults{}) {
		w.locked(func() { w.onlyWatchKnows = true })
		w.after(commandsFrom+time.Second+150*time.Millisecond+1, func() {
			w.setStatus(rowID, job.Ended)
			w.backToPool(worker)
			w.locked(func() {
				w.flaws++
				for p, r := range w.roles {
					r.suspect = p.PPID == worker.PID
				}
			})
		})
	}
	return w.announcingWatch()
}

// aWorkerThatFails marks its row as failed on its way out.
func aWorkerThatFails(w *world) func(*command) {
	w.interruptChance = 1
	w.startWorker(w.pool(), func(worker *sim.Process) {
		w.locked(func() { w.rowFinishes = true })
		w.Exit(worker)
	})
	w.after(commandsFrom-1, func() { w.setStatus(rowID, job.Ended) })
	return w.announcingWatch()
}

// startHelperBefore gives a worker a child that is older than its claim, and ignores TERM.
func (w *world) startHelperBefore(worker *sim.Process, j *truth) *sim.Process {
	return w.fork(worker, "the pool's server", role{job: j}, func(p *sim.Process) {
		p.Env = ""
		p.Start -= 100
		p.Memory = 1 << 30
		worker.Start = p.Start
	})
}

// aWorkerThatLeavesInTime ends its task while a sweep's question is open.
func aWorkerThatLeavesInTime(w *world) func(*command) {
	worker, j := w.startWorker(w.shells[alice], w.Exit)
	server := w.startHelperBefore(worker, j)
	var forked *sim.Process
	if w.flaw(0.5) {
		forked = w.fork(server, "what the server has forked under the claim", role{job: j}, func(*sim.Process) {})
	}
	isEngine := w.chance(0.5)
	w.setStatus(rowID, job.Ended)
	w.locked(func() { w.memoryCounts = false })
	leave := func() {
		w.backToPool(worker)
		w.locked(func() {
			*w.roles[server] = role{}
			if forked != nil && isEngine {
				*w.roles[forked] = role{}
			} else if forked != nil {
				w.roles[forked].suspect = true
			}
		})
	}
	return func(c *command) {
		// A plan that has not shown them cannot tell them apart later.
		if c.asks && w.Faults.ScanFails == (sim.Window{}) {
			w.after(thinkingTime/2, leave)
		}
		c.sweep()
	}
}

// aWorkerWithAForkServer moves on during the stop, and has that server start its next trainer.
func aWorkerWithAForkServer(w *world) func(*command) {
	var server *sim.Process
	worker, j := w.startWorker(w.pool(), func(worker *sim.Process) {
		if w.policy.Grace < time.Second || w.Faults != (sim.Faults{}) {
			return
		}
		w.claim(worker, wantedRowID, nil)
		w.locked(func() { *w.roles[server] = role{} })
		w.fork(server, "the trainer of the next task", role{}, func(*sim.Process) {})
		w.startHelper(server, role{})
	})
	server = w.startHelperBefore(worker, j)
	if w.chance(0.5) { // Its trainer is no helper for being older than this claim.
		w.after(time.Second, func() { w.claim(worker, rowID, j) })
	}
	w.interruptChance = 0
	return func(c *command) {
		c.asks = false
		selection := job.Selection{Jobs: []string{j.id}}
		if c.cancel(selection, j) == job.Gone {
			w.command(c.process.UID, "a repeated cancel", false, false).cancel(selection, j)
		}
	}
}

// aSweepDuringAStop comes when a watch has only the trainer left, which has no label.
func aSweepDuringAStop(w *world) func(*command) {
	_, j := w.startWorker(w.shells[alice], w.Exit)
	w.setStatus(rowID, job.Ended)
	w.locked(func() { w.memoryCounts = false })
	w.interruptChance = 0
	return func(c *command) {
		if !c.dryRun && w.flawless() {
			w.after(time.Duration(w.intN(1000))*time.Millisecond+1, func() {
				w.command(c.process.UID, "a sweep", false, false).sweep(j)
			})
		}
		c.watch()
	}
}

// aRowCancelledTwice is requeued to another node after an interrupted cancel, whose trainer lives on here.
func aRowCancelledTwice(w *world) func(*command) {
	w.interruptChance = 1
	_, j := w.startWorker(w.pool(), w.Exit)
	return func(c *command) {
		c.asks = false
		w.setStatus(rowID, job.Wanted)
		c.cancel(job.Selection{Jobs: []string{j.id}}, j)
	}
}

// aWorkerThatIsSlowToClaim runs its next `quench claim` in the second half of the grace.
func aWorkerThatIsSlowToClaim(w *world) func(*command) {
	w.interruptChance = 0
	_, j := w.startWorker(w.pool(), func(worker *sim.Process) {
		early := time.Duration(w.intN(2)) * w.policy.Grace / 4
		if w.policy.Grace < time.Second || !w.flawless() || !w.sleep(w.policy.Grace/3-early) {
			return
		}
		claiming := w.fork(worker, "a slow quench claim", role{}, func(p *sim.Process) { p.Env = "" })
		w.sleep(w.policy.Grace/2 - early)
		w.claim(worker, wantedRowID, nil)
		w.sleep(w.policy.Grace / 10)
		w.Exit(claiming)
	})
	return func(c *command) {
		c.asks = false
		c.cancel(job.Selection{Jobs: []string{j.id}}, j)
	}
}

// aWorkerThatWritesLate leaves its row and its trainer, and marks the row as failed only after some looks of a watch.
func aWorkerThatWritesLate(w *world) func(*command) {
	worker, j := w.startWorker(w.shells[alice], w.Exit)
	watch := w.announcingWatch()
	if w.Faults != (sim.Faults{}) || w.ownersFail != (sim.Window{}) {
		return watch
	}
	w.locked(func() { w.onlyWatchKnows = true })
	w.after(commandsFrom+time.Second+1, func() {
		w.backToPool(worker)
		w.sleep(time.Duration(w.intN(1000)) * time.Millisecond)
		w.locked(func() { w.rowFinishes = true })
		w.setStatus(rowID, job.Ended)
	})
	return func(c *command) {
		watch(c)
		var last job.Holding
		w.locked(func() { last = w.holdings[rowID] })
		if left := w.remains(j, itsProcesses); left != "" && last.Stage == job.Left {
			w.fail("the board says that the job has ended by itself, but " + left)
		}
	}
}
