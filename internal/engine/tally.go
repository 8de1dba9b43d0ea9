package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// usualIdle is after how long memory counts as idle, unless a watch has a limit of its own.
const usualIdle = 10 * time.Minute

// tally measures who has how much of each GPU. It asks no owner, and goes by their latest passes.
func (w *watch) tally(ctx context.Context) (tallies []job.Tally, err error) {
	if !w.Host.Devices.Present() {
		return nil, nil
	}
	v, err := w.surveyAndObserve(ctx, surveying{owners: w.supervisors(), devices: true, idleness: true})
	if err != nil {
		return nil, err
	}
	ended := map[job.ID]bool{}
	for _, t := range w.tracks {
		for _, id := range job.OrZero(t.leftovers.Load()) {
			ended[id] = true
		}
	}
	for _, step := range v.steps {
		leftover := step.Leftover() || step.Orphan ||
			slices.ContainsFunc(step.IDs(), func(id job.ID) bool { return ended[id] })
		idle := job.OrZero(step.Activity.Idle) >= cmp.Or(w.Idle, usualIdle)
		for _, use := range step.GPUs {
			i := slices.IndexFunc(tallies, func(t job.Tally) bool { return t.User == step.User && t.GPU == use.Index })
			if i < 0 {
				i = len(tallies)
				tallies = append(tallies, job.Tally{User: step.User, GPU: use.Index})
			}
			bytes := job.OrZero(use.Bytes)
			tallies[i].Held += bytes
			if leftover {
				tallies[i].Leftover += bytes
			}
			if idle {
				tallies[i].Idle += bytes
			}
		}
	}
	return tallies, errors.Join(v.driverErrors...)
}
