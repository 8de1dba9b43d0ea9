package runs

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"maps"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// sighting is a run as found in its record, in the process table, or in both.
type sighting struct {
	// run is the record, or as much of one as the processes tell. It names only
	// the keepers that are alive.
	run      job.Run
	recorded bool
	// disowned means that there is a record, which anyone may have written.
	disowned bool
	tag      job.Tag
	// supervisor is Dead only if that has just been proven.
	supervisor job.Liveness
	// marked are the processes that carry its tag or marker, whoever's they are.
	marked []*job.Process
}

func (v *sighting) id() job.RunID { return cmp.Or(v.run.ID, v.tag.ID()) }

// own returns the marked processes that are its user's, and so can tell about it.
func (v *sighting) own() []*job.Process {
	return slices.DeleteFunc(slices.Clone(v.marked), func(p *job.Process) bool { return p.UID != v.run.UID })
}

// scan looks for runs, and adds those that q selects from the records. A run of the
// user meant may have no process left by which root could find its record.
func (o *Owner) scan(ctx context.Context, q records.Query, meant int) ([]*sighting, *job.Snapshot, error) {
	recorded := o.load(q)
	if home := o.host.StoreOf(meant, ""); home != nil && home != o.host.Store {
		recorded = append(recorded, o.loadFrom(home, q)...)
	}
	snapshot, err := o.host.Processes.Scan(ctx, interest(recorded))
	if err != nil {
		return nil, nil, err
	}
	return o.sight(recorded, snapshot, q.Name), snapshot, nil
}

// sight joins records with the processes of a snapshot. With a name, it returns only
// the runs that have it. Anyone can copy a label, so each user has runs of their own.
func (o *Owner) sight(recorded []job.Run, snapshot *job.Snapshot, name string) (all []*sighting) {
	marked := byTag(snapshot)
	onRecord := make(map[job.Label]bool, len(recorded))
	for _, run := range recorded {
		v := &sighting{run: run, recorded: true, tag: run.ID.Tag()}
		label := job.Label{UID: run.UID, Tag: v.tag}
		if onRecord[label] {
			continue
		}
		onRecord[label] = true
		v.marked = marked[v.tag]
		if name == "" || run.ID.Called(name) {
			o.findKeepers(v, snapshot)
			all = append(all, v)
		}
	}
	spent := allowance{}
	for _, tag := range slices.Sorted(maps.Keys(marked)) {
		unknown := func(p *job.Process) bool { return !onRecord[job.Label{UID: p.UID, Tag: tag}] }
		if !slices.ContainsFunc(marked[tag], unknown) {
			continue
		}
		var proven, bare []*sighting
		for _, witness := range witnesses(marked[tag], snapshot) {
			v := &sighting{tag: tag, marked: marked[tag], run: runOf(witness, tag, marked[tag])}
			if !unknown(witness) || name != "" && !v.id().Called(name) {
				continue
			}
			o.recallWithin(spent, v, witness)
			o.findKeepers(v, snapshot)
			if v.recorded || kept(v.run) {
				proven = append(proven, v)
			} else {
				bare = append(bare, v)
			}
		}
		all = append(all, proven...)
		// A label alone makes no run beside the caller's own, which lists its bearer as spared.
		if !onRecord[job.Label{UID: o.host.UID, Tag: tag}] {
			all = append(all, bare...)
		}
	}
	return all
}

// byTag groups processes by the run that their tag or their marker names.
func byTag(snapshot *job.Snapshot) map[job.Tag][]*job.Process {
	marked, tags := map[job.Tag][]*job.Process{}, map[job.RunID]job.Tag{}
	mark := func(p *job.Process, tag job.Tag) {
		if with := marked[tag]; len(with) == 0 || with[len(with)-1] != p {
			marked[tag] = append(with, p)
		}
	}
	for _, p := range snapshot.Processes {
		if p.Dying && p.Tag.Keeper() { // A dead mount can keep it in its exit, long after its run is over.
			continue
		}
		if p.Tag.OfRun() {
			mark(p, p.Tag.Run())
		}
		for _, id := range idsOf(p) {
			tag, tried := tags[id]
			if !tried && id.Valid() {
				tag = id.Tag()
				tags[id] = tag
			}
			if tag != 0 {
				mark(p, tag)
			}
		}
	}
	return marked
}

// idsOf returns the runs that a process names in its environment. They may be empty, or not valid.
func idsOf(p *job.Process) [2]job.RunID {
	return [2]job.RunID{p.Marker(), job.RunID(p.Env.Get(job.HookVar))}
}

// witnesses returns each user's oldest process that has a label from no parent. That is the supervisor, if it lives.
func witnesses(marked []*job.Process, snapshot *job.Snapshot) (oldest []*job.Process) {
	isMarked := map[*job.Process]bool{}
	for _, p := range marked {
		isMarked[p] = true
	}
	tops := slices.DeleteFunc(slices.Clone(marked), func(p *job.Process) bool { return isMarked[snapshot.Parent(p)] })
	slices.SortStableFunc(tops, func(a, b *job.Process) int { return cmp.Compare(a.Start, b.Start) })
	for _, top := range tops {
		if !slices.ContainsFunc(oldest, func(p *job.Process) bool { return p.UID == top.UID }) {
			oldest = append(oldest, top)
		}
	}
	return oldest
}

// runOf returns as much of a run as its processes tell. Only its own user's are
// asked for its id, since another id with the same tag can be found by trial.
func runOf(witness *job.Process, tag job.Tag, marked []*job.Process) job.Run {
	run := job.Run{UID: witness.UID, Command: witness.Args, Root: records.DefaultRoot(witness.Env.Get)}
	for _, p := range marked {
		for _, id := range idsOf(p) {
			if p.UID == run.UID && id.Valid() && id.Tag() == tag {
				run.ID = id
				return run
			}
		}
	}
	return run
}

func (o *Owner) recallWithin(spent allowance, v *sighting, witness *job.Process) {
	if witness.UID == o.host.UID {
		o.recall(v)
	} else {
		spent.spend(witness.UID, func() { o.recall(v) })
	}
}

// recall finds the record of a run that was first seen in the process table:
// it may be closed, another user's, or another host's.
func (o *Owner) recall(v *sighting) {
	store := o.store(v.run)
	if store == nil {
		return
	}
	run, err := find(store, v)
	if errors.Is(err, fs.ErrNotExist) {
		run, err = findInOthers(o.otherFolders(store, v), v)
	}
	switch {
	case err == nil && run.UID == v.run.UID:
		v.run = o.sanitised(run)
		v.recorded = true
	case !errors.Is(err, fs.ErrNotExist):
		v.disowned = errors.Is(err, records.ErrOwner)
		o.host.Warn(err)
	}
}

// otherFolders returns the hosts' folders in which a run may have its record. A tag does not travel between machines.
func (o *Owner) otherFolders(store *records.Store, v *sighting) []*records.Store {
	others, _ := store.FormerHosts(o.host.Key()) // This host's folder has just answered.
	tagged := func(p *job.Process) bool { return p.UID == v.run.UID && p.Tag.Run() == v.tag }
	if !slices.ContainsFunc(v.marked, tagged) {
		others, _ = store.OtherHosts()
	}
	return others
}

func find(store *records.Store, v *sighting) (job.Run, error) {
	if v.run.ID != "" {
		return store.Load(v.run.ID)
	}
	ids, _ := store.Index(records.Query{Closed: true}) // Without it, the run goes by its tag.
	if i := slices.IndexFunc(ids, func(id job.RunID) bool { return id.Tag() == v.tag }); i >= 0 {
		return store.Load(ids[i])
	}
	return job.Run{}, fs.ErrNotExist
}

func findInOthers(stores []*records.Store, v *sighting) (job.Run, error) {
	deadline := time.Now().Add(othersTime)
	for _, store := range stores {
		if run, err := find(store, v); err == nil {
			return run, nil
		}
		if store.Account() != nil && time.Now().After(deadline) {
			break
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
	if (liveness == job.Dead || v.run.Deserted) && !v.run.Closed {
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
		return asKeeper(s.Get(recorded.PID))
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
		return asKeeper(p)
	}
	return job.ID{}, job.Uncertain
}

// asKeeper counts a keeper that is dying as dead, since it will do nothing more.
func asKeeper(p *job.Process) (job.ID, job.Liveness) {
	if p.Dying {
		return job.ID{}, job.Dead
	}
	return p.ID, job.Alive
}
