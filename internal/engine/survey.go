package engine

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

// surveying says how much a survey takes in.
type surveying struct {
	owners []plan.Owner
	// ended adds the jobs that are over.
	ended bool
	// devices asks the drivers even if no process holds a device, and noDevices
	// does not even if one does.
	devices, noDevices bool
	// orphansOf, if set, asks them only if one of these users' processes may be an orphan.
	orphansOf *job.Users
	// choosing means that jobs will be stopped for their use of a device, and idleness for their lack of it.
	choosing, idleness bool
	// patience, unless it is 0, is how long the dying processes are watched to find the unkillable.
	patience time.Duration
	// also is what else the snapshot must have.
	also job.Interest
	// sweep gives the owners all the time that they need, and spares the caller.
	sweep bool
}

// view is the machine at one moment: its jobs, judged, and its devices.
type view struct {
	snapshot *job.Snapshot
	// began is when the scan did, in ticks since boot.
	began uint64
	// uid is the caller's.
	uid int
	// steps has the jobs, oldest first. The holders of devices point into them.
	steps        []*plan.Step
	devices      []job.Occupancy
	driverErrors []error
	// desktop are a desktop's own programs. They are no jobs, but a reset would hit them.
	desktop    []*plan.Step
	strays     []stray
	unkillable []job.Diagnosis
	// failures are the owners that could not answer for a job which another owner has too.
	failures []error
}

// survey observes, attributes and judges everything on the machine.
func (e *Engine) survey(ctx context.Context, what surveying) (*view, error) {
	h := e.Host
	ctx, abandon := context.WithCancel(ctx)
	defer abandon()
	reading := make(chan job.Reading, 1)
	read := sync.OnceFunc(func() { go func() { reading <- e.readDevices(ctx, what) }() })
	if what.devices {
		read()
	}
	v := &view{began: h.Processes.Now(), uid: h.UID}
	holders := !what.noDevices && h.Devices.Present()
	want := what.also.Union(job.Interest{Holders: holders, Dying: holders && what.patience > 0})
	snapshot, err := plan.Scan(ctx, h, what.owners, want)
	if err != nil {
		return nil, err
	}
	v.snapshot = snapshot
	worthAsking := func(p *job.Process) bool {
		users := what.orphansOf
		return e.holdsDevice(p) && (users == nil || users.Covers(p.UID) && attribute.MayBeOrphan(p, snapshot))
	}
	v.unkillable = e.unkillable(snapshot, what.patience)
	inUse := slices.ContainsFunc(snapshot.Processes, worthAsking)
	devices := what.devices || !what.noDevices && (inUse || holders && len(v.unkillable) > 0)
	if devices {
		read()
	}
	brief, cancel := context.WithTimeout(ctx, h.DriverTimeout)
	defer cancel()
	s := plan.Survey{Snapshot: snapshot, Caller: job.Caller{Self: h.Self}, Ended: what.ended, Patient: true}
	asking := brief
	if what.sweep {
		s.Caller, err = h.Caller(snapshot.Processes)
		asking = ctx
	}
	if err != nil {
		return nil, err
	}
	v.find(asking, what.owners, s)
	if devices {
		e.addDevices(ctx, v, <-reading)
	}
	e.addUnkillable(v)
	for _, step := range slices.Concat(v.steps, v.desktop) {
		step.Job = e.labelled(step.Job)
	}
	slices.SortStableFunc(v.steps, func(a, b *plan.Step) int { return a.Started.Compare(b.Started) })
	return v, nil
}

func (e *Engine) readDevices(ctx context.Context, what surveying) job.Reading {
	ctx, cancel := context.WithTimeout(ctx, e.Host.DriverTimeout)
	defer cancel()
	reading := e.Host.ReadDevices(ctx, what.choosing)
	if what.idleness {
		return e.Host.Devices.Apportion(ctx, reading)
	}
	return reading
}

// surveyAndObserve is a survey that also measures how idle each job is. Only one that
// is about idleness fails for want of a state folder.
func (e *Engine) surveyAndObserve(ctx context.Context, what surveying) (*view, error) {
	v, err := e.survey(ctx, what)
	if err != nil || what.noDevices {
		return v, err
	}
	if err := e.observe(v, v.jobs()); err != nil && what.idleness {
		return nil, err
	}
	return v, nil
}

// find asks all owners at the same time.
func (v *view) find(ctx context.Context, owners []plan.Owner, s plan.Survey) {
	found := make([][]plan.Step, len(owners))
	var all sync.WaitGroup
	for i, owner := range owners {
		all.Go(func() { found[i] = owner.Find(ctx, s) })
	}
	all.Wait()
	for _, steps := range found {
		for i := range steps {
			v.add(&steps[i])
		}
	}
}

// add lists a job. One that an owner knows by another's name is listed once.
func (v *view) add(step *plan.Step) {
	i := -1
	if step.Owner.Traits().ByName {
		same := func(other *plan.Step) bool { return other.ID == step.ID && other.UID == step.UID }
		i = slices.IndexFunc(v.steps, same)
	}
	switch {
	case i < 0:
		v.steps = append(v.steps, step)
	case step.Answer.Failed:
		v.failures = append(v.failures, step.Failure(step.Answer))
	// Either owner can end the job, and neither can keep one that the other has ended.
	case step.Verdict == job.Ended || step.Verdict == job.Wanted && v.steps[i].Verdict != job.Ended:
		v.steps[i] = step
	}
}

// of returns the jobs that one owner has the last word on.
func (v *view) of(owner plan.Owner) (steps []plan.Step) {
	for _, step := range v.steps {
		if step.Owner == owner {
			steps = append(steps, *step)
		}
	}
	return steps
}

// overview returns the devices, and the jobs of some users.
func (v *view) overview(users job.Users) job.Overview {
	o := job.Overview{
		Devices: v.devices, Errors: v.driverErrors, Jobs: make([]job.Job, 0, len(v.steps)), Unkillable: v.unkillable,
	}
	for _, step := range v.steps {
		covered := users.Covers(step.UID) || step.Common && users.Covers(v.uid)
		if covered && (!step.Background || len(step.GPUs) > 0) {
			o.Jobs = append(o.Jobs, step.Job)
		}
	}
	return o
}

func (v *view) failedReads() []job.Gap {
	other := func(gap job.Gap) bool { return gap.Kind != job.ReadFailed }
	return slices.DeleteFunc(slices.Clone(v.snapshot.Gaps), other)
}

func (e *Engine) labelled(j job.Job) job.Job {
	j.User = e.Host.Accounts.Name(j.UID)
	j.Host = e.Host.Place.Host
	if j.Run != nil && j.Empty() {
		j.Host = j.Run.Host
	}
	return j
}
