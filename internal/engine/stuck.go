package engine

import (
	"context"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/diagnose"
	"github.com/quench-run/quench/internal/job"
)

// A healthy driver may take seconds to release a job's memory. A listing watches a dying process only briefly,
// and a check of the machine's health, which may drain it, for longer.
const (
	listingPatience = time.Second
	checkPatience   = 5 * time.Second
)

// unkillable watches the dying processes of a snapshot, other than this quench's own helpers.
func (e *Engine) unkillable(snapshot *job.Snapshot, patience time.Duration) []job.Diagnosis {
	if patience == 0 {
		return nil
	}
	return diagnose.Unkillable(e.Host, slices.DeleteFunc(slices.Clone(snapshot.Processes), e.isHelper), patience)
}

// addUnkillable gives each unkillable process to its job. One that is stuck in a GPU's driver is a job
// by itself, even if that driver can no longer list it.
func (e *Engine) addUnkillable(v *view) {
	jobs := v.jobsByPID()
	for _, d := range v.unkillable {
		p, step := v.snapshot.Get(d.PID), jobs[d.PID]
		if step == nil && d.In(job.CulpritGPU) && !attribute.Monitor(p) && !attribute.GPUDaemon(p) {
			step = e.ownerless(p, v.began, v.snapshot)
			v.steps = append(v.steps, step)
		}
		if step != nil {
			step.Unkillable = append(step.Unkillable, d)
		}
	}
}

// placed names the GPU in the advice about each process that is stuck on one.
func (e *Engine) placed(ctx context.Context, found []job.Diagnosis) []job.Diagnosis {
	if !e.Host.Devices.Present() || !slices.ContainsFunc(found, diagnose.MayBeOnGPU) {
		return found
	}
	v, err := e.survey(ctx, surveying{devices: true})
	if err != nil {
		return found // The advice says how to look the GPU up.
	}
	for i, d := range found {
		found[i] = diagnose.Place(d, v.devices)
	}
	return found
}
