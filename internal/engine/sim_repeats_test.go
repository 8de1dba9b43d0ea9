package engine_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
)

// In these scenarios a command comes after something else has already ended a part of its job.

// aLeakThatIsCancelledAgain has the driver keep a trainer's memory. Its worker may write "failed" between the cancels.
func aLeakThatIsCancelledAgain(w *world) func(*command) {
	w.interruptChance = 0
	w.locked(func() { w.flaws++ })
	j := w.newJob(truth{id: "row:runs/" + rowID, name: rowID, uid: alice, hasTeardown: true})
	j.root = w.member(w.shells[alice], j, habits{memory: 1 << 30, releaseTakes: forever}, giveRowID)
	fails := w.chance(0.5)
	byID := job.Selection{Jobs: []string{j.id}}
	return func(c *command) {
		if c.cancel(byID, j) != job.GPUHeld || w.ownersFail != (sim.Window{}) || !w.sleep(time.Second) {
			return
		}
		w.locked(func() { w.rowFinishes = fails })
		w.command(c.process.UID, "a repeated cancel", false, false).cancel(byID, j)
	}
}

// aRowThatTrainsInItsTmux has a launcher that waits for its trainer, which is spared with the server.
func aRowThatTrainsInItsTmux(w *world) func(*command) {
	w.interruptChance = 0
	w.locked(func() { w.flaws++ })
	j := w.newJob(truth{id: "row:runs/" + rowID, name: rowID, uid: alice, hasTeardown: true})
	j.root = w.member(w.shells[alice], j, habits{}, giveRowID)
	server := w.tmuxOf(j)
	w.sleep(time.Duration(w.intN(2)) * commandsFrom / 2) // A window that opens later is not the server's first.
	w.trainInWindow(server, role{job: j})
	if w.chance(0.4) {
		w.sometime(1, func() { w.setStatus(rowID, job.Ended) })
		return w.announcingWatch()
	}
	byID := job.Selection{Jobs: []string{j.id}}
	return func(c *command) {
		if c.cancel(byID, j) != job.Planned && w.sleep(time.Second) {
			w.command(c.process.UID, "a repeated cancel", false, false).cancel(byID, j)
		}
	}
}

// aRowWhoseTmuxIsUsedLater is gone, and stays so when a stranger trains in a new window that has inherited its id.
func aRowWhoseTmuxIsUsedLater(w *world) func(*command) {
	w.interruptChance = 0
	j := w.newJob(truth{id: "row:runs/" + rowID, name: rowID, uid: alice, hasTeardown: true})
	j.root = w.member(w.shells[alice], j, habits{}, giveRowID)
	server := w.tmuxOf(j)
	watches := w.chance(0.5)
	return func(c *command) {
		if c.cancel(job.Selection{Jobs: []string{j.id}}, j) != job.Gone || !w.sleep(time.Second) {
			return
		}
		w.trainInWindow(server, role{})
		if watches {
			w.command(c.process.UID, "a later watch", false, false).watch()
		}
	}
}

// aServiceThatOutlivesARequeue has a client's work beneath it. Then it starts the row's next attempt, or exits.
func aServiceThatOutlivesARequeue(w *world) func(*command) {
	w.interruptChance = 0
	w.Faults, w.ownersFail = sim.Faults{}, sim.Window{}
	w.locked(func() { w.flaws++ })
	attempt := truth{id: "row:runs/" + rowID, name: rowID, uid: alice, hasTeardown: true}
	first := w.newJob(attempt)
	first.root = w.member(w.shells[alice], first, habits{}, giveRowID)
	service := w.fork(first.root, "a service", role{}, func(p *sim.Process) { p.Serves = job.ServesOutsiders })
	w.fork(service, "a client's work", role{}, func(*sim.Process) {})
	sweeps, exits := w.chance(0.5), w.chance(0.5)
	byID := job.Selection{Jobs: []string{first.id}}
	return func(c *command) {
		if c.cancel(byID, first) != job.Gone || !w.sleep(time.Second) {
			return
		}
		w.setStatus(rowID, job.Wanted)
		if sweeps {
			w.command(c.process.UID, "a sweep", false, false).sweep()
		}
		second := w.newJob(attempt)
		if exits {
			w.Exit(service)
		} else {
			second.root = w.fork(service, "the next attempt", role{job: second, suspect: true}, func(*sim.Process) {})
		}
		w.command(c.process.UID, "a second cancel", false, false).cancel(byID, second)
	}
}

// aRowWhoseRayNodeIsShared has left the node's services, and a stranger's actor beneath them. No cancel may take those.
func aRowWhoseRayNodeIsShared(w *world) func(*command) {
	w.interruptChance = 0
	w.Faults, w.ownersFail = sim.Faults{}, sim.Window{}
	w.locked(func() { w.flaws++ })
	j := w.newJob(truth{id: "row:runs/" + rowID, name: rowID, uid: alice, hasTeardown: true})
	j.root = w.member(w.shells[alice], j, habits{}, giveRowID)
	leave := func(program string, serves job.Service) *sim.Process {
		return w.fork(w.Init, program, role{}, func(p *sim.Process) {
			p.Comm, p.Args, p.UID, p.Env = program, []string{program}, alice, j.root.Env
			p.SID, p.Serves = j.root.SID, serves
		})
	}
	leave("gcs_server", job.ServesNobody)
	raylet := leave("raylet", job.ServesOutsiders)
	w.fork(raylet, "another row's actor", role{}, func(p *sim.Process) { p.Comm, p.Memory = "ray::Actor", 1<<30 })
	byID := job.Selection{Jobs: []string{j.id}}
	return func(c *command) {
		if c.cancel(byID, j) != job.Planned && w.sleep(time.Second) {
			w.command(c.process.UID, "a repeated cancel", false, false).cancel(byID, j)
		}
	}
}

// aBatchJobWhoseTmuxIsUsedLater has work leave that server after its end. No number of cancels may stop the work.
func aBatchJobWhoseTmuxIsUsedLater(w *world) func(*command) {
	w.interruptChance = 0
	w.Faults, w.ownersFail = sim.Faults{}, sim.Window{}
	j := w.newJob(truth{id: "batch:" + batchID, name: batchID, uid: alice, hasTeardown: true})
	j.root = w.member(w.Init, j, habits{}, func(p *sim.Process) { p.UID, p.Env = alice, sim.Environ("", batchVar+"="+batchID) })
	server := w.tmuxOf(j)
	byID := job.Selection{Jobs: []string{j.id}}
	return func(c *command) {
		if c.cancel(byID, j) != job.Gone || !w.sleep(time.Second) {
			return
		}
		w.fork(w.Init, "later work", role{}, func(p *sim.Process) { p.UID, p.Env = alice, server.Env })
		for range 2 {
			w.sleep(time.Second)
			w.command(c.process.UID, "a repeated cancel", false, false).cancel(byID, j)
		}
	}
}

// aSecondCancelInAHurry has the shorter grace. A trainer whose parent passes nothing on must still be asked before its KILL.
func aSecondCancelInAHurry(w *world) func(*command) {
	w.interruptChance = 0
	w.Faults, w.ownersFail = sim.Faults{}, sim.Window{}
	j := w.newJob(truth{id: "row:runs/" + rowID, name: rowID, uid: alice, hasTeardown: true})
	j.root = w.member(w.shells[alice], j, habits{deaf: true}, giveRowID)
	var asked atomic.Bool
	w.fork(j.root, "a trainer", role{job: j}, func(p *sim.Process) { p.OnSignal = func(job.Signal) { asked.Store(true) } })
	byID := job.Selection{Jobs: []string{j.id}}
	return func(first *command) {
		first.asks = false
		first.grace = new(20 * time.Second)
		second := w.command([]int{alice, 0}[w.intN(2)], "a second cancel", first.dryRun, false)
		second.grace = new(2 * time.Second)
		var both sync.WaitGroup
		both.Go(func() { first.cancel(byID, j) })
		w.sleep(time.Second)
		second.cancel(byID, j)
		both.Wait()
		if !first.dryRun && !asked.Load() {
			w.fail("the trainer had KILL, and no TERM before it")
		}
	}
}

func (w *world) tmuxOf(j *truth) *sim.Process {
	return w.fork(w.Init, "its tmux", role{}, func(p *sim.Process) {
		p.Comm, p.UID, p.Env = "tmux: server", alice, j.root.Env
		leadSession(p)
	})
}

func (w *world) trainInWindow(server *sim.Process, r role) {
	retitled := w.chance(0.3)
	w.fork(server, "a trainer in a window", r, func(p *sim.Process) {
		p.Comm, p.Args, p.Memory = "python", []string{"trainer"}, 1<<30
		p.Env = sim.Environ(p.Env, fmt.Sprintf("TMUX=/tmp/tmux,%d,0", server.PID))
		if retitled {
			p.Env = ""
		}
	})
}

// aRetryBesideTheRowsTmux is not stopped by a watch, since the server hands on the row's id. It must be on the board.
func aRetryBesideTheRowsTmux(w *world) func(*command) {
	w.interruptChance = 0
	w.locked(func() { w.flaws++ })
	first := w.newJob(truth{id: "row:runs/" + rowID, name: rowID, uid: alice, hasTeardown: true})
	first.root = w.member(w.shells[alice], first, habits{}, giveRowID)
	w.tmuxOf(first)
	w.setStatus(rowID, job.Ended)
	watch := w.announcingWatch()
	if w.Faults != (sim.Faults{}) || w.ownersFail != (sim.Window{}) {
		return watch
	}
	w.events.Go(func() {
		<-first.root.Died()
		if w.sleep(time.Second / 2) {
			w.fork(w.shells[alice], "a retry", role{}, func(p *sim.Process) {
				giveRowID(p)
				p.Memory = 1 << 30
			})
		}
	})
	return func(c *command) {
		watch(c)
		held := false
		w.locked(func() { held = w.holdings[rowID].Holds() })
		if !c.dryRun && !held {
			w.fail("a retry is training, and is not on the board")
		}
	}
}

// aListedJobWhoseRootHasDied is chosen from a screen that is out of date, while its worker lives on in its group.
func aListedJobWhoseRootHasDied(w *world) func(*command) {
	w.interruptChance = 0
	w.onlyRootActs = true
	j := w.newJob(truth{uid: alice, id: "the process", condemned: true})
	j.root = w.member(w.shells[alice], j, habits{}, leadSession)
	w.member(j.root, j, habits{memory: 1 << 30}, nil)
	listed := job.Job{ID: job.PIDJob(j.root.PID), Root: j.root.ID}
	w.Exit(j.root)
	return func(c *command) {
		p, err := c.SelectListed(context.Background(), []job.Job{listed}, "all")
		c.carryOut(p, err, []*truth{j})
	}
}
