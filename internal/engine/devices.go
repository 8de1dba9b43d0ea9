package engine

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// isHelper reports whether p is a child of this quench. The program that asks
// a driver holds every device while it runs.
func (e *Engine) isHelper(p *job.Process) bool { return p.PPID == e.Host.Self.PID }

func (e *Engine) holdsDevice(p *job.Process) bool {
	return len(p.Holds) > 0 && !attribute.GPUDaemon(p) && !attribute.Monitor(p) && !e.isHelper(p)
}

// addDevices says who is on each device, and makes jobs of the holders that have none.
func (e *Engine) addDevices(ctx context.Context, v *view, reading job.Reading) {
	snapshot, err := e.withRelatives(v.snapshot, reading)
	v.devices = attribute.Occupancy(reading, snapshot, e.Host.UID == 0)
	v.driverErrors = reading.Errors
	if err != nil {
		v.driverErrors = append(v.driverErrors, err)
	}
	owned := v.jobsByPID()
	var working []job.Holder
	for h := range v.holders() {
		h.User = e.Host.Accounts.Name(h.UID)
		h.Started = e.Host.Processes.Started(h.ID)
		h.Desktop = h.Desktop && owned[h.PID] == nil
		if h.Works() {
			working = append(working, *h)
		}
	}
	e.addFamilies(ctx, v, attribute.Kin{
		Snapshot: snapshot, Devices: v.devices, OurPIDs: reading.OurPIDs, Identify: e.Host.Processes.Identify,
		Incomplete: err != nil || v.snapshot.Failure() != nil,
	}, working)
	v.addUses()
	e.addDesktop(v, snapshot)
}

// holders yields each holder of each device.
func (v *view) holders() iter.Seq2[*job.Holder, *job.Occupancy] {
	return func(yield func(*job.Holder, *job.Occupancy) bool) {
		for n := range v.devices {
			for i := range v.devices[n].Holders {
				if !yield(&v.devices[n].Holders[i], &v.devices[n]) {
					return
				}
			}
		}
	}
}

// addUses ties each holder to its job, and gives each job its part of each device.
func (v *view) addUses() {
	jobs := v.jobsByPID()
	for h, device := range v.holders() {
		if step := jobs[h.PID]; h.Works() && step != nil {
			h.Job = &step.Job
			addUse(h.Job, job.Use{Index: device.Index, Bytes: h.Bytes, Proven: h.Proven})
		}
	}
	for _, step := range v.steps {
		slices.SortFunc(step.GPUs, func(a, b job.Use) int { return a.Index - b.Index })
	}
}

// addKept gives a job the memory that it keeps under dead PIDs.
func (v *view) addKept(j *job.Job, rows []job.Share) {
	for _, device := range v.devices {
		for _, row := range rows {
			if row.Device == device.Key() {
				addUse(j, job.Use{Index: device.Index, Bytes: row.Bytes, Proven: true})
			}
		}
	}
}

// reading returns the devices as verification compares them.
func (v *view) reading() (r job.Reading) {
	for _, o := range v.devices {
		r.Devices = append(r.Devices, o.Device)
	}
	return r
}

func (e *Engine) addDesktop(v *view, snapshot *job.Snapshot) {
	listed := map[int]bool{}
	for _, device := range v.devices {
		for _, h := range device.Holders {
			if h.Desktop && !listed[h.PID] {
				listed[h.PID] = true
				v.desktop = append(v.desktop, e.ownerless(h.Process, v.began, snapshot))
			}
		}
	}
}

// jobsByPID maps each member to its job. Of two jobs that nest, a leftover comes
// first, and otherwise the inner: the one that was found first, or whose root the member is.
// A leftover also has the processes of the runs that would be cancelled with it.
func (v *view) jobsByPID() map[int]*plan.Step {
	jobs := map[int]*plan.Step{}
	for _, step := range v.steps {
		for _, m := range step.Members {
			other := jobs[m.PID]
			first := other == nil || step.Leftover() && !other.Leftover() || step.Orphan && other.Houses
			if first || other.Root.PID != 0 && step.Root == m.ID {
				jobs[m.PID] = step
			}
		}
	}
	for _, step := range v.steps {
		for _, p := range step.Inside {
			if other := jobs[p.PID]; step.Leftover() && (other == nil || !other.Leftover()) {
				jobs[p.PID] = step
			}
		}
	}
	return jobs
}

func addUse(j *job.Job, part job.Use) {
	i := slices.IndexFunc(j.GPUs, func(u job.Use) bool { return u.Index == part.Index })
	if i < 0 {
		j.GPUs = append(j.GPUs, part)
		return
	}
	use := &j.GPUs[i]
	use.Proven = use.Proven || part.Proven
	if part.Bytes != nil {
		use.Bytes = new(job.OrZero(use.Bytes) + *part.Bytes)
	}
}

// leaks waits for the driver to release what it still can, and returns a gap for each visible GPU that has leaked.
func (e *Engine) leaks(ctx context.Context) (gaps []job.Gap) {
	const releaseWait, pause = 10 * time.Second, time.Second
	if !e.Host.Devices.Present() {
		return nil
	}
	lookup := func(key string) (string, bool) { return e.Host.Getenv(key), e.Host.Getenv(key) != "" }
	for deadline := time.Now().Add(releaseWait); ; time.Sleep(pause) {
		v, err := e.survey(ctx, surveying{devices: true})
		if err == nil {
			err = errors.Join(append(v.driverErrors, v.snapshot.Failure())...)
		}
		if err != nil {
			return []job.Gap{job.NotAsked.Gap("the GPUs could not be checked: " + err.Error())}
		}
		gaps = nil
		for _, device := range attribute.Visible(v.devices, lookup) {
			if device.Problem != "" {
				const text = "GPU %d could not be checked: %s"
				gaps = append(gaps, job.NotAsked.Gap(fmt.Sprintf(text, device.Index, device.Problem)))
			} else if judge.Leaked(device) {
				const text = "GPU %d has %d MiB that no process explains; see: quench gpu"
				leaked := job.OrZero(device.Unexplained) >> 20
				gaps = append(gaps, job.MemoryLeaked.Gap(fmt.Sprintf(text, device.Index, leaked)))
			}
		}
		if !job.MemoryLeaked.In(gaps) || time.Until(deadline) < pause {
			return gaps
		}
	}
}
