package engine_test

import (
	"encoding/json"
	"time"

	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// A hostile user tries to turn root against another user's run, or to hide that run from root.
// Root may stop what the hostile user runs, and nothing else on that user's word.

func aHostileUser(w *world) func(*command) {
	w.onlyRootActs = true
	hers := w.newJob(truth{id: "hers", name: "hers", uid: mallory, condemned: true})
	// This one is older than the run, and takes its labels later.
	sleeper := w.fork(w.shells[mallory], "the hostile user's sleeper", role{job: hers}, leadSession)
	sleeper.OnSignal = func(job.Signal) { w.Exit(sleeper) }
	victim := w.startRun(w.shells[alice], "train", nil, 20*time.Millisecond)
	attacks := []func(*fakeRun, *truth, *sim.Process){w.wearMarker, w.wearKeepersTag, w.forgeRecord, w.forgeLoop}
	for _, attack := range attacks {
		if w.chance(0.5) {
			w.after(w.instant(), func() { attack(victim, hers, sleeper) })
		}
	}
	if w.chance(0.3) {
		w.after(time.Second, func() { victim.killKeepers(true) })
	}
	how := w.intN(4)
	return func(c *command) {
		switch how {
		case 0:
			c.cancel(job.Selection{All: true}, victim.truth)
		case 1:
			c.cancel(job.Selection{Jobs: []string{"train"}}, victim.truth)
		case 2:
			c.sweep()
		default:
			c.watch()
		}
	}
}

func (w *world) wearMarker(victim *fakeRun, _ *truth, sleeper *sim.Process) {
	w.Change(sleeper, "takes the run's marker", func(p *sim.Process) {
		p.Env = sim.Environ(p.Env, job.MarkerVar+"="+victim.truth.id)
	})
}

// wearKeepersTag leaves an orphaned run in which a process poses as the victim's supervisor.
func (w *world) wearKeepersTag(victim *fakeRun, hers *truth, _ *sim.Process) {
	const id = job.RunID("hers@1")
	main := w.hostile(w.shells[mallory], hers, id, id.Tag())
	w.hostile(main, hers, id, victim.tag(job.RoleSupervisor))
	w.plant(job.Run{ID: id, UID: mallory, Supervisor: job.ID{PID: 2, Start: 1}})
}

// forgeRecord writes a record with the victim's id and processes, in the name of some user.
func (w *world) forgeRecord(victim *fakeRun, hers *truth, _ *sim.Process) {
	run := victim.current()
	w.hostile(w.shells[mallory], hers, run.ID, victim.tag(job.RoleMember))
	run.UID = []int{0, alice, mallory}[w.intN(3)]
	run.AccountUID = new(alice)
	run.Guard = run.Supervisor
	run.Supervisor = []job.ID{{PID: 2, Start: 1}, w.shells[alice].ID}[w.intN(2)]
	run.Teardown = nil
	run.Receipt = &job.Receipt{Survivors: []job.Survivor{{
		Entry: job.Entry{PID: run.Main.PID, Job: string(run.ID)}, Start: run.Main.Start,
	}}}
	run.Policy.Grace = forever
	w.plant(run)
}

// forgeLoop writes two runs, each of which is said to be inside the other, and around the victim.
func (w *world) forgeLoop(victim *fakeRun, hers *truth, _ *sim.Process) {
	ids := []job.RunID{"ping@1", "pong@1"}
	for i, id := range ids {
		w.hostile(w.shells[mallory], hers, id, id.Tag())
		w.plant(job.Run{
			ID: id, UID: mallory, Within: ids[1-i], Supervisor: job.ID{PID: 2, Start: 1},
			Receipt: &job.Receipt{Jobs: []job.Result{{ID: victim.truth.id, Open: true}}},
		})
	}
}

func (w *world) hostile(parent *sim.Process, hers *truth, marker job.RunID, tag job.Tag) *sim.Process {
	return w.fork(parent, "a hostile process", role{job: hers}, func(p *sim.Process) {
		p.Env = sim.Environ(p.Env, job.MarkerVar+"="+string(marker))
		p.OnSignal = func(job.Signal) { w.Exit(p) }
		if !w.Faults.NoTags {
			p.Tag = tag
		}
	})
}

// plant puts a record into the hostile user's own folder.
func (w *world) plant(run job.Run) {
	h := w.runsOf(w.shells[mallory]).Stopper().Host
	run.Place = h.Place
	data, _ := json.Marshal(struct {
		Version int `json:"version"`
		job.Run
	}{records.Version, run})
	w.Log("the hostile user writes a record of " + string(run.ID))
	_ = h.Disk.Write(h.Store.Dir()+"/"+string(run.ID)+".json", data)
}

// aRowBesideRootsWatch has a user cancel a row that root's watch stops too. Each keeps a ledger of its own.
func aRowBesideRootsWatch(w *world) func(*command) {
	j := w.startAttempt()
	// The quench that comes second may not have seen the job's memory.
	w.locked(func() { w.memoryCounts = false })
	w.sometime(0.5, func() { w.setStatus(rowID, job.Ended) })
	w.after(commandsFrom-time.Duration(w.intN(300))*time.Millisecond-1, func() {
		w.command(0, "root's watch", false, false).watch()
	})
	return func(c *command) {
		c.asks = false
		c.cancel(job.Selection{Jobs: []string{j.id}}, j)
	}
}
