package report

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Kill writes a receipt in the lines of `ezpz kill`, which scripts parse.
// none is the line for a node where nothing matched.
func Kill(w Page, r job.Receipt, none string) {
	for _, p := range r.Stopped {
		if r.DryRun {
			fmt.Fprintf(w, "  would kill %d: %s\n", p.PID, Cut(p.Command, commandWidth))
		} else {
			fmt.Fprintf(w, "  killed %d (%s): %s\n", p.PID, ended(p.Signal), Cut(p.Command, commandWidth))
		}
	}
	for _, p := range r.Survivors {
		fmt.Fprintf(w, "  failed to kill %d: %s\n", p.PID, Cut(p.Command, commandWidth))
		survivor(w, p)
	}
	idle := runsWithoutProcesses(r)
	for _, id := range idle {
		verb := "cancelled"
		if r.DryRun {
			verb = "would cancel"
		}
		fmt.Fprintf(w, "  %s the run %s, which was waiting\n", verb, w.jobName(id))
	}
	if len(r.Stopped)+len(r.Survivors)+len(idle) == 0 && r.OK() {
		fmt.Fprintf(w, "  %s\n", Escape(none))
	}
	if r.GPUFreed != nil && *r.GPUFreed > 0 {
		fmt.Fprintf(w, "  %s of GPU memory freed\n", Bytes(r.GPUFreed))
	}
	remarks(w, r)
}

// runsWithoutProcesses returns the runs that were taken while they waited, for GPUs or for a restart.
func runsWithoutProcesses(r job.Receipt) (ids []string) {
	for _, j := range r.Jobs {
		stopped := slices.ContainsFunc(r.Stopped, func(p job.Stopped) bool { return p.Job == j.ID })
		survived := slices.ContainsFunc(r.Survivors, func(p job.Survivor) bool { return p.Job == j.ID })
		if job.RunID(j.ID).Valid() && !stopped && !survived {
			ids = append(ids, j.ID)
		}
	}
	return ids
}

// NothingToKill is the line for a single node where nothing matched.
func NothingToKill(text *string, host string) string {
	if text == nil {
		return "no processes with EZPZ_RUN_COMMAND env var found on " + host
	}
	// Quoted as Python would.
	if strings.Contains(*text, "'") && !strings.Contains(*text, `"`) {
		return `no processes matching "` + strings.ReplaceAll(*text, `\`, `\\`) + `"`
	}
	return "no processes matching '" + strings.NewReplacer(`\`, `\\`, "'", `\'`).Replace(*text) + "'"
}

// Node writes the heading of one node's result, and reports whether a result
// follows it. A node that could not be asked gets one line instead.
func Node(w Page, node job.NodeResult) bool {
	switch {
	case node.Error != "":
		fmt.Fprintf(w, "  [%s] FAILED (exit %d): %s\n", Escape(node.Host), max(node.Code, 1), Escape(node.Error))
		return false
	case node.Local:
		fmt.Fprintf(w, "[%s (local)]\n", Escape(node.Host))
	default:
		fmt.Fprintf(w, "[%s]\n", Escape(node.Host))
	}
	return true
}

// FailedNodes writes how many nodes failed, if any did.
func FailedNodes(w Page, nodes []job.NodeResult) {
	failed := 0
	for _, node := range nodes {
		if node.Error != "" || node.Outcome != job.Gone && node.Outcome != job.Planned {
			failed++
		}
	}
	if failed > 0 {
		fmt.Fprintf(w, "  %d/%d node(s) failed\n", failed, len(nodes))
	}
}
