package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// Fleet is what `fleet --json` prints.
type Fleet struct {
	Nodes []FleetRow `json:"nodes"`
	now   time.Time
}

// FleetRow is one watch.
type FleetRow struct {
	Host     string       `json:"host"`
	LastSeen time.Time    `json:"last_seen"`
	Stale    bool         `json:"stale"`
	Table    string       `json:"table"`
	User     string       `json:"user"`
	Jobs     []string     `json:"jobs"`
	Failed   []FailedStop `json:"failed_stops"`
}

// FailedStop is a job that a watch could not verify as gone.
type FailedStop struct {
	ID      string      `json:"id"`
	Outcome job.Outcome `json:"outcome"`
	At      time.Time   `json:"at"`
}

// NewFleet lists the silent watches first.
func NewFleet(n job.Notice) Fleet {
	f := Fleet{Nodes: []FleetRow{}, now: n.Now}
	holdings := map[string][]job.Holding{}
	for _, h := range n.Holdings {
		holdings[h.By.Key] = append(holdings[h.By.Key], h)
	}
	for _, post := range n.Posts {
		// A watch has a new key after a reboot, so its old self is of interest only for what that held.
		succeeded := func(other job.Post) bool {
			return other.Host == post.Host && other.Table == post.Table && other.User == post.User &&
				!other.Silent(n.Now)
		}
		if post.Silent(n.Now) && len(holdings[post.Key]) == 0 && slices.ContainsFunc(n.Posts, succeeded) {
			continue
		}
		row := FleetRow{
			Host: post.Host, LastSeen: post.LastSeen, Stale: post.Silent(n.Now), Table: post.Table, User: post.User,
			Jobs: []string{}, Failed: []FailedStop{},
		}
		for _, h := range holdings[post.Key] {
			if h.Holds() {
				row.Jobs = append(row.Jobs, h.ID)
			}
			if h.Receipt != nil {
				row.Failed = append(row.Failed, FailedStop{h.ID, h.Receipt.Outcome, h.Updated})
			}
		}
		f.Nodes = append(f.Nodes, row)
	}
	rank := map[bool]int{false: 1}
	slices.SortFunc(f.Nodes, func(a, b FleetRow) int {
		return cmp.Or(rank[a.Stale]-rank[b.Stale], cmp.Compare(a.Host, b.Host), cmp.Compare(a.Table, b.Table))
	})
	return f
}

// Text writes a line for each watch.
func (f Fleet) Text(w Page) {
	if len(f.Nodes) == 0 {
		fmt.Fprintln(w, "no watch has announced itself, or this role may not read the quench_ tables; "+
			"run `quench watch --announce` on each node")
		return
	}
	const width = 60
	rows := [][]string{{"HOST", "STATE", "SEEN", "TABLE", "JOBS", "FAILED STOPS"}}
	for _, node := range f.Nodes {
		var failed []string
		for _, stop := range node.Failed {
			failed = append(failed, fmt.Sprintf("%s (%s)", stop.ID, stop.Outcome))
		}
		rows = append(rows, []string{
			Escape(node.Host), map[bool]string{true: "SILENT", false: "ok"}[node.Stale],
			Age(max(f.now.Sub(node.LastSeen), 0)) + " ago", Escape(node.Table),
			Cut(cmp.Or(strings.Join(node.Jobs, ", "), "-"), width), Cut(cmp.Or(strings.Join(failed, ", "), "-"), width),
		})
	}
	table(w, "", rows)
}
