package consult

import (
	"context"
	"slices"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// A stop's last look at a row's job comes before its teardown, and a run's keeper looks only at that run.
// So by the time of the receipt, the job's next stage or its next attempt may have begun.

// latecomers is what has a row's id once its stop is over.
type latecomers struct {
	// any means that there is some process, and due are those that a sweep would stop.
	any bool
	due []*job.Process
	err error
}

// lookAfter looks for latecomers, unless a receipt is not gone or rests on a look that is still fresh.
func (o *Owner) lookAfter(ctx context.Context, stopped plan.Step, r job.Receipt) (late latecomers) {
	aged := func(result job.Result) bool { return result.Teardown != nil || job.RunID(result.ID).Valid() }
	if !o.traits.Configured || r.Outcome != job.Gone || !slices.ContainsFunc(r.Jobs, aged) {
		return late
	}
	steps, s, err := o.candidates(ctx, o.traits.IDOf(stopped.Subject.Key), plan.Order{})
	if err == nil {
		err = s.Snapshot.Failure()
	}
	late.err = err
	for _, step := range steps {
		switch {
		case step.Subject.Key != stopped.Subject.Key:
		case step.Target.Run == nil:
			// A keeper answers before it exits, and until then seems to have what it has spared.
			_, rest := step.Split(job.Membership{Keepers: stopped.Keepers}.IDs())
			taken, _ := o.narrowed(step.Having(rest), o.asLeftover(step))
			late.any = late.any || !rest.Empty()
			late.due = append(late.due, taken.Processes()...)
		case step.Verdict == job.Wanted && !step.Target.Run.Closed:
			late.any = true
			late.due = append(late.due, &job.Process{ID: step.Target.Run.Supervisor, Args: step.Target.Run.Command})
		}
	}
	return late
}

// namingLatecomers keeps a command from saying gone while a row that has ended has a job again.
// A watch stops that job at its next pass instead. all are the command's steps, each of which speaks for its own run.
func (o *Owner) namingLatecomers(ctx context.Context, task plan.Task, all []plan.Step) plan.Task {
	step, finish := task.Step, task.Finish
	if step.Order.Watching {
		return task
	}
	task.Finish = func(f judge.Facts) job.Receipt {
		r := finish(f)
		late := o.lookAfter(ctx, step, r)
		var gaps []job.Gap
		for _, p := range late.due {
			keptByIt := func(s plan.Step) bool { return s.Target.Run != nil && s.Target.Run.Supervisor == p.ID }
			if slices.ContainsFunc(all, keptByIt) {
				continue
			}
			text := "has the id of " + step.ID + ", and has started during its stop; to stop it, run this again"
			gaps = append(gaps, job.NotAsked.About(p, text))
		}
		if late.err != nil {
			gaps = append(gaps, job.NotAsked.Gap("what has started during the stop was not seen: "+late.err.Error()))
		}
		if len(gaps) == 0 || o.asker.askTogether(ctx, step.Subject).Verdict == job.Wanted {
			return r
		}
		return judge.Receipt("", judge.OfParts(false, []job.Receipt{r}, gaps...))
	}
	return task
}
