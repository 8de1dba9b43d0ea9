package engine

import (
	"context"
	"slices"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/stop"
)

// Occupants lets a recovery look at the machine's jobs, and stop some of those that it saw last.
type Occupants struct {
	*Engine
	Override job.Override
	Steering job.Steering

	last *view
}

// Look returns every job and device.
func (o *Occupants) Look(ctx context.Context) (job.Overview, error) {
	v, err := o.survey(ctx, surveying{owners: o.owners, devices: true})
	if err != nil {
		return job.Overview{}, err
	}
	v.steps = append(v.steps, v.desktop...)
	o.last = v
	// A job that a failed read has hidden would not be there to block a reset.
	return v.overview(job.Users{All: true}), v.snapshot.Failure()
}

// Stop stops the jobs with these ids. One that is not among those given up is stopped on its owner's word.
func (o *Occupants) Stop(ctx context.Context, ids, givenUp []string) job.Receipt {
	var p plan.Plan
	for _, listed := range o.last.steps {
		if !slices.Contains(ids, listed.ID) {
			continue
		}
		step := fromListing(*listed)
		automatic := step.Target.Asker != nil && !slices.ContainsFunc(givenUp, step.Called)
		step.Stale = automatic
		if automatic && step.Target.Run == nil && step.Answer.Earlier == nil {
			step.Target.Grant = stop.Ended
		}
		p.Steps = append(p.Steps, step.Under(plan.Order{Override: o.Override, Automatic: automatic}))
	}
	return o.Execute(ctx, p, o.Steering)
}
