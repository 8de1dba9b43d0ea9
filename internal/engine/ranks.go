package engine

import (
	"context"
	"slices"

	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// This file is about the ranks of the runs that a cancel on many nodes has ended.

// launching returns the owners to ask about the runs that some patterns match. Without patterns there are none.
func (e *Engine) launching(patterns job.Patterns) (owners []plan.Launching) {
	if len(patterns) == 0 {
		return nil
	}
	for _, owner := range e.owners {
		if launching, launches := owner.(plan.Launching); launches {
			owners = append(owners, launching)
		}
	}
	return owners
}

// launches describes those of this node's runs that some patterns match.
func (e *Engine) launches(patterns job.Patterns) (all []judge.Launch) {
	for _, owner := range e.launching(patterns) {
		all = append(all, owner.Launches(patterns)...)
	}
	return all
}

func idsOf(launches []judge.Launch) (ids []string) {
	for _, launch := range launches {
		ids = append(ids, string(launch.ID))
	}
	return ids
}

// finishRanks follows the first round of a cancel with one for its runs' ranks. It returns all answers, and
// the gaps about what may be a rank too. own are the ids of this node's runs that the cancel has named.
func (e *Engine) finishRanks(
	ctx context.Context, round fleet.Round, all fleet.Stopped, own []string, arrived Arrived,
) (fleet.Stopped, []job.Gap) {
	cancel, stopped := *round.Request.Cancel, all.Runs()
	again := fleet.RanksRound(round.Nodes, stopped, cancel.Override, round.Steering)
	// The launcher may have been on another node, and have started a rank on this one.
	if slices.ContainsFunc(stopped, func(id string) bool { return !slices.Contains(own, id) }) {
		again.Local = func() fleet.Reply { return e.answerCancel(ctx, *again.Request.Cancel, plan.Order{}, round.Steering) }
	}
	var left []job.Gap
	switch named := len(cancel.OwnRuns()) > 0; {
	case cancel.Text != nil || cancel.Ezpz: // On other nodes, a kill goes by nothing but its text.
		return all, nil
	case len(stopped) == 0:
	case named:
		all = e.fleet.LookAgain(all, again, arrived)
	// Any other selection has neither shown nor matched the rest of those runs.
	default:
		all, left = e.fleet.Remaining(all, again)
		own = stopped
		cancel = *again.Request.Cancel
		left = append(left, judge.GoingOn(e.launches(own))...)
	}
	if len(cancel.OwnRuns()) > 0 {
		e.fleet.AddOwnUnmarked(ctx, &all, cancel, e.launchers())
	}
	return all, append(left, all.Suspects(e.launches(own)...)...)
}
