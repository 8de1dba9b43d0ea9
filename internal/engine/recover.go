package engine

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/diagnose"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/observe/klog"
	"github.com/quench-run/quench/internal/recovery"
)

// RecoverRequest is which GPU to get back, and at what cost.
type RecoverRequest struct {
	recovery.Request
	GPU       string
	Sacrifice []string
	Override  job.Override
}

// recovering is the machine as one recovery sees it.
type recovering struct {
	*Engine
	RecoverRequest
	view *view
	// device is the GPU as it was first seen, for when its driver can no longer name it.
	device *job.Device
}

// Recover plans or carries out the recovery of one GPU.
func (e *Engine) Recover(request RecoverRequest, steering job.Steering) (job.Recovery, error) {
	r := &recovering{Engine: e, RecoverRequest: request}
	return recovery.Recover(request.Request, recovery.Machine{
		Runner: e.runner, Root: e.uid == 0, Look: r.look, Journal: r.journal,
		Progress: func(line string) { steering.Report(job.Progress{Warning: line}) },
		Stop: func(ids []string) job.Receipt {
			jobs := slices.DeleteFunc(slices.Clone(r.view.jobs), func(f *found) bool { return !slices.Contains(ids, f.ID) })
			return e.stopFound(jobs, cancelling{override: request.Override, steering: steering})
		},
	})
}

func (r *recovering) journal(line string) error {
	entry, _ := json.Marshal(map[string]string{"time": time.Now().Format(time.RFC3339), "step": line}) // strings always encode
	return r.store.Append(filepath.Join(r.store.Dir(), "recover.jsonl"), append(entry, '\n'), true)
}

func (r *recovering) look() (s recovery.State, err error) {
	if r.view, err = r.survey(surveying{devices: true}); err != nil {
		return s, err
	}
	o, err := r.find()
	if err != nil {
		return s, err
	}
	s.Device, s.Problem = *r.device, occupied(*o)
	word := r.driver(r.view).Recovery[o.UUID]
	if diagnose.NeedsReset(word) {
		s.Problem = cmp.Or(s.Problem, "the driver says that it needs recovery: "+word)
	}
	if log, _ := klog.Read(r.runner); word != "None" { // one that is hidden shows no fault
		s.Fault = diagnose.LoggedFault(log, o.Bus)
	}
	s.Advice = r.caveats(o)
	s.Installed = func(program string) bool {
		_, err := r.runner.LookPath(program)
		return err == nil
	}
	for _, f := range r.view.jobs {
		if !f.Empty() {
			s.Occupants = append(s.Occupants, r.occupant(f, o))
		}
	}
	modules, _ := os.ReadFile("/proc/modules") // absent from a kernel without modules
	for line := range strings.Lines(string(modules)) {
		s.Modules = append(s.Modules, strings.Fields(line)[0])
	}
	return s, nil
}

// caveats are what no rung can know or cure.
func (r *recovering) caveats(o *job.Occupancy) (advice []string) {
	for _, ghost := range o.Ghosts() {
		advice = append(advice, fmt.Sprintf("the driver lists pid %d, which cannot be seen from here: if it is another container's job, and not a dead one, a reset will hit it", ghost.PID))
	}
	var doomed []int
	for _, h := range o.Holders {
		if i, ok := r.table.Inspect(h.PID); ok && i.Doomed() {
			doomed = append(doomed, h.PID)
		}
	}
	for _, d := range r.diagnose(doomed, "") {
		if d.StuckIn != nil && *d.StuckIn != job.CulpritGPU {
			advice = append(advice, fmt.Sprintf("pid %d is stuck in %s and not in the driver, so no reset or reload will free it; see: quench why %[1]d", d.PID, *d.StuckIn))
		}
	}
	return advice
}

// checkSacrifice refuses a name that is no job's, or that several users' runs have.
func (r *recovering) checkSacrifice(name string) error {
	var meant []string
	for _, f := range r.view.jobs {
		if f.called(name) {
			meant = append(meant, fmt.Sprintf("%s (of %s)", f.ID, f.User))
		}
	}
	switch len(meant) {
	case 0:
		return NotFoundError{name, "--sacrifice takes a job as `quench ls` lists it"}
	case 1:
		return nil
	}
	return Usage(fmt.Errorf("--sacrifice %s could be %s; give the id", name, strings.Join(meant, " or ")))
}

func (r *recovering) find() (*job.Occupancy, error) {
	if r.device == nil {
		o, err := r.view.device(r.GPU)
		if err != nil {
			return nil, err
		}
		r.device = &o.Device
		for _, name := range r.Sacrifice {
			if err := r.checkSacrifice(name); err != nil {
				return nil, err
			}
		}
		return o, nil
	}
	// Indexes shift when a GPU drops out.
	for i, o := range r.view.devices {
		if o.Vendor == r.device.Vendor && (o.UUID != "" && o.UUID == r.device.UUID || (o.UUID == "" || r.device.UUID == "") && slices.Equal(o.Nodes, r.device.Nodes)) {
			return &r.view.devices[i], nil
		}
	}
	lost := &job.Occupancy{Device: *r.device}
	lost.Problem, lost.Clients = "the driver no longer lists it", nil
	return lost, nil
}

// called reports whether the job has this id or name. A bare PID names an ownerless job.
func (f *found) called(name string) bool {
	return f.ID == name || f.ID == "pid:"+name || f.run != nil && f.run.named(name)
}

func (r *recovering) occupant(f *found, target *job.Occupancy) recovery.Occupant {
	// hit holds, for each rung, the job's processes that it would hit.
	hit := map[job.Rung][]int{}
	for _, m := range f.Members {
		hit[job.RungReboot] = append(hit[job.RungReboot], m.PID)
		for _, o := range r.view.devices {
			if o.Vendor != target.Vendor || !slices.ContainsFunc(o.Holders, func(h job.Holder) bool { return h.ID == m.ID }) {
				continue
			}
			if hit[job.RungReload] = append(hit[job.RungReload], m.PID); o.Index == target.Index {
				hit[job.RungReset] = append(hit[job.RungReset], m.PID)
			}
		}
	}
	hit[job.RungStop], hit[job.RungSysRq] = hit[job.RungReset], hit[job.RungReboot]
	o := recovery.Occupant{ID: f.ID, Verdict: f.Verdict, Reach: job.RungReboot, Doomed: map[job.Rung]bool{}, Sacrificed: slices.ContainsFunc(r.Sacrifice, f.called)}
	for _, rung := range slices.Backward(job.Rungs()) {
		if len(hit[rung]) > 0 {
			o.Reach = rung
		}
		o.Doomed[rung] = len(hit[rung]) > 0 && !slices.ContainsFunc(hit[rung], func(pid int) bool {
			i, ok := r.table.Inspect(pid)
			return ok && !i.Doomed()
		})
	}
	return o
}
