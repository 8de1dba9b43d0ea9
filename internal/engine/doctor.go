package engine

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/quench-run/quench/internal/diagnose"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/launch"
	"github.com/quench-run/quench/internal/observe/klog"
	"github.com/quench-run/quench/internal/records"
)

// Doctor checks the machine's health. It changes nothing.
func (e *Engine) Doctor() ([]job.Check, error) {
	m := diagnose.Machine{Layers: launch.Layers()}
	var stuckErr error
	var all sync.WaitGroup
	all.Go(func() { m.Log, m.LogErr = klog.Read(e.runner) })
	all.Go(func() { m.Stuck, stuckErr = e.unkillable() })
	v, err := e.survey(surveying{devices: true})
	if all.Wait(); err != nil || stuckErr != nil {
		return nil, errors.Join(err, stuckErr)
	}
	_, m.StateErr = e.store.Index(records.Query{})
	m.Devices, m.DriverErrs, m.Driver = v.devices, v.errors, e.driver(v)
	for _, f := range v.jobs {
		m.Jobs = append(m.Jobs, f.Job)
	}
	checks := diagnose.Doctor(m)
	for i := range checks {
		checks[i].Host = e.place.Host
	}
	return checks, nil
}

// driver asks NVIDIA's driver about itself, unless it has just failed.
func (e *Engine) driver(v *view) job.Driver {
	if len(v.errors) > 0 || !slices.ContainsFunc(v.devices, func(o job.Occupancy) bool { return o.Vendor == "nvidia" }) {
		return job.Driver{Version: e.gpus.NVIDIA.LoadedVersion()}
	}
	ctx, cancel := context.WithTimeout(context.Background(), e.DriverTimeout)
	defer cancel()
	return e.gpus.NVIDIA.Driver(ctx)
}

// unkillable finds the processes that have had KILL, and are not on their way out.
func (e *Engine) unkillable() ([]job.Diagnosis, error) {
	snapshot, err := e.table.Scan(job.Interest{Killed: true})
	if err != nil {
		return nil, err
	}
	var pids []int
	for _, p := range snapshot.Processes {
		if i, ok := e.table.Inspect(p.PID); ok && i.Doomed() {
			pids = append(pids, p.PID)
		}
	}
	return slices.DeleteFunc(e.diagnose(pids, ""), func(d job.Diagnosis) bool {
		return !slices.Contains([]job.Cause{job.CauseUninterruptible, job.CauseKernelSpin, job.CauseFrozen, job.CauseTraced}, d.Cause)
	}), nil
}
