package engine

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/job"
)

// ListRequest says which jobs to list.
type ListRequest struct {
	// Ended adds the runs that are over.
	Ended bool `json:"ended,omitempty"`
	// User is as in Selection, except that root sees everyone by default.
	User string `json:"user,omitempty"`
}

// viewers resolves --user for a command that only looks.
func (e *Engine) viewers(name string) (job.Users, error) {
	if name == "" && e.uid == 0 {
		name = "all"
	}
	return e.users(name)
}

// List returns the jobs on this machine, oldest first.
func (e *Engine) List(request ListRequest) ([]job.Job, error) {
	users, err := e.viewers(request.User)
	if err != nil {
		return nil, err
	}
	if request.Ended {
		e.prune()
	}
	v, err := e.survey(surveying{ended: request.Ended})
	if err != nil {
		return nil, err
	}
	e.warn(errors.Join(slices.Concat(v.errors, v.failures)...))
	e.askUnrecorded(v.jobs...)
	return v.jobsOf(users), nil
}

// askUnrecorded has supervisors describe the runs whose records are lost, or not
// yet written. What they say is only shown: it is no ground for a signal.
func (e *Engine) askUnrecorded(jobs ...*found) {
	var all sync.WaitGroup
	for _, f := range jobs {
		v := f.run
		if v == nil || v.recorded || v.supervisor == nil || e.table.Suspended(v.supervisor.ID) {
			continue
		}
		all.Go(func() {
			call, err := control.Send(e.address(v.run.UID, v.tag.NameHash()), control.Request{Tag: v.tag})
			if err != nil {
				return // the process table has said enough
			}
			defer call.Close()
			if run, err := call.Run(); err == nil {
				f.Run, f.Command = &run, (&job.Process{Args: run.Command}).Command()
			}
		})
	}
	all.Wait()
}

// Overview is the jobs and the devices of one moment.
type Overview struct {
	Jobs    []job.Job
	Devices []job.Occupancy
	// Errors are the drivers that failed.
	Errors []error
}

// Overview returns the live jobs. With devices it asks the drivers too; without, never.
func (e *Engine) Overview(user string, devices bool) (Overview, error) {
	users, err := e.viewers(user)
	if err != nil {
		return Overview{}, err
	}
	v, err := e.survey(surveying{devices: devices, noDevices: !devices})
	if err != nil {
		return Overview{}, err
	}
	return Overview{Jobs: v.jobsOf(users), Devices: v.devices, Errors: v.errors}, nil
}

func (v *view) jobsOf(users job.Users) (jobs []job.Job) {
	for _, f := range v.jobs {
		if users.Covers(f.UID) {
			jobs = append(jobs, f.Job)
		}
	}
	return jobs
}

// Show returns one job, by its name or id.
func (e *Engine) Show(name, user string) (job.Job, error) { return e.show(name, user, surveying{}) }

func (e *Engine) show(name, user string, what surveying) (job.Job, error) {
	users, err := e.viewers(user)
	if err != nil {
		return job.Job{}, err
	}
	if name == "" {
		return job.Job{}, Usage(errors.New("the job's name is empty"))
	}
	v, err := e.survey(what)
	if err != nil {
		return job.Job{}, err
	}
	e.warn(errors.Join(v.errors...))
	for _, f := range slices.Backward(v.jobs) {
		if f.ID == name || f.run != nil && f.run.named(name) && users.Covers(f.UID) {
			e.askUnrecorded(f)
			return f.Job, nil
		}
	}
	if pid, ok := parsePIDJob(name); ok {
		return e.showPID(pid)
	}
	runs, snapshot, err := e.runsNamed(name, users)
	if err != nil {
		return job.Job{}, err
	}
	return e.labelled(e.runJob(runs[len(runs)-1], snapshot)), nil
}

func (e *Engine) showPID(pid int) (job.Job, error) {
	p := e.table.Read(pid)
	if p == nil {
		return job.Job{}, NotFoundError{pidJob(pid), "that process is gone"}
	}
	snapshot, err := e.table.Scan(attribute.ForPID(p).Interest())
	if err != nil {
		return job.Job{}, err
	}
	return e.labelled(e.ownerless(p, snapshot).Job), nil
}

// GPUs returns every device with its holders, and the drivers that failed.
func (e *Engine) GPUs() (devices []job.Occupancy, failures []error, err error) {
	v, err := e.survey(surveying{devices: true})
	if err != nil {
		return nil, nil, err
	}
	return v.devices, v.errors, nil
}

// device finds a device by its index, its UUID, or the start of that.
func (v *view) device(name string) (*job.Occupancy, error) {
	var matches []*job.Occupancy
	var known []string
	_, notIndex := strconv.Atoi(name)
	for i := range v.devices {
		o := &v.devices[i]
		if strconv.Itoa(o.Index) == name || o.UUID == name {
			return o, nil
		}
		if notIndex != nil && strings.HasPrefix(o.UUID, name) {
			matches = append(matches, o)
		}
		known = append(known, strings.TrimSpace(fmt.Sprintf("%d %s", o.Index, o.UUID)))
	}
	switch {
	case len(matches) == 1:
		return matches[0], nil
	case len(v.errors) > 0:
		return nil, fmt.Errorf("%w; without the driver's answer a GPU can be named only by its index", errors.Join(v.errors...))
	case len(known) == 0:
		return nil, Usage(errors.New("--gpu: this machine has no GPU"))
	}
	return nil, Usage(fmt.Errorf("--gpu %s is not exactly one of: %s", name, strings.Join(known, ", ")))
}

// cancelGPU cancels the jobs that provably use a device.
func (e *Engine) cancelGPU(name string, users job.Users, c cancelling) (job.Receipt, error) {
	v, err := e.survey(surveying{devices: true, unjudged: true})
	if err != nil {
		return job.Receipt{}, err
	}
	o, err := v.device(name)
	if err != nil {
		return job.Receipt{}, err
	}
	if o.Accounting == job.ByDriver && !o.Listed {
		return job.Receipt{}, errors.Join(append(v.errors, fmt.Errorf("the driver cannot say who uses GPU %d; pick from `quench gpu` and use --pid", o.Index))...)
	}
	var chosen []*found
	var notes []string
	for _, f := range v.jobs {
		switch i := slices.IndexFunc(f.GPUs, func(u job.Use) bool { return u.Index == o.Index }); {
		case i < 0:
		case !users.Covers(f.UID):
			notes = append(notes, fmt.Sprintf("%s, which belongs to %s, is also on GPU %d and was left alone", f.ID, f.User, o.Index))
		case !f.GPUs[i].Proven:
			notes = append(notes, fmt.Sprintf("%s has GPU %d open, which does not prove that it uses it; to stop it: quench cancel %[1]s", f.ID, o.Index))
		case c.agreed(f.ID):
			chosen = append(chosen, f)
		}
	}
	receipt := e.stopFound(chosen, c)
	receipt.Notes = append(receipt.Notes, notes...)
	if len(chosen) == 0 && o.Likely != "" && !c.dryRun {
		receipt.Lower(job.Unverified, fmt.Sprintf("no job provably uses GPU %d, yet memory on it is unexplained; see: quench gpu", o.Index))
	}
	return receipt, nil
}
