package runs

import (
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/records"
)

// load returns the records in the caller's folder, without what may not be relied on.
func (o *Owner) load(q records.Query) []job.Run {
	runs := o.loadFrom(o.host.Store, q)
	if o.host.Borrowed != nil {
		runs = append(runs, o.loadFrom(o.host.Borrowed, q)...)
	}
	return runs
}

// loadFrom returns the records of this machine in one state folder, under whatever name it has had.
func (o *Owner) loadFrom(store *records.Store, q records.Query) []job.Run {
	runs := o.list(store, q)
	former, _ := store.FormerHosts(o.host.Key()) // The list above has warned of a failure.
	for _, store := range former {
		elsewhere := func(run job.Run) bool { return judge.Elsewhere(run, o.host.Place) }
		runs = append(runs, slices.DeleteFunc(o.list(store, q), elsewhere)...)
	}
	return runs
}

// ofOtherHosts yields the records of each other host that shares the caller's folder, as they are stored.
func (o *Owner) ofOtherHosts(q records.Query) iter.Seq[[]job.Run] {
	return func(yield func([]job.Run) bool) {
		stores, _ := o.host.Store.OtherHosts() // This host's folder has been warned about.
		for _, store := range stores {
			runs, _ := store.List(q)
			if !yield(runs) {
				return
			}
		}
	}
}

func (o *Owner) list(store *records.Store, q records.Query) []job.Run {
	all, err := store.List(q)
	o.host.Warn(err)
	runs := all[:0]
	for _, run := range all {
		if o.store(run) == nil {
			o.host.Warn(fmt.Errorf("the record of %s belongs to another user, and was left out", run.ID))
			continue
		}
		runs = append(runs, o.sanitised(run))
	}
	return runs
}

// store is where a run's record is, or would be. It is nil if the caller may not use that.
func (o *Owner) store(run job.Run) *records.Store {
	if store := o.host.StoreOf(run.UID, run.Root); store != nil {
		return store.On(run.Folder)
	}
	return nil
}

// sanitised drops from a record the PIDs that mean nothing here, and the powers
// that its owner does not have.
func (o *Owner) sanitised(run job.Run) job.Run {
	here := o.host.Place
	switch o.locate(run) {
	case judge.Here:
		run.Place = here
	case judge.Deserted:
		run.Deserted = true
	case judge.Away:
		if !run.Closed { // Its own keeper verifies its GPUs, which a container on this boot may not even see.
			run.GPU = nil
		}
	}
	if run.Place != here {
		run.WasInit = run.WasInit || run.Supervisor.PID == 1
		run.Supervisor = job.ID{}
		run.Guard = job.ID{}
		run.Main = job.ID{}
		run.HadNodes = run.HadNodes || run.HasOtherNodes()
		run.Nodes = nil
	}
	// After a run, its group or account is free for others to use.
	if run.UID != 0 || run.Closed || run.Place != here {
		run.TrackGID = nil
		run.AccountUID = nil
	}
	if run.Boot != here.Boot {
		run.Handover = job.Handover{}
		run.GPU = nil
	}
	if run.Place != here || !cgroup.Of(run.ID, run.Cgroup) {
		run.Cgroup = ""
	}
	return o.limited(o.withOwnContainers(run))
}

// limited is a run as this quench's user is prepared to wait for it.
func (o *Owner) limited(run job.Run) job.Run {
	if run.UID == o.host.UID {
		return run
	}
	return run.Limited(o.host.Policy.Timeout, o.host.TeardownLimit)
}

func (o *Owner) locate(run job.Run) judge.Site {
	f := judge.SiteFacts{Run: run, Here: o.host.Place}
	store := o.store(run)
	if run.Place == f.Here || store == nil {
		return judge.Locate(f)
	}
	processes := o.host.Processes
	f.Lease = job.Dead
	if !run.Closed {
		f.Lease = store.Lease(run.ID)
		f.Kept = processes.Probe(run.Supervisor) == job.Alive || processes.Probe(run.Guard) == job.Alive
	}
	f.Hardware = o.host.Hardware()
	f.Booted = processes.Started(job.ID{})
	return judge.Locate(f)
}

// reload reads again the record of a run whose keepers may have got further than it said.
func (o *Owner) reload(v *sighting) {
	store := o.store(v.run)
	if store == nil {
		return
	}
	run, err := store.Load(v.run.ID)
	if err != nil || run.UID != v.run.UID {
		return
	}
	if !run.Closed && run.Teardown != nil {
		run = store.Restore(run)
	}
	v.run = o.sanitised(run)
}

// othersTime is how long one look may spend on the records of each other user.
const othersTime = time.Second

// allowance keeps one user's slow or many records from holding up the runs of the rest.
type allowance map[int]time.Duration

func (a allowance) spend(uid int, read func()) {
	if a[uid] < othersTime {
		began := time.Now()
		read()
		a[uid] += time.Since(began)
	}
}
