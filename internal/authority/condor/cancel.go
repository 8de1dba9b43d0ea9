package condor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/quench-run/quench/internal/job"
)

// standsFor reports whether an id that a user has typed is this job's, or its cluster's.
func standsFor(typed, id string) bool { return id == typed || strings.HasPrefix(id, typed+".") }

// scheddOf returns the schedd of the jobs here that an id stands for, and the names by which they go here.
func (c *Condor) scheddOf(ctx context.Context, id string, here []job.Subject) (schedd string, ids []string, err error) {
	var schedds []string
	recent := sync.OnceValues(func() ([]ad, error) { return c.recentJobs(ctx) })
	for _, subject := range here {
		s := c.slotOf(subject)
		if s.id == "" {
			s.setGlobalID(c.globalIDOfAbandoned(subject, recent))
		}
		if standsFor(id, subject.Owner.ID) || standsFor(id, s.id) {
			ids = append(ids, subject.Owner.ID)
			schedds = job.Union(schedds, []string{s.schedd()})
		}
	}
	if len(schedds) > 1 {
		return "", nil, fmt.Errorf("%w: %s both have a job %s here; pick from `quench show`, and use --pid",
			job.ErrAmbiguous, strings.Join(schedds, " and "), id)
	}
	return cmp.Or(schedds...), ids, nil
}

// globalIDOfAbandoned returns the GlobalJobId of a job that HTCondor has lost track of, or "".
func (c *Condor) globalIDOfAbandoned(subject job.Subject, recent func() ([]ad, error)) string {
	e := c.observe(subject)
	if !e.starterLives || !e.abandoned() {
		return ""
	}
	ads, _ := recent() // The job then stays nameless, which the cancel reports.
	if a, identified := e.identify(ads); identified {
		return a.GlobalID
	}
	return ""
}

// Resolve implements job.Authority.
func (c *Condor) Resolve(ctx context.Context, id string, here []job.Subject) (r job.Resolution, err error) {
	schedd, ids, err := c.scheddOf(ctx, id, here)
	r.IDs = ids
	if err != nil || !validID(id) {
		return r, cmp.Or(err, job.ErrNoSuchJob)
	}
	ads, err := c.queue(ctx, schedd, []string{id})
	ads = slices.DeleteFunc(ads, func(a ad) bool { return !standsFor(id, a.id()) })
	for _, a := range ads {
		r.IDs = append(r.IDs, a.id())
		// A removed job keeps its slot while it shuts down.
		r.Occupied = r.Occupied || a.occupies() || a.Status == removed && a.RemoteHost != ""
		if a.RemoteHost != "" {
			r.Nodes = append(r.Nodes, hostOf(a.RemoteHost))
		}
	}
	if err == nil && len(ads) == 0 {
		err = job.ErrNoSuchJob
	}
	return r, err
}

// Cancel implements job.Authority.
func (c *Condor) Cancel(ctx context.Context, id string, here []job.Subject) (job.Cancellation, error) {
	schedd, _, err := c.scheddOf(ctx, id, here)
	if err == nil {
		err = c.remove(ctx, schedd, id)
	}
	if err != nil && strings.Contains(err.Error(), "already marked for removal") {
		err = nil
	}
	return job.Cancellation{}, err
}
