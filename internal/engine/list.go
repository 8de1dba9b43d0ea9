package engine

import (
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// ListRequest says which jobs to list.
type ListRequest struct {
	// Ended adds the runs that are over.
	Ended bool `json:"ended,omitempty"`
	// User is as in Selection, except that root sees everyone by default.
	User string `json:"user,omitempty"`
}

// viewers resolves --user for a command that only looks.
func (e *Engine) viewers(name string) (job.Users, error) {
	if name == "" && e.uid == 0 {
		name = "all"
	}
	return e.users(name)
}

// List returns the jobs on this machine, oldest first.
func (e *Engine) List(request ListRequest) ([]job.Job, error) {
	users, err := e.viewers(request.User)
	if err != nil {
		return nil, err
	}
	if request.Ended {
		e.prune()
	}
	runs, snapshot, err := e.findRuns(records.Query{Closed: request.Ended})
	if err != nil {
		return nil, err
	}
	jobs := []job.Job{}
	for _, v := range runs {
		j := e.runJob(v, snapshot)
		if users.Covers(j.UID) && (!j.Empty() || len(v.keepers()) > 0 || v.recorded && (request.Ended || !v.run.Closed)) {
			jobs = append(jobs, e.labelled(j))
		}
	}
	slices.SortStableFunc(jobs, func(a, b job.Job) int { return a.Started.Compare(b.Started) })
	return jobs, nil
}

func (e *Engine) labelled(j job.Job) job.Job {
	j.User, j.Host = e.accounts.Name(j.UID), e.place.Host
	if j.Run != nil && j.Empty() {
		j.Host = j.Run.Host
	}
	return j
}

// Show returns one job, by its name or id.
func (e *Engine) Show(name, user string) (job.Job, error) {
	users, err := e.viewers(user)
	if err != nil {
		return job.Job{}, err
	}
	if pid, ok := parsePIDJob(name); ok {
		return e.showPID(pid)
	}
	runs, snapshot, err := e.runsNamed(name, users)
	if err != nil {
		return job.Job{}, err
	}
	return e.labelled(e.runJob(runs[len(runs)-1], snapshot)), nil
}

func (e *Engine) showPID(pid int) (job.Job, error) {
	p := e.table.Read(pid)
	if p == nil {
		return job.Job{}, NotFoundError{pidJob(pid), "that process is gone"}
	}
	rule := attribute.ForPID(p)
	snapshot, err := e.table.Scan(rule.Interest())
	if err != nil {
		return job.Job{}, err
	}
	return e.labelled(e.ownerless(p, snapshot)), nil
}

// ownerless returns the job of a process that nothing is known to own.
func (e *Engine) ownerless(root *job.Process, snapshot *job.Snapshot) job.Job {
	return job.Job{
		ID: pidJob(root.PID), Name: root.Comm, Owner: job.Owner{Kind: job.KindNobody}, UID: root.UID,
		Started: e.table.Started(root.ID), Command: root.Command(),
		Verdict: job.Unknown, Why: "nothing that quench knows of started it",
		Membership: attribute.Members(snapshot, attribute.ForPID(root), e.listing(job.Users{All: true})),
	}
}
