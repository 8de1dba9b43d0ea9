package consult

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/stop"
)

// awaitShutdown lets cancelled jobs have the time that their scheduler gives them. It
// leaves out those that are still at their last steps.
func (o *Owner) awaitShutdown(ctx context.Context, steps []plan.Step, steering job.Steering) []plan.Step {
	wait := judge.Shutdown{Began: time.Now(), Policy: steps[0].Target.Policy, Override: steps[0].Order.Override}
	var waiting []*plan.Step
	for i, step := range steps {
		switch {
		case wait.Policy.Immediate():
		case len(step.Subject.Processes) > 0:
			waiting = append(waiting, &steps[i])
		case step.Target.Run == nil: // Nobody has said whether a process that has shown up since may still be saving.
			steps[i].Target.Grant = stop.Confirmed
			steps[i].Target.Seen = nil
		}
	}
	for pause := 25 * time.Millisecond; len(waiting) > 0; pause = min(2*pause, 2*time.Second) {
		time.Sleep(pause)
		subjects := make([]job.Subject, len(waiting))
		for i, step := range waiting {
			subjects[i] = step.Subject
		}
		for i, answer := range o.asker.Ask(ctx, subjects) {
			if !answer.Failed || waiting[i].Answer.Verdict == "" { // Otherwise the last answer stands.
				waiting[i].Answer = answer
			}
		}
		waiting = slices.DeleteFunc(waiting, func(step *plan.Step) bool { return o.hasShutDown(step, wait, steering) })
	}
	return steps
}

// hasShutDown reports whether the wait for one job is over, and readies its step for what follows.
func (o *Owner) hasShutDown(step *plan.Step, wait judge.Shutdown, steering job.Steering) bool {
	next, until := wait.Next(step.Answer, time.Now())
	switch next {
	case judge.KeepWaiting:
		steering.Report(job.Progress{Job: step.ID, Waiting: "it to shut down, as its scheduler allows", Until: until})
		return false
	case judge.KillNow:
		step.Target.Policy.Grace = 0
	case judge.LeaveRunning:
		const text = "%s may still be shutting down, and was left to that (%s); to cut it short: quench cancel --now %s"
		gap := job.NotAsked.Gap(fmt.Sprintf(text, step.ID, step.Answer.Why, job.ShellQuote(step.ID)))
		*step = plan.Step{Job: job.Job{ID: step.ID}, Owner: o, Doubts: append(slices.Clip(step.Doubts), gap)}
	case judge.StopTheRest:
	}
	return true
}

// launched returns the processes of a job that its scheduler has started, and by whose exit it judges the job.
func (o *Owner) launched(subject job.Subject) (ids []job.ID) {
	for _, p := range subject.Processes {
		parent := o.Machine.Read(p.PPID)
		isParent := func(l job.Launcher) bool { return parent != nil && parent.Comm == l.Daemon }
		if slices.ContainsFunc(o.traits.Launchers(), isParent) {
			ids = append(ids, p.ID)
		}
	}
	return ids
}
