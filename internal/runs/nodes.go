package runs

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/records"
)

// This file is about the other nodes of a run.

// Meant implements plan.Launching. Other nodes get the id of a run that is live
// here, so that a namesake on one of them is not hit, and the run's own policy. If none is
// live, they get those of the last run of the name, while its nodes are in doubt.
func (o *Owner) Meant(ctx context.Context, name string, users job.Users) (span plan.Span) {
	all := o.begunHere(ctx, records.Query{Name: name, Closed: true}, users)
	meant := slices.DeleteFunc(slices.Clone(all), func(run job.Run) bool { return run.Closed })
	if len(meant) == 0 && len(all) > 0 {
		// A cancel that is repeated for the sake of the last run's nodes still means that run.
		last := slices.MaxFunc(all, func(a, b job.Run) int { return a.Started.Compare(b.Started) })
		if last.Ranks != nil {
			meant = []job.Run{last}
		}
	}
	for _, run := range meant {
		span.Names = append(span.Names, string(run.ID))
	}
	if len(meant) == 1 {
		run := meant[0]
		// A run that waits to replace it is found only by the name.
		replacing := o.host.Keepers.Listens(o.host.Address(run.UID, job.ReplacingHash(name)))
		span.Policy = &run.Policy
		span.HereToo = run.Closed && !replacing
	}
	return span
}

// begunHere returns the records of some users' runs on this machine. Others' folders are found by their processes.
func (o *Owner) begunHere(ctx context.Context, q records.Query, users job.Users) (runs []job.Run) {
	if users == (job.Users{UID: o.host.UID}) {
		runs = o.load(q)
	} else {
		sightings, _, _ := o.scan(ctx, q, users.UID) // The cancel's own scan reports a failure.
		for _, v := range sightings {
			if v.recorded && users.Covers(v.run.UID) {
				runs = append(runs, v.run)
			}
		}
	}
	return slices.DeleteFunc(runs, func(run job.Run) bool { return run.Place != o.host.Place })
}

// ranks is the stop of a run on the other nodes that it was given.
type ranks struct {
	round   fleet.Round
	answers chan fleet.Stopped
}

// clearNodes begins that stop.
func (o *Owner) clearNodes(run job.Run, policy job.Policy, steering job.Steering) *ranks {
	r := &ranks{answers: make(chan fleet.Stopped, 1)}
	if !run.HasOtherNodes() {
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
	if run.HasOtherNodes() {
		nodes = o.lookAgain(nodes, r.round, run, f)
	}
	if run.Nodes != nil {
		cancel := job.CancelRequest{Selection: job.Selection{Jobs: []string{string(run.ID)}}}
		o.Fleet.AddOwnUnmarked(ctx, &nodes, cancel, o.Launchers)
	}
	f.Ranks = nodes.Receipts
	f.Suspects = nodes.Suspects(judge.LaunchOf(run, f.Gaps))
	return f
}

// lookAgain asks the nodes once more, unless nothing can have started a rank there since the first round.
// This time it asks for the runs inside this one too, since their ranks have their ids as markers.
func (o *Owner) lookAgain(first fleet.Stopped, round fleet.Round, run job.Run, f judge.Facts) fleet.Stopped {
	inner := judge.EndedWith(run, o.load(records.Query{Closed: true}), f.Parts)
	inner = job.Union(inner, fleet.Stopped{Receipts: slices.Concat(f.Parts, first.Receipts)}.Runs())
	cancel := *round.Request.Cancel
	cancel.Jobs = job.Union(cancel.Jobs, inner)
	if len(f.Members)+len(f.Parts) == 0 && len(cancel.Jobs) == 1 {
		return first
	}
	round.Request.Cancel = &cancel
	return o.Fleet.LookAgain(first, round, nil)
}

// Launches implements plan.Launching.
func (o *Owner) Launches(ctx context.Context, patterns job.Patterns, users job.Users) (launches []judge.Launch) {
	all := sync.OnceValue(func() []job.Run { return o.load(records.Query{Closed: true}) })
	for _, run := range o.begunHere(ctx, records.Query{Patterns: patterns, Closed: true}, users) {
		if judge.Recent(run, time.Now()) && patterns.Match(run.ID) {
			if o.host.IsDead(run.Supervisor) {
				run.Supervisor = job.ID{}
			}
			launch := judge.LaunchOf(run, nil)
			launch.User = o.host.OtherUser(run.UID)
			if run.Ending != nil {
				launch.Inner = judge.EndedWith(run, all(), nil)
			}
			launches = append(launches, launch)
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
