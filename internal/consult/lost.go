package consult

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// losses asks about the jobs that have just ended by themselves, and about those whose time to be updated is up.
func (f *follower) losses(ctx context.Context) (losses []job.Loss, err error) {
	due := f.dueToAsk()
	subjects := make([]job.Subject, len(due))
	for i, j := range due {
		subjects[i] = job.Subject{Key: j.step.Subject.Key}
	}
	for i, answer := range f.asker.Ask(ctx, subjects) {
		j := due[i]
		j.step.Why = answer.Why
		switch {
		case answer.Failed: // It is asked about again.
		case !judge.Requeued(answer) || answer.Waiting:
			f.settle(j, job.Left)
		case !j.suspected:
			f.update(j, func(j *followed) { j.suspected = true })
			losses = append(losses, job.Loss{Job: j.step.Job})
		default:
			reported, failure := f.reportLoss(ctx, j)
			err = errors.Join(err, failure)
			if reported {
				losses = append(losses, job.Loss{Job: j.step.Job, Confirmed: true})
			}
		}
	}
	return losses, err
}

func (f *follower) dueToAsk() (due []followed) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, j := range f.jobs {
		if !j.leftAt.IsZero() && (!j.suspected || time.Since(j.leftAt) >= f.terms.LostAfter) {
			due = append(due, *j)
		}
	}
	return due
}

// update changes a job, unless it has moved on since this copy was made.
func (f *follower) update(copied followed, change func(*followed)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if j := f.jobs[copied.ID]; j != nil && j.leftAt.Equal(copied.leftAt) {
		change(j)
	}
}

func (f *follower) settle(copied followed, stage job.Stage) {
	f.update(copied, func(j *followed) {
		j.leftAt = time.Time{}
		j.unsent = j.unsent || j.Stage != stage
		j.Stage = stage
	})
}

// reportLoss runs the user's statement, unless another node holds the job or will report it.
func (f *follower) reportLoss(ctx context.Context, j followed) (reported bool, err error) {
	id := f.traits.IDOf(j.step.Subject.Key)
	notice, err := f.board.Holders(ctx, id)
	if err != nil {
		return false, err
	}
	if !judge.ReportsLoss(f.post.Key, notice) {
		f.settle(j, job.Left)
		return false, nil
	}
	if !f.dryRun {
		err = f.board.ReportLost(ctx, id, f.host.Place.Host, f.exitCode(ctx, j.step))
	}
	if err != nil {
		return false, fmt.Errorf("--on-lost for %s failed, and will be tried again: %w", id, err)
	}
	f.settle(j, job.Lost)
	return true, nil
}

// exitCode is known only of a job that was a quench run.
func (f *follower) exitCode(ctx context.Context, step plan.Step) *int {
	var tag job.Tag
	switch {
	case step.Target.Run != nil:
		tag = step.Target.Run.ID.Tag()
	case len(step.Keepers) > 0:
		tag = step.Keepers[0].Tag.Run()
	case len(step.Members) > 0 && step.Members[0].Tag.OfRun():
		tag = step.Members[0].Tag.Run()
	default:
		return nil
	}
	p, _ := f.Named.Select(ctx, step.ID, plan.Order{Users: job.Users{UID: step.UID}, Shown: true, DryRun: true})
	recorded := f.Named.Find(ctx, plan.Survey{Snapshot: job.NewSnapshot(nil), Ended: true})
	for _, run := range append(p.Steps, recorded...) {
		if run.Run != nil && run.Run.ID.Tag() == tag && run.Run.Ending != nil {
			return &run.Run.Ending.ExitCode
		}
	}
	return nil
}
