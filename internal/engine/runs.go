package engine

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/records"
)

// sighted is a run as found in its record, in the process table, or in both.
type sighted struct {
	// run is the record, or as much of one as the processes tell.
	run      job.Run
	recorded bool
	tag      job.Tag
	// store is where its record is, or would be.
	store *records.Store
	// supervisor and guard are nil unless alive.
	supervisor, guard *job.Process
	// marked are the processes that carry its tag or marker.
	marked []*job.Process
}

// id is the run's id. A run known only by its tag is given one from that.
func (v *sighted) id() string {
	if v.run.ID == "" {
		return fmt.Sprintf("tag@%x", uint64(v.tag))
	}
	return string(v.run.ID)
}

// named reports whether the run has this name or id.
func (v *sighted) named(name string) bool {
	if v.run.ID == "" {
		return name == v.id() || v.tag.NameHash() == job.NameHash(name) || v.tag == job.RunID(name).Tag()
	}
	return name == string(v.run.ID) || name == v.run.ID.Name()
}

func (v *sighted) keepers() []*job.Process {
	return slices.DeleteFunc([]*job.Process{v.supervisor, v.guard}, func(p *job.Process) bool { return p == nil })
}

// runsInterest covers every process that can be tied to a run.
func runsInterest(recorded []job.Run) job.Interest {
	want := job.Interest{AnyTag: true, Full: true, Env: []string{job.MarkerVar + "=", job.MPIMarkerVar + "="}}
	for _, run := range recorded {
		if !run.Closed {
			its := attribute.RunRule{Run: run}.Interest()
			its.Tags, its.Env = nil, nil
			want = want.Union(its)
		}
	}
	return want
}

// loadRuns returns the caller's records, without what may not be relied on.
func (e *Engine) loadRuns(q records.Query) []job.Run {
	runs, err := e.store.List(q)
	e.warn(err)
	for i := range runs {
		runs[i] = e.sanitised(runs[i])
	}
	return runs
}

// sanitised drops from a record the PIDs that mean nothing here, and the
// powers that its owner does not have.
func (e *Engine) sanitised(run job.Run) job.Run {
	if run.Place != e.place {
		run.Supervisor, run.Guard, run.Main, run.Cgroup, run.Nodes = job.ID{}, job.ID{}, job.ID{}, "", nil
	}
	// After a run, its group or account is free for others to use.
	if run.UID != 0 || run.Closed || run.Place != e.place {
		run.TrackGID, run.AccountUID = nil, nil
	}
	if run.Boot != e.place.Boot {
		run.SparedAt, run.Sheltered, run.GPU = 0, nil, nil
	}
	if !cgroup.Of(run.ID, run.Cgroup) {
		run.Cgroup = ""
	}
	return run
}

// findRuns scans for runs, and adds those that q selects from the records.
func (e *Engine) findRuns(q records.Query) ([]*sighted, *job.Snapshot, error) {
	recorded := e.loadRuns(q)
	snapshot, err := e.table.Scan(runsInterest(recorded))
	if err != nil {
		return nil, nil, err
	}
	return e.sightRuns(recorded, snapshot, q.Name), snapshot, nil
}

// sightRuns joins records with the processes of a snapshot. With a name, it
// returns only the runs that have it.
func (e *Engine) sightRuns(recorded []job.Run, snapshot *job.Snapshot, name string) []*sighted {
	var all []*sighted
	byTag := map[job.Tag]*sighted{}
	sight := func(tag job.Tag) *sighted {
		if byTag[tag] == nil {
			byTag[tag] = &sighted{tag: tag, run: job.Run{UID: job.NoUID}}
			all = append(all, byTag[tag])
		}
		return byTag[tag]
	}
	for _, run := range recorded {
		v := sight(run.ID.Tag())
		v.run, v.recorded, v.store = run, true, e.storeOf(run.UID, e.store.Root())
	}
	tags := map[job.RunID]job.Tag{}
	for _, p := range snapshot.Processes {
		if p.Tag.OfRun() {
			v := sight(p.Tag.Run())
			v.marked = append(v.marked, p)
		}
		for _, id := range []job.RunID{p.Marker(), job.RunID(p.Env.Get(job.HookVar))} {
			if !id.Valid() {
				continue
			}
			if tags[id] == 0 {
				tags[id] = id.Tag()
			}
			v := sight(tags[id])
			if v.run.ID = id; p.Tag.Run() != v.tag {
				v.marked = append(v.marked, p)
			}
		}
	}
	all = slices.DeleteFunc(all, func(v *sighted) bool { return name != "" && !v.named(name) })
	for _, v := range all {
		if !v.recorded {
			e.recall(v)
		}
		e.findKeepers(v, snapshot)
	}
	return all
}

// recall finds the record of a run that was first seen in the process table:
// it may be closed, another user's, or another host's.
func (e *Engine) recall(v *sighted) {
	// The oldest process is the supervisor, if that lives.
	witness := slices.MinFunc(v.marked, func(a, b *job.Process) int { return cmp.Compare(a.Start, b.Start) })
	v.run.UID, v.run.Command = witness.UID, witness.Args
	if v.store = e.storeOf(witness.UID, records.DefaultRoot(witness.Env.Get)); v.store == nil {
		return
	}
	if v.run.ID == "" {
		ids, _ := v.store.Index(records.Query{Closed: true}) // Load warns below
		if i := slices.IndexFunc(ids, func(id job.RunID) bool { return id.Tag() == v.tag }); i >= 0 {
			v.run.ID = ids[i]
		}
	}
	if v.run.ID == "" {
		return
	}
	run, err := v.store.Load(v.run.ID)
	if errors.Is(err, fs.ErrNotExist) && witness.Tag.Run() != v.tag {
		others, _ := v.store.OtherHosts()
		for _, other := range others {
			if run, err = other.Load(v.run.ID); err == nil {
				break
			}
		}
	}
	if err == nil && (run.UID == witness.UID || run.UID == 0) {
		v.run, v.recorded = e.sanitised(run), true
	} else if !errors.Is(err, fs.ErrNotExist) {
		e.warn(err)
	}
}

// storeOf returns a user's store at root, or in their home if root is empty.
// It is nil where the caller has no access.
func (e *Engine) storeOf(uid int, root string) *records.Store {
	switch {
	case uid == e.uid && (root == "" || root == e.store.Root()):
		return e.store
	case uid != e.uid && (e.uid != 0 || uid == job.NoUID):
		return nil
	}
	key := strconv.Itoa(uid) + ":" + root
	cached, _ := e.stores.Load(key)
	store, ok := cached.(*records.Store)
	if ok {
		return store
	}
	if store = records.New(root, e.place.Host); uid != e.uid {
		user, _ := e.accounts.Lookup(strconv.Itoa(uid)) // a number always resolves
		if root == "" {
			root = homeRoot(user)
		}
		store = records.For(user, root, e.place.Host)
	}
	store.Probe = e.runner.Reachable
	e.stores.Store(key, store)
	return store
}

// findKeepers finds the live supervisor and guard. A record's word for them is
// taken only if they belong to its owner: all their children would be members.
func (e *Engine) findKeepers(v *sighted, snapshot *job.Snapshot) {
	find := func(id *job.ID, roles ...job.Role) *job.Process {
		candidates := slices.DeleteFunc(slices.Clone(v.marked), func(p *job.Process) bool {
			return p.Tag.Run() != v.tag || !slices.Contains(roles, p.Tag.Role())
		})
		if snapshot.Has(*id) {
			candidates = slices.Insert(candidates, 0, snapshot.Get(id.PID))
		}
		*id = job.ID{}
		for _, p := range candidates {
			if p.UID == v.run.UID {
				*id = p.ID
				return p
			}
		}
		return nil
	}
	v.supervisor = find(&v.run.Supervisor, job.RoleSupervisor, job.RoleDetached)
	v.guard = find(&v.run.Guard, job.RoleGuard)
	if v.recorded || v.supervisor != nil {
		return
	}
	// When the job ended is lost, so a shared daemon casts doubt from its birth.
	for _, p := range v.marked {
		if attribute.SharedDaemon(p, e.Policy.Daemons) && (v.run.SparedAt == 0 || p.Start < v.run.SparedAt) {
			v.run.SparedAt = p.Start
		}
	}
}

// runTarget returns the target that selects a run's processes.
func (e *Engine) runTarget(id string, run job.Run, tag job.Tag, plan job.Policy) target {
	users := job.Users{All: true}
	if run.UID != e.uid {
		users = job.Users{UID: run.UID}
	}
	if plan.IncludeShared && run.Started.IsZero() {
		run.SparedAt = 0
	}
	return target{id: id, rule: attribute.RunRule{Run: run, Tag: tag, IncludeShared: plan.IncludeShared}, users: users, plan: plan, run: &run}
}

// runJob attributes and judges a run.
func (e *Engine) runJob(v *sighted, snapshot *job.Snapshot) job.Job {
	name := job.RunID(v.id()).Name()
	j := job.Job{
		ID: v.id(), Name: name, Owner: job.OwnerID{Kind: job.KindRun, ID: name}, UID: v.run.UID,
		Started: v.run.Started, Command: (&job.Process{Args: v.run.Command}).Command(),
	}
	facts := judge.RunFacts{Supervisor: v.supervisor != nil, Guard: v.guard != nil, Here: e.place}
	if v.recorded {
		j.Run, facts.Record = &v.run, &v.run
	} else {
		j.Started = e.table.Started(v.marked[0].ID)
	}
	j.Verdict, j.Why = judge.Run(facts)
	if v.run.Closed && len(v.marked) == 0 {
		return j
	}
	seeds := slices.Concat(v.marked, v.keepers())
	for _, p := range snapshot.Processes {
		if v.run.TrackGID != nil || v.run.AccountUID != nil || p.ID == v.run.Main || len(p.RunCgroups) > 0 && slices.Contains(p.RunCgroups, v.run.Cgroup) {
			seeds = append(seeds, p)
		}
	}
	t := e.runTarget(j.ID, v.run, v.tag, job.Policy{})
	j.Membership = attribute.Members(snapshot.Beneath(seeds), t.rule, e.listing(t.users))
	return j
}

// listing is the context of a look that stops nothing, so has no caller to protect.
func (e *Engine) listing(users job.Users) attribute.Context {
	c := e.context(users, job.Policy{})
	c.Protected = func(*job.Process) string { return "" }
	return c
}
