package runs

import (
	"context"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/records"
)

// This file is about the other nodes of a run.

// Span implements plan.Spanner. Other nodes get the id of a run that is live
// here, so that a namesake on one of them is not hit, and the run's own policy. If none is
// live, they get those of the last run of the name, while its nodes are in doubt.
func (o *Owner) Span(_ context.Context, name string) (plan.Span, error) {
	elsewhere := func(run job.Run) bool { return run.Place != o.host.Place }
	all := slices.DeleteFunc(o.load(records.Query{Name: name, Closed: true}), elsewhere)
	meant := slices.DeleteFunc(slices.Clone(all), func(run job.Run) bool { return run.Closed })
	if len(meant) == 0 && len(all) > 0 {
		// A cancel that is repeated for the sake of the last run's nodes still means that run.
		last := slices.MaxFunc(all, func(a, b job.Run) int { return a.Started.Compare(b.Started) })
		if last.Ranks != nil {
			meant = []job.Run{last}
		}
	}
	if len(meant) != 1 {
		return plan.Span{}, nil
	}
	run := meant[0]
	// A run that waits to replace it is found only by the name.
	replacing := o.host.Keepers.Listens(o.host.Address(o.host.UID, job.ReplacingHash(name)))
	return plan.Span{Names: []string{string(run.ID)}, Policy: &run.Policy, HereToo: run.Closed && !replacing}, nil
}

// RecentNodes implements plan.Spanner. A run's nodes are those of its allocation.
func (*Owner) RecentNodes(context.Context) []string { return nil }

// ranks is the stop of a run on the other nodes that it was given.
type ranks struct {
	round   fleet.Round
	answers chan fleet.Stopped
}

// clearNodes begins that stop.
func (o *Owner) clearNodes(run job.Run, policy job.Policy, steering job.Steering) *ranks {
	r := &ranks{answers: make(chan fleet.Stopped, 1)}
	if run.Nodes == nil || len(run.Nodes.Hosts) == 0 {
		close(r.answers)
		return r
	}
	override := policy.Override()
	if policy.Signal == 0 { // The quench that has taken over signals only this node's processes.
		override.Signal = &run.Policy.Signal
	}
	r.round = fleet.RanksRound(*run.Nodes, []string{string(run.ID)}, override, steering)
	go func() { r.answers <- o.Fleet.Stop(r.round, false, nil) }()
	return r
}

// withRanks waits for it, and adds what it has found to the facts of the stop on this node.
func (o *Owner) withRanks(ctx context.Context, f judge.Facts, run job.Run, r *ranks) judge.Facts {
	nodes := <-r.answers
	if len(f.Members)+len(f.Parts) > 0 {
		nodes = o.Fleet.LookAgain(nodes, r.round, nil)
	}
	if run.Nodes != nil {
		cancel := job.CancelRequest{Selection: job.Selection{Jobs: []string{string(run.ID)}}}
		o.Fleet.AddOwnUnmarked(ctx, &nodes, cancel, o.Launchers)
	}
	f.Ranks = nodes.Receipts
	f.Suspects = nodes.Suspects(judge.LaunchOf(run, f.Gaps))
	return f
}

// Launches implements plan.Launching.
func (o *Owner) Launches(patterns job.Patterns) (launches []judge.Launch) {
	for _, run := range o.load(records.Query{Patterns: patterns, Closed: true}) {
		if run.Place == o.host.Place && judge.Recent(run, time.Now()) {
			launches = append(launches, judge.LaunchOf(run, nil))
		}
	}
	return launches
}

// Elsewhere implements plan.Launching. A home folder may be shared by thousands of hosts, so it gives up early.
func (o *Owner) Elsewhere(patterns job.Patterns) *job.Run {
	deadline := time.Now().Add(othersTime)
	elsewhere := func(run job.Run) bool { return judge.Elsewhere(o.sanitised(run), o.host.Place) }
	for open := range o.ofOtherHosts(records.Query{Patterns: patterns}) {
		if i := slices.IndexFunc(open, elsewhere); i >= 0 {
			return &open[i]
		}
		if time.Now().After(deadline) {
			break
		}
	}
	return nil
}
