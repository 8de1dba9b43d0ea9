package engine_test

import (
	"context"
	"fmt"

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
	if both := w.chance(0.6); w.flaw(0.4) {
		w.sometime(1, func() { r.killKeepers(both) })
	}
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
