package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// selectGPUs takes the jobs that provably use some devices.
func (e *Engine) selectGPUs(ctx context.Context, request job.CancelRequest, order plan.Order) (plan.Plan, error) {
	p, err := e.planGPUs(ctx, request, order)
	// The memory of a process that was exiting during the reading is unexplained for a moment.
	if err == nil && job.Unproven.In(p.Gaps) {
		time.Sleep(judge.SecondLook)
		return e.planGPUs(ctx, request, order)
	}
	return p, err
}

func (e *Engine) planGPUs(ctx context.Context, request job.CancelRequest, order plan.Order) (plan.Plan, error) {
	// An allocation or a launch is too wide a job to stop for the sake of one GPU.
	what := surveying{owners: e.supervisors(), devices: true, choosing: true, idleness: request.Idle > 0}
	v, err := e.surveyAndObserve(ctx, what)
	if err != nil {
		return plan.Plan{}, err
	}
	devices, err := v.overview(job.Users{}).Named([]string{*request.GPU})
	if err != nil {
		return plan.Plan{}, err
	}
	for _, d := range devices {
		if d.Accounting == job.ByDriver && !d.Listed {
			err := fmt.Errorf("the driver cannot say who uses GPU %d; pick from `quench gpu` and use --pid", d.Index)
			return plan.Plan{}, errors.Join(append(v.driverErrors, err)...)
		}
	}
	p := plan.Plan{Gaps: v.failedReads()}
	merelyOpen := map[*plan.Step]job.Gap{}
	for _, step := range v.steps {
		proven, open := on(&step.Job, devices)
		dirty := slices.ContainsFunc(open, func(d job.Occupancy) bool { return d.Dirty })
		switch {
		case len(proven)+len(open) == 0:
		case !order.Users.Covers(step.UID):
			const text = "%s, which belongs to %s, is also on %s and was left alone"
			note := fmt.Sprintf(text, step.ID, step.User, gpus(slices.Concat(proven, open)))
			p.Gaps = append(p.Gaps, job.Remark.Gap(note))
		case len(proven) > 0 || step.Orphan && dirty && !step.Proven():
			if takeNarrowed(&p, step.Under(order), request.Narrowing) {
				p.Gaps = append(p.Gaps, usesOthers(&step.Job, v.devices, devices)...)
			}
		default:
			const text = "%s has %s open, which does not prove that it uses it; to stop it: quench cancel %s"
			kind := job.Remark
			if slices.ContainsFunc(open, func(d job.Occupancy) bool { return unaccounted(d, &step.Job) }) {
				kind = job.Unproven
			}
			merelyOpen[step] = kind.Gap(fmt.Sprintf(text, step.ID, gpus(open), job.ShellQuote(step.ID)))
		}
	}
	for _, step := range v.steps {
		if gap, open := merelyOpen[step]; open && takerOf(v, step, p.Steps) == nil {
			p.Gaps = append(p.Gaps, gap)
		}
	}
	p.Gaps = slices.Concat(p.Gaps, takenAlong(v, p.Steps), desktopNotes(devices, order.Users))
	for _, d := range devices {
		usesIt := func(step plan.Step) bool {
			return slices.ContainsFunc(step.GPUs, func(u job.Use) bool { return u.Index == d.Index })
		}
		if d.Dirty && !request.Narrows() && !slices.ContainsFunc(p.Steps, usesIt) {
			const text = "no job provably uses GPU %d, yet memory on it is unexplained; see: quench gpu"
			p.Gaps = append(p.Gaps, job.Unproven.Gap(fmt.Sprintf(text, d.Index)))
		}
	}
	return p, nil
}

// usesOthers names the devices that a chosen job uses beside those that were asked for.
func usesOthers(j *job.Job, all, asked []job.Occupancy) []job.Gap {
	proven, _ := on(j, all)
	others := slices.DeleteFunc(proven, func(d job.Occupancy) bool {
		return slices.ContainsFunc(asked, func(other job.Occupancy) bool { return other.Index == d.Index })
	})
	if len(others) == 0 {
		return nil
	}
	return []job.Gap{job.Remark.Gap(j.Label() + " also uses " + gpus(others))}
}

// takenAlong names the listed jobs that were not chosen, but go with one that was.
func takenAlong(v *view, chosen []plan.Step) (gaps []job.Gap) {
	for _, other := range v.steps {
		if taker := takerOf(v, other, chosen); taker != nil && other.Proven() {
			proven, _ := on(&other.Job, v.devices)
			const text = "%s, which uses %s, is a part of %s and goes with it"
			gaps = append(gaps, job.Remark.Gap(fmt.Sprintf(text, other.Label(), gpus(proven), taker.ID)))
		}
	}
	return gaps
}

// takerOf returns the chosen job that has the first process or the supervisor of one that was not chosen, or nil.
func takerOf(v *view, other *plan.Step, chosen []plan.Step) *plan.Step {
	isChosen := func(listed *plan.Step) bool {
		return slices.ContainsFunc(chosen, func(step plan.Step) bool { return step.ID == listed.ID })
	}
	head := other.Root
	if other.Run != nil {
		head = other.Run.Supervisor
	}
	takes := func(listed *plan.Step) bool { return isChosen(listed) && slices.Contains(listed.IDs(), head) }
	if i := slices.IndexFunc(v.steps, takes); i >= 0 && !isChosen(other) {
		return v.steps[i]
	}
	return nil
}

// unaccounted reports whether a job's use of a device can be neither proven nor ruled out: its
// driver has no accounting at all, or lists a process whose open files cannot be read.
func unaccounted(d job.Occupancy, j *job.Job) bool {
	unmeasured := func(h job.Holder) bool { return h.Job == j && h.Bytes == nil }
	return d.Accounting == job.ByDescriptor && slices.ContainsFunc(d.Holders, unmeasured) || lists(d, j)
}

// lists reports whether a device's driver has memory down for a process of a job.
func lists(d job.Occupancy, j *job.Job) bool {
	return slices.ContainsFunc(d.Holders, func(h job.Holder) bool { return h.Job == j && h.Listed })
}

// desktopNotes name the programs of these users that use some devices, and were taken for a desktop's.
func desktopNotes(devices []job.Occupancy, users job.Users) []job.Gap {
	var names []string
	for _, d := range devices {
		for _, h := range d.Holders {
			if h.Desktop && h.Proven && users.Covers(h.UID) {
				names = job.Union(names, []string{h.Describe()})
			}
		}
	}
	if len(names) == 0 {
		return nil
	}
	text := "left alone as a desktop's own, unless named with --pid: " + strings.Join(names, ", ")
	return []job.Gap{job.Remark.Gap(text)}
}

// on returns those of these devices that a job provably uses, and those that it only has open.
func on(j *job.Job, devices []job.Occupancy) (proven, open []job.Occupancy) {
	for _, d := range devices {
		switch i := slices.IndexFunc(j.GPUs, func(u job.Use) bool { return u.Index == d.Index }); {
		case i < 0:
		case j.GPUs[i].Proven:
			proven = append(proven, d)
		default:
			open = append(open, d)
		}
	}
	return proven, open
}

// gpus names devices in a sentence.
func gpus(devices []job.Occupancy) string {
	var indexes []string
	for _, d := range devices {
		indexes = append(indexes, fmt.Sprint(d.Index))
	}
	return "GPU " + strings.Join(indexes, ",")
}

// orphanNotes name these users' orphans, for a command that does not stop them.
func (e *Engine) orphanNotes(v *view, users job.Users) (gaps []job.Gap) {
	for _, step := range v.steps {
		if !step.Orphan || !users.Covers(step.UID) {
			continue
		}
		gap := job.Remark.Gap(step.OrphanNote() + "; to stop it: " + step.FreeCommand(e.Host.UID))
		if len(step.Members) == 1 { // A stop that is being resumed may take it.
			gap.Process = step.Members[0].Process
		}
		gaps = append(gaps, gap)
	}
	return gaps
}

// findOrphans is orphanNotes for a selection that has matched nothing.
func (e *Engine) findOrphans(ctx context.Context, users job.Users) []job.Gap {
	if !e.Host.Devices.Present() {
		return nil
	}
	v, err := e.survey(ctx, surveying{owners: e.owners, orphansOf: &users})
	if err != nil {
		return nil // This is only a hint.
	}
	return e.orphanNotes(v, users)
}
