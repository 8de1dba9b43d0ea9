package engine_test

import (
	"context"
	"fmt"
	"syscall"
	"time"

	"github.com/quench-run/quench/internal/engine"
	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
)

// someOrphans has launchers and trainers that may have died, or may die at any instant, beside their healthy twins.
func someOrphans(w *world) func(*command) {
	var meant []*truth
	for n := range 1 + w.intN(3) {
		uid := []int{alice, alice, mallory}[w.intN(3)]
		j := w.newJob(truth{uid: uid, name: "a family", id: fmt.Sprint("family ", n)})
		parent, workers := []func(*truth) (*sim.Process, []*sim.Process){w.torchrun, w.trainer}[w.intN(2)](j)
		suspended := w.chance(0.15)
		if suspended {
			for _, p := range workers {
				w.Change(p, "is suspended", func(p *sim.Process) { p.State = 'T' })
			}
		}
		die := func() {
			w.locked(func() { j.ended = !suspended && uid == alice })
			w.Exit(parent)
		}
		if w.chance(0.6) {
			die()
			if j.ended {
				meant = append(meant, j)
			}
		} else {
			w.sometime(0.5, func() {
				// A plan that has read some workers before this and some after may take only those.
				w.locked(func() { j.late, w.flaws = true, w.flaws+1 })
				die()
			})
		}
	}
	w.healthyTwins()
	return func(c *command) {
		request := engine.FreeRequest{DryRun: c.dryRun}
		if c.process.UID == 0 {
			request.User = fmt.Sprint(alice)
		}
		p, _, err := c.Free(context.Background(), request, c.asks)
		c.carryOut(p, err, meant)
		meant = nil                    // What an interrupted stop has left may hold no GPU any more.
		w.locked(func() { w.flaws++ }) // A later sweep stops no orphan.
	}
}

// worker starts a process of a family, which leaves the GPU as soon as it dies.
func (w *world) worker(parent *sim.Process, j *truth, setup func(*sim.Process)) *sim.Process {
	return w.member(parent, j, habits{deaf: w.chance(0.2), forksDying: w.chance(0.2) && !w.Faults.NoTags}, setup)
}

func leadGroup(p *sim.Process) { p.PGID = p.PID }

func rankEnv(p *sim.Process, launch string) {
	p.Env = sim.Environ(p.Env, "TORCHELASTIC_RUN_ID="+launch, "LOCAL_RANK=0")
}

func (w *world) torchrun(j *truth) (launcher *sim.Process, ranks []*sim.Process) {
	launcher = w.worker(w.shells[j.uid], j, func(p *sim.Process) {
		p.Args = []string{"python", "-m", "torch.distributed.run", "train.py"}
		leadGroup(p)
	})
	for range 2 {
		ranks = append(ranks, w.worker(launcher, j, func(p *sim.Process) {
			p.Args, p.Memory = []string{"/bin/python", "-u", "train.py"}, 1<<30
			rankEnv(p, j.id)
			leadSession(p)
		}))
	}
	// A rank sends an evaluation off on its own.
	for _, detach := range []func(*sim.Process){ignoreHangUp, leadSession} {
		w.stranger(ranks[0], "an evaluation", detach)
	}
	return launcher, ranks
}

func (w *world) trainer(j *truth) (trainer *sim.Process, workers []*sim.Process) {
	trainer = w.worker(w.shells[j.uid], j, func(p *sim.Process) {
		p.Memory = 1 << 30
		leadGroup(p)
	})
	for range 1 + w.intN(3) {
		workers = append(workers, w.worker(trainer, j, func(p *sim.Process) { p.Inherit(trainer) }))
	}
	w.stranger(trainer, "an evaluation", ignoreHangUp)
	return trainer, workers
}

func ignoreHangUp(p *sim.Process) { p.Ignored = 1 << (syscall.SIGHUP - 1) }

// stranger starts a healthy job on the GPU through a shell that then exits.
func (w *world) stranger(from *sim.Process, name string, setup func(*sim.Process)) {
	shell := w.fork(from, "a shell", role{}, func(*sim.Process) {})
	w.fork(shell, name, role{}, func(p *sim.Process) {
		p.Memory = 1 << 29
		setup(p)
	})
	w.Exit(shell)
}

// healthyTwins have lost their parents, and are no orphans.
func (w *world) healthyTwins() {
	w.stranger(w.shells[alice], "a nohup job", ignoreHangUp)
	w.stranger(w.shells[alice], "a setsid job", leadSession)
	w.stranger(w.shells[alice], "a job in the background", leadGroup)
	w.stranger(w.shells[alice], "a daemon", func(p *sim.Process) { p.Forked = true })
	w.stranger(w.shells[alice], "a service that sets a rank's variables", func(p *sim.Process) {
		p.Args = []string{"/bin/python", "-u", "serve.py"}
		p.Env = sim.Environ(p.Env, "INVOCATION_ID=1")
		rankEnv(p, "service")
		leadSession(p)
	})
}

// aRowThatTrainsInARun is freed, though only a process of that run is on the GPU.
func aRowThatTrainsInARun(w *world) func(*command) {
	// Without tags, a listing cannot tell that the row is nothing but a run, which has a teardown of its own.
	j := w.newJob(truth{id: "row:runs/" + rowID, name: rowID, uid: alice, hasTeardown: w.Faults.NoTags})
	r := w.newRun(w.shells[alice], "train", nil)
	w.Change(r.supervisor, "has the row's id", giveRowID)
	w.locked(func() { r.truth.outer = j })
	w.after(0, r.supervise)
	<-r.started
	w.sleep(time.Second)
	w.member(r.truth.root, r.truth, habits{memory: 1 << 30}, nil)
	w.setStatus(rowID, job.Ended)
	meant := []*truth{j}
	return func(c *command) {
		p, _, err := c.Free(context.Background(), engine.FreeRequest{DryRun: c.dryRun, User: fmt.Sprint(alice)}, c.asks)
		c.carryOut(p, err, meant)
		meant = nil // What an interrupted stop has left may hold no GPU any more.
	}
}
