package engine_test

import (
	"fmt"
	"time"

	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
)

// These scenarios put a stranger where it looks most like a part of the job.

// aJobByItsText is `quench kill`, beside programs that only mention the text.
func aJobByItsText(w *world) func(*command) {
	const text = "sweep.py"
	j := w.newJob(truth{uid: alice, id: "text:" + text})
	parent := w.shells[alice]
	if w.chance(0.3) {
		parent = w.member(parent, j, habits{}, func(p *sim.Process) {
			p.Comm, p.Args = "bash", []string{"bash", "-c", "for c in $(ls | grep " + text + "); do python $c; done"}
		})
	}
	w.tree(parent, j, func(p *sim.Process) {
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
	if w.flaw(0.3) { // Nothing shows whether these will come to run it.
		mention("bash", "bash", "-c", "f="+text+".log; tail -1 $f; f=other.py; python $f; true")
		mention("bash", "bash", "-c", "export LOG="+text+".log; tail -f $LOG & python other.py")
		mention("bash", "bash", "-c", "echo baseline for "+text+" > README; python other.py; true")
		mention("bash", "bash", "-c", "case $MODE in "+text+") python fit.py;; *) python other.py;; esac; true")
		mention("bash", "bash", "-c", "python other.py; true # Compare with "+text)
	}
	mention("bash", "bash", "-c", "bash <<E\nwhile pgrep -f "+text+"; do sleep 5; done; python other.py\nE\ntrue")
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
		if w.Faults == (sim.Faults{}) && w.flaw(0.5) { // No claim is inherited, so an orphan in it may be either row's.
			w.Change(run.supervisor, "has no id", func(p *sim.Process) { p.Env = sim.Environ(p.Env, rowVar+"=") })
		}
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

// aRunWhoseTmuxIsUsedLater is cancelled again when another job has a GPU in a new window of its server.
func aRunWhoseTmuxIsUsedLater(w *world) func(*command) {
	r := w.startRun(w.shells[alice], "train", nil, 0)
	r.mayLoseKeepers(0.3)
	<-r.started
	w.sleep(time.Second)
	server := w.fork(r.truth.root, "tmux", role{}, func(p *sim.Process) {
		p.Comm = "tmux: server"
		leadSession(p)
	})
	byName := job.Selection{Jobs: []string{"train"}}
	return func(c *command) {
		if c.cancel(byName, r.truth) != job.Gone || !w.sleep(time.Second) {
			return
		}
		w.fork(server, "a later job", role{}, func(p *sim.Process) {
			p.Env = sim.Environ(p.Env, fmt.Sprintf("TMUX=/tmp/tmux,%d,0", server.PID))
			p.Memory = 1 << 30
		})
		w.command(c.process.UID, "a repeated cancel", false, false).cancel(byName, r.truth)
	}
}

// aSupervisorThatOutlastsItsRun adopts a stranger from the run's tmux server, and the run is cancelled again.
func aSupervisorThatOutlastsItsRun(w *world) func(*command) {
	w.interruptChance = 0
	w.Faults = sim.Faults{} // Without the run's record, nothing says that it is over.
	r := w.newRun(w.shells[alice], "train", nil)
	r.lingers = 5 * time.Second
	w.after(0, r.supervise)
	<-r.started
	server := w.fork(r.truth.root, "tmux", role{}, func(p *sim.Process) {
		p.Comm = "tmux: server"
		leadSession(p)
	})
	byName := job.Selection{Jobs: []string{"train"}}
	return func(c *command) {
		if c.cancel(byName, r.truth) != job.Gone || server == nil || !w.sleep(time.Second) {
			return
		}
		w.fork(server, "a later job", role{}, leadSession)
		w.Exit(server)
		w.command(c.process.UID, "a repeated cancel", false, false).cancel(byName, r.truth)
	}
}

// aPaneThatKeepsARunsMarker is of an older server. Its user starts another job there once the run has gone.
func aPaneThatKeepsARunsMarker(w *world) func(*command) {
	w.interruptChance = 0
	w.Faults = sim.Faults{} // Without the run's record, nothing says when it has gone.
	server := w.fork(w.shells[alice], "tmux", role{}, func(p *sim.Process) {
		p.Comm = "tmux: server"
		leadSession(p)
	})
	r := w.startRun(w.shells[alice], "train", nil, 0)
	<-r.started
	return func(c *command) {
		if c.cancel(job.Selection{Jobs: []string{"train"}}, r.truth) != job.Gone || !w.sleep(time.Second) {
			return
		}
		w.fork(server, "a later job", role{}, func(p *sim.Process) {
			p.Env = sim.Environ(p.Env, job.MarkerVar+"="+r.truth.id, fmt.Sprintf("TMUX=/tmp/tmux,%d,0", server.PID))
			p.Comm, p.Terminal, p.Memory = "python", true, 1<<30
		})
	}
}

// aDriverOfADetachedRun is selected by a variable that the run which it has started has too.
func aDriverOfADetachedRun(w *world) func(*command) {
	const entry = "EXP=1"
	w.Faults.NoTags = false
	driver := w.newRun(w.shells[alice], "driver", nil)
	w.Change(driver.supervisor, "has the variable", func(p *sim.Process) { p.Env = sim.Environ(p.Env, entry) })
	w.after(0, driver.supervise)
	<-driver.started
	w.sleep(time.Second / 2)
	run := w.newRun(driver.truth.root, "train", nil)
	run.detached = true
	w.Change(run.supervisor, "detaches", func(p *sim.Process) {
		p.Env = sim.Environ(p.Env, entry, job.MarkerVar+"="+run.truth.id, job.OriginVar+"=")
	})
	w.after(0, run.supervise)
	meant := []*truth{run.truth, driver.truth}
	if w.flaw(0.3) {
		w.sometime(1, func() { driver.killKeepers(false) })
		meant = meant[:1] // What the driver's guard leaves need not have the variable.
	}
	return func(c *command) {
		w.locked(func() { driver.truth.condemned = driver.truth.condemned || !c.dryRun })
		c.cancel(job.Selection{Env: new(entry)}, meant...)
	}
}

// aBatchJobWithATerminal has a login shell beneath its notebook server, and another that has only inherited its id.
func aBatchJobWithATerminal(w *world) func(*command) {
	w.interruptChance = 0 // Only the first command sees the shell beneath the scheduler.
	labelled := func(p *sim.Process) { p.UID, p.Env = alice, sim.Environ("", batchVar+"="+batchID) }
	loginShell := func(p *sim.Process) {
		labelled(p)
		p.Comm, p.Args, p.Stdin = "bash", []string{"bash", "-l"}, "/dev/pts/1"
		leadSession(p)
	}
	trainer := func(p *sim.Process) { p.Comm, p.Args, p.Env = "python", []string{"trainer"}, "" }
	j := w.newJob(truth{id: "batch:" + batchID, name: batchID, uid: alice, hasTeardown: true})
	daemon := w.fork(w.Init, "the scheduler's daemon", role{}, func(p *sim.Process) { p.Comm = "batchd" })
	j.root = w.member(daemon, j, habits{}, labelled)
	server := j.root
	detaches := w.flaw(0.5) && !w.Faults.NoTags
	if detaches { // Nothing shows then whose the shell is, so quench can only suspect the trainer.
		server = w.member(w.Init, j, habits{}, labelled)
	}
	shell := w.fork(server, "a terminal of the job", role{job: j, lost: detaches}, loginShell)
	work := w.member(shell, j, habits{memory: 1 << 30}, trainer)
	w.fork(w.fork(w.Init, "a stranger's login", role{}, loginShell), "what is typed there", role{}, trainer)
	if w.chance(0.5) && w.Faults == (sim.Faults{}) {
		w.schedulerKills = j.root
	}
	return func(c *command) {
		if c.cancel(job.Selection{Jobs: []string{j.id}}, j) == job.Gone && work.Alive() {
			w.fail("a job is gone, though a trainer in its terminal has its GPU")
		}
	}
}
