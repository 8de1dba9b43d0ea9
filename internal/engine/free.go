package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

// FreeRequest says which GPUs to get back, and for whom.
type FreeRequest struct {
	// GPUs are indexes, UUIDs and lists of those. None means all.
	GPUs []string
	// User is as in job.Selection.
	User     string
	Override job.Override
	DryRun   bool
	// Idle, unless zero, adds the jobs that have been idle for so long.
	Idle time.Duration
}

// freeing is the making of one plan to free some devices.
type freeing struct {
	*Engine
	plan.Plan
	order   plan.Order
	devices []job.Occupancy
	// taken holds the processes of the jobs that are in the plan.
	taken map[job.ID]bool
}

// Free plans the stop of a user's leftovers and orphans on some devices, which it returns too. shown is as for Select.
func (e *Engine) Free(ctx context.Context, request FreeRequest, shown bool) (plan.Plan, []job.Occupancy, error) {
	users, err := e.Host.Users(request.User)
	if err != nil {
		return plan.Plan{}, nil, err
	}
	if e.Host.UID != 0 && users != (job.Users{UID: e.Host.UID}) {
		return plan.Plan{}, nil, job.Usage(errors.New("only root can free other users' GPUs; leave out --user"))
	}
	down, err := e.Check(ctx, !request.DryRun)
	if err != nil {
		return plan.Plan{}, nil, err
	}
	survey := e.surveyAndObserve
	if request.Idle > 0 { // The look for idle jobs observes them.
		survey = e.survey
	}
	v, err := survey(ctx, surveying{owners: e.owners, sweep: true, devices: true, choosing: true})
	if err != nil {
		return plan.Plan{}, nil, err
	}
	f := &freeing{Engine: e, taken: map[job.ID]bool{}, order: plan.Order{
		Users: users, Override: request.Override, Shown: shown || request.DryRun, DryRun: request.DryRun,
	}}
	f.devices, err = v.overview(users).Named(request.GPUs)
	if err != nil {
		return plan.Plan{}, nil, err
	}
	f.Gaps = plan.Unseen(v.snapshot, users, nil)
	for _, err := range slices.Concat(v.driverErrors, down, f.takeLeftovers(ctx, v)) {
		f.Gaps = append(f.Gaps, job.OwnerFailed.Gap(err.Error()))
	}
	f.takeOrphans(v)
	if request.Idle > 0 {
		err = f.takeIdle(ctx, request.Idle)
	}
	f.explainRest(v)
	return e.ready(ctx, f.Plan, nil, f.order), f.devices, err
}

// holds reports whether a job is on the devices. One that provably uses another GPU has only opened these.
func (f *freeing) holds(j *job.Job) bool {
	proven, open := on(j, f.devices)
	return len(proven) > 0 || len(open) > 0 && !j.Proven()
}

func (f *freeing) mine(j *job.Job) bool { return f.holds(j) && f.order.Users.Covers(j.UID) }

// sharesHolder reports whether a job has a process on the devices that is listed under another, such as a run.
func (f *freeing) sharesHolder(j *job.Job) bool {
	processes := j.Processes()
	inside := func(h job.Holder) bool {
		isIt := func(p *job.Process) bool { return p.ID == h.ID }
		return h.Job != nil && f.mine(h.Job) && slices.ContainsFunc(processes, isIt)
	}
	return slices.ContainsFunc(f.devices, func(d job.Occupancy) bool { return slices.ContainsFunc(d.Holders, inside) })
}

func (f *freeing) isTaken(j *job.Job) bool {
	return slices.ContainsFunc(j.IDs(), func(id job.ID) bool { return f.taken[id] })
}

// note says why a job is in the plan.
func (f *freeing) note(j job.Job, why string) {
	for _, id := range j.IDs() {
		f.taken[id] = true
	}
	for _, p := range j.Inside {
		f.taken[p.ID] = true
	}
	f.Gaps = append(f.Gaps, job.Remark.Gap(why))
}

// takeLeftovers takes what a sweep would, of the jobs on the devices. It returns the owners' failures.
func (f *freeing) takeLeftovers(ctx context.Context, v *view) (failures []error) {
	order := f.order
	order.Automatic = true
	for _, owner := range f.swept() {
		found := slices.DeleteFunc(v.of(owner), func(step plan.Step) bool {
			return !f.mine(&step.Job) && !f.sharesHolder(&step.Job)
		})
		t := owner.Leftovers(ctx, found, plan.Sweep{Order: order, Wait: shortSettle, Holders: v.snapshot})
		for _, step := range t.Due {
			f.note(step.Job, step.Label()+" is a leftover: "+step.Why)
		}
		f.Steps = append(f.Steps, t.Due...)
		f.Settling = append(f.Settling, t.Settling...)
		failures = append(failures, t.Failures...)
	}
	return failures
}

func (f *freeing) takeOrphans(v *view) {
	for _, step := range v.steps {
		if step.Orphan && f.mine(&step.Job) {
			f.note(step.Job, step.OrphanNote())
			f.Steps = append(f.Steps, fromListing(*step).Under(f.order))
		}
	}
}

// takeIdle looks again without the schedulers and tables, since an allocation is too wide a job to judge or stop.
func (f *freeing) takeIdle(ctx context.Context, idle time.Duration) error {
	what := surveying{owners: f.supervisors(), devices: true, choosing: true, idleness: true}
	v, err := f.surveyAndObserve(ctx, what)
	if err != nil {
		return err
	}
	for _, step := range v.steps {
		candidate := f.mine(&step.Job) && step.Proven() && !f.isTaken(&step.Job)
		if candidate && takeNarrowed(&f.Plan, step.Under(f.order), job.Narrowing{Idle: idle}) {
			f.note(step.Job, step.IdleNote())
		}
	}
	return nil
}

// explainRest says what is left on the devices, and why.
func (f *freeing) explainRest(v *view) {
	for _, step := range v.steps {
		if f.holds(&step.Job) && !f.isTaken(&step.Job) && len(step.Members) > 0 {
			reason := step.Label() + " " + f.whyLeft(step)
			f.Left = append(f.Left, job.Spared{Entry: job.EntryOf(step.Members[0].Process, step.ID), Reason: reason})
		}
	}
	f.nameOpaqueLeftovers(v)
	f.Gaps = append(f.Gaps, desktopNotes(f.devices, f.order.Users)...)
	for _, s := range v.strays {
		if f.mine(&s.within.Job) && !f.isTaken(&s.within.Job) {
			const text = "%s is left to %s, but looks abandoned (%s); to stop it: quench cancel --pid %d"
			for _, root := range s.Roots {
				note := fmt.Sprintf(text, root.Describe(), s.within.ID, s.Orphan, root.PID)
				f.Gaps = append(f.Gaps, job.Remark.Gap(note))
			}
		}
	}
	for _, d := range f.devices {
		keeps := func(h job.Holder) bool { return !h.Listed && (f.taken[h.ID] || h.Job != nil && h.Job.Orphan) }
		if d.Dirty && !slices.ContainsFunc(d.Holders, keeps) {
			const text = "GPU %d has memory that no visible process explains; likely %s"
			f.Gaps = append(f.Gaps, job.Remark.Gap(fmt.Sprintf(text, d.Index, d.Likely)))
		}
	}
}

// nameOpaqueLeftovers names the leftovers that may keep unexplained memory, though no device shows them.
func (f *freeing) nameOpaqueLeftovers(v *view) {
	if !slices.ContainsFunc(f.devices, func(d job.Occupancy) bool { return d.Dirty }) {
		return
	}
	for _, step := range v.steps {
		opaque := slices.ContainsFunc(step.Members, func(m job.Member) bool { return m.Opaque })
		if opaque && step.Leftover() && f.order.Users.Covers(step.UID) && !f.isTaken(&step.Job) {
			const text = "%s is a leftover whose open files cannot be read; to stop it: quench cancel %s"
			f.Gaps = append(f.Gaps, job.Unproven.Gap(fmt.Sprintf(text, step.Label(), job.ShellQuote(step.ID))))
		}
	}
}

func (f *freeing) whyLeft(step *plan.Step) string {
	mine := f.order.Users.Covers(step.UID)
	listed := slices.ContainsFunc(f.devices, func(d job.Occupancy) bool { return lists(d, &step.Job) })
	hasGhosts := slices.ContainsFunc(f.devices, func(d job.Occupancy) bool { return len(d.Ghosts()) > 0 })
	switch {
	case !mine && f.Host.UID == 0 && (step.Orphan || step.Leftover()):
		return "belongs to " + step.User + "; to stop it: " + step.FreeCommand(f.Host.UID)
	case !mine:
		return "belongs to " + step.User
	case step.Suspended():
		return "is suspended, and may be resumed"
	case step.Leftover() && step.Empty():
		return "has ended, and only what it may share with others is left"
	case step.Leftover():
		return "has ended, and is given time to shut down"
	case step.Verdict == job.Wanted:
		return "is wanted: " + step.Why
	case !step.Proven() && !listed && hasGhosts:
		return "may keep a dead PID's memory, but nothing proves it; to stop it: quench cancel " +
			job.ShellQuote(step.ID)
	}
	return "shows no sign of having been abandoned"
}

// Reread returns these devices as they are now.
func (e *Engine) Reread(ctx context.Context, devices []job.Occupancy) []job.Occupancy {
	ctx, cancel := context.WithTimeout(ctx, e.Host.DriverTimeout)
	defer cancel()
	reading := e.Host.Devices.Read(ctx, nil)
	devices = slices.Clone(devices)
	for i, d := range devices {
		devices[i].Used = nil
		if at := slices.IndexFunc(reading.Devices, func(now job.Device) bool { return now.Key() == d.Key() }); at >= 0 {
			devices[i].Device = reading.Devices[at]
		}
	}
	return devices
}
