package engine

import (
	"context"
	"reflect"
	"slices"
	"sync"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// found is a job, with the means to stop it.
type found struct {
	job.Job
	// run is set for a quench run; rule and users for any other job.
	run   *sighted
	rule  attribute.Rule
	users job.Users

	// lane is the authority that has judged it, if any, and the rest is its.
	lane    *lane
	subject job.Subject
	answer  job.Answer
	// intent is closed when the intent to stop it has been recorded.
	intent  <-chan struct{}
	adopted job.Tag
}

// surveying says how much a survey takes in.
type surveying struct {
	// ended adds the runs that are over.
	ended bool
	// devices asks the drivers even if no process holds a device, and noDevices
	// does not even if one does.
	devices, noDevices bool
	// sweep gives the authorities all the time that they need, and leaves out
	// what the caller is never allowed to stop.
	sweep bool
	// unjudged knows only runs and ownerless holders. An allocation or a launch
	// is too wide a job to stop for the sake of one GPU.
	unjudged bool
}

// view is the machine at one moment: its jobs, judged, and its devices.
type view struct {
	snapshot *job.Snapshot
	jobs     []*found
	devices  []job.Occupancy
	// errors are the drivers that failed.
	errors []error
	// failures are the tables that could not be asked about a run.
	failures []error
}

// of returns the jobs that a lane has judged.
func (v *view) of(l *lane) []*found {
	return slices.DeleteFunc(slices.Clone(v.jobs), func(f *found) bool { return f.lane != l })
}

// survey observes, attributes and judges everything on the machine.
func (e *Engine) survey(what surveying) (*view, error) {
	ctx, cancel := context.WithTimeout(context.Background(), e.DriverTimeout)
	defer cancel()
	read := sync.OnceValue(func() job.Reading { return e.readDevices(ctx, nil) })
	if what.devices {
		go read()
	}
	recorded := e.loadRuns(records.Query{Closed: what.ended})
	snapshot, err := e.scanFor(func() job.Interest {
		return runsInterest(recorded).Union(e.lanesInterest()).Union(ezpzRule().Interest()).Union(job.Interest{Holders: !what.noDevices && e.gpus.Present()})
	}, e.lanes)
	if err != nil {
		return nil, err
	}
	v := &view{snapshot: snapshot, jobs: e.runsIn(recorded, snapshot, what.ended)}
	devices := what.devices || slices.ContainsFunc(snapshot.Processes, e.holdsDevice)
	if devices {
		go read()
	}
	how := asking{ctx: ctx, patient: true, attribution: e.listing(job.Users{})}
	if what.sweep {
		how.ctx, how.attribution = context.Background(), e.context(job.Users{}, e.Policy)
	}
	if !what.unjudged {
		e.addJudged(v, how)
		e.addEzpz(v, how.attribution)
	}
	if devices {
		e.addDevices(v, read())
	}
	for _, f := range v.jobs {
		f.Job = e.labelled(f.Job)
	}
	slices.SortStableFunc(v.jobs, func(a, b *found) int { return a.Started.Compare(b.Started) })
	return v, nil
}

// scanFor scans again while what the lanes have seen widens their interest, as
// the sight of HTCondor does to its tracking groups.
func (e *Engine) scanFor(interest func() job.Interest, lanes []*lane) (*job.Snapshot, error) {
	for want, round := interest(), 0; ; round++ {
		snapshot, err := e.table.Scan(want)
		if err != nil {
			return nil, err
		}
		for _, l := range lanes {
			l.recognise(snapshot)
		}
		wider := interest()
		if round == 1 || reflect.DeepEqual(wider, want) {
			return snapshot, nil
		}
		want = wider
	}
}

// runsIn returns the runs that are worth listing.
func (e *Engine) runsIn(recorded []job.Run, snapshot *job.Snapshot, ended bool) (runs []*found) {
	for _, run := range e.sightRuns(recorded, snapshot, "") {
		if j := e.runJob(run, snapshot); !j.Empty() || len(run.keepers()) > 0 || run.recorded && (ended || !run.run.Closed) {
			runs = append(runs, &found{Job: j, run: run})
		}
	}
	return runs
}

// addJudged asks all authorities at the same time.
func (e *Engine) addJudged(v *view, how asking) {
	judged := make([][]*found, len(e.lanes))
	var all sync.WaitGroup
	for i, l := range e.lanes {
		all.Go(func() { judged[i] = e.judgeLane(l, v.snapshot, v.jobs, how) })
	}
	all.Wait()
	for _, f := range slices.Concat(judged...) {
		i := slices.IndexFunc(v.jobs, func(run *found) bool { return f.run != nil && run.run == f.run })
		switch {
		case i < 0:
			v.jobs = append(v.jobs, f)
		case f.answer.Failed:
			v.failures = append(v.failures, f.failure(f.answer))
		// A row can end a run, but cannot keep one whose supervisor has died.
		case f.Verdict == job.Ended || f.Verdict == job.Wanted && v.jobs[i].Verdict != job.Ended:
			v.jobs[i] = f
		}
	}
}

// addEzpz lists what ezpz has launched, as one job for each user.
func (e *Engine) addEzpz(v *view, c attribute.Context) {
	byUser := map[int][]*job.Process{}
	for _, p := range v.snapshot.Processes {
		if ezpzRule().Test(p).Standing == attribute.Claimed {
			byUser[p.UID] = append(byUser[p.UID], p)
		}
	}
	for uid, processes := range byUser {
		c.Users = job.Users{UID: uid}
		f := &found{rule: ezpzRule(), users: c.Users, Job: job.Job{
			ID: ezpzJob, Name: string(job.KindEzpz), Owner: job.OwnerID{Kind: job.KindEzpz}, UID: uid, Verdict: job.Unknown, Why: "launched by ezpz",
			Started: e.table.Started(processes[0].ID), Command: processes[0].Command(),
			Membership: attribute.Members(v.snapshot.Beneath(processes), ezpzRule(), c),
		}}
		if !f.Empty() {
			v.jobs = append(v.jobs, f)
		}
	}
}

func (e *Engine) holdsDevice(p *job.Process) bool {
	return len(p.Holds) > 0 && !attribute.GPUDaemon(p) && p.PPID != e.self.PID
}

// addDevices says who is on each device, and makes a job of each holder that has none.
func (e *Engine) addDevices(v *view, reading job.Reading) {
	var named []int
	for _, d := range reading.Devices {
		for _, client := range d.Clients {
			named = append(named, client.PID, client.Holder.PID)
		}
	}
	// This quench's own nvidia-smi holds every device while it runs.
	processes := slices.DeleteFunc(slices.Clone(v.snapshot.Processes), func(p *job.Process) bool { return p.PPID == e.self.PID })
	for pid, p := range e.table.ReadAll(named, job.Interest{Full: true, Holds: true}) {
		if v.snapshot.Get(pid) == nil {
			processes = append(processes, p)
		}
	}
	snapshot := job.NewSnapshot(processes)
	v.devices, v.errors = attribute.Occupancy(reading, snapshot, e.uid == 0), reading.Errors

	owners := v.owners()
	// Proven holders go first, so that a notebook server which has merely opened
	// the driver does not make one job of all its kernels.
	for _, proven := range []bool{true, false} {
		for _, o := range v.devices {
			for i := range o.Holders {
				h := &o.Holders[i]
				if h.Proven != proven {
					continue
				}
				if h.User, h.Started = e.accounts.Name(h.UID), e.table.Started(h.ID); h.System {
					continue
				}
				if owners[h.PID] == nil {
					v.addOwnerless(e.ownerless(topHolder(*h, o, snapshot), snapshot), h.PID, owners)
				}
				h.Job = &owners[h.PID].Job
				addUse(h.Job, o.Index, *h)
			}
		}
	}
}

// topHolder returns the furthest ancestor that holds the device as surely as h does.
func topHolder(h job.Holder, o job.Occupancy, snapshot *job.Snapshot) *job.Process {
	top := h.Process
	for slices.ContainsFunc(o.Holders, func(other job.Holder) bool {
		return other.Process == snapshot.Parent(top) && !other.System && other.Proven == h.Proven
	}) {
		top = snapshot.Parent(top)
	}
	return top
}

func (v *view) addOwnerless(f *found, holder int, owners map[int]*found) {
	v.jobs, owners[holder] = append(v.jobs, f), f
	for _, m := range f.Members {
		if owners[m.PID] == nil {
			owners[m.PID] = f
		}
	}
}

// owners maps each member to its job. Of two jobs that nest, a leftover comes
// first, and otherwise the one that was found first, which is the inner.
func (v *view) owners() map[int]*found {
	owners := map[int]*found{}
	for _, f := range v.jobs {
		for _, m := range f.Members {
			if other := owners[m.PID]; other == nil || f.Leftover() && !other.Leftover() {
				owners[m.PID] = f
			}
		}
	}
	return owners
}

func addUse(j *job.Job, index int, h job.Holder) {
	i := slices.IndexFunc(j.GPUs, func(u job.Use) bool { return u.Index == index })
	if i < 0 {
		i, j.GPUs = len(j.GPUs), append(j.GPUs, job.Use{Index: index})
	}
	use := &j.GPUs[i]
	if use.Proven = use.Proven || h.Proven; use.Bytes == nil {
		use.Bytes = h.Bytes
	} else if h.Bytes != nil {
		use.Bytes = job.Sum(use.Bytes, h.Bytes)
	}
}

// ownerless returns the job of a process that nothing is known to own.
func (e *Engine) ownerless(root *job.Process, snapshot *job.Snapshot) *found {
	rule, anyone := attribute.ForPID(root), job.Users{All: true}
	return &found{rule: rule, users: anyone, Job: job.Job{
		ID: pidJob(root.PID), Name: root.Comm, Owner: job.OwnerID{Kind: job.KindNobody}, UID: root.UID,
		Started: e.table.Started(root.ID), Command: root.Command(),
		Verdict: job.Unknown, Why: "not started by anything quench knows",
		Membership: attribute.Members(snapshot, rule, e.listing(anyone)),
	}}
}

func (e *Engine) labelled(j job.Job) job.Job {
	j.User, j.Host = e.accounts.Name(j.UID), e.place.Host
	if j.Run != nil && j.Empty() {
		j.Host = j.Run.Host
	}
	return j
}
