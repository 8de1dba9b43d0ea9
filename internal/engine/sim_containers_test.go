package engine_test

import (
	"strings"

	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
)

// aContainer is cancelled by its name or its first process, beside a twin. It may be restarted by its policy, and its engine may hang.
func aContainer(w *world) func(*command) {
	j := w.newJob(truth{uid: alice, id: "docker:ours"})
	ours := w.container("ours", "a", j)
	w.container("twin", "b", nil)
	if w.lively {
		w.Faults.EngineHangs = w.window(w.flaw(0.3))
	}
	w.locked(func() { w.mayAskTwice = true }) // The engine does not know of a signal that was sent without it.
	byName := w.chance(0.5)
	return func(c *command) {
		var first int
		w.Look(func(live []*sim.Process) {
			for _, p := range live {
				if p.Container == ours && p.InnerPID == 1 && p.UID == alice {
					first = p.PID
				}
			}
		})
		if byName || first == 0 {
			c.cancel(job.Selection{Jobs: []string{"docker:ours"}}, j)
			return
		}
		c.cancel(job.Selection{PIDs: []int{first}}, j)
	}
}

// container starts one whose processes are alice's or root's. Those of a nil job are strangers.
func (w *world) container(name, digit string, j *truth) job.Container {
	c := &sim.Container{Name: name, Always: w.chance(0.5)}
	c.Container = job.Container{Engine: job.Docker, ID: strings.Repeat(digit, 64)}
	uid, deaf := []int{alice, 0}[w.intN(2)], w.chance(0.5)
	c.Start = func() *sim.Process {
		first := w.fork(w.Init, "the first process of "+name, role{job: j}, func(p *sim.Process) {
			p.Container, p.InnerPID, p.UID = c.Container, 1, uid
			if uid == alice { // The fake driver lists another user's process as no process at all.
				p.Memory = 1 << 30
			}
			p.OnSignal = func(job.Signal) { w.onTerm(p, j, habits{deaf: deaf}) }
			leadSession(p)
		})
		w.fork(first, "a worker in "+name, role{job: j}, func(p *sim.Process) { p.InnerPID = 2 })
		return first
	}
	w.events.Go(w.Run(c, w.halted))
	return c.Container
}

// aContainerThatEndsWithItsWork has its trainer cancelled by PID. Its policy starts that again, even if its engine hangs.
func aContainerThatEndsWithItsWork(w *world) func(*command) {
	w.interruptChance = 0
	w.locked(func() { w.flaws++ })
	w.Faults = sim.Faults{EngineHangs: w.window(w.chance(0.5))}
	c := &sim.Container{Name: "wrapped", Always: true}
	c.Container = job.Container{Engine: job.Docker, ID: strings.Repeat("c", 64)}
	j := w.newJob(truth{uid: alice})
	c.Start = func() *sim.Process {
		wrapper := w.fork(w.Init, "a wrapper", role{}, func(p *sim.Process) {
			p.Container, p.InnerPID, p.UID = c.Container, 1, alice
			leadSession(p)
		})
		if j.root == nil {
			j.root = w.member(wrapper, j, habits{}, func(p *sim.Process) { p.InnerPID = 2 })
			j.id = job.PIDJob(j.root.PID)
			w.events.Go(func() {
				<-j.root.Died()
				w.Exit(wrapper)
			})
		}
		return wrapper
	}
	w.events.Go(w.Run(c, w.halted))
	return func(c *command) {
		if c.cancel(job.Selection{PIDs: []int{j.root.PID}}, j) == job.Gone && !j.root.Alive() {
			w.fail("a job is gone, though its container will start it again")
		}
	}
}

// aRunThatLeadsASharedContainer cannot end without the trainer that has come in by an exec.
func aRunThatLeadsASharedContainer(w *world) func(*command) {
	w.interruptChance = 0
	w.Faults = sim.Faults{ScanFails: w.window(w.chance(0.4)), ReadsFail: w.window(w.chance(0.4))}
	w.locked(func() { w.flaws++ })
	id := job.RunID("train@0123")
	j := w.newJob(truth{id: string(id), name: id.Name(), uid: alice})
	c := &sim.Container{Name: "shared", Container: job.Container{Engine: job.Docker, ID: strings.Repeat("d", 64)}}
	enter := func(p *sim.Process, innerPID int) {
		p.Container, p.InnerPID, p.UID = c.Container, innerPID, alice
		leadSession(p)
	}
	c.Start = func() *sim.Process {
		supervisor := w.fork(w.Init, "the supervisor", role{job: j, keeper: true}, func(p *sim.Process) {
			enter(p, 1)
			p.Comm, p.Args, p.Tag = "quench", []string{"quench", "run"}, id.Tag().As(job.RoleSupervisor)
			p.OnSignal = func(job.Signal) { w.Exit(p) }
		})
		j.root = w.member(supervisor, j, habits{}, func(p *sim.Process) {
			p.InnerPID, p.Tag, p.Env = 2, id.Tag().As(job.RoleMember), sim.Environ(p.Env, job.MarkerVar+"="+string(id))
		})
		return supervisor
	}
	w.events.Go(w.Run(c, w.halted))
	visitor := w.fork(w.Init, "a visitor's trainer", role{}, func(p *sim.Process) {
		enter(p, 9)
		p.Comm, p.Memory, p.Tag = "python", 1<<30, job.RunID("other@4567").Tag().As(job.RoleMember)
		p.Unreadable = true
	})
	return func(c *command) {
		c.cancel(job.Selection{Jobs: []string{id.Name()}}, j)
		if !visitor.Alive() {
			w.fail("another job has died with the run's container")
		}
	}
}

// aClientOfAStrangersContainer is attached to it beneath a timeout, which passes its TERM on.
func aClientOfAStrangersContainer(w *world) func(*command) {
	w.interruptChance = 0
	w.Faults = sim.Faults{}
	w.locked(func() { w.flaws++ }) // Nothing shows that the container is a stranger's, so the job is unverified.
	w.container("theirs", "b", nil)
	j := w.newJob(truth{uid: alice})
	j.root = w.member(w.shells[alice], j, habits{}, leadSession)
	j.id = job.PIDJob(j.root.PID)
	client := w.member(j.root, j, habits{}, func(p *sim.Process) {
		p.Comm, p.Args = "docker", []string{"docker", "attach", "theirs"}
	})
	w.Change(j.root, "becomes timeout", func(p *sim.Process) {
		p.Comm, p.Args = "timeout", []string{"timeout", "1h", "docker", "attach", "theirs"}
		p.OnSignal = func(job.Signal) {
			if client.Alive() {
				w.fail("TERM has been passed on to a stranger's container")
			}
			w.onTerm(p, j, habits{})
		}
	})
	return func(c *command) { c.cancel(job.Selection{PIDs: []int{j.root.PID}}, j) }
}

// anInstanceWithAVisitor has adopted an orphan of the row that has started it, and the trainer of somebody else.
func anInstanceWithAVisitor(w *world) func(*command) {
	w.interruptChance = 0
	w.Faults = sim.Faults{}
	j := w.newJob(truth{id: "row:runs/" + rowID, name: rowID, uid: alice, hasTeardown: true})
	j.root = w.member(w.shells[alice], j, habits{}, giveRowID)
	instance := w.fork(j.root, "its instance", role{}, func(p *sim.Process) {
		p.Comm, p.Serves, p.Env = "starter", job.ServesOutsiders, ""
		leadSession(p)
	})
	init := w.fork(instance, "the init of that", role{}, func(p *sim.Process) { p.Comm = "appinit" })
	w.member(init, j, habits{}, func(p *sim.Process) {
		p.Comm = "python"
		giveRowID(p)
		leadSession(p)
	})
	w.fork(init, "a visitor's trainer", role{}, func(p *sim.Process) {
		p.Comm, p.Memory = "python", 1<<30
		leadSession(p)
	})
	return func(c *command) { c.cancel(job.Selection{Jobs: []string{j.id}}, j) }
}
