package runs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// sighting is a run as found in its record, in the process table, or in both.
type sighting struct {
	// run is the record, or as much of one as the processes tell. It names only
	// the keepers that are alive.
	run      job.Run
	recorded bool
	tag      job.Tag
	// supervisor is Dead only if that has just been proven.
	supervisor job.Liveness
	// marked are the processes that carry its tag or marker.
	marked []*job.Process
}

func (v *sighting) id() job.RunID { return cmp.Or(v.run.ID, v.tag.ID()) }

// load returns the records in the caller's folder, without what may not be relied on.
func (o *Owner) load(q records.Query) []job.Run { return o.loadFrom(o.host.Store, q) }

func (o *Owner) loadFrom(store *records.Store, q records.Query) (runs []job.Run) {
	all, err := store.List(q)
	o.host.Warn(err)
	runs = all[:0]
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
func (o *Owner) store(run job.Run) *records.Store { return o.host.StoreOf(run.UID, run.Root) }

// sanitised drops from a record the PIDs that mean nothing here, and the powers
// that its owner does not have.
func (o *Owner) sanitised(run job.Run) job.Run {
	here := o.host.Place
	if run.Place != here {
		run.Supervisor = job.ID{}
		run.Guard = job.ID{}
		run.Main = job.ID{}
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
	return run
}

// scan looks for runs, and adds those that q selects from the records. A run of the
// user meant may have no process left by which root could find its record.
func (o *Owner) scan(ctx context.Context, q records.Query, meant int) ([]*sighting, *job.Snapshot, error) {
	recorded := o.load(q)
	if home := o.host.StoreOf(meant, ""); home != nil && home.Root() != o.host.Store.Root() {
		recorded = append(recorded, o.loadFrom(home, q)...)
	}
	snapshot, err := o.host.Processes.Scan(ctx, interest(recorded))
	if err != nil {
		return nil, nil, err
	}
	return o.sight(recorded, snapshot, q.Name), snapshot, nil
}

// sight joins records with the processes of a snapshot. With a name, it returns only the runs that have it.
func (o *Owner) sight(recorded []job.Run, snapshot *job.Snapshot, name string) (all []*sighting) {
	labelled := byLabel(snapshot)
	for _, run := range recorded {
		v := &sighting{run: run, recorded: true, tag: run.ID.Tag()}
		if i := slices.IndexFunc(labelled, func(l *sighting) bool { return l.tag == v.tag }); i >= 0 {
			v.marked = labelled[i].marked
			labelled = slices.Delete(labelled, i, i+1)
		}
		if name == "" || run.ID.Called(name) {
			o.findKeepers(v, snapshot)
			all = append(all, v)
		}
	}
	for _, l := range labelled {
		if name == "" || l.id().Called(name) {
			all = append(all, o.byUser(l, snapshot)...)
		}
	}
	return all
}

// byLabel groups processes by the run that their tag or their marker names.
func byLabel(snapshot *job.Snapshot) (all []*sighting) {
	byTag := map[job.Tag]*sighting{}
	of := func(tag job.Tag) *sighting {
		if byTag[tag] == nil {
			byTag[tag] = &sighting{tag: tag}
			all = append(all, byTag[tag])
		}
		return byTag[tag]
	}
	tags := map[job.RunID]job.Tag{}
	for _, p := range snapshot.Processes {
		if p.Tag.OfRun() {
			v := of(p.Tag.Run())
			v.marked = append(v.marked, p)
		}
		for _, id := range []job.RunID{p.Marker(), job.RunID(p.Env.Get(job.HookVar))} {
			if !id.Valid() {
				continue
			}
			if tags[id] == 0 {
				tags[id] = id.Tag()
			}
			v := of(tags[id])
			v.run.ID = id
			if p.Tag.Run() != v.tag {
				v.marked = append(v.marked, p)
			}
		}
	}
	return all
}

// byUser makes runs of the processes with one label. Anyone can copy a label, so
// each user who has a record or a keeper with it has a run of their own.
func (o *Owner) byUser(labelled *sighting, snapshot *job.Snapshot) (runs []*sighting) {
	isMarked := map[*job.Process]bool{}
	for _, p := range labelled.marked {
		isMarked[p] = true
	}
	// The oldest process is the supervisor, if that lives.
	hasMarkedParent := func(p *job.Process) bool { return isMarked[snapshot.Parent(p)] }
	tops := slices.DeleteFunc(slices.Clone(labelled.marked), hasMarkedParent)
	slices.SortStableFunc(tops, func(a, b *job.Process) int { return cmp.Compare(a.Start, b.Start) })
	var oldest *sighting
	tried := map[int]bool{}
	for _, witness := range tops {
		if tried[witness.UID] {
			continue
		}
		tried[witness.UID] = true
		v := new(*labelled)
		o.recall(v, witness)
		o.findKeepers(v, snapshot)
		oldest = cmp.Or(oldest, v)
		if !v.recorded && !kept(v.run) {
			continue
		}
		runs = append(runs, v)
		if v.run.UID == 0 { // Root's job may run as anyone.
			break
		}
	}
	if len(runs) == 0 && oldest != nil {
		return []*sighting{oldest}
	}
	return runs
}

// recall finds the record of a run that was first seen in the process table:
// it may be closed, another user's, or another host's.
func (o *Owner) recall(v *sighting, witness *job.Process) {
	v.run.UID = witness.UID
	v.run.Command = witness.Args
	v.run.Root = records.DefaultRoot(witness.Env.Get)
	store := o.store(v.run)
	if store == nil {
		return
	}
	if v.run.ID == "" {
		ids, _ := store.Index(records.Query{Closed: true}) // Without it, the run goes by its tag.
		if i := slices.IndexFunc(ids, func(id job.RunID) bool { return id.Tag() == v.tag }); i >= 0 {
			v.run.ID = ids[i]
		}
	}
	if v.run.ID == "" {
		return
	}
	run, err := store.Load(v.run.ID)
	if errors.Is(err, fs.ErrNotExist) && witness.Tag.Run() != v.tag {
		run, err = loadFromOtherHosts(store, v.run.ID)
	}
	if err == nil && (run.UID == witness.UID || run.UID == 0) {
		v.run = o.sanitised(run)
		v.recorded = true
	} else if !errors.Is(err, fs.ErrNotExist) {
		o.host.Warn(err)
	}
}

func loadFromOtherHosts(store *records.Store, id job.RunID) (job.Run, error) {
	others, _ := store.OtherHosts() // This host's folder has just answered.
	for _, other := range others {
		if run, err := other.Load(id); err == nil {
			return run, nil
		}
	}
	return job.Run{}, fs.ErrNotExist
}

// findKeepers leaves in a sighting the supervisor and the guard that are alive.
func (o *Owner) findKeepers(v *sighting, snapshot *job.Snapshot) {
	supervisor, liveness := o.findKeeper(v, snapshot, v.run.Supervisor, job.RoleSupervisor, job.RoleDetached)
	// A quench that takes over a stop saves the record without the keepers that it found dead.
	if liveness == job.Uncertain && v.run.Supervisor.PID == 0 && v.run.Ending != nil {
		liveness = job.Dead
	}
	if liveness == job.Dead && !v.run.Closed {
		o.reload(v) // A supervisor's last act is to close the record.
	}
	v.supervisor = liveness
	v.run.Supervisor = supervisor
	v.run.Guard, _ = o.findKeeper(v, snapshot, v.run.Guard, job.RoleGuard)
}

// findKeeper returns one keeper if it is alive. A record's word for it is taken
// only if it belongs to the record's owner, as all its children would be members.
func (o *Owner) findKeeper(v *sighting, s *job.Snapshot, recorded job.ID, roles ...job.Role) (job.ID, job.Liveness) {
	if s.Has(recorded) && s.Get(recorded.PID).UID == v.run.UID {
		return recorded, job.Alive
	}
	for _, p := range v.marked {
		if p.Tag.Run() == v.tag && slices.Contains(roles, p.Tag.Role()) && p.UID == v.run.UID {
			return p.ID, job.Alive
		}
	}
	if v.run.Closed {
		return job.ID{}, job.Uncertain
	}
	// A scan misses a keeper that has no tag, or that took it after its turn in the scan.
	liveness := o.host.Processes.Probe(recorded)
	if liveness != job.Alive {
		return job.ID{}, liveness
	}
	if p, _ := o.host.Read(recorded.PID); p != nil && p.ID == recorded && p.UID == v.run.UID {
		return recorded, job.Alive
	}
	return job.ID{}, job.Uncertain
}

func (o *Owner) reload(v *sighting) {
	store := o.store(v.run)
	if store == nil {
		return
	}
	if run, err := store.Load(v.run.ID); err == nil && run.UID == v.run.UID {
		v.run = o.sanitised(run)
	}
}
