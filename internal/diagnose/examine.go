package diagnose

import (
	"context"
	"errors"
	"sync"

	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// Examine checks a machine's health. m has what the caller alone knows, and survey lists its jobs and devices.
func Examine(
	ctx context.Context, h *host.Host, m Machine, survey func() (job.Overview, error),
) ([]job.Check, error) {
	m.UID = h.UID
	var stuckErr error
	var all sync.WaitGroup
	all.Go(func() { m.Log, m.LogErr = h.Log.Read() })
	all.Go(func() { m.Stuck, stuckErr = unkillable(ctx, h) })
	overview, err := survey()
	all.Wait()
	if err != nil || stuckErr != nil {
		return nil, errors.Join(err, stuckErr)
	}
	_, m.StateErr = h.Store.Index(records.Query{})
	m.Jobs = overview.Jobs
	m.Devices = overview.Devices
	m.DriverErrs = overview.Errors
	m.Driver = DriverOf(ctx, h, overview)
	checks := Doctor(m)
	for i := range checks {
		checks[i].Host = h.Place.Host
	}
	return checks, nil
}
