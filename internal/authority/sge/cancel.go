package sge

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// request is an id as a user has typed it. Without a task, it stands for a whole array.
type request struct {
	task
	indexed bool
}

func parseRequest(id string) (request, error) {
	t, indexed, ok := parseID(id)
	if !ok {
		return request{}, fmt.Errorf("%w: a Grid Engine id is like 45, or 45.2 for a task", job.ErrNoSuchJob)
	}
	return request{t, indexed}, nil
}

func (r request) covers(id string) bool {
	t, _, _ := parseID(id)
	return t.job == r.job && (!r.indexed || t.index == r.index)
}

func (r request) isIn(listed row) bool {
	return listed.Job == r.job && (!r.indexed || listed.has(r.task))
}

// isLeftIn reports whether a row has a task of the request that is not being deleted.
func (r request) isLeftIn(listed row) bool {
	return r.isIn(listed) && !listed.isBeingDeleted()
}

// cellFor returns the cell that an id is meant in: the caller's, or else that of the job's processes here.
func (g *GridEngine) cellFor(r request, here []job.Subject) (cell, error) {
	chosen := cellIn(os.Getenv)
	for _, subject := range here {
		if !r.covers(subject.Owner.ID) {
			continue
		}
		c, err := g.cellOfJob(subject)
		if err != nil {
			return cell{}, fmt.Errorf("%w: job %s runs here, but %w", job.ErrAmbiguous, subject.Owner.ID, err)
		}
		if chosen.root != "" && c.root != "" && !c.is(chosen) {
			const text = "%w: job %s here is of the cell %q, not %q; set SGE_ROOT and SGE_CELL, or use --pid"
			return cell{}, fmt.Errorf(text, job.ErrAmbiguous, subject.Owner.ID, c, chosen)
		}
		if c.root != "" {
			chosen = c
		}
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if chosen.root == "" && len(g.served) == 1 {
		return g.served[0], nil
	}
	return chosen, nil
}

// Resolve implements job.Authority.
func (g *GridEngine) Resolve(ctx context.Context, id string, here []job.Subject) (found job.Resolution, err error) {
	r, err := parseRequest(id)
	if err != nil {
		return found, err
	}
	for _, subject := range here {
		if r.covers(subject.Owner.ID) {
			found.IDs = append(found.IDs, subject.Owner.ID)
		}
	}
	c, err := g.cellFor(r, here)
	if err != nil {
		return found, err
	}
	// No task has the index 0, so the details are always read, to show what a filter has hidden.
	s, err := g.status(ctx, c, []task{{job: r.job}})
	if err != nil {
		return found, err
	}
	return s.resolve(r, found)
}

// resolve adds the running tasks of a request, and their nodes.
func (s status) resolve(r request, found job.Resolution) (job.Resolution, error) {
	running, exists := s.details[r.job]
	for _, listed := range s.rows {
		if !r.isIn(listed) {
			continue
		}
		exists = true
		found.Users = job.Union(found.Users, []string{listed.Owner})
		if _, host, placed := strings.Cut(listed.Queue, "@"); placed {
			t := task{job: r.job, index: max(1, positive(listed.Tasks))}
			found.IDs = job.Union(found.IDs, []string{t.id(listed.Tasks != "")})
			found.Nodes = job.Union(found.Nodes, []string{host})
			found.Occupied = found.Occupied || listed.occupies()
		}
	}
	hidden := func(index int) bool {
		_, listed := s.find(task{job: r.job, index: index})
		return !listed && (!r.indexed || index == r.index)
	}
	if slices.ContainsFunc(running, hidden) {
		return found, errFiltered
	}
	if !exists {
		return found, job.ErrNoSuchJob
	}
	return found, nil
}

// Cancel implements job.Authority.
func (g *GridEngine) Cancel(ctx context.Context, id string, here []job.Subject) (job.Cancellation, error) {
	r, err := parseRequest(id)
	if err != nil {
		return job.Cancellation{}, err
	}
	c, err := g.cellFor(r, here)
	if err != nil {
		return job.Cancellation{}, err
	}
	// PBS has a qdel too, which would delete its own job of that number.
	if _, err := g.list(ctx, c); err != nil {
		return job.Cancellation{}, err
	}
	// qdel can report success and leave a waiting task of an array that depends on another.
	const tries = 3
	for range tries {
		if err := g.delete(ctx, c, id); err != nil {
			return job.Cancellation{}, err
		}
		rows, err := g.list(ctx, c)
		if err != nil || !slices.ContainsFunc(rows, r.isLeftIn) {
			return job.Cancellation{}, err
		}
	}
	return job.Cancellation{}, fmt.Errorf("after %d qdels, qstat still lists a task of %s that is not being deleted", tries, id)
}

func (g *GridEngine) delete(ctx context.Context, c cell, id string) error {
	result, err := g.runner.Run(ctx, c.command("qdel", id))
	// It gives its reasons on standard output.
	said := strings.TrimSpace(string(result.Stdout) + string(result.Stderr))
	if err == nil && result.Code != 0 && !strings.Contains(said, "does not exist") {
		err = fmt.Errorf("qdel: %.200s (exit %d)", said, result.Code)
	}
	return err
}
