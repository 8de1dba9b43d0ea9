package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/reserve"
)

// Candidates returns the GPUs that an environment makes visible. With choosing, it says how to show a job
// only some of them, and fails with a usage error where no wait would help.
func (e *Engine) Candidates(
	ctx context.Context, lookup func(string) (string, bool), choosing bool,
) (candidates []job.Candidate, err error) {
	// Whose each holder is does not matter here, and finding out would mean reading every waiter's record.
	v, err := e.survey(ctx, surveying{devices: true})
	if err == nil {
		err = v.snapshot.Failure()
	}
	if err != nil {
		return nil, err
	}
	variable, entries, err := attribute.Entries(v.devices, lookup)
	if failure := errors.Join(v.driverErrors...); errors.Is(failure, job.ErrCannotAsk) {
		err = failure
	}
	if choosing && err != nil {
		return nil, job.Usage(fmt.Errorf("--gpus: %w", err))
	}
	for _, o := range attribute.Distinct(v.devices, lookup) {
		candidates = append(candidates, job.Candidate{
			Key: o.Key(), Index: o.Index, Busy: judge.Occupied(o), Variable: variable, Entry: entries[o.Index],
		})
	}
	return candidates, nil
}

// addReservations says which runs have reserved each device.
func (e *Engine) addReservations(devices []job.Occupancy) {
	if len(devices) == 0 {
		return
	}
	names, _ := reserve.List() // A reservation that cannot be read is only not shown.
	for i := range devices {
		for _, h := range reserve.Holdings(names, devices[i].Key()) {
			devices[i].ReservedBy = append(devices[i].ReservedBy, h.Name+" of "+e.Host.Accounts.Name(h.UID))
		}
	}
}
