package engine_test

import (
	"time"

	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
)

// These scenarios put a stranger where it looks most like a part of the job.

// aJobByItsText is `quench kill`, beside programs that only mention the text.
func aJobByItsText(w *world) func(*command) {
	const text = "sweep.py"
	j := w.newJob(truth{uid: alice, id: "text:" + text})
	w.tree(w.shells[alice], j, func(p *sim.Process) {
		p.Args = []string{"python", text}
		leadSession(p)
	})
	mention := func(comm string, args ...string) {
		p := w.fork(w.shells[alice], comm+", which mentions the text", role{}, func(p *sim.Process) {
			p.Comm, p.Args = comm, args
			leadSession(p)
		})
		w.fork(p, "the child of "+comm, role{}, func(*sim.Process) {})
	}
	mention("vim", "vim", text)
	mention("tmux: server", "tmux", "new", "python "+text)
	mention("bash", "bash", "-c", "tail -f "+text+".log | grep loss")
	mention("bash", "bash", "-euo", "pipefail", "-c", "LOG="+text+".log; tail -f $LOG & python other.py")
	mention("flock", "flock", "lock", "quench", "run", "--follow", text+".log", "--", "python", "other.py")
	follower := w.startRun(w.shells[alice], "follower", nil, 0)
	w.Change(follower.supervisor, "mentions the text", func(p *sim.Process) {
		p.Args = []string{"quench", "run", "--", "sh", "-c", "tail -f " + text + ".log & python other.py"}
	})
	w.fork(w.shells[mallory], "another user's job", role{}, func(p *sim.Process) { p.Args = []string{"python", text} })
	for _, flag := range []string{"--log", "--receipt", "--follow", "--done-on"} {
		other := w.startRun(w.shells[alice], flag[2:], nil, 0)
		w.Change(other.supervisor, "mentions the text", func(p *sim.Process) {
			p.Args = []string{"quench", "run", flag, text + ".log", "--", "python"}
		})
	}
	return func(c *command) { c.cancel(job.Selection{Text: new(text)}, j) }
}

// aRowThatStartsAnother has the job of a cancelled row be the parent of a wanted row's.
func aRowThatStartsAnother(w *world) func(*command) {
	j := w.startAttempt()
	withOwnID := func(p *sim.Process) { p.Env = sim.Environ(p.Env, rowVar+"="+wantedRowID) }
	child := w.fork(j.root, "the job of another row", role{}, withOwnID)
	w.fork(child, "a worker of that job", role{}, func(*sim.Process) {})
	if w.chance(0.5) {
		// The keepers of this run inherit the first row's id, and only its job has the second.
		run := w.newRun(j.root, "second", nil)
		run.env = []string{rowVar + "=" + wantedRowID}
		w.after(0, run.supervise)
	}
	if w.chance(0.5) {
		return func(c *command) { c.cancel(job.Selection{Jobs: []string{j.id}}, j) }
	}
	// Only a watch that has read a process before it wipes its id can know of that id.
	if w.Faults == (sim.Faults{}) {
		w.after(commandsFrom+time.Second+1, func() {
			w.Change(child, "sets its title", func(p *sim.Process) { p.Env = "" })
		})
		w.locked(func() { w.onlyWatchKnows = true })
	}
	w.after(commandsFrom+2*time.Second+1, func() { w.setStatus(rowID, job.Ended) })
	return (*command).watch
}

// aWorkerThatRetries answers TERM by claiming its row again, once that has been requeued.
func aWorkerThatRetries(w *world) func(*command) {
	first := w.newJob(truth{id: "row:runs/" + rowID, name: rowID, uid: alice, hasTeardown: true})
	retry := func(worker *sim.Process) {
		// A worker that is too slow for the grace, or that no look shows, gets its KILL as any other.
		if w.policy.Grace == 0 || w.Faults.ScanFails != (sim.Window{}) {
			return
		}
		w.setStatus(rowID, job.Wanted)
		second := w.newJob(truth{id: first.id, name: rowID, uid: alice, root: worker})
		w.Change(worker, "claims its row again", func(p *sim.Process) {
			p.Env = sim.Environ(p.Env, claimVar+"="+time.Now().Format(time.RFC3339Nano))
			w.locked(func() { w.roles[p].job = second })
		})
		w.fork(worker, "a child of the second attempt", role{job: second}, func(*sim.Process) {})
		if w.chance(0.5) {
			// This helper has only the tag that the worker got in the first attempt.
			w.locked(func() { w.flaws++ })
			withoutID := func(p *sim.Process) { p.Env = "" }
			shell := w.fork(worker, "a shell of the second attempt", role{job: second}, withoutID)
			w.fork(shell, "its background helper", role{job: second}, withoutID)
			w.Exit(shell)
		}
		if w.Faults == (sim.Faults{}) && w.sleep(w.policy.Grace*2/3) {
			w.Change(worker, "releases its claim", func(p *sim.Process) { p.Env = sim.Environ(p.Env, rowVar+"=") })
		}
	}
	worker := w.fork(w.shells[alice], "a pooled worker", role{job: first}, func(p *sim.Process) {
		p.Env = sim.Environ(p.Env, rowVar+"="+rowID, claimVar+"="+time.Now().Format(time.RFC3339Nano))
		p.OnSignal = func(job.Signal) { w.after(20*time.Millisecond+1, func() { retry(p) }) }
		p.Memory = 1 << 30
		first.root = p
	})
	w.member(worker, first, habits{deaf: true}, nil)
	w.ambiguousWithoutTags()
	w.after(commandsFrom-1, func() { w.setStatus(rowID, job.Ended) })
	return (*command).watch
}
