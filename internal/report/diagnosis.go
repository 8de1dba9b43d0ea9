package report

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Diagnoses is what `why --json` prints.
type Diagnoses struct {
	Processes []job.Diagnosis `json:"processes"`
}

// Text writes each process's cause, evidence and next steps.
func (all Diagnoses) Text(w Page) {
	if len(all.Processes) == 0 {
		fmt.Fprintln(w, "it has no process left")
	}
	for _, d := range all.Processes {
		fmt.Fprintf(w, "%d: %s\n", d.PID, Cut(d.Command, commandWidth))
		diagnosis(w, "  ", d)
	}
}

func diagnosis(w Page, indent string, d job.Diagnosis) {
	fmt.Fprintf(w, "%s%s: %s\n", indent, d.Cause, Escape(d.Summary))
	for _, evidence := range d.Evidence {
		fmt.Fprintf(w, "%s- %s\n", indent, Escape(evidence))
	}
	for _, step := range d.NextSteps {
		fmt.Fprintf(w, "%snext: %s\n", indent, Escape(step))
	}
}

// Health is what `doctor --json` prints.
type Health struct {
	Healthy bool        `json:"healthy"`
	Version string      `json:"quench_version"`
	Checks  []job.Check `json:"checks"`
}

// NewHealth sums checks up.
func NewHealth(version string, checks []job.Check) Health {
	unhealthy := slices.ContainsFunc(checks, func(c job.Check) bool { return c.Status == job.StatusAttention })
	return Health{Healthy: !unhealthy, Version: version, Checks: checks}
}

// AdviseOn makes the advice run on host.
func (h Health) AdviseOn(host string) {
	for i, c := range h.Checks {
		h.Checks[i].Advice = job.AdviceOn(host, c.Advice)
	}
}

// With adds one node's checks.
func (h Health) With(other Health, node job.NodeResult) Health {
	if node.Error != "" {
		other.Checks = []job.Check{{Host: node.Host, Name: "node", Status: job.StatusAttention, Detail: node.Error}}
	}
	if node.Local {
		h.Version = other.Version
	}
	return NewHealth(h.Version, append(h.Checks, other.Checks...))
}

// Failed reports whether anything needs attention.
func (h Health) Failed() bool { return !h.Healthy }

// Text writes each check, with its advice.
func (h Health) Text(w Page) {
	for _, c := range h.Checks {
		if isRare(c) && !w.Verbose {
			continue
		}
		status := fmt.Sprintf("%-9s", Escape(string(c.Status)))
		if c.Status == job.StatusAttention {
			status = w.paint(red, strings.ToUpper(status))
		}
		fmt.Fprintf(w, "%s  %s: %s\n", status, Escape(c.Name), Escape(c.Detail))
		if c.Advice != "" {
			fmt.Fprintf(w, "%9s  -> %s\n", "", Escape(c.Advice))
		}
	}
	if h.Healthy {
		fmt.Fprintln(w, w.paint(green, "healthy"))
	} else {
		fmt.Fprintln(w, w.paint(red, "needs attention"))
	}
}

// isRare reports whether a check is about a way of tracking that works, or that few users have a use for.
func isRare(c job.Check) bool {
	layer, isLayer := strings.CutPrefix(c.Name, "layer ")
	forRoot := job.Layer(layer) == job.LayerGID || job.Layer(layer) == job.LayerAccount
	return isLayer && (c.Status == job.StatusOK || forRoot)
}

// Recovery is what `recover --json` prints.
type Recovery job.Recovery

// Text writes each rung, and how it all ended.
func (r Recovery) Text(w Page) {
	for i, step := range r.Steps {
		fmt.Fprintf(w, "%d. %s\n", i+1, step.Rung)
		if len(step.Stops) > 0 {
			fmt.Fprintf(w, "   stop %s\n", join(step.Stops))
		}
		for _, command := range step.Commands {
			fmt.Fprintf(w, "   %s\n", Escape(command))
		}
		switch {
		case step.Result != "":
			fmt.Fprintf(w, "   => %s\n", Escape(step.Result))
		case len(step.BlockedBy) > 0:
			fmt.Fprintf(w, "   would be refused: it would hit %s\n", join(step.BlockedBy))
		case len(step.Stops)+len(step.Commands) == 0:
			fmt.Fprintln(w, "   nothing to do")
		}
	}
	for _, advice := range r.Advice {
		if w.Verbose || !strings.HasPrefix(advice, job.LastResort) {
			fmt.Fprintf(w, "note: %s\n", Escape(advice))
		}
	}
	colours := map[job.RecoveryOutcome]string{
		job.RecoveryBack: green, job.RecoveryFailed: red, job.RecoveryRefused: red,
	}
	outcome := w.paint(colours[r.Outcome], string(r.Outcome))
	if r.Problem == "" {
		fmt.Fprintf(w, "%s: GPU %d is free, and its driver answers\n", outcome, r.GPU)
	} else {
		fmt.Fprintf(w, "%s: GPU %d: %s\n", outcome, r.GPU, Escape(r.Problem))
	}
}
