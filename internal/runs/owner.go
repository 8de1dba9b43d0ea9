// Package runs is the owner of the jobs that `quench run` has started. It finds
// them, has their keepers cancel them, takes over where those cannot, and
// concludes them. It also serves the keepers themselves.
package runs

import (
	"context"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/records"
	"github.com/quench-run/quench/internal/stop"
)

// Options are what runs need beyond a host.
type Options struct {
	Fleet *fleet.Client
	// Launchers are the daemons to which a run may have submitted jobs.
	Launchers []job.Launcher
	// LeaveGuard starts a guard for a run that is not over and has no keeper.
	LeaveGuard func(job.Run) error
}

// Owner implements plan.Owner and stop.Nested.
type Owner struct {
	Options
	host *host.Host
}

// New returns the owner of the runs on a machine.
func New(h *host.Host, options Options) *Owner { return &Owner{Options: options, host: h} }

// Stopper returns the stopper that cancels the runs inside other jobs through this owner.
func (o *Owner) Stopper() stop.Stopper { return stop.Stopper{Host: o.host, Nested: o} }

func (o *Owner) executor(steering job.Steering) plan.Executor {
	return plan.Executor{Stopper: o.Stopper(), Steering: steering}
}

// Traits implements plan.Owner.
func (*Owner) Traits() job.Traits {
	return job.Traits{Kind: job.KindRun, Label: "runs-of-quench", Supervises: true}
}

// Interest implements plan.Owner.
func (o *Owner) Interest(standing bool) job.Interest {
	if standing {
		return interest(nil)
	}
	return interest(o.load(records.Query{}))
}

// interest covers every process that can be tied to a run.
func interest(recorded []job.Run) job.Interest {
	want := job.Interest{AnyTag: true, Full: true, Env: job.Markers("")}
	for _, run := range recorded {
		if !run.Closed {
			its := attribute.RunRule{Run: run}.Interest()
			its.Tags = nil
			its.Env = nil
			want = want.Union(its).Union(containerInterest(run))
		}
	}
	return want
}

// Find implements plan.Owner.
func (o *Owner) Find(ctx context.Context, s plan.Survey) (steps []plan.Step) {
	var recorded []job.Run
	if !s.Standing || s.Chores {
		recorded = o.load(records.Query{Closed: s.Ended})
	}
	if s.Standing {
		recorded, s.Snapshot = o.withUnsupervised(ctx, recorded, s.Snapshot)
	}
	sightings := o.sight(recorded, s.Snapshot, "")
	steps = make([]plan.Step, 0, len(sightings))
	for _, v := range sightings {
		step := o.step(v, s.Snapshot)
		if !step.Empty() || (kept(v.run) || v.recorded) && (s.Ended || !v.run.Closed) {
			steps = append(steps, step)
		}
	}
	return steps
}

// withUnsupervised widens a watch's view to the recorded runs, if any has lost
// its supervisor. Its teardown may be all that is left of it.
func (o *Owner) withUnsupervised(
	ctx context.Context, recorded []job.Run, standing *job.Snapshot,
) ([]job.Run, *job.Snapshot) {
	lost := func(run job.Run) bool { return o.host.Processes.Probe(run.Supervisor) != job.Alive }
	if !slices.ContainsFunc(recorded, lost) {
		return nil, standing
	}
	snapshot, err := o.host.Processes.Scan(ctx, interest(recorded))
	if err != nil {
		o.host.Warn(err)
		return nil, standing
	}
	return recorded, snapshot
}

// Names implements plan.Owner, for the caller's recorded runs.
func (o *Owner) Names(_ *job.Snapshot, ended bool) []string {
	ids, _ := o.host.Store.Index(records.Query{Closed: ended}) // These are only suggestions.
	names := make([]string, len(ids))
	for i, id := range ids {
		names[i] = id.Name()
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Leftovers implements plan.Owner.
func (o *Owner) Leftovers(_ context.Context, found []plan.Step, sweep plan.Sweep) (t plan.Triage) {
	sweep.Reason = job.ReasonSupervisorLost
	for _, step := range found {
		run := step.Target.Run
		switch {
		case !sweep.Users.Covers(step.UID):
		case sweep.Standing && run.Guard.PID != 0: // Its guard is at work already.
		case step.Verdict == job.Ended && (!step.Empty() || !run.Closed):
			t.Due = append(t.Due, step.Under(sweep.Order))
		case step.Verdict == job.Unknown && !step.Empty():
			t.Unknown = append(t.Unknown, step)
		}
	}
	return t
}

// kept reports whether a run that has been sighted has a supervisor or a guard.
func kept(run job.Run) bool { return run.Supervisor.PID != 0 || run.Guard.PID != 0 }
