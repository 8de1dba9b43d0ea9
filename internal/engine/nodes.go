package engine

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/authority/slurm"
	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// nodeProtocol is the version of NodeRequest and NodeReply.
const nodeProtocol = 1

// NodeRequest is what one quench asks of another. Exactly one request is set.
type NodeRequest struct {
	Version int           `json:"version"`
	Cancel  *Request      `json:"cancel,omitempty"`
	List    *ListRequest  `json:"list,omitempty"`
	Sweep   *SweepRequest `json:"sweep,omitempty"`
	Doctor  bool          `json:"doctor,omitempty"`
	GPUs    bool          `json:"gpus,omitempty"`
	// Authorities are those of the asking node.
	Authorities job.Authorities `json:"authorities"`
	// From is where the asking quench is, and Caller that quench with all that it
	// never signals. A host name may be an alias of its own node.
	From   job.Place `json:"from"`
	Caller []job.ID  `json:"caller,omitempty"`
	// DriverTimeout, unless zero, replaces the node's own.
	DriverTimeout time.Duration `json:"driver_timeout_ns,omitempty"`

	// reached, if set, is called when every node has begun or failed.
	reached func()
}

// User is whose jobs the request is about.
func (r NodeRequest) User() string {
	switch {
	case r.Cancel != nil:
		return r.Cancel.User
	case r.Sweep != nil:
		return r.Sweep.User
	case r.List != nil:
		return r.List.User
	}
	return ""
}

// ParseNodeRequest refuses what it does not know: a field that it skipped
// might have narrowed a kill.
func ParseNodeRequest(data []byte) (request NodeRequest, err error) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err = decoder.Decode(&request); err == nil && request.Version != nodeProtocol {
		err = fmt.Errorf("it has version %d", request.Version)
	}
	if err != nil {
		return request, fmt.Errorf("the quench here does not understand the request (%w); upgrade it, or set QUENCH_REMOTE_BIN", err)
	}
	return request, nil
}

// ActFor makes the engine spare the asking quench's caller, if that is on this machine.
func (e *Engine) ActFor(request NodeRequest) {
	if request.From == e.place {
		all := slices.Concat(e.ancestors(), request.Caller)
		e.ancestors = func() []job.ID { return all }
	}
}

// NodeReply is a node's answer.
type NodeReply struct {
	Place   job.Place    `json:"place"`
	Receipt *job.Receipt `json:"receipt,omitempty"`
	// Report is the JSON that a command which only looks would print.
	Report json.RawMessage `json:"report,omitempty"`
	Error  string          `json:"error,omitempty"`
	// NotFound are the names that no job of this node has.
	NotFound []string `json:"not_found,omitempty"`
}

// NodeAnswer is a reply, with whose it is.
type NodeAnswer struct {
	job.NodeResult
	NodeReply NodeReply
}

// NodeOptions say which nodes a command covers.
type NodeOptions struct {
	job.Nodes
	Hostfile string
	// Jobs, if they are a scheduler's, give their own nodes.
	Jobs []string
	// Recent adds the nodes where the schedulers may have leftovers.
	Recent bool
}

func (e *Engine) discovery() fleet.Discovery {
	return fleet.Discovery{Runner: e.runner, Host: e.place.Host, User: e.accounts.Name(e.uid), Warn: e.warn}
}

// Nodes finds the other nodes of the caller's allocation.
func (e *Engine) Nodes(o NodeOptions) (*job.Nodes, error) {
	d := e.discovery()
	o.SlurmJob = cmp.Or(os.Getenv("SLURM_JOB_ID"), os.Getenv("SLURM_JOBID"))
	hosts, final, err := e.schedulersNodes(&o)
	if err == nil && !final {
		if len(hosts) > 0 {
			d.Warn = func(error) {} // this node is not the only one after all
		}
		var more []string
		more, err = d.Nodes(o.Hostfile)
		hosts = append(hosts, more...)
	}
	if err != nil && o.Hostfile != "" && !errors.Is(err, fleet.ErrNoNodes) {
		return nil, Usage(err)
	} else if err != nil {
		return nil, err
	}
	o.Hosts = d.Remote(hosts)
	if o.Via == job.ViaSrun && o.SlurmJob == "" {
		return nil, Usage(errors.New("--via srun works only inside a Slurm allocation, and SLURM_JOB_ID is not set"))
	}
	return &o.Nodes, nil
}

// schedulersNodes returns the nodes that the schedulers know of, and whether
// those are all that is wanted.
func (e *Engine) schedulersNodes(o *NodeOptions) (hosts []string, final bool, err error) {
	for _, name := range o.Jobs {
		l, id := e.schedulerOf(name)
		if l == nil {
			continue
		}
		if l.scheduler.Kind() == slurm.Kind {
			o.SlurmJob = id
		}
		if o.Hostfile != "" {
			continue
		}
		resolution, _, err := e.resolveScheduled(l, id, false)
		if err != nil && !errors.Is(err, job.ErrNoSuchJob) {
			return nil, false, fmt.Errorf("find the nodes of %s: %w; give --hostfile", name, err)
		}
		hosts, final = append(hosts, e.otherNodes(resolution.Nodes)...), final || len(resolution.Nodes) > 0
	}
	for _, l := range e.lanes {
		if l.scheduler == nil || !o.Recent || o.Hostfile != "" {
			continue
		}
		user := ""
		if _, err := e.jobsOf(l); err == nil && !l.users.All {
			user = e.accounts.Name(l.users.UID)
		}
		ctx, cancel := context.WithTimeout(context.Background(), schedulerLimit)
		hosts = append(hosts, e.otherNodes(l.scheduler.Nodes(ctx, user))...)
		cancel()
	}
	return hosts, final, nil
}

// OnNodes asks this node, through local, and all others at the same time. It
// passes on each answer as it arrives, one at a time.
func (e *Engine) OnNodes(nodes job.Nodes, request NodeRequest, local func() NodeReply, steering job.Steering, each func(NodeAnswer)) {
	var mu sync.Mutex
	left := len(nodes.Hosts) + 1
	deliver := func(a NodeAnswer) {
		mu.Lock()
		defer mu.Unlock()
		a.Error = cmp.Or(a.Error, a.NodeReply.Error)
		each(a)
		if left--; left > 0 {
			steering.Report(job.Progress{Waiting: fmt.Sprintf("%d of %d nodes", left, len(nodes.Hosts)+1)})
		}
	}
	var both sync.WaitGroup
	both.Go(func() {
		deliver(NodeAnswer{job.NodeResult{Host: e.place.Host, Local: true}, local()})
	})
	request.Version, request.Authorities = nodeProtocol, e.authorities
	if request.Cancel != nil || request.Sweep != nil {
		request.From, request.Caller = e.place, slices.Concat([]job.ID{e.self}, e.ancestors(), e.pipeline())
	}
	line, _ := json.Marshal(request) // it holds only plain values
	call := fleet.Call{Nodes: nodes, Runner: e.runner, Request: line, Limit: e.nodeLimit(request), Reached: request.reached, Answer: func(a fleet.Answer) {
		answer := NodeAnswer{NodeResult: job.NodeResult{Host: a.Host, Code: a.Code}}
		if a.Err == nil {
			a.Err = json.Unmarshal(a.Data, &answer.NodeReply)
		}
		if a.Err != nil {
			answer.Error = a.Err.Error()
		}
		deliver(answer)
	}}
	call.Do()
	both.Wait()
}

// nodeLimit allows for a run on the node that has a long grace of its own. A
// node that hangs is noticed much sooner, by its silence.
func (e *Engine) nodeLimit(request NodeRequest) time.Duration {
	const unknownPlans = time.Hour
	if request.Cancel == nil {
		return unknownPlans
	}
	plan := e.Policy.With(request.Cancel.Override)
	return plan.Grace + plan.Timeout + unknownPlans
}

// Reply makes a node's reply from what a stop returned.
func (e *Engine) Reply(receipt job.Receipt, err error) NodeReply {
	reply := NodeReply{Place: e.place, Receipt: &receipt}
	all := []error{err}
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		all = joined.Unwrap()
	}
	for _, err := range all {
		if notFound, ok := errors.AsType[NotFoundError](err); ok {
			reply.NotFound = append(reply.NotFound, notFound.Name)
		} else if err != nil {
			reply.Error = err.Error()
		}
	}
	return reply
}

// Place is where this engine's PIDs are valid.
func (e *Engine) Place() job.Place { return e.place }

// stopOnNodes merges the receipts of all nodes into one. arrived, if set,
// gets each node's own first.
func (e *Engine) stopOnNodes(nodes job.Nodes, request NodeRequest, dryRun bool, local func() (job.Receipt, error), steering job.Steering, arrived func(job.NodeResult, job.Receipt)) (all job.Receipt, notFound map[string]int) {
	all, notFound = merged(nil, dryRun), map[string]int{}
	var hosts []string
	e.OnNodes(nodes, request, func() NodeReply { return e.Reply(local()) }, steering, func(a NodeAnswer) {
		r := merged(nil, dryRun)
		if a.NodeReply.Receipt != nil {
			r.Merge(*a.NodeReply.Receipt)
		}
		if r.Notes = withoutSSHNote(r.Notes); !a.Local {
			r.AdviseOn(a.Host)
		}
		if a.Error != "" || a.NodeReply.Receipt == nil {
			r.Outcome, r.GPUFreed = r.Outcome.Worse(job.Unverified), nil
		}
		for _, name := range a.NodeReply.NotFound {
			notFound[name]++
		}
		hosts = append(hosts, a.NodeReply.Place.Host)
		if a.Outcome = r.Outcome; arrived != nil {
			arrived(a.NodeResult, r)
		}
		if a.Error != "" {
			r.Errors = append(r.Errors, a.Error)
		}
		r.On(a.NodeResult)
		all.Merge(r)
	})
	for _, j := range all.Jobs {
		if j.BeganOn != "" && !slices.Contains(hosts, j.BeganOn) {
			all.Outcome = all.Outcome.Worse(job.Unverified)
			all.Fail(runsOn(job.RunID(j.ID), j.BeganOn))
		}
	}
	return all, notFound
}

// CancelOnNodes is Cancel on this node and on others.
func (e *Engine) CancelOnNodes(nodes job.Nodes, request Request, steering job.Steering, arrived func(job.NodeResult, job.Receipt)) (job.Receipt, error) {
	if err := request.Check(); err != nil {
		return job.Receipt{}, err
	}
	if len(request.PIDs) > 0 || slices.ContainsFunc(request.Jobs, func(id string) bool { _, isPID := parsePIDJob(id); return isPID }) {
		return job.Receipt{}, Usage(errors.New("a PID means something else on every node, so --pid cannot go with --all-nodes or --hostfile"))
	}
	barrier := make(chan struct{})
	request.InFleet, request.barrier = true, barrier
	remote, here := e.pinned(request), request
	here.Jobs = slices.Clone(here.Jobs)
	remote.Follower = true
	for _, name := range remote.Jobs[len(request.Jobs):] { // an array's other tasks
		if strings.HasPrefix(name, string(slurm.Kind)+":") {
			here.Jobs = append(here.Jobs, name)
		}
	}
	local := func() (job.Receipt, error) { return e.Cancel(here, steering) }
	receipt, notFound := e.stopOnNodes(nodes, NodeRequest{Cancel: &remote, reached: func() { close(barrier) }}, request.DryRun, local, steering, arrived)
	var errs []error
	for _, name := range request.Jobs {
		if l, id := e.schedulerOf(name); l != nil && l.scheduler.Kind() == slurm.Kind && !request.Rows {
			_, _, err := e.resolveScheduled(l, id, false)
			if known := !errors.Is(err, job.ErrNoSuchJob); known {
				if !request.DryRun {
					e.finishSlurm(l, id, e.Policy.With(request.Override), steering, &receipt)
				}
				continue
			}
		}
		if notFound[name] >= len(receipt.Nodes) {
			errs = append(errs, NotFoundError{name, "no node has it; " + e.suggest(name)})
		}
	}
	return receipt, errors.Join(errs...)
}

// SweepOnNodes is Sweep on this node and on others.
func (e *Engine) SweepOnNodes(nodes job.Nodes, request SweepRequest, steering job.Steering, arrived func(job.NodeResult, job.Receipt)) (job.Receipt, error) {
	if _, err := e.CheckTables(!request.DryRun); err != nil {
		return job.Receipt{}, err
	}
	local := func() (job.Receipt, error) { return e.Sweep(request, steering) }
	receipt, _ := e.stopOnNodes(nodes, NodeRequest{Sweep: &request}, request.DryRun, local, steering, arrived)
	return receipt, nil
}

// pinned replaces the names of runs that are live here by their ids, so that a
// namesake on another node is not hit, and gives the nodes the runs' own plan.
func (e *Engine) pinned(request Request) Request {
	request.Jobs = slices.Clone(request.Jobs)
	for i, name := range request.Jobs {
		if l, id := e.schedulerOf(name); l != nil {
			resolution, _, _ := e.resolveScheduled(l, id, false) // this node's own cancel reports a failure
			for _, id := range resolution.IDs[1:] {
				request.Jobs = append(request.Jobs, l.label+":"+id)
			}
		}
		runs := slices.DeleteFunc(e.loadRuns(records.Query{Name: name}), func(run job.Run) bool { return run.Place != e.place })
		if len(runs) != 1 || request.User != "" || request.Rows {
			continue
		}
		if request.Jobs[i] = string(runs[0].ID); len(request.Jobs) == 1 {
			request.Override = runs[0].Policy.With(request.Override).Override()
		}
	}
	return request
}

// stopRun stops a run here, through local, and on the nodes that it was given.
func (e *Engine) stopRun(run job.Run, plan job.Policy, steering job.Steering, local func() job.Receipt) job.Receipt {
	if run.Nodes == nil || len(run.Nodes.Hosts) == 0 {
		return local()
	}
	var own job.Receipt
	override := plan.Override()
	if plan.Signal == 0 { // another quench signals only this node's processes
		override.Signal = &run.Policy.Signal
	}
	request := Request{Selection: Selection{Jobs: []string{string(run.ID)}}, Override: override, InFleet: true, RanksOnly: true}
	rest, _ := e.stopOnNodes(*run.Nodes, NodeRequest{Cancel: &request}, false, func() (job.Receipt, error) {
		own = local()
		return merged(nil, false), nil
	}, steering, nil)
	rest.Jobs = nil
	for i := range rest.Nodes {
		if rest.Nodes[i].Local {
			rest.Nodes[i].Outcome = own.Outcome
		}
	}
	own.Notes = withoutSSHNote(own.Notes)
	own.Merge(rest)
	own.Jobs[0].Outcome = own.Outcome
	return own
}
