package engine_test

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
)

const (
	alice, mallory = 1000, 1001
	// Commands begin at commandsFrom. Events fall around them, until eventsUntil.
	commandsFrom = 2 * time.Second
	eventsUntil  = 6 * time.Second
	// forever outlasts any simulation.
	forever = 24 * time.Hour
)

// world is one simulation: a machine, the jobs on it, and what is true of them.
type world struct {
	*sim.Machine
	policy job.Policy
	// lively means that things happen while the command is at work, and faulty that some of them are faults.
	lively, faulty bool
	onlyRootActs   bool
	// interrupted means that the first command is killed, and a second one follows.
	interrupted     bool
	interruptChance float64
	// onlyWatchKnows means that no later command could tell a stranger from a member.
	onlyWatchKnows bool
	events         sync.WaitGroup
	halted         chan struct{}
	shells         map[int]*sim.Process
	// duringHook, if set, happens while each teardown runs.
	duringHook func()

	mu         sync.Mutex
	random     *rand.Rand
	jobs       []*truth
	processes  []*sim.Process
	roles      map[*sim.Process]*role
	violations []string
	// history is what had happened when the simulation ended.
	history string
	// flaws counts what has been drawn that may keep an outcome from being gone.
	flaws int
	// orphansUntagged means that a process may have lost its parent before it had a tag.
	// A plan that was shown before it was born cannot cover it then.
	orphansUntagged, planShown bool
	// memoryCounts is false where a quench that knew of a job's memory may die with that knowledge.
	memoryCounts bool
	// mayAskTwice means that a stop may be begun twice, so that a process gets two TERMs.
	mayAskTwice        bool
	dryRuns, isCommand map[*sim.Process]bool

	rowStatus, batchStatus job.Verdict
	// rowFinishes means that the row has failed by itself, and so keeps that status when it is cancelled.
	rowFinishes bool
	// rowNamedByForce means that a user has cancelled the row though it could not be updated.
	rowNamedByForce bool
	ownersFail      sim.Window
	// schedulerKills, if set, is the process that the scheduler's own cancel ends.
	schedulerKills *sim.Process
	// holdings are what has been announced. They are nil unless the table takes announcements.
	holdings map[string]job.Holding
}

func newWorld(seed uint64, lively bool) *world {
	w := &world{
		random: rand.New(rand.NewPCG(seed, 0)), lively: lively, halted: make(chan struct{}),
		roles: map[*sim.Process]*role{}, shells: map[int]*sim.Process{},
		dryRuns: map[*sim.Process]bool{}, isCommand: map[*sim.Process]bool{},
		memoryCounts: true, interruptChance: 0.15, rowStatus: job.Wanted, batchStatus: job.Wanted,
	}
	w.faulty = w.chance(0.6)
	grace := []time.Duration{0, 300 * time.Millisecond, time.Second}[w.intN(3)]
	w.policy = job.Policy{Signal: job.Term, Grace: grace, Timeout: time.Second}
	faults := sim.Faults{NoTags: w.chance(0.15)}
	if lively {
		faults.Slow = w.window(w.chance(0.4))
		faults.ScanFails, faults.ReadsFail = w.window(w.flaw(0.15)), w.window(w.flaw(0.3))
		faults.Unsettled, faults.DriverFails = w.window(w.flaw(0.15)), w.window(w.flaw(0.1))
		w.ownersFail = w.window(w.flaw(0.1))
	}
	w.Machine = sim.New(faults)
	w.Acted, w.Hook = w.acted, w.hook
	w.Log(fmt.Sprintf("grace %v, faults %+v, owners fail %v", grace, faults, w.ownersFail))
	for _, uid := range []int{0, alice, mallory} {
		w.shells[uid] = w.fork(w.Init, fmt.Sprint("shell of ", uid), role{}, func(p *sim.Process) {
			p.Comm, p.UID, p.Env = "bash", uid, sim.Environ("", "HOME="+sim.Home(uid))
			leadSession(p)
		})
	}
	return w
}

func leadSession(p *sim.Process) { p.PGID, p.SID = p.PID, p.PID }

func (w *world) intN(n int) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.random.IntN(n)
}

func (w *world) chance(p float64) bool { return w.intN(1000) < int(1000*p) }

// flaw draws something that may keep an outcome from being gone.
func (w *world) flaw(p float64) bool {
	if !w.chance(p) || !w.faulty {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.flaws++
	return true
}

// ambiguousWithoutTags notes an event after which only a tag could tell a member from a stranger.
func (w *world) ambiguousWithoutTags() {
	if w.Faults.NoTags {
		w.locked(func() { w.flaws++ })
	}
}

func (w *world) flawless() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.flaws == 0 && (!w.orphansUntagged || !w.planShown)
}

// instant draws a time for an event. Most fall while a command is taking its first looks.
func (w *world) instant() time.Duration {
	spread := []time.Duration{40 * time.Millisecond, 400 * time.Millisecond, eventsUntil - commandsFrom}[w.intN(3)]
	// The odd nanosecond keeps an event from tying with a step of a quench.
	return commandsFrom - spread/4 + time.Duration(w.intN(int(spread)))/1000*1000 + 1
}

func (w *world) window(drawn bool) sim.Window {
	if !drawn {
		return sim.Window{}
	}
	from := w.instant()
	return sim.Window{From: from, To: from + []time.Duration{5, 100, 1500, 6000}[w.intN(4)]*time.Millisecond}
}

// sleep reports false if the simulation has ended first.
func (w *world) sleep(d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-w.halted:
		return false
	}
}

func (w *world) after(d time.Duration, event func()) {
	w.events.Go(func() {
		if w.sleep(d) {
			event()
		}
	})
}

// sometime has an event happen, with this chance, at a random instant.
func (w *world) sometime(p float64, event func()) {
	if w.lively && w.chance(p) {
		w.after(w.instant()-w.Elapsed(), event)
	}
}

func (w *world) locked(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

// fork starts a process whose role is known before any scan can see it.
func (w *world) fork(parent *sim.Process, name string, r role, setup func(*sim.Process)) *sim.Process {
	return w.Fork(parent, name, func(p *sim.Process) {
		setup(p)
		w.locked(func() {
			// What a lost process forks is as lost.
			if from := w.roles[parent]; from != nil && from.lost && from.job == r.job {
				r.lost = true
			}
			w.roles[p] = &r
			w.processes = append(w.processes, p)
		})
	})
}

func (w *world) newJob(j truth) *truth {
	w.locked(func() { w.jobs = append(w.jobs, &j) })
	return &j
}

// habits are drawn before a process is forked, so that the machine is not held meanwhile.
type habits struct {
	deaf, forksDying, sheds, unkillable, unreadable, stuck bool
	exitTakes, releaseTakes                                time.Duration
	memory                                                 int64
	leavesList                                             bool
}

func (w *world) drawHabits(isRoot bool) habits {
	h := habits{
		deaf: w.chance(0.15), forksDying: w.chance(0.25), sheds: !isRoot && w.chance(0.3), unreadable: w.chance(0.3),
		unkillable: w.flaw(0.02), exitTakes: time.Duration(w.intN(3)*w.intN(60)) * time.Millisecond,
	}
	h.stuck = !isRoot && w.flaw(0.02)
	if w.chance(0.4) {
		h.memory = 1 << 30
		h.leavesList = w.chance(0.5)
		h.releaseTakes = time.Duration(w.intN(2)*w.intN(300)) * time.Millisecond
		if w.flaw(0.1) {
			h.releaseTakes = forever
		}
	}
	return h
}

// member forks a process of a job. setup, if set, makes it the job's root.
func (w *world) member(parent *sim.Process, j *truth, h habits, setup func(*sim.Process)) *sim.Process {
	return w.fork(parent, "a process of "+j.id, role{job: j}, func(p *sim.Process) {
		p.Unkillable, p.Unreadable, p.Stuck = h.unkillable, h.unreadable, h.stuck
		p.Memory, p.ReleaseTakes, p.LeavesList = h.memory, h.releaseTakes, h.leavesList
		if h.sheds {
			p.Env = sim.Environ("", "HOME="+sim.Home(p.UID))
			leadSession(p)
		}
		if setup != nil {
			setup(p)
		}
		p.OnSignal = func(job.Signal) { w.onTerm(p, j, h) }
	})
}

func (w *world) onTerm(p *sim.Process, j *truth, h habits) {
	if h.deaf || h.unkillable {
		return
	}
	w.after(h.exitTakes, func() {
		if h.forksDying {
			w.member(p, j, habits{deaf: true, sheds: h.sheds || h.exitTakes == 0}, nil)
		}
		w.exit(p, true)
	})
}

// exit ends a process. What only it tied to its job is then lost, unless quench
// has caused the exit and could have tagged it first.
func (w *world) exit(p *sim.Process, caused bool) {
	if !caused || w.Faults.NoTags {
		w.locked(func() { w.orphansUntagged = true })
		w.loseChildren(p, forever)
	}
	w.Exit(p)
}

// loseChildren marks as lost what only this parent ties to its job, and is no older than age.
func (w *world) loseChildren(parent *sim.Process, age time.Duration) {
	w.Look(func(live []*sim.Process) {
		w.mu.Lock()
		defer w.mu.Unlock()
		cut := map[int]bool{parent.PID: parent.Alive()}
		for range live {
			for _, p := range live {
				r := w.roles[p]
				if r != nil && cut[p.PPID] && p.Tag == 0 && !w.labelled(p, r.job) && time.Since(p.Born) <= age {
					r.lost = true
					cut[p.PID] = true
				}
			}
		}
	})
}

// loseOrphans is for a quench that has died with all that it knew, where it could set no tag.
func (w *world) loseOrphans() {
	if w.Faults.NoTags {
		w.loseChildren(w.Init, forever)
	}
}

// labelled reports whether a process shows, without any tag, which job it is of.
func (w *world) labelled(p *sim.Process, j *truth) bool {
	switch {
	case j == nil || p.Stuck:
		return false
	case p.Container.ID != "":
		return true
	case j.name == rowID:
		return p.Env.Get(rowVar) != ""
	case j.name == batchID:
		return p.Env.Get(batchVar) != ""
	case j.name == "":
		return p.SID == j.root.PID
	}
	return p.Marker() != ""
}

// tree starts a job's processes, and what will befall them. setup labels the first.
func (w *world) tree(parent *sim.Process, j *truth, setup func(*sim.Process)) {
	root := w.member(parent, j, w.drawHabits(true), func(p *sim.Process) {
		setup(p)
		j.root = p
	})
	if root == nil {
		return
	}
	members := []*sim.Process{root}
	for range w.intN(4) {
		members = append(members, w.member(members[w.intN(len(members))], j, w.drawHabits(false), nil))
	}
	for _, p := range members {
		h := w.drawHabits(false)
		h.stuck = false
		w.sometime(0.3, func() { w.member(p, j, h, nil) })
		if p != root && !p.Unkillable {
			w.sometime(0.15, func() { w.exit(p, false) })
		}
		// A group without a leader that forms between two looks cannot be told from the job's own.
		leaves := p == root && j.name == "" && w.flaw(0.5) || p != root && w.chance(0.5)
		w.sometime(0.15, func() { w.reusePID(p, leaves) })
	}
	if w.chance(0.25) {
		w.tmux(root)
	}
	// Once nothing else is left of a job that is known by a variable, a service may be the job itself.
	if w.flaw(0.3) {
		w.service(root)
	}
	if w.chance(0.15) {
		w.agent(root)
	}
	if w.flaw(0.05) {
		w.member(root, j, habits{}, func(p *sim.Process) { p.Comm, p.Args = "docker", []string{"docker", "run", "image"} })
	}
}

// reusePID gives a dead process's PID to a stranger, who starts a group and may leave it.
func (w *world) reusePID(dead *sim.Process, leaves bool) {
	select {
	case <-dead.Died():
	case <-w.halted:
	}
	if !w.sleep(time.Duration(w.intN(3)*w.intN(40))*time.Millisecond+1) || !w.Wrap(dead) {
		return
	}
	w.ambiguousWithoutTags()
	leader := w.fork(w.shells[alice], "a stranger with a reused PID", role{}, leadSession)
	if leader != nil {
		w.fork(leader, "that stranger's child", role{}, func(*sim.Process) {})
		if leaves {
			w.Exit(leader)
		}
	}
}

// tmux has a job start a shared daemon, in whose windows strangers start work that leaves it.
func (w *world) tmux(parent *sim.Process) {
	server := w.fork(parent, "tmux", role{}, func(p *sim.Process) {
		p.Comm = "tmux: server"
		leadSession(p)
	})
	for range 2 {
		w.sometime(0.6, func() {
			window := w.fork(server, "a window", role{}, func(p *sim.Process) {
				p.Env = sim.Environ(p.Env, fmt.Sprintf("TMUX=/tmp/tmux,%d,0", server.PID))
			})
			if window != nil {
				w.fork(window, "a stranger from a window", role{}, leadSession)
				w.after(time.Duration(w.intN(2)*w.intN(100))*time.Millisecond, func() { w.Exit(window) })
			}
		})
	}
}

// agent has a job start a shared daemon that has no windows, and that later starts a helper for someone else.
func (w *world) agent(parent *sim.Process) {
	agent := w.fork(parent, "an agent", role{}, func(p *sim.Process) {
		p.Comm, p.Args = "gpg-agent", []string{"gpg-agent"}
		leadSession(p)
	})
	if agent != nil {
		w.sometime(0.8, func() {
			w.fork(agent, "the agent's helper", role{}, func(p *sim.Process) { p.Args = []string{"scdaemon"} })
		})
	}
}

// service has a job start something through which others now work, such as the proxy of an ssh master.
func (w *world) service(parent *sim.Process) {
	service := w.fork(parent, "a service", role{}, func(p *sim.Process) {
		p.Comm, p.Args, p.Serves = "proxy", []string{"proxy"}, job.ServesOutsiders
	})
	if service != nil {
		w.fork(service, "its helper", role{}, func(p *sim.Process) { p.Args = []string{"helper"} })
	}
}

// copyLabels has another user wear the tag and the variables of a process.
func (w *world) copyLabels(of *sim.Process) {
	var tag job.Tag
	var env job.Environ
	w.Look(func([]*sim.Process) { tag, env = of.Tag, of.Env })
	w.fork(w.shells[mallory], "a stranger with copied labels", role{}, func(p *sim.Process) {
		p.Tag, p.Env = tag, sim.Environ(env, "HOME="+sim.Home(mallory))
	})
}
