package consult

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

const closePoll = 250 * time.Millisecond

// Span implements plan.Spanner.
func (o *Owner) Span(ctx context.Context, id string) (plan.Span, error) {
	if !o.traits.Scheduler || strings.HasSuffix(id, earlierSuffix) {
		return plan.Span{}, nil
	}
	here, _, err := o.here(ctx)
	if err != nil {
		return plan.Span{}, err
	}
	request := o.resolve(ctx, id, here, plan.Order{})
	span := plan.Span{Nodes: o.otherNodes(request.Resolution), Placed: len(request.Resolution.Nodes) > 0}
	span.Refusal = o.refusal(request)
	span.Allocations = map[string]string{}
	for list, allocation := range request.Resolution.Allocations {
		for _, node := range o.Fleet.Others([]string{list}) {
			span.Allocations[node] = allocation
		}
	}
	span.Occupied = request.Resolution.Occupied
	span.Released = request.Resolution.Released
	span.Growing = request.Resolution.Growing
	for _, id := range request.Resolution.IDs {
		span.Names = append(span.Names, o.traits.Prefix+id)
	}
	if errors.Is(request.Err, job.ErrNoSuchJob) {
		return span, nil
	}
	return span, request.Err
}

// RecentNodes implements plan.Spanner.
func (o *Owner) RecentNodes(ctx context.Context) []string {
	lister, lists := o.authority.(job.NodeLister)
	if !lists {
		return nil
	}
	// An authority may learn where to ask from the processes that it sees.
	_, _, err := o.here(ctx)
	o.host.Warn(err)
	user := ""
	if !o.terms.Users.All {
		user = o.host.Accounts.Name(o.terms.Users.UID)
	}
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	return o.Fleet.Others(lister.Nodes(ctx, user))
}

// Halt implements plan.Closer. An anchored job is cancelled only after its grace, in which
// its scheduler would go on starting what is pending.
func (o *Owner) Halt(ctx context.Context, id string) []job.Gap {
	anchored, isAnchored := o.authority.(job.Anchored)
	if !isAnchored {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	if err := anchored.CancelWaiting(ctx, id); err != nil {
		const text = "what was pending of %s%s may have started during the stop (%v); to verify it, run this again"
		return []job.Gap{job.NotAsked.Gap(fmt.Sprintf(text, o.traits.Prefix, id, err))}
	}
	return nil
}

// Close implements plan.Closer. It cancels an anchored job whose nodes have been
// cleared, and waits for its scheduler to have ended the anchors.
func (o *Owner) Close(
	ctx context.Context, id string, order plan.Order, steering job.Steering, whole judge.Facts, kill plan.Killer,
) (judge.Facts, bool) {
	anchored, isAnchored := o.authority.(job.Anchored)
	if !isAnchored || strings.HasSuffix(id, earlierSuffix) {
		return whole, false
	}
	request := o.resolve(ctx, id, nil, plan.Order{})
	if errors.Is(request.Err, job.ErrNoSuchJob) {
		return whole, false
	}
	if order.DryRun {
		return whole, true
	}
	const text = " has not ended the job; check with: "
	unended := job.NotAsked.Gap(anchored.Scheduler() + text + anchored.Inquiry(id))
	held := o.held(whole, anchored.HoldReason(), request.Resolution.IDs)
	if _, err := o.cancelWithin(ctx, request, nil); err != nil {
		// An anchor that was let go would find its work gone, and might exit as if all were well.
		for _, subject := range held {
			whole.Parts = append(whole.Parts, kill(subject.Owner.String()))
		}
		whole.Withdrawn = anchored.HoldReason()
		return whole.With(job.StepFailed.Gap(err.Error()), unended), true
	}
	deadline := time.Now().Add(o.host.Policy.With(order.Override).Timeout)
	unfinished := func(a job.Answer) bool { return a.Verdict != job.Ended || a.Closing }
	wanted := func(a job.Answer) bool { return a.Verdict == job.Wanted }
	for answers := o.asker.Ask(ctx, held); slices.ContainsFunc(answers, unfinished); answers = o.asker.Ask(ctx, held) {
		if time.Now().After(deadline) {
			return whole.With(unended), true
		}
		if o.traits.Undoable && slices.ContainsFunc(answers, wanted) {
			whole = whole.With(o.cancelAgain(ctx, request)...)
		}
		waiting := anchored.Scheduler() + " to end " + anchored.AnchorName()
		steering.Report(job.Progress{Waiting: waiting, Until: deadline})
		time.Sleep(closePoll)
	}
	whole.Released = anchored.HoldReason()
	return whole, true
}

// held returns those of these jobs whose anchors the nodes have suspended.
func (o *Owner) held(whole judge.Facts, reason string, ids []string) (subjects []job.Subject) {
	for _, part := range whole.Parts {
		for _, p := range part.Spared {
			id, ours := strings.CutPrefix(p.Job, o.traits.Prefix)
			if ours && p.Reason == reason && slices.Contains(ids, id) {
				subjects = append(subjects, job.Subject{Key: o.traits.KeyOf(id)})
			}
		}
	}
	return subjects
}
