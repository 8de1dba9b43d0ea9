package consult

import (
	"context"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// A row's job may be a quench run, or have one in it or around it. That run
// verifies its own end, and a failure there is the row's too.

// seenRuns are the runs that a job's processes were last seen in, and when. An earlier run may have been
// followed by a clean retry, and what its stop could not verify cannot be told from the present.
type seenRuns struct {
	ids []job.RunID
	// since is when these were first seen.
	since time.Time
}

// with returns what is known after another look at the job.
func (seen seenRuns) with(step plan.Step) seenRuns {
	var ids []job.RunID
	if step.Target.Run != nil {
		ids = []job.RunID{step.Target.Run.ID}
	} else {
		for _, p := range step.Processes() {
			if id := p.Marker(); id != "" && !slices.Contains(ids, id) {
				ids = append(ids, id)
			}
		}
	}
	if len(ids) == 0 || slices.Equal(ids, seen.ids) {
		return seen
	}
	return seenRuns{ids, time.Now()}
}

// failureOfRuns returns the receipt of a job's runs, if any has ended as something else than
// gone. It reports false while one of them is still ending, or cannot be looked at.
func (f *follower) failureOfRuns(ctx context.Context, j *followed) (_ *job.Receipt, concluded bool) {
	ids, users := j.runs.ids, job.Users{UID: j.step.UID}
	if f.traits.ByName && len(ids) == 0 { // It was seen before this watch was restarted.
		ids = []job.RunID{job.RunID(j.ID)}
	}
	var failed []job.Receipt
	for _, id := range ids {
		switch step, err := f.runHere(ctx, string(id), users); {
		case err != nil || step != nil && f.isEnding(*step):
			return nil, false
		// A tmux server hands on the marker of a run that is long over.
		case step == nil || !step.Run.Closed || step.Run.Concluded.Before(j.runs.since):
		case step.Run.Receipt.Outcome != job.Gone:
			receipt := *step.Run.Receipt
			receipt.Jobs = nil // They are all the row's job.
			failed = append(failed, receipt)
		}
	}
	if len(failed) == 0 {
		return nil, true
	}
	return new(judge.Receipt(f.traits.Prefix+j.ID, judge.OfParts(false, failed))), true
}

// isEnding reports whether a run's supervisor has yet to say how an attempt has ended.
func (o *Owner) isEnding(step plan.Step) bool {
	run := step.Run
	mainDied := run.Main.PID != 0 && o.host.IsDead(run.Main)
	return step.Verdict == job.Wanted && run.Receipt == nil && (run.Ending != nil || mainDied)
}

// outcomeOfNamesake is outcomeHere by the last run with the job's name. What was in doubt at its end is checked again.
func (o *Owner) outcomeOfNamesake(ctx context.Context, t told) job.Outcome {
	if !o.traits.ByName {
		return ""
	}
	step, _ := o.runHere(ctx, t.Request.ID, o.terms.Users) // After a failure, nothing has been seen here.
	if step == nil || !step.Run.Closed {
		return ""
	}
	outcome := step.Run.Receipt.Outcome
	if outcome != job.Gone {
		outcome = o.cancelNamed(ctx, step.Under(plan.Order{Users: o.terms.Users}), job.Steering{}).Outcome
	}
	// One that has ended by itself may have been followed by another attempt elsewhere.
	if outcome == job.Gone && step.Run.Ending.Reason != job.ReasonCancelled {
		return ""
	}
	return outcome
}

// withRunsInDoubt checks again the runs that an earlier stop of a job has ended, and could not verify.
// One whose state folder is not known stays in doubt until the job has had other work on a GPU.
func (o *Owner) withRunsInDoubt(ctx context.Context, f judge.Facts, r job.StopRecord) judge.Facts {
	hadGPU := func(run job.Receipt) bool { return run.GPUFreed == nil || *run.GPUFreed > 0 }
	retried := slices.ContainsFunc(f.Parts, hadGPU) || f.Claim != nil && r.GPU == nil
	users := job.Users{UID: r.UID}
	for _, id := range r.RunsInDoubt {
		isIt := func(result job.Result) bool { return result.ID == string(id) }
		if slices.ContainsFunc(f.Parts, func(part job.Receipt) bool { return slices.ContainsFunc(part.Jobs, isIt) }) {
			continue
		}
		switch step, _ := o.runHere(ctx, string(id), users); { // After a failure, its record is not to be had.
		case step != nil && step.Run.Closed:
			again := o.cancelNamed(ctx, step.Under(plan.Order{Users: users}), job.Steering{})
			f.Parts = append(slices.Clip(f.Parts), again)
		case !retried:
			lost := job.NotAsked.Gap(id.Name() + " was not verified, and its record cannot be found; check with: quench gpu")
			f.Parts = append(slices.Clip(f.Parts), judge.Receipt(string(id), judge.OfParts(false, nil, lost)))
		}
	}
	return f
}

// runHere returns the last run with a name or an id, if this machine has a record of it.
func (o *Owner) runHere(ctx context.Context, name string, users job.Users) (*plan.Step, error) {
	p, err := o.Named.Select(ctx, name, plan.Order{Users: users, Shown: true, DryRun: true})
	for _, step := range p.Steps {
		if step.Run != nil && step.Run.Host == o.host.Place.Host {
			return &step, nil
		}
	}
	if job.IsNotFound(err) {
		return nil, nil
	}
	return nil, err
}
