package engine

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// isHelper reports whether p is a child of this quench. The program that asks
// a driver holds every device while it runs.
func (e *Engine) isHelper(p *job.Process) bool { return p.PPID == e.Host.Self.PID }

func (e *Engine) holdsDevice(p *job.Process) bool {
	return len(p.Holds) > 0 && !attribute.GPUDaemon(p) && !e.isHelper(p)
}

// addDevices says who is on each device, and makes a job of each holder that has none.
func (e *Engine) addDevices(v *view, reading job.Reading) {
	snapshot, err := e.withClients(v.snapshot, reading)
	v.devices = attribute.Occupancy(reading, snapshot, e.Host.UID == 0)
	v.driverErrors = reading.Errors
	if err != nil {
		v.driverErrors = append(v.driverErrors, err)
	}
	jobs := v.jobsByPID()
	owned := maps.Clone(jobs)
	// Proven holders go first, so that a notebook server which has merely opened
	// the driver does not make one job of all its kernels.
	for _, proven := range []bool{true, false} {
		for _, device := range v.devices {
			for i := range device.Holders {
				h := &device.Holders[i]
				if h.Proven != proven {
					continue
				}
				h.User = e.Host.Accounts.Name(h.UID)
				h.Started = e.Host.Processes.Started(h.ID)
				h.Desktop = h.Desktop && owned[h.PID] == nil
				if !h.Works() {
					continue
				}
				if jobs[h.PID] == nil {
					v.addOwnerless(e.ownerless(topHolder(*h, device, snapshot), v.began, snapshot), h.PID, jobs)
				}
				h.Job = &jobs[h.PID].Job
				addUse(h.Job, device.Index, *h)
			}
		}
	}
	e.addDesktop(v, snapshot)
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

// withClients adds to a snapshot the processes that the drivers name.
func (e *Engine) withClients(snapshot *job.Snapshot, reading job.Reading) (*job.Snapshot, error) {
	var named []int
	for _, d := range reading.Devices {
		for _, client := range d.Clients {
			named = append(named, client.PID, client.Holder.PID)
		}
	}
	processes := slices.DeleteFunc(slices.Clone(snapshot.Processes), e.isHelper)
	clients, err := e.Host.Processes.ReadAll(named, job.Interest{Full: true, Holds: true})
	for pid, p := range clients {
		if snapshot.Get(pid) == nil {
			processes = append(processes, p)
		}
	}
	return job.NewSnapshot(processes), err
}

// topHolder returns the furthest ancestor that holds the device as surely as h does.
func topHolder(h job.Holder, device job.Occupancy, snapshot *job.Snapshot) *job.Process {
	top := h.Process
	for slices.ContainsFunc(device.Holders, func(other job.Holder) bool {
		return other.Process == snapshot.Parent(top) && other.Works() && other.Proven == h.Proven
	}) {
		top = snapshot.Parent(top)
	}
	return top
}

func (v *view) addOwnerless(step *plan.Step, holder int, jobs map[int]*plan.Step) {
	v.steps = append(v.steps, step)
	jobs[holder] = step
	for _, m := range step.Members {
		if jobs[m.PID] == nil {
			jobs[m.PID] = step
		}
	}
}

// jobsByPID maps each member to its job. Of two jobs that nest, a leftover comes
// first, and otherwise the one that was found first, which is the inner.
func (v *view) jobsByPID() map[int]*plan.Step {
	jobs := map[int]*plan.Step{}
	for _, step := range v.steps {
		for _, m := range step.Members {
			if other := jobs[m.PID]; other == nil || step.Leftover() && !other.Leftover() {
				jobs[m.PID] = step
			}
		}
	}
	return jobs
}

func addUse(j *job.Job, index int, h job.Holder) {
	i := slices.IndexFunc(j.GPUs, func(u job.Use) bool { return u.Index == index })
	if i < 0 {
		i = len(j.GPUs)
		j.GPUs = append(j.GPUs, job.Use{Index: index})
	}
	use := &j.GPUs[i]
	use.Proven = use.Proven || h.Proven
	if use.Bytes == nil {
		use.Bytes = h.Bytes
	} else if h.Bytes != nil {
		use.Bytes = job.Sum(use.Bytes, h.Bytes)
	}
}

// GPUsBusy says which of the GPUs that an environment makes visible is not free, and why; or returns "".
func (e *Engine) GPUsBusy(ctx context.Context, lookup func(string) (string, bool)) string {
	v, err := e.survey(ctx, surveying{owners: e.supervisors(), devices: true})
	if err == nil {
		err = v.snapshot.Failure()
	}
	if err != nil {
		return err.Error()
	}
	for _, device := range attribute.Visible(v.devices, lookup) {
		if why := judge.Occupied(device); why != "" {
			return fmt.Sprintf("GPU %d (%s)", device.Index, why)
		}
	}
	return ""
}
