package engine_test

import (
	"fmt"
	"time"

	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
)

const (
	// hopTakes is shorter than the time between a scan's last read and the first signal.
	hopTakes = 1700*time.Microsecond + 7
	// hops outlast the longest grace and the time to verify together.
	hops = 1500
)

// aRunThatOutrunsEveryLook has a member that forks and exits, so that each signal comes too late.
func aRunThatOutrunsEveryLook(w *world) func(*command) {
	r := w.startRun(w.shells[alice], "train", nil, 0)
	// Nothing may kill a group that has a stranger in it, so only there may the job win.
	sharesGroup := w.flaw(0.5)
	w.after(commandsFrom-10*time.Millisecond, func() {
		<-r.started
		hopper := w.fork(r.truth.root, "a hopper", role{job: r.truth}, leadGroup)
		if sharesGroup {
			w.fork(w.shells[alice], "a stranger in its group", role{}, func(p *sim.Process) { p.PGID = hopper.PID })
		}
		w.hop(hopper, r.truth)
	})
	return func(c *command) { c.cancel(job.Selection{Jobs: []string{"train"}}, r.truth) }
}

func (w *world) hop(hopper *sim.Process, j *truth) {
	for range hops {
		if hopper == nil || !w.sleep(hopTakes) {
			return
		}
		next := w.fork(hopper, "a hopper", role{job: j}, func(*sim.Process) {})
		w.Exit(hopper)
		hopper = next
	}
}

// aRunThroughSudo leaves a holder with no tag, variable or parent, in a run that has no cgroup and loses its keepers.
func aRunThroughSudo(w *world) func(*command) {
	w.onlyRootActs = true
	w.locked(func() { w.flaws++ })
	r := w.startRun(w.shells[alice], "train", nil, 0)
	w.after(time.Second, func() {
		<-r.started
		sudo := w.fork(r.truth.root, "sudo", role{job: r.truth}, func(p *sim.Process) {
			p.UID, p.Tag, p.Env = 0, 0, sim.Environ("", fmt.Sprint("SUDO_UID=", alice))
		})
		// It is lost to the stop and to the teardown, but not to the outcome.
		w.fork(sudo, "a holder under sudo", role{job: r.truth, lost: true}, func(p *sim.Process) {
			p.Memory = 1 << 30
			leadSession(p)
		})
		w.Exit(sudo)
		r.killKeepers(true)
	})
	return func(c *command) {
		if c.cancel(job.Selection{Jobs: []string{"train"}}) == job.Gone && !w.interrupted {
			w.fail("a run is gone, though what it has started under sudo has its GPU")
		}
	}
}
