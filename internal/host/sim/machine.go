// Package sim is a fake machine that knows whose each process really is. It is
// for tests only, and must run inside testing/synctest, whose clock it uses.
package sim

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/job"
)

const (
	tick = 10 * time.Millisecond
	// uptime is how long the machine has been up when a simulation begins.
	uptime = time.Hour
	// pidStep leaves free PIDs between processes, as threads and short commands do.
	pidStep = 3
	pidLap  = 1 << 15
)

// Window is a span of time since the machine was made. The zero Window is never.
type Window struct{ From, To time.Duration }

// Faults are what goes wrong with the machine itself.
type Faults struct {
	// ScanFails is when /proc cannot be listed, and ReadsFail when the Unreadable processes cannot be read.
	ScanFails, ReadsFail Window
	// Slow is when scans take far longer, and Unsettled when they lose the race with new processes.
	Slow, Unsettled Window
	DriverFails     Window
	DiskFails       Window
	EngineHangs     Window
	// NoTags means that the hard limit on file locks is finite.
	NoTags bool
}

// Process is a process, with what no scan can tell.
type Process struct {
	job.Process
	// Name is how the history calls it.
	Name string
	Born time.Time
	// OnSignal is its habit. It is called for every signal but KILL, CONT and STOP.
	OnSignal   func(job.Signal)
	Unkillable bool
	Subreaper  bool
	// Unreadable means that reads of it fail during Faults.ReadsFail. Stuck means that its memory can never be read.
	Unreadable, Stuck bool
	// Memory is what it has on the GPU, and ReleaseTakes how long the driver keeps that after a signal has ended it.
	Memory       int64
	ReleaseTakes time.Duration
	// LeavesList means that the driver stops listing it at its death, whatever memory it still has.
	LeavesList bool
	// Serves is what its sockets and pipes show.
	Serves job.Service

	// heirs are the forks that keep its memory.
	heirs     []*Process
	signalled bool
	died      chan struct{}
	diedAt    time.Time
}

// Died is closed when the process has.
func (p *Process) Died() <-chan struct{} { return p.died }

// Alive reports whether it has not.
func (p *Process) Alive() bool {
	select {
	case <-p.died:
		return false
	default:
		return true
	}
}

// HoldsMemory reports whether the driver still counts its memory.
func (p *Process) HoldsMemory() bool {
	releasing := p.signalled && time.Since(p.diedAt) < p.ReleaseTakes
	return p.Memory > 0 && (p.Alive() || releasing || slices.ContainsFunc(p.heirs, (*Process).Alive))
}

// Inherit makes a child that is being set up a copy of its parent, which shares its GPU.
func (p *Process) Inherit(parent *Process) {
	p.Forked = true
	p.Args = parent.Args
	p.Holds = parent.Holds
	parent.heirs = append(parent.heirs, p)
}

// Machine is the fake machine.
type Machine struct {
	Faults Faults
	// Init is PID 1.
	Init *Process
	// Acted hears of everything that a quench does to a process, before it is done. The signal is 0 for a tag.
	Acted func(by, on *Process, signal job.Signal)
	// Hook stands in for a user's command, and returns when that has ended.
	Hook func(by *Process, name string, as *job.Account)

	began time.Time

	mu      sync.Mutex
	live    map[int]*Process
	all     []*Process
	lastPID int
	forks   uint64
	// exit is closed, and replaced, whenever a process dies.
	exit       chan struct{}
	locks      map[control.Address]*Process
	listeners  map[control.Address]*Listener
	files      map[string]file
	history    []string
	containers []*Container
}

// New returns a machine that runs only init.
func New(faults Faults) *Machine {
	m := &Machine{
		Faults: faults, began: time.Now(), live: map[int]*Process{}, lastPID: 100, exit: make(chan struct{}),
		locks: map[control.Address]*Process{}, listeners: map[control.Address]*Listener{}, files: map[string]file{},
	}
	m.Init = &Process{Name: "init", Subreaper: true, died: make(chan struct{})}
	m.Init.Process = job.Process{ID: job.ID{PID: 1, Start: 1}, PGID: 1, SID: 1, Comm: "init", State: 'S'}
	m.live[1] = m.Init
	return m
}

// Elapsed is the time since the machine was made.
func (m *Machine) Elapsed() time.Duration { return time.Since(m.began) }

func (m *Machine) during(w Window) bool { return w.From <= m.Elapsed() && m.Elapsed() < w.To }

func (m *Machine) ticks() uint64 { return uint64((uptime + m.Elapsed()) / tick) }

// Log adds a line to the history.
func (m *Machine) Log(line string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.log(line)
}

func (m *Machine) log(line string) {
	m.history = append(m.history, fmt.Sprintf("%9.4fs  %s", m.Elapsed().Seconds(), line))
}

// History is all that has happened, a line for each event.
func (m *Machine) History() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return strings.Join(m.history, "\n")
}

func (p *Process) String() string { return fmt.Sprintf("%s (pid %d)", p.Name, p.PID) }

// Fork starts a child that inherits what a real one would. setup, which is called
// before any scan can see the child, changes the rest. Fork returns nil if the parent is dead.
func (m *Machine) Fork(parent *Process, name string, setup func(*Process)) *Process {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !parent.Alive() {
		return nil
	}
	m.lastPID += pidStep
	m.forks += pidStep
	for m.inUse(m.lastPID) {
		m.lastPID++
	}
	p := &Process{Name: name, Born: time.Now(), died: make(chan struct{})}
	p.Process = job.Process{
		ID: job.ID{PID: m.lastPID, Start: m.ticks()}, PPID: parent.PID, PGID: parent.PGID, SID: parent.SID,
		State: 'S', Threads: 1, Comm: "python", Args: []string{"python", name},
		Tag: parent.Tag, UID: parent.UID, Env: parent.Env, Container: parent.Container,
	}
	setup(p)
	if p.Memory > 0 {
		p.Holds = []job.Hold{{Node: deviceNode}}
	}
	m.live[p.PID] = p
	m.all = append(m.all, p)
	m.log(fmt.Sprintf("%v forks %v", parent, p))
	return p
}

// inUse reports whether the kernel would skip this PID. One that the driver still lists is
// skipped too: nothing could tell its memory from that of the PID's next owner.
func (m *Machine) inUse(pid int) bool {
	if slices.ContainsFunc(m.all, func(p *Process) bool { return p.PID == pid && p.HoldsMemory() }) {
		return true
	}
	for _, p := range m.live {
		if p.PID == pid || p.PGID == pid || p.SID == pid {
			return true
		}
	}
	return false
}

// Wrap makes the next PID the one that a dead process had, as a full lap of the
// counter would. It reports false if that number is not free, or was given out in this tick.
func (m *Machine) Wrap(to *Process) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.inUse(to.PID) || to.Start == m.ticks() {
		return false
	}
	m.lastPID = to.PID - pidStep
	m.forks += pidLap
	return true
}

// Change changes a live process, as exec or setrlimit would.
func (m *Machine) Change(p *Process, what string, change func(*Process)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if p.Alive() {
		m.log(fmt.Sprintf("%v %s", p, what))
		change(p)
	}
}

// Look calls see with the machine held still.
func (m *Machine) Look(see func(live []*Process)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	see(m.liveInOrder())
}

func (m *Machine) liveInOrder() []*Process {
	return slices.SortedFunc(maps.Values(m.live), func(a, b *Process) int { return a.PID - b.PID })
}

// Exit ends a process. Its children go to the nearest subreaper.
func (m *Machine) Exit(p *Process) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.exitLocked(p)
}

// Kill ends a process as a signal from something else than quench does, so that its memory may be released late.
func (m *Machine) Kill(p *Process) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p.signalled = true
	m.exitLocked(p)
}

func (m *Machine) exitLocked(p *Process) {
	if !p.Alive() {
		return
	}
	// A PID namespace dies with its first process.
	for _, other := range m.liveInOrder() {
		if p.InnerPID == 1 && other != p && other.Container == p.Container {
			m.exitLocked(other)
		}
	}
	m.log(fmt.Sprintf("%v dies", p))
	reaper := m.live[p.PPID]
	for !reaper.Subreaper {
		reaper = m.live[reaper.PPID]
	}
	for _, child := range m.live {
		if child.PPID == p.PID {
			child.PPID = reaper.PID
		}
	}
	delete(m.live, p.PID)
	maps.DeleteFunc(m.locks, func(_ control.Address, holder *Process) bool { return holder == p })
	p.diedAt = time.Now()
	close(p.died)
	close(m.exit)
	m.exit = make(chan struct{})
}

// Halt ends every process but init, so that all that waits for one returns.
func (m *Machine) Halt() {
	var live []*Process
	m.Look(func(all []*Process) { live = all })
	for _, p := range live[1:] {
		m.Exit(p)
	}
}

// Environ returns an environment with these KEY=VALUE entries set.
func Environ(env job.Environ, entries ...string) job.Environ {
	kept := strings.Split(string(env), "\x00")
	for _, entry := range entries {
		key, _, _ := strings.Cut(entry, "=")
		replaced := func(other string) bool { return other == "" || strings.HasPrefix(other, key+"=") }
		kept = slices.DeleteFunc(kept, replaced)
		kept = append(kept, entry)
	}
	return job.Environ(strings.Join(kept, "\x00") + "\x00")
}
