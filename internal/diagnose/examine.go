package diagnose

import (
	"context"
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
	var log sync.WaitGroup
	log.Go(func() { m.Log, m.LogErr = h.Log.Read() })
	overview, err := survey()
	log.Wait()
	if err != nil {
		return nil, err
	}
	m.Stuck = overview.Unkillable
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
