package engine_test

import (
	"sync"
	"time"

	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
)

// startBareRun leaves a process of a run that has no keeper, record or variable, and so shows only its tag.
func (w *world) startBareRun(name string) *truth {
	tag := job.RunID(name + "@0123").Tag().As(job.RoleMember)
	j := w.newJob(truth{id: string(tag.ID()), name: name, uid: alice})
	j.root = w.member(w.Init, j, habits{}, func(p *sim.Process) {
		p.UID, p.Env, p.Tag = alice, sim.Environ("", "HOME="+sim.Home(alice)), tag
		leadSession(p)
	})
	return j
}

// someRunsByPattern cancels a name and a pattern, beside runs that neither of them selects.
func someRunsByPattern(w *world) func(*command) {
	first := w.startRun(w.shells[alice], "sweep-1", nil, 0)
	first.mayLoseKeepers(0.3)
	meant := []*truth{first.truth}
	w.startRun(w.shells[alice], "sweeper", nil, 0)
	patterns := job.Patterns{"sweep-*"}
	if !w.Faults.NoTags {
		meant = append(meant, w.startBareRun("train"))
		w.startBareRun("other")
		patterns = append(patterns, "train")
	}
	return func(c *command) { c.cancel(job.Selection{Patterns: patterns}, meant...) }
}

// aDriverThatStartsTheNextRun answers the stop of one run with another that matches too. The
// selection is not gone while that lives, however the look for it has gone.
func aDriverThatStartsTheNextRun(w *world) func(*command) {
	const entry, settles, savesFor = "EXP=1", time.Second, time.Second / 4
	w.Faults.NoTags = false
	w.policy.Grace = time.Second
	w.locked(func() { w.flaws++ })
	// Reads begin to fail at about the time when the first run is concluded.
	failsFrom := settles + commandsFrom + savesFor + time.Duration(w.intN(100))*time.Millisecond
	w.Faults.ReadsFail = sim.Window{From: failsFrom, To: eventsUntil}
	newRun := func(name string) *fakeRun {
		r := w.newRun(w.shells[alice], name, nil)
		r.wedged = false
		w.Change(r.supervisor, "has the variable", func(p *sim.Process) { p.Env = sim.Environ(p.Env, entry) })
		w.after(0, r.supervise)
		return r
	}
	first := newRun("sweep-1")
	<-first.started
	w.sleep(settles)
	var once sync.Once
	losesKeepers := w.chance(0.3)
	w.fork(first.truth.root, "a trainer that saves", role{job: first.truth}, func(p *sim.Process) {
		p.OnSignal = func(job.Signal) {
			w.after(savesFor, func() { w.Exit(p) })
			w.after(0, func() {
				once.Do(func() {
					next := newRun("sweep-2")
					w.locked(func() { next.truth.condemned = true })
					if losesKeepers {
						w.after(50*time.Millisecond, func() { next.killKeepers(true) })
					}
				})
			})
		}
	})
	selection := []job.Selection{{Patterns: job.Patterns{"sweep-*"}}, {All: true}, {Env: new(entry)}}[w.intN(3)]
	return func(c *command) {
		if c.cancel(selection, first.truth) != job.Gone || w.interrupted {
			return
		}
		next := w.named(func(j *truth) bool { return j.name == "sweep-2" })
		w.checkGone("the cancel of all that matches", next)
	}
}
