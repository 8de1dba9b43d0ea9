package diagnose

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// Examine checks a machine's health. m has what the caller alone knows, and survey lists its jobs and devices.
func Examine(
	ctx context.Context, h *host.Host, m Machine, survey func() (job.Overview, error),
) ([]job.Check, error) {
	m.UID = h.UID
	// A health check has a time limit of its own, so a slow driver is not given its whole time twice.
	ctx, cancel := context.WithTimeout(ctx, h.DriverTimeout+2*releaseWait)
	defer cancel()
	var log sync.WaitGroup
	log.Go(func() { m.Log, m.LogErr = h.Log.Read() })
	overview, err := settled(survey)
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
	m.DriverLate = ctx.Err() != nil
	checks := Doctor(m)
	for i := range checks {
		checks[i].Host = h.Place.Host
	}
	return checks, nil
}

// releaseWait is how long a driver may take to let go of a process that has just exited.
const releaseWait = 5 * time.Second

// settled surveys until no device has seemed to leak at every look, or the driver has had its time.
func settled(survey func() (job.Overview, error)) (job.Overview, error) {
	deadline := time.Now().Add(releaseWait)
	overview, err := survey()
	for err == nil && slices.ContainsFunc(overview.Devices, leaks) && time.Now().Before(deadline) {
		time.Sleep(between)
		earlier := overview.Devices
		overview, err = survey()
		overview.Devices = lastingLeaks(earlier, overview.Devices)
	}
	return overview, err
}

// lastingLeaks returns the later look, but keeps the earlier one of a device that has only now begun to seem to leak.
func lastingLeaks(earlier, later []job.Occupancy) []job.Occupancy {
	for i, o := range later {
		at := slices.IndexFunc(earlier, func(before job.Occupancy) bool { return before.Key() == o.Key() })
		if at >= 0 && leaks(o) && !leaks(earlier[at]) {
			later[i] = earlier[at]
		}
	}
	return later
}
