package consult

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/stop"
)

const (
	// followWait is how long a node waits for a cancel made elsewhere to show.
	followWait = 45 * time.Second
	// retryLimit is the time that an authority gets for a cancel when it has just failed to answer.
	retryLimit = 2 * time.Second
)

// told is a step whose request has been dealt with.
type told struct {
	plan.Step
	// ended means that the authority has ended the job, and may yet take that back.
	ended bool
	// finished means that it had finished by itself, which is then as good.
	finished bool
	// failed means that its row says so, as its worker may write during a stop.
	failed bool
	// proves marks the one step of a cancel that asks what other nodes hold.
	proves bool
	// was is how the job stood before it was told, at this time. unreachable means that it could not be.
	was         job.Standing
	at          time.Time
	unreachable bool
}

// tell deals with the request that these steps share, if they have one.
func (o *Owner) tell(ctx context.Context, steps []plan.Step, steering job.Steering) []told {
	request, order := steps[0].Request, steps[0].Order
	anchored, isAnchored := o.authority.(job.Anchored)
	var result told
	switch {
	case request == nil:
	case o.traits.Scheduler && errors.Is(request.Err, job.ErrNoSuchJob):
	case isAnchored && order.InFleet: // Close tells it, once every node is cleared.
		steps = hold(steps, anchored)
	case order.Follower && o.traits.Scheduler:
		steps = o.awaitCancel(ctx, steps)
	case !order.Follower:
		steps, result = o.cancel(ctx, steps)
	}
	if request != nil && o.traits.Lingers && !result.unreachable {
		steps = o.awaitShutdown(ctx, steps, steering)
	}
	if request != nil && o.traits.Residents {
		o.spareResidents(ctx, steps)
	}
	all := make([]told, len(steps))
	for i, step := range steps {
		if result.ended && step.Target.Grant == stop.Named && step.Target.Run == nil {
			step.Target.Grant = stop.Ended
		}
		if result.finished {
			step.Target.Asker = finishedAsEnded{step.Target.Asker}
		}
		all[i] = result
		all[i].Step = step
		all[i].proves = result.proves && i == 0
	}
	return all
}

func withDoubts(steps []plan.Step, gaps ...job.Gap) []plan.Step {
	for i := range steps {
		steps[i].Doubts = slices.Concat(steps[i].Doubts, gaps)
	}
	return steps
}

// cancel makes the authority's own cancel. It returns what the steps have in common after that too.
func (o *Owner) cancel(ctx context.Context, steps []plan.Step) ([]plan.Step, told) {
	request, order := steps[0].Request, steps[0].Order
	if order.Reached != nil && o.traits.Scheduler {
		<-order.Reached
	}
	o.measure(ctx, steps)
	seen := slices.DeleteFunc(subjectsOf(steps), func(s job.Subject) bool { return len(s.Processes) == 0 })
	termed, termedAt := o.launchedGroups(seen), o.host.Processes.Now()
	at := time.Now()
	cancellation, err := o.cancelWithin(ctx, request, seen)
	var gaps []job.Gap
	if cancellation.Note != "" {
		gaps = append(gaps, job.Remark.Gap(cancellation.Note))
	}
	if err != nil && (!order.Tentative || !errors.Is(err, job.ErrNoSuchJob)) {
		gaps = append(gaps, job.StepFailed.Gap(err.Error()))
	}
	if errors.Is(err, job.ErrDriverLives) && len(seen) > 0 {
		gaps = append(gaps, job.NotAsked.Gap(o.traits.Prefix+request.ID+" lives on, and may start more"))
	}
	if err != nil && o.traits.Scheduler && len(seen)+len(cancellation.Drivers) == 0 {
		text := o.traits.Prefix + request.ID + " was not cancelled, and none of your processes here is of it"
		gaps = append(gaps, job.NotAsked.Gap(text))
	}
	for i := range steps {
		if err != nil {
			steps[i].Target.KillFirst = o.launched(steps[i].Subject)
		} else {
			steps[i].Target.Asked.Termed = termed
			steps[i].Target.Asked.TermedAt = termedAt
		}
	}
	if len(seen) == 0 && len(cancellation.Drivers) > 0 {
		// The job has been found after all, but what could not be looked at is still in doubt.
		looked := func(gap job.Gap) bool { return gap.Kind != job.NotAsked }
		gaps = append(gaps, slices.DeleteFunc(slices.Clone(steps[0].Doubts), looked)...)
		steps = nil
	}
	for _, driver := range cancellation.Drivers {
		rule := attribute.TreeRule{Root: driver.ID, Except: cancellation.Apart}
		step := plan.Selected(o.host, o.traits.Prefix+request.ID, rule, o.terms.Users)
		step.Owner = o
		steps = append(steps, step.Under(order))
	}
	result := told{proves: true, was: cancellation.Was, at: at, failed: cancellation.Unsuccessful, unreachable: err != nil}
	if err == nil && o.traits.ReusesIDs {
		result.ended, result.finished = o.standing(ctx, request.ID, cancellation)
	}
	return withDoubts(steps, gaps...), result
}

// measure reads the GPUs of jobs that their scheduler's own cancel may end at once. Where
// some processes may stay by design, it is not known yet whose memory has to come back.
func (o *Owner) measure(ctx context.Context, steps []plan.Step) {
	if !o.traits.Scheduler || o.traits.Residents {
		return
	}
	var targets []*stop.Target
	for i, step := range steps {
		if o.Ledger.Load(o.record(step)).GPU == nil { // Otherwise an earlier stop's claim stands.
			targets = append(targets, &steps[i].Target)
		}
	}
	o.Stopper.Measure(ctx, targets)
}

// launchedGroups returns the process groups that the scheduler's own cancel of these jobs will send TERM.
func (o *Owner) launchedGroups(subjects []job.Subject) (groups []int) {
	if !o.traits.SendsTerm {
		return nil
	}
	for _, subject := range subjects {
		launched := o.launched(subject)
		for _, p := range subject.Processes {
			if slices.Contains(launched, p.ID) && p.PGID == p.PID {
				groups = append(groups, p.PID)
			}
		}
	}
	return groups
}

// insist cancels a job again that has requeued itself on its way out. It returns what there is to say of that.
func (o *Owner) insist(ctx context.Context, t told) []job.Gap {
	if !o.traits.Undoable || t.at.IsZero() || t.unreachable || len(t.Subject.Processes) == 0 {
		return nil
	}
	if o.asker.askTogether(ctx, t.Subject).Verdict != job.Wanted {
		return nil
	}
	return o.cancelAgain(ctx, t.Request)
}

func (o *Owner) cancelAgain(ctx context.Context, r *plan.Request) []job.Gap {
	name := o.traits.Prefix + r.ID
	if _, err := o.cancelWithin(ctx, r, nil); err != nil {
		return []job.Gap{job.NotAsked.Gap(name + " has requeued itself, and may run again: " + err.Error())}
	}
	return []job.Gap{job.Remark.Gap(name + " had requeued itself, and was cancelled again")}
}

// standing reports whether a job is over once it has been cancelled, so that a requeue would show.
func (o *Owner) standing(ctx context.Context, id string, c job.Cancellation) (ended, finished bool) {
	if c.Ended || c.Finished {
		return true, c.Finished
	}
	// A query of the user's may see the row differently.
	answer := o.asker.Ask(ctx, []job.Subject{{Key: o.traits.KeyOf(id)}})[0]
	return answer.Verdict == job.Ended || answer.Finished, answer.Finished
}

// finishedAsEnded answers for a job that a user has cancelled after it had finished.
type finishedAsEnded struct{ job.Asker }

func (a finishedAsEnded) Ask(ctx context.Context, subjects []job.Subject) []job.Answer {
	answers := a.Asker.Ask(ctx, subjects)
	for i := range answers {
		if answers[i].Finished {
			answers[i].Verdict = job.Ended
		}
	}
	return answers
}

func (o *Owner) cancelWithin(ctx context.Context, r *plan.Request, here []job.Subject) (job.Cancellation, error) {
	limit := answerLimit
	if r.Err != nil && !errors.Is(r.Err, job.ErrNoSuchJob) && !o.traits.Scheduler {
		limit = retryLimit
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	cancellation, err := o.authority.Cancel(ctx, r.ID, here)
	if err != nil && o.traits.Scheduler {
		err = fmt.Errorf("%s did not cancel the job: %w", o.traits.Label, err)
	}
	return cancellation, err
}

// awaitCancel waits for the scheduler to say that jobs have ended, and leaves the
// rest alone. A job here with the same id may be another cluster's.
func (o *Owner) awaitCancel(ctx context.Context, steps []plan.Step) []plan.Step {
	deadline := time.Now().Add(followWait)
	for pause := 100 * time.Millisecond; ; pause = min(2*pause, 5*time.Second) {
		time.Sleep(pause)
		var ended []plan.Step
		var failures []error
		for i, answer := range o.asker.Ask(ctx, subjectsOf(steps)) {
			if answer.Failed {
				failures = append(failures, steps[i].Failure(answer))
			} else if answer.Verdict == job.Ended {
				ended = append(ended, steps[i])
			}
		}
		if len(ended) == len(steps) || len(ended) > 0 && pause > time.Second {
			return ended
		}
		if time.Now().After(deadline) || len(failures) > 0 {
			text := fmt.Sprintf("%s does not say that the job has ended, so it was left alone here.", o.traits.Label)
			if len(failures) > 0 {
				text += " " + errors.Join(failures...).Error()
			}
			leftAlone := plan.Step{Job: job.Job{ID: steps[0].ID}, Owner: o, Doubts: []job.Gap{job.NotAsked.Gap(text)}}
			return append(ended, leftAlone)
		}
	}
}

// hold has the anchor of each job suspended instead of stopped. Its clients end with the tasks, which every node asks.
func hold(steps []plan.Step, anchored job.Anchored) []plan.Step {
	for i, step := range steps {
		steps[i].Target.Asked.Clients = anchored.Clients(step.Subject)
		if anchor := anchored.Anchor(step.Subject); anchor != nil {
			steps[i].Target.Hold = anchor.ID
			steps[i].Target.HoldReason = anchored.HoldReason()
		}
	}
	return steps
}

// spareResidents asks which processes of these jobs outlive them by design.
func (o *Owner) spareResidents(ctx context.Context, steps []plan.Step) {
	var seen []*plan.Step
	var subjects []job.Subject
	for i := range steps {
		if len(steps[i].Subject.Processes) > 0 {
			seen = append(seen, &steps[i])
			subjects = append(subjects, steps[i].Subject)
		} else if _, recognised := steps[i].Target.Rule.(attribute.OwnerRule); recognised {
			steps[i].Target.Grant = stop.Confirmed // Nobody has said which newcomers would be residents.
		}
	}
	for i, answer := range o.asker.Ask(ctx, subjects) {
		if rule, recognised := seen[i].Target.Rule.(attribute.OwnerRule); recognised {
			rule.Stays = answer.Stays
			seen[i].Target.Rule = rule
		}
	}
}
