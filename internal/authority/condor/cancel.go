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
	schedd = cmp.Or(schedds...)
	return schedd, ids, c.checkUsualSchedd(ctx, id, schedd)
}

// checkUsualSchedd refuses an id that condor_rm would take for another job than the one here.
func (c *Condor) checkUsualSchedd(ctx context.Context, id, schedd string) error {
	if schedd == "" || !validID(id) {
		return nil
	}
	ads, _ := c.queue(ctx, "", []string{id}) // An execute node has no schedd of its own.
	for _, a := range ads {
		if usual := (slot{globalID: a.GlobalID}).schedd(); standsFor(id, a.id()) && usual != "" && usual != schedd {
			const text = "%w: %s has a job %s, and the one that runs here is of %s; " +
				"use condor_rm -name SCHEDD %[3]s, and then quench sweep"
			return fmt.Errorf(text, job.ErrAmbiguous, usual, id, schedd)
		}
	}
	return nil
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
	ads = removedBy(id, ads)
	if err == nil {
		ads, err = c.withDAGNodes(ctx, schedd, ads)
	}
	for _, a := range ads {
		r.IDs = append(r.IDs, a.id())
		r.Users = job.Union(r.Users, []string{a.Owner})
		// A removed job keeps its slot while it shuts down.
		r.Occupied = r.Occupied || a.occupies() || a.Status == removed && len(a.nodes()) > 0
		r.Nodes = append(r.Nodes, a.nodes()...)
		if a.isProxy() {
			r.Proxied = append(r.Proxied, a.id())
		}
	}
	if err == nil && len(ads) == 0 {
		err = job.ErrNoSuchJob
	}
	return r, err
}

// removedBy returns the jobs of a cluster that condor_rm of an id removes. It removes all of a parallel cluster, or none.
func removedBy(id string, cluster []ad) []ad {
	named := slices.DeleteFunc(slices.Clone(cluster), func(a ad) bool { return !standsFor(id, a.id()) })
	if len(named) > 0 && named[0].Universe == parallelUniverse {
		return cluster
	}
	return named
}

// withDAGNodes adds the jobs that go when these are removed.
func (c *Condor) withDAGNodes(ctx context.Context, schedd string, ads []ad) ([]ad, error) {
	for added := ads; ; {
		var dags []string
		for _, a := range added {
			if a.Universe == schedulerUniverse {
				dags = append(dags, a.id())
			}
		}
		if len(dags) == 0 {
			return ads, nil
		}
		nodes, err := c.queueBy(ctx, schedd, "DAGManJobId", dags)
		if err != nil {
			return ads, err
		}
		added = slices.DeleteFunc(nodes, func(node ad) bool {
			isKnown := func(known ad) bool { return known.id() == node.id() }
			return slices.ContainsFunc(ads, isKnown) || slices.ContainsFunc(ads, node.isFinalOf)
		})
		ads = slices.Concat(ads, added)
	}
}

// isFinalOf reports whether a DAG that has been removed still runs this node, as it does only its FINAL one.
func (a ad) isFinalOf(dag ad) bool {
	return a.DAG == dag.Cluster && dag.Status == removed && a.Status != removed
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
	// Of a whole cluster it says only that it could not remove all.
	if err != nil && strings.Contains(err.Error(), "find/remove all jobs") && c.isAllRemoved(ctx, schedd, id) {
		err = nil
	}
	return job.Cancellation{}, err
}

// isAllRemoved reports whether the queue is known to have no job with this id that could still run.
func (c *Condor) isAllRemoved(ctx context.Context, schedd, id string) bool {
	ads, err := c.queue(ctx, schedd, []string{id})
	mayRun := func(a ad) bool { return standsFor(id, a.id()) && a.Status != removed && a.Status != completed }
	return err == nil && !slices.ContainsFunc(ads, mayRun)
}
