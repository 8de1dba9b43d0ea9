package sim

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

const (
	deviceNode = "/dev/gpu0"
	idleMemory = 87 << 20
	// driverTime is how long the driver takes to answer.
	driverTime = 20 * time.Millisecond
)

// view is the machine as one quench sees it. Once that quench has been killed,
// its code runs on but sees nothing and changes nothing.
type view struct {
	*Machine
	self *Process
}

// Host returns the machine as the quench that is this process sees it.
func (m *Machine) Host(self *Process, settings host.Settings) *host.Host {
	v := &view{m, self}
	env := self.Env
	h := &host.Host{
		Settings: settings, Place: job.Place{Host: "node", Boot: "boot", PIDNamespace: 1},
		Self: self.ID, UID: self.UID, Getenv: env.Get,
		Processes: v, Signals: v, Exits: v, Devices: gpu{v}, Accounts: accounts{}, Locks: v, Keepers: sockets{v},
		Hooks: hooks{v}, Cgroups: noCgroups{}, Engines: engine{v}, Log: emptyLog{}, Disk: disk{v},
		Hardware: func() job.Hardware { return job.Hardware{} },
	}
	h.Store = records.New(h.Disk, h.UID, records.DefaultRoot(env.Get), h.Place.Host)
	return h
}

// target returns the process that a quench may act on under this identity.
func (v *view) target(id job.ID) (*Process, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	switch p := v.live[id.PID]; {
	case p == nil || !v.self.Alive():
		return nil, os.ErrProcessDone
	case v.unreadable(p):
		return nil, errNoMemory
	case p.ID != id:
		return nil, os.ErrProcessDone
	case v.self.UID != 0 && v.self.UID != p.UID:
		return p, os.ErrPermission
	default:
		return p, nil
	}
}

func (v *view) Send(id job.ID, signals ...job.Signal) error {
	p, err := v.target(id)
	if p != nil {
		v.Log(fmt.Sprintf("%v sends %v to %v", v.self, signals[0], p))
		v.Acted(v.self, p, signals[0])
	}
	if err != nil {
		return err
	}
	if signals[0] == job.Cont || signals[0] == job.Suspend {
		return nil
	}
	v.mu.Lock()
	p.signalled = true
	onSignal := p.OnSignal
	v.mu.Unlock()
	if signals[0] == job.Kill && !p.Unkillable {
		v.Exit(p)
	} else if signals[0] != job.Kill && onSignal != nil {
		onSignal(signals[0])
	}
	return nil
}

func (v *view) Adopt(id job.ID, tag job.Tag) (adopted bool, err error) {
	p, err := v.target(id)
	switch {
	case errors.Is(err, errNoMemory):
		return false, err
	case p == nil || errors.Is(err, os.ErrPermission) || v.Faults.NoTags:
		return false, nil
	}
	v.Acted(v.self, p, 0)
	v.Change(p, "is tagged by "+v.self.String(), func(p *Process) {
		adopted = !p.Tag.OfRun()
		if adopted {
			p.Tag = tag
		}
	})
	return adopted, nil
}

func (*view) KillCgroup(string) error { return errors.ErrUnsupported }

func (v *view) KillGroup(pgid int) (err error) {
	var ids []job.ID
	v.mu.Lock()
	for _, pid := range slices.Sorted(maps.Keys(v.live)) {
		if p := v.live[pid]; p.PGID == pgid {
			ids = append(ids, p.ID)
		}
	}
	v.mu.Unlock()
	for _, id := range ids {
		err = errors.Join(err, v.Send(id, job.Kill))
	}
	return err
}

func (v *view) Permitted(pid int) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	p := v.live[pid]
	return p == nil || p.Container.ID == "" || v.self.UID == 0 || v.self.UID == p.UID
}

func (v *view) Wait(ids []job.ID, limit time.Duration) []job.ID {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	for {
		v.mu.Lock()
		lives := func(id job.ID) bool { return v.live[id.PID] != nil && v.self.Alive() }
		exited := slices.DeleteFunc(slices.Clone(ids), lives)
		exit := v.exit
		v.mu.Unlock()
		if len(exited) > 0 {
			return exited
		}
		select {
		case <-exit:
		case <-timer.C:
			return nil
		}
	}
}

func (v *view) TryLock(a control.Address) (release func(), won bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if !v.self.Alive() || v.locks[a] != nil {
		return func() {}, !v.self.Alive()
	}
	v.locks[a] = v.self
	return func() {
		v.mu.Lock()
		defer v.mu.Unlock()
		if v.locks[a] == v.self {
			delete(v.locks, a)
		}
	}, true
}

// gpu is one device whose driver lists its clients by PID.
type gpu struct{ *view }

func (gpu) Present() bool                                          { return true }
func (gpu) Nodes() []string                                        { return []string{deviceNode} }
func (gpu) Confirm(_ context.Context, r job.Reading) job.Reading   { return r }
func (gpu) Apportion(_ context.Context, r job.Reading) job.Reading { return r }
func (gpu) Detach([]*job.Process) error                            { return nil }
func (gpu) Driver(context.Context, []job.Occupancy) job.Driver     { return job.Driver{} }

func (g gpu) Read(context.Context, []string) job.Reading {
	time.Sleep(driverTime)
	g.mu.Lock()
	defer g.mu.Unlock()
	d := job.Device{Vendor: "sim", UUID: "GPU-0", Nodes: []string{deviceNode}, Accounting: job.ByDriver}
	if g.during(g.Faults.DriverFails) {
		d.Problem = "the driver has failed"
		return job.Reading{Devices: []job.Device{d}, Errors: []error{errors.New(d.Problem)}}
	}
	d.Listed = true
	d.IdleLevel = 2 * idleMemory
	d.Used = new(int64(idleMemory))
	for _, p := range g.all {
		if p.HoldsMemory() {
			*d.Used += p.Memory
		}
		if p.HoldsMemory() && (p.Alive() || !p.LeavesList) {
			d.Clients = append(d.Clients, job.Client{PID: p.PID, Bytes: new(p.Memory), Compute: true})
		}
	}
	return job.Reading{Devices: []job.Device{d}}
}

// Home is the home folder of a user.
func Home(uid int) string { return "/home/" + strconv.Itoa(uid) }

type accounts struct{}

func (accounts) Name(uid int) string          { return strconv.Itoa(uid) }
func (accounts) UID(name string) (int, error) { return strconv.Atoi(name) }

func (accounts) Lookup(name string) (job.Account, error) {
	uid, err := strconv.Atoi(name)
	return job.Account{Name: name, UID: uid, GID: uid, Home: Home(uid)}, err
}

type hooks struct{ *view }

func (h hooks) Run(_ context.Context, hook host.Hook) (job.Teardown, error) {
	if h.self.Alive() {
		h.Log(fmt.Sprintf("%v runs the teardown of %s", h.self, hook.Name))
		h.Hook(h.self, hook.Name, hook.As)
	}
	return hook.Reached(job.TeardownDone, new(0)), nil
}

type noCgroups struct{}

func (noCgroups) Release(string, int, bool)     {}
func (noCgroups) Beneath() map[job.RunID]string { return nil }
func (noCgroups) RemoveEmpty(string)            {}

type emptyLog struct{}

func (emptyLog) Read() ([]job.KernelEvent, error) { return nil, nil }

func (emptyLog) NoteReset(string) error { return nil }
