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

// launches describes those of this node's runs that a cancel names.
func (e *Engine) launches(ctx context.Context, cancel job.CancelRequest) (all []judge.Launch) {
	for _, owner := range e.launching(cancel.Runs()) {
		all = append(all, owner.Launches(ctx, cancel.Runs(), e.Host.UsersOfRuns(cancel))...)
	}
	return all
}

func hasLaunch(launches []judge.Launch, id string) bool {
	return slices.ContainsFunc(launches, func(l judge.Launch) bool { return string(l.ID) == id })
}

// nameInnerRanks names the ranks of the runs that have ended with these, unless the cancel has stopped those runs itself.
// No plan has shown them, since they have those runs' ids as markers.
func (e *Engine) nameInnerRanks(round fleet.Round, all fleet.Stopped, launches []judge.Launch) []job.Gap {
	var ids []string
	for _, launch := range launches {
		ids = job.Union(ids, launch.Inner)
	}
	stopped := all.Runs()
	ids = slices.DeleteFunc(ids, func(id string) bool { return slices.Contains(stopped, id) })
	if len(ids) == 0 {
		return nil
	}
	cancel := round.Request.Cancel
	look := fleet.RanksRound(round.Nodes, ids, cancel.Override, round.Steering)
	look.Request.Cancel.User = cancel.User
	_, gaps := e.fleet.Remaining(all, look)
	return gaps
}

// finishRanks follows the first round of a cancel with one for its runs' ranks. It returns all answers, and
// the gaps about what may be a rank too. before are this node's runs that the cancel has named, as they were then.
func (e *Engine) finishRanks(
	ctx context.Context, round fleet.Round, all fleet.Stopped, before []judge.Launch, arrived Arrived,
) (fleet.Stopped, []job.Gap) {
	cancel, stopped := *round.Request.Cancel, all.Runs()
	again := fleet.RanksRound(round.Nodes, stopped, cancel.Override, round.Steering)
	again.Request.Cancel.User = cancel.User
	// The launcher may have been on another node, and have started a rank on this one.
	if slices.ContainsFunc(stopped, func(id string) bool { return !hasLaunch(before, id) }) {
		again.Local = func() fleet.Reply { return e.answerCancel(ctx, *again.Request.Cancel, plan.Order{}, round.Steering) }
	}
	var left []job.Gap
	ended := job.CancelRequest{Selection: job.Selection{User: cancel.User}}
	for _, launch := range before {
		ended.Jobs = append(ended.Jobs, string(launch.ID))
	}
	switch named := len(cancel.Runs()) > 0; {
	case cancel.Text != nil || cancel.Ezpz: // On other nodes, a kill goes by nothing but its text.
		return all, nil
	case len(stopped) == 0:
	case named:
		all = e.fleet.LookAgain(all, again, arrived)
	// Any other selection has neither shown nor matched the rest of those runs.
	default:
		all, left = e.fleet.Remaining(all, again)
		ended.Jobs = stopped
		cancel = *again.Request.Cancel
	}
	if len(cancel.Runs()) > 0 {
		e.fleet.AddOwnUnmarked(ctx, &all, cancel, e.launchers())
	}
	launches := e.launches(ctx, ended)
	for _, launch := range before {
		if !hasLaunch(launches, string(launch.ID)) { // Root may have found its record only by its processes.
			launches = append(launches, launch)
		}
	}
	if !round.Request.Cancel.DryRun {
		left = append(left, e.nameInnerRanks(round, all, launches)...)
	}
	return all, append(left, all.Unsaid(all.Suspects(launches...))...)
}
