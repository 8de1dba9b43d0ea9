package fleet

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// unknownPolicies allows for a run on a node that has a long grace of its own.
// A node that hangs is noticed much sooner, by its silence.
const unknownPolicies = time.Hour

// Client asks the quenches on other nodes.
type Client struct {
	Host   *host.Host
	Runner *child.Runner
	// Authorities are passed on with each request.
	Authorities job.Authorities
}

// Discovery finds the nodes of the caller's allocation.
func (c *Client) Discovery() Discovery {
	h := c.Host
	return Discovery{Runner: c.Runner, Host: h.Place.Host, User: h.Accounts.Name(h.UID), Warn: h.Warn}
}

// Others expands the lists of nodes that a scheduler gave, without this node.
func (c *Client) Others(lists []string) (hosts []string) {
	for _, list := range lists {
		more, err := Expand(list)
		c.Host.Warn(err)
		hosts = append(hosts, more...)
	}
	if len(hosts) == 0 {
		return nil
	}
	return c.Discovery().Remote(hosts)
}

// Round is one request to many nodes.
type Round struct {
	Nodes   job.Nodes
	Request Request
	// Local, if set, answers for this node.
	Local    func() Reply
	Steering job.Steering
	// Reached, if set, is called when every other node has begun or failed.
	Reached func()
}

// Ask asks all nodes at the same time. It passes on each reply as it arrives, one at a time.
func (c *Client) Ask(round Round, each func(job.NodeResult, Reply)) {
	var mu sync.Mutex
	total := len(round.Nodes.Hosts) + 1
	left := total
	deliver := func(node job.NodeResult, reply Reply) {
		mu.Lock()
		defer mu.Unlock()
		node.Error = cmp.Or(node.Error, reply.Error)
		each(node, reply)
		left--
		if left > 0 {
			round.Steering.Report(job.Progress{Waiting: fmt.Sprintf("%d of %d nodes", left, total)})
		}
	}
	var local sync.WaitGroup
	defer local.Wait()
	if round.Local == nil {
		left--
	} else {
		local.Go(func() { deliver(job.NodeResult{Host: c.Host.Place.Host, Local: true}, round.Local()) })
	}
	line, _ := json.Marshal(c.complete(round.Request)) // It holds only plain values.
	limit := c.limit(round.Request)
	call := Call{Nodes: round.Nodes, Runner: c.Runner, Request: line, Limit: limit, Reached: round.Reached}
	call.Repeatable = round.Request.Cancel != nil && round.Request.Cancel.Repeatable()
	call.Answer = func(a Answer) {
		node := job.NodeResult{Host: a.Host, Code: a.Code}
		var reply Reply
		if a.Err == nil {
			a.Err = json.Unmarshal(a.Data, &reply)
		}
		if a.Err != nil {
			node.Error = a.Err.Error()
		}
		deliver(node, reply)
	}
	call.Do()
}

func (c *Client) complete(request Request) Request {
	request.Version = protocol
	request.Authorities = c.Authorities
	if request.Cancel != nil || request.Sweep != nil {
		caller, err := c.Host.WholeCaller()
		c.Host.Warn(err)
		request.From = c.Host.Place
		request.Caller = caller.All()
	}
	return request
}

func (c *Client) limit(request Request) time.Duration {
	if request.Cancel == nil {
		return unknownPolicies
	}
	policy := c.Host.Policy.With(request.Cancel.Override)
	return policy.Grace + policy.Timeout + unknownPolicies
}

// Stopped is what all nodes have answered to a cancel or a sweep.
type Stopped struct {
	// Receipts has one for each answer, in which everything says where it is.
	Receipts []job.Receipt
	// Hosts are the host names that the nodes gave themselves.
	Hosts []string
	// Consent covers what a plan has shown.
	Consent job.Consent
	// NotFound counts, for each name, the nodes that have no such job.
	NotFound map[string]int
	// Unmarked are as in Reply, by node.
	Unmarked map[string][]job.Unmarked
	// OverSSH means that some node has seen the job run ssh.
	OverSSH bool
	// cleared are the other nodes that have answered gone, each by one of its names.
	cleared []string
}

// Facts are those of the whole command.
func (s Stopped) Facts(preview bool) judge.Facts {
	f := judge.OfParts(preview, s.Receipts)
	for _, receipt := range s.Receipts {
		for _, result := range receipt.Jobs {
			if result.BeganOn != "" && !slices.Contains(s.Hosts, result.BeganOn) {
				f = f.With(judge.RunsOn(job.RunID(result.ID), result.BeganOn))
			}
		}
	}
	return f
}

// Stop is Ask for a cancel or a sweep. arrived, if set, gets each node's own receipt.
func (c *Client) Stop(round Round, preview bool, arrived func(job.NodeResult, job.Receipt)) Stopped {
	all := Stopped{Consent: job.Consent{}, NotFound: map[string]int{}, Unmarked: map[string][]job.Unmarked{}}
	// names holds the name by which each machine is listed, since it may answer to several.
	names := map[job.Place]string{c.Host.Place: c.Host.Place.Host}
	c.Ask(round, func(node job.NodeResult, reply Reply) {
		receipt := judge.Answered(node, reply.Receipt, preview)
		node.Outcome = receipt.Outcome
		if arrived != nil {
			arrived(node, receipt)
		}
		asked := node.Host
		if reply.Place != (job.Place{}) && reply.Node == "" {
			names[reply.Place] = cmp.Or(names[reply.Place], node.Host)
			node.Host = names[reply.Place]
		}
		all.Receipts = append(all.Receipts, judge.OnNode(node, receipt))
		if receipt.Outcome == job.Gone && !node.Local && node.Host == asked {
			all.cleared = append(all.cleared, asked)
		}
		for i, holder := range reply.Unmarked {
			reply.Unmarked[i].Started = time.Now().Add(-holder.Age)
		}
		all.Unmarked[node.Host] = reply.Unmarked
		all.OverSSH = all.OverSSH || reply.Receipt != nil && slices.Contains(reply.Receipt.Notes, judge.OverSSH)
		all.Hosts = append(all.Hosts, reply.Place.Host)
		for _, result := range receipt.Jobs {
			all.Consent = job.Union(all.Consent, []string{result.ID})
		}
		if reply.Shown != "" {
			all.Consent = append(all.Consent, reply.Shown)
		}
		for _, name := range reply.NotFound {
			all.NotFound[name]++
		}
	})
	return all
}
