package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/quench-run/quench/internal/diagnose"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
)

// List returns the jobs on this machine, oldest first.
func (e *Engine) List(ctx context.Context, request job.ListRequest) ([]job.Job, error) {
	users, err := e.Host.Viewers(request.User)
	if err := errors.Join(err, request.Patterns.Check()); err != nil {
		return nil, err
	}
	if request.Ended {
		e.Prune()
	}
	what := surveying{owners: e.owners, ended: request.Ended, idleness: request.Idle > 0, patience: listingPatience}
	v, err := e.surveyAndObserve(ctx, what)
	if err != nil {
		return nil, err
	}
	e.Host.Warn(errors.Join(slices.Concat(v.driverErrors, v.failures, []error{v.snapshot.Failure()})...))
	e.describe(v.steps...)
	var unjudged plan.Plan
	jobs := slices.DeleteFunc(v.overview(users).Jobs, func(j job.Job) bool {
		if len(request.Patterns) > 0 && !request.Patterns.Select(&j) {
			return true
		}
		return request.Narrows() && (request.Idle > 0 && j.Empty() || !passes(request.Narrowing, &j, &unjudged))
	})
	for _, gap := range unjudged.Gaps {
		e.Host.Warn(errors.New(gap.Text))
	}
	return jobs, nil
}

// Prune removes the records that are past keeping. Whatever uses the folder next will warn of a failure.
func (e *Engine) Prune() { _ = e.Host.Store.Prune(e.Host.Keep) }

func (e *Engine) describe(steps ...*plan.Step) {
	jobs := make([]*job.Job, len(steps))
	for i, step := range steps {
		jobs[i] = &step.Job
	}
	for _, owner := range e.owners {
		if describer, describes := owner.(plan.Describer); describes {
			describer.Describe(jobs)
		}
	}
}

// Overview returns the live jobs: this user's, and by default also whoever else's hold a GPU.
// With devices it asks the drivers too; without, never.
func (e *Engine) Overview(ctx context.Context, user string, devices bool) (job.Overview, error) {
	users, err := e.Host.Viewers(user)
	if err != nil {
		return job.Overview{}, err
	}
	what := surveying{owners: e.owners, devices: devices, noDevices: !devices, patience: listingPatience}
	v, err := e.surveyAndObserve(ctx, what)
	if err != nil {
		return job.Overview{}, err
	}
	e.Host.Warn(v.snapshot.Failure())
	e.addReservations(v.devices)
	o := v.overview(users)
	for _, step := range v.steps {
		if user == "" && !users.Covers(step.UID) && !step.Common && len(step.GPUs) > 0 {
			o.Jobs = append(o.Jobs, step.Job)
		}
	}
	return o, nil
}

// Everything returns every job and device, and stores nothing.
func (e *Engine) Everything(ctx context.Context) (job.Overview, error) {
	what := surveying{owners: e.owners, devices: true, also: job.Interest{Dying: true}, patience: checkPatience}
	v, err := e.survey(ctx, what)
	if err != nil {
		return job.Overview{}, err
	}
	// A process that a failed read has hidden may be the one that needs attention.
	return v.overview(job.Users{All: true}), v.snapshot.Failure()
}

// Show returns one job, by its name or id.
func (e *Engine) Show(ctx context.Context, name, user string) (job.Job, error) {
	return e.show(ctx, name, user, surveying{owners: e.owners})
}

func (e *Engine) show(ctx context.Context, name, user string, what surveying) (job.Job, error) {
	users, err := e.Host.Viewers(user)
	if err != nil {
		return job.Job{}, err
	}
	if name == "" {
		return job.Job{}, job.Usage(errors.New("the job's name is empty"))
	}
	v, err := e.survey(ctx, what)
	if err != nil {
		return job.Job{}, err
	}
	e.Host.Warn(errors.Join(append(v.driverErrors, v.snapshot.Failure())...))
	var meant *plan.Step
	for _, step := range v.steps {
		called := step.ID == name || step.Root.PID == 0 && step.Called(name) && users.Covers(step.UID)
		if called && meant != nil && meant.UID != step.UID {
			const text = "both %s and %s have a job called %s, and this is the later one; --user chooses"
			e.Host.Warn(fmt.Errorf(text, meant.User, step.User, name))
		}
		if called && (meant == nil || !step.NotBegun) {
			meant = step
		}
	}
	if meant != nil {
		e.describe(meant)
		return meant.Job, nil
	}
	if pid, ok := job.ParsePIDJob(name); ok {
		return e.showPID(ctx, pid)
	}
	return e.showPast(ctx, name, users)
}

// showPast returns a job that has no process here.
func (e *Engine) showPast(ctx context.Context, name string, users job.Users) (job.Job, error) {
	order := plan.Order{Users: users, Shown: true, DryRun: true}
	var notFound error = job.NotFoundError{Name: name}
	if owner, id, _ := e.claimant(name, false); owner != nil && owner.Traits().Absent {
		_, err := owner.Select(ctx, id, order)
		return job.Job{}, err
	}
	for _, owner := range e.supervisors() {
		p, err := owner.Select(ctx, name, order)
		if err == nil {
			return e.labelled(p.Steps[len(p.Steps)-1].Job), nil
		}
		notFound = err
	}
	return job.Job{}, e.withHint(ctx, notFound)
}

// Why explains a process, by its PID, or every process of a job.
func (e *Engine) Why(ctx context.Context, name, user string) ([]job.Diagnosis, error) {
	if number, err := strconv.ParseUint(name, 10, 31); err == nil {
		pid := int(number)
		found := diagnose.Explain(e.Host, []int{e.Host.Processes.Leader(pid)}, "")
		if _, liveness := e.Host.Processes.Identify(pid); liveness == job.Dead {
			found = e.explainDead(ctx, pid, found)
		}
		if len(found) > 0 {
			return e.withContainer(ctx, e.placed(ctx, found)), nil
		}
		if _, err := e.Host.Read(pid); err != nil {
			return nil, err
		}
		if !slices.Contains(e.supervisedNames(true), name) {
			return nil, job.NotFoundError{Name: name, Hint: "no process has that PID, so it is gone"}
		}
	}
	_, ownerless := job.ParsePIDJob(name)
	j, err := e.show(ctx, name, user, surveying{owners: e.owners, noDevices: !ownerless})
	return e.placed(ctx, diagnose.ExplainJob(e.Host, j)), err
}

// withContainer adds to the diagnosis of one process which container it is in.
func (e *Engine) withContainer(ctx context.Context, found []job.Diagnosis) []job.Diagnosis {
	d := &found[0]
	snapshot, err := e.Host.Processes.Scan(ctx, job.Interest{PIDs: []int{d.PID}, Full: true})
	if err != nil || snapshot.Get(d.PID) == nil {
		return found
	}
	engine := snapshot.Get(d.PID).Container.Engine
	for _, owner := range having(e.owners, func(t job.Traits) bool { return t.Kind == engine }) {
		for _, step := range owner.Find(ctx, plan.Survey{Snapshot: snapshot}) {
			d.Evidence = append(d.Evidence, "it runs in "+step.ID)
			d.NextSteps = append(d.NextSteps, "quench show "+job.ShellQuote(step.ID))
		}
	}
	return found
}
