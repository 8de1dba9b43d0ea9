package judge

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// NoLongerMatches is a part of what a watch says of a process that has lost its id and its parent.
// Boards keep this text, so it never changes.
const NoLongerMatches = "which no longer matches, so no cancel of its row finds it"

// RowCancel is what is known here of the cancel of a row whose job may be on any node.
type RowCancel struct {
	// Name is the job's, and Was how its row stood before.
	Name string
	Was  job.Standing
	// At is when the row had been changed, by the board's clock.
	At time.Time
	// SeenHere means that this machine, which is Place, has had the job, and has a receipt of its own.
	SeenHere bool
	Place    string
	// Doubted means that its own receipt is not gone, so that it needs no doubt from this machine's watch.
	Doubted bool
	// Waited means that the user has asked to wait for other nodes.
	Waited bool
}

// Proof is what other nodes have shown of a cancel.
type Proof struct {
	Parts []job.Receipt
	Gaps  []job.Gap
	// Notes are remarks that cast no doubt.
	Notes []job.Gap
	// Final means that waiting would not change it.
	Final bool
}

// Prove says what a board's notice proves. A job is gone if some node has held it, and each that has says so.
func Prove(c RowCancel, n job.Notice) Proof {
	p := Proof{Final: true}
	for _, h := range n.Holdings {
		node := job.NodeResult{Host: h.By.Host}
		// What a live row's last attempt came to says nothing of this one.
		earlier := c.Was != job.RowEnded && h.Updated.Before(c.At)
		// But its failure stands if there has been no other since. So do its strays, until the watch sees them end.
		if h.Receipt != nil && h.Receipt.Outcome != job.Gone && (c.Was != job.RowLive || len(strayGaps(h.Receipt)) > 0) {
			earlier = false
		}
		// A rank that an ssh has started may lack the id, and then no node has held it.
		if h.Receipt != nil && !earlier && slices.Contains(h.Receipt.Notes, OverSSH) {
			p.Notes = job.Union(p.Notes, []job.Gap{job.OverSSH.Gap(OverSSH)})
		}
		switch {
		// This machine's watch has mostly had the very processes that this cancel has.
		case c.SeenHere && h.By.Place == c.Place && (!c.Waited || !h.Holds()):
			if !earlier && !c.Doubted {
				p.Gaps = append(p.Gaps, strayGaps(h.Receipt)...)
			}
		case takenOver(h, n):
		case earlier && !h.Holds() && h.Receipt != nil && h.Receipt.Outcome != job.Gone:
			const text = "%s: a stop of %s there, before this cancel, ended as %s; to check the GPUs: %s"
			check := job.CommandOn(node.Host, "quench gpu")
			p.Notes = append(p.Notes, job.Remark.Gap(fmt.Sprintf(text, node.Host, c.Name, h.Receipt.Outcome, check)))
		case earlier && !h.Holds() && (h.Receipt != nil || c.Was != job.RowLive):
		case h.Receipt != nil && !earlier:
			p.Parts = append(p.Parts, OnNode(node, Answered(node, h.Receipt, false)))
		case h.Holds():
			p.Final = false
			node.Error = pending(c, h, n.Now)
			p.Parts = append(p.Parts, OnNode(node, Answered(node, nil, false)))
		// Another node may have taken the row up a moment before the cancel, and be about to say so.
		case earlier && n.Now.Sub(c.At) < 2*h.By.Beat:
			p.Final = false
		case earlier && !c.SeenHere && len(n.Posts) > 0:
			p.Final = false
			silent := job.NodeResult{
				Host:  n.Posts[0].Host,
				Error: "its watch is silent, and it may have taken up " + c.Name,
			}
			p.Parts = append(p.Parts, OnNode(silent, Answered(silent, nil, false)))
		default:
			left := OfParts(false, nil, job.Remark.Gap("the processes of "+c.Name+" have ended by themselves"))
			p.Parts = append(p.Parts, OnNode(node, Receipt(c.Name, left)))
		}
	}
	if len(p.Parts) == 0 && !c.SeenHere && c.Was != job.RowWaiting && c.Was != job.RowFinished {
		p.Final = false
		p.Gaps = []job.Gap{job.NotAsked.Gap(unproven(c))}
	}
	return p
}

// strayGaps returns what only the watch that has written a receipt could know.
func strayGaps(r *job.Receipt) (gaps []job.Gap) {
	if r == nil {
		return nil
	}
	for _, note := range r.Notes {
		if strings.Contains(note, NoLongerMatches) {
			gaps = append(gaps, job.NotAsked.Gap(note))
		}
	}
	return gaps
}

// takenOver reports whether a watch has fallen silent, and one that covers more has spoken of its job since.
func takenOver(h job.Holding, n job.Notice) bool {
	return h.By.Silent(n.Now) && slices.ContainsFunc(n.Holdings, func(other job.Holding) bool {
		return other.By.Includes(h.By) && other.Updated.After(h.By.LastSeen)
	})
}

func pending(c RowCancel, h job.Holding, now time.Time) string {
	switch {
	case h.By.Silent(now):
		const text = "it held %s, and its watch has been silent for %v"
		return fmt.Sprintf(text, c.Name, now.Sub(h.By.LastSeen).Round(time.Second))
	case c.Was == job.RowFinished:
		return "it holds " + c.Name + ", whose row has finished; cancel it there, or give its watch --reap-finished"
	case !c.Waited:
		return "it holds " + c.Name + "; to wait for its receipt, cancel again with --wait 1m"
	case h.Stage == job.StopBegun:
		return "it is still stopping " + c.Name + "; cancel again with a longer --wait"
	}
	return "it holds " + c.Name + ", and is not stopping it; the log of its watch says why"
}

func unproven(c RowCancel) string {
	if c.Waited {
		return "no node has announced " + c.Name + ", so it may still run; `quench fleet` lists the watches"
	}
	return "no process of " + c.Name + " was ever seen here, so it may still run. Run `quench watch --announce` " +
		"on each node and cancel with --wait 1m, or add --hostfile. If its id exists only inside the process, " +
		"see: quench claim --help"
}

// ReportsLoss says whether the watch with this key is the one to report a lost job: no node holds
// it, none has reported this loss, and none has seen it end later.
func ReportsLoss(key string, n job.Notice) bool {
	var last *job.Holding
	own := false
	for i, h := range n.Holdings {
		own = own || h.By.Key == key
		if h.Holds() && h.By.Key != key {
			return false
		}
		if last == nil || h.Updated.After(last.Updated) || h.Updated.Equal(last.Updated) && h.By.Key > last.By.Key {
			last = &n.Holdings[i]
		}
	}
	return !own || last.By.Key == key
}
