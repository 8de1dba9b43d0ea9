package engine

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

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
	known := fleet.Known{Allocations: map[string]string{}}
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
		maps.Copy(known.Allocations, span.Allocations)
		known.Complete = known.Complete || span.Placed
	}
	for _, owner := range e.owners {
		if spanner, spans := owner.(plan.Spanner); spans && o.Recent && o.Hostfile == "" {
			known.Hosts = append(known.Hosts, spanner.RecentNodes(ctx)...)
		}
	}
	return e.fleet.Find(o.Nodes, o.Hostfile, known)
}

// OwnNodes returns the other nodes of a cancel that names only jobs whose owners place them, or nil if it has none.
func (e *Engine) OwnNodes(ctx context.Context, o NodeOptions) (*job.Nodes, error) {
	known := fleet.Known{Complete: true, Allocations: map[string]string{}}
	for _, name := range o.Jobs {
		owner, id, _ := e.claimant(name, false)
		spanner, spans := owner.(plan.Spanner)
		if !spans || !owner.Traits().Scheduler {
			return nil, nil
		}
		span, _ := spanner.Span(ctx, id) // The cancel itself reports a failure.
		maps.Copy(known.Allocations, span.Allocations)
		known.Hosts = append(known.Hosts, span.Nodes...)
		if owner.Traits().Via != "" {
			known.Allocation = id
		}
	}
	if len(known.Hosts) == 0 {
		return nil, nil
	}
	return e.fleet.Find(o.Nodes, "", known)
}

// Arrived gets each node's own receipt, as it arrives.
type Arrived func(job.NodeResult, job.Receipt)

// Answer answers a cancel or a sweep for this node.
func (e *Engine) Answer(ctx context.Context, request fleet.Request, steering job.Steering) fleet.Reply {
	// A host name may be an alias of the run's own node, whose processes its keeper is stopping already.
	if request.Cancel != nil && request.Cancel.RanksOnly && request.From == e.Host.Place {
		reply := fleet.NewReply(e.Host)
		reply.Receipt = new(judge.Receipt("", judge.OfParts(false, nil)))
		return reply
	}
	if request.Cancel != nil {
		done := e.fleet.Answering(request)
		reply := e.answerCancel(ctx, *request.Cancel, plan.Order{}, steering)
		done()
		reply.Unmarked = e.fleet.Unmarked(ctx, request, e.launchers())
		return reply
	}
	p, err := e.Leftovers(ctx, *request.Sweep, false)
	return e.reply(p, err, request.Sweep.DryRun, func() job.Receipt { return e.Sweep(ctx, p, steering) })
}

func (e *Engine) launchers() (all []job.Launcher) {
	for _, owner := range e.owners {
		all = append(all, owner.Traits().Launchers()...)
	}
	return all
}

func (e *Engine) answerCancel(
	ctx context.Context, request job.CancelRequest, order plan.Order, steering job.Steering,
) fleet.Reply {
	p, err := e.selectFor(ctx, request, order)
	if steering.Selected != nil {
		steering.Selected()
	}
	if request.RanksOnly && request.DryRun { // The caller wants to know what is left of these runs.
		p.Gaps = append(p.Gaps, judge.GoingOn(e.launches(ctx, request))...)
	}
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
	if !request.IsText() {
		return job.Receipt{}, nil, job.Usage(errors.New("a selection for other nodes must be valid UTF-8"))
	}
	request.InFleet = true
	reached := make(chan struct{})
	forOthers, spans := e.forOthers(ctx, request, order.Users)
	local := request
	local.Jobs = slices.Clone(request.Jobs)
	for i, span := range spans {
		if span.Refusal != nil {
			return job.Receipt{}, nil, span.Refusal
		}
		if span.HereToo {
			local.Jobs[i] = span.Names[0]
		}
	}
	halted, unhalted := e.halt(ctx, request, spans)
	if len(halted) > 0 { // Some may have started just before.
		forOthers, spans = e.forOthers(ctx, request, order.Users)
	}
	nodes = withSpans(nodes, spans)
	before := e.launches(ctx, request)
	round := fleet.Round{
		Nodes: nodes, Request: fleet.Request{Cancel: &forOthers}, Steering: steering,
		Local:   func() fleet.Reply { return e.answerCancel(ctx, local, plan.Order{Reached: reached}, steering) },
		Reached: func() { close(reached) },
	}
	all, suspects := e.finishRanks(ctx, round, e.fleet.Stop(round, request.DryRun, arrived), before, arrived)
	whole := all.Facts(request.DryRun).With(suspects...).With(unhalted...)
	kill := func(name string) job.Receipt {
		sweep := job.SweepRequest{User: request.User, Declared: name, Override: job.Override{Grace: new(time.Duration)}}
		receipt, _, _ := e.SweepOnNodes(ctx, nodes, sweep, steering, arrived) // An empty receipt is unverified.
		return receipt
	}
	var errs []error
	for i, name := range request.Jobs {
		if spans[i].Released {
			whole = whole.With(judge.ReleasedNodes(name))
		}
		if spans[i].Occupied && e.Host.UID != 0 && !all.Found(spans[i].Names) {
			whole = whole.With(judge.OutOfSight(name))
		}
		owner, id, _ := e.claimant(name, request.Rows)
		closed := false
		if closer, closes := owner.(plan.Closer); closes {
			whole, closed = closer.Close(ctx, id, order, steering, whole, kill)
		}
		// A scheduler may forget a pending task as soon as that is cancelled.
		if !closed && !slices.Contains(halted, name) && all.NotFound[name] >= len(all.Receipts) {
			errs = append(errs, job.NotFoundError{Name: name, Hint: "no node has it; " + e.suggest(ctx, name)})
		}
	}
	return judge.Receipt("", whole), all.Consent, errors.Join(errs...)
}

// halt keeps the jobs of a cancel from growing while their nodes are cleared. It returns the names of those that could have.
func (e *Engine) halt(
	ctx context.Context, request job.CancelRequest, spans []plan.Span,
) (halted []string, gaps []job.Gap) {
	for i, name := range request.Jobs {
		owner, id, _ := e.claimant(name, request.Rows)
		if closer, closes := owner.(plan.Closer); closes && spans[i].Growing && !request.DryRun {
			halted = append(halted, name)
			gaps = append(gaps, closer.Halt(ctx, id)...)
		}
	}
	return halted, gaps
}

// withSpans adds the nodes on which these jobs have started since the nodes were listed.
func withSpans(nodes job.Nodes, spans []plan.Span) job.Nodes {
	if nodes.FromFile {
		return nodes
	}
	allocations := map[string]string{}
	for _, span := range spans {
		nodes.Hosts = job.Union(nodes.Hosts, span.Nodes)
		maps.Copy(allocations, span.Allocations)
	}
	maps.Copy(allocations, nodes.SlurmJobs)
	nodes.SlurmJobs = allocations
	return nodes
}

// forOthers returns a cancel as the other nodes get it: with the names that they
// know its jobs by, and with this node left to tell the owners. It returns the span of each job too.
func (e *Engine) forOthers(
	ctx context.Context, request job.CancelRequest, users job.Users,
) (_ job.CancelRequest, spans []plan.Span) {
	names := request.Jobs
	request.Jobs = nil
	request.Follower = true
	for _, name := range names {
		owner, id, _ := e.claimant(name, request.Rows)
		var span plan.Span
		if spanner, ok := owner.(plan.Spanner); ok {
			span, _ = spanner.Span(ctx, id) // This node's own cancel reports a failure.
		} else if launching := e.launching(job.Patterns{name}); owner == nil && len(launching) > 0 {
			span = launching[0].Meant(ctx, name, users)
		}
		if len(span.Names) == 0 {
			span.Names = []string{name}
		}
		spans = append(spans, span)
		request.Jobs = append(request.Jobs, span.Names...)
		if span.Policy != nil && len(names) == 1 {
			request.Override = span.Policy.With(request.Override).Override()
		}
	}
	return request, spans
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
