package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
)

// NodeOptions say which nodes a command covers.
type NodeOptions struct {
	job.Nodes
	Hostfile string
	// Jobs, if they are a scheduler's, give their own nodes.
	Jobs []string
	// Recent adds the nodes where the schedulers may have leftovers.
	Recent bool
}

// Nodes finds the other nodes that a command covers.
func (e *Engine) Nodes(ctx context.Context, o NodeOptions) (*job.Nodes, error) {
	var known fleet.Known
	for _, name := range o.Jobs {
		owner, id, _ := e.claimant(name, false)
		spanner, spans := owner.(plan.Spanner)
		if !spans {
			continue
		}
		if owner.Traits().Via != "" {
			known.Allocation = id
		}
		if o.Hostfile != "" {
			continue
		}
		span, err := spanner.Span(ctx, id)
		if err != nil {
			return nil, fmt.Errorf("find the nodes of %s: %w; give --hostfile", name, err)
		}
		known.Hosts = append(known.Hosts, span.Nodes...)
		known.Complete = known.Complete || span.Placed
	}
	for _, owner := range e.owners {
		if spanner, spans := owner.(plan.Spanner); spans && o.Recent && o.Hostfile == "" {
			known.Hosts = append(known.Hosts, spanner.RecentNodes(ctx)...)
		}
	}
	return e.fleet.Find(o.Nodes, o.Hostfile, known)
}

// Arrived gets each node's own receipt, as it arrives.
type Arrived func(job.NodeResult, job.Receipt)

// Answer answers a cancel or a sweep for this node.
func (e *Engine) Answer(ctx context.Context, request fleet.Request, steering job.Steering) fleet.Reply {
	if request.Cancel != nil {
		return e.answerCancel(ctx, *request.Cancel, plan.Order{}, steering)
	}
	p, err := e.Leftovers(ctx, *request.Sweep, false)
	return e.reply(p, err, request.Sweep.DryRun, func() job.Receipt { return e.Sweep(ctx, p, steering) })
}

func (e *Engine) answerCancel(
	ctx context.Context, request job.CancelRequest, order plan.Order, steering job.Steering,
) fleet.Reply {
	p, err := e.selectFor(ctx, request, order)
	return e.reply(p, err, request.DryRun, func() job.Receipt { return e.Execute(ctx, p, steering) })
}

func (e *Engine) reply(p plan.Plan, err error, dryRun bool, execute func() job.Receipt) fleet.Reply {
	reply := fleet.NewReply(e.Host).Failing(err)
	switch {
	case reply.Error != "" && len(p.Steps) == 0:
	case dryRun:
		reply.Receipt = new(p.Preview())
		reply.Shown = job.Shown(e.Host.Place, p.Shown())
	default:
		reply.Receipt = new(execute())
	}
	return reply
}

// CancelOnNodes cancels on this node and on others. For a dry run, it also returns the consent that covers the plan.
func (e *Engine) CancelOnNodes(
	ctx context.Context, nodes job.Nodes, request job.CancelRequest, steering job.Steering, arrived Arrived,
) (job.Receipt, job.Consent, error) {
	order, err := e.order(request, plan.Order{})
	if err != nil {
		return job.Receipt{}, nil, err
	}
	isPID := func(id string) bool { _, is := job.ParsePIDJob(id); return is }
	if len(request.PIDs) > 0 || !request.Rows && slices.ContainsFunc(request.Jobs, isPID) {
		const text = "a PID means something else on every node, so --pid cannot go with --all-nodes or --hostfile"
		return job.Receipt{}, nil, job.Usage(errors.New(text))
	}
	request.InFleet = true
	reached := make(chan struct{})
	all := e.fleet.Stop(fleet.Round{
		Nodes: nodes, Request: fleet.Request{Cancel: new(e.forOthers(ctx, request))}, Steering: steering,
		Local:   func() fleet.Reply { return e.answerCancel(ctx, request, plan.Order{Reached: reached}, steering) },
		Reached: func() { close(reached) },
	}, request.DryRun, arrived)
	whole := all.Facts(request.DryRun)
	var errs []error
	for _, name := range request.Jobs {
		owner, id, _ := e.claimant(name, request.Rows)
		closed := false
		if closer, closes := owner.(plan.Closer); closes {
			whole, closed = closer.Close(ctx, id, order, steering, whole)
		}
		if !closed && all.NotFound[name] >= len(all.Receipts) {
			errs = append(errs, job.NotFoundError{Name: name, Hint: "no node has it; " + e.suggest(ctx, name)})
		}
	}
	return judge.Receipt("", whole), all.Consent, errors.Join(errs...)
}

// forOthers returns a cancel as the other nodes get it: with the names that they
// know its jobs by, and with this node left to tell the owners.
func (e *Engine) forOthers(ctx context.Context, request job.CancelRequest) job.CancelRequest {
	names := request.Jobs
	request.Jobs = nil
	request.Follower = true
	for _, name := range names {
		owner, id, _ := e.claimant(name, request.Rows)
		if supervisors := e.supervisors(); owner == nil && request.User == "" && len(supervisors) > 0 {
			owner = supervisors[0]
		}
		var span plan.Span
		if spanner, spans := owner.(plan.Spanner); spans {
			span, _ = spanner.Span(ctx, id) // This node's own cancel reports a failure.
		}
		if len(span.Names) == 0 {
			span.Names = []string{name}
		}
		request.Jobs = append(request.Jobs, span.Names...)
		if span.Policy != nil && len(names) == 1 {
			request.Override = span.Policy.With(request.Override).Override()
		}
	}
	return request
}

// SweepOnNodes is as CancelOnNodes, for a sweep.
func (e *Engine) SweepOnNodes(
	ctx context.Context, nodes job.Nodes, sweep job.SweepRequest, steering job.Steering, arrived Arrived,
) (job.Receipt, job.Consent, error) {
	if _, err := e.Check(ctx, !sweep.DryRun); err != nil {
		return job.Receipt{}, nil, err
	}
	request := fleet.Request{Sweep: &sweep}
	local := func() fleet.Reply { return e.Answer(ctx, request, steering) }
	round := fleet.Round{Nodes: nodes, Request: request, Local: local, Steering: steering}
	all := e.fleet.Stop(round, sweep.DryRun, arrived)
	return judge.Receipt("", all.Facts(sweep.DryRun)), all.Consent, nil
}
