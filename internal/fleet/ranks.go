package fleet

import (
	"maps"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// exitTime is how long a shell or a launcher gets to end by itself, when its last command has been stopped.
const exitTime = 500 * time.Millisecond

// RanksRound returns the round that stops the marked processes of some runs on other nodes, and does no more.
func RanksRound(nodes job.Nodes, ids []string, override job.Override, steering job.Steering) Round {
	request := job.CancelRequest{Selection: job.Selection{Jobs: ids}, Override: override, InFleet: true, RanksOnly: true}
	return Round{Nodes: nodes, Request: Request{Cancel: &request}, Steering: steering}
}

// LookAgain repeats a RanksRound on the nodes that have answered gone, once the runs' own nodes are clear too.
// All nodes share one grace, in which a launcher may start another rank, and an unmarked one may end by itself.
// arrived, if set, gets the answers that add something.
func (c *Client) LookAgain(first Stopped, round Round, arrived func(job.NodeResult, job.Receipt)) Stopped {
	round.Nodes.Hosts = first.cleared
	if len(first.cleared) == 0 && round.Local == nil {
		return first
	}
	adds := func(r job.Receipt) bool { return r.Outcome != job.Gone || len(r.Stopped) > 0 }
	second := c.Stop(round, false, func(node job.NodeResult, r job.Receipt) {
		if arrived != nil && adds(r) {
			arrived(node, r)
		}
	})
	for _, receipt := range second.Receipts {
		if adds(receipt) {
			first.Receipts = append(first.Receipts, receipt)
		}
	}
	maps.Copy(first.Unmarked, second.Unmarked)
	first.OverSSH = first.OverSSH || second.OverSSH
	return first
}

// Remaining is LookAgain for a selection that has taken only a part of some runs. It names the rest, and stops nothing.
func (c *Client) Remaining(first Stopped, round Round) (Stopped, []job.Gap) {
	round.Nodes.Hosts = first.cleared
	round.Request.Cancel.DryRun = true
	look := func() (gaps []job.Gap) {
		second := c.Stop(round, true, nil)
		for _, plan := range second.Receipts {
			gaps = append(gaps, judge.RanksLeft(plan)...)
		}
		maps.Copy(first.Unmarked, second.Unmarked)
		return gaps
	}
	if len(look()) == 0 {
		return first, nil
	}
	time.Sleep(exitTime) // A launcher that has lost its rank is mostly on its way out.
	return first, look()
}

// Runs returns the ids of the runs of which some node has stopped a process.
func (s Stopped) Runs() (ids []string) {
	for _, receipt := range s.Receipts {
		for _, p := range receipt.Stopped {
			if !receipt.DryRun && job.RunID(p.Job).Valid() && !slices.Contains(ids, p.Job) {
				ids = append(ids, p.Job)
			}
		}
	}
	return ids
}
