package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// shortList is how many stopped processes a receipt lists before it counts.
const shortList = 10

// RunReceipt is what `run --receipt` writes: the receipt, and how the run ended.
type RunReceipt struct {
	job.Receipt
	Reason   job.Reason `json:"reason"`
	ExitCode int        `json:"exit_code"`
}

// Receipt writes a receipt. A plan lists every process, since the user is
// about to agree to it.
func Receipt(w Page, r job.Receipt) {
	Lines(w, r)
	fmt.Fprintln(w, Summary(w.Style, r))
}

// Swept is Receipt for a sweep, which may well have found nothing.
func Swept(w Page, r job.Receipt) {
	if len(r.Jobs)+len(r.Stopped)+len(r.Settling) > 0 || !r.OK() {
		Receipt(w, r)
		return
	}
	Lines(w, r)
	fmt.Fprintf(w, "%s: no leftovers found, so there is no process to stop\n", w.outcome(r.Outcome))
}

// Overall ends a receipt whose nodes have been written one by one.
func Overall(w Page, r job.Receipt) {
	written := func(text string) bool {
		isFrom := func(node job.NodeResult) bool { return strings.HasPrefix(text, node.Host+": ") }
		return slices.ContainsFunc(r.Nodes, isFrom)
	}
	remarks(w, job.Receipt{
		Notes:  slices.DeleteFunc(slices.Clone(r.Notes), written),
		Errors: slices.DeleteFunc(slices.Clone(r.Errors), written),
	})
	FailedNodes(w, r.Nodes)
	fmt.Fprintln(w, Summary(w.Style, r))
}

// Lines writes a receipt without its summary.
func Lines(w Page, r job.Receipt) {
	r.Stopped = job.EachOnce(r.Stopped, withoutJob)
	verb, shown := "stopped", r.Stopped[:min(len(r.Stopped), shortList)]
	if r.DryRun {
		verb = "would stop"
		shown = r.Stopped
	}
	for _, p := range shown {
		signal := ""
		if !r.DryRun {
			signal = " (" + ended(p.Signal) + ")"
		}
		command := Cut(p.Command, commandWidth)
		evidence := ""
		if w.Verbose {
			evidence = " [" + join(p.Evidence) + "]"
		}
		fmt.Fprintf(w, "  %s %s%s%s: %s\n", verb, pid(p.Entry), signal, evidence, command)
	}
	if r.DryRun && len(r.Jobs) > 1 { // A run that waits has no process to show for it.
		names := make([]string, len(r.Jobs))
		for i, j := range r.Jobs {
			names[i] = w.jobName(j.ID)
		}
		fmt.Fprintf(w, "  of these jobs: %s\n", strings.Join(job.Union(nil, names), ", "))
	}
	if more := len(r.Stopped) - len(shown); more > 0 {
		fmt.Fprintf(w, "  ... and %d more; --json lists them all\n", more)
	}
	Remarks(w, r)
}

func ended(by job.Signal) string {
	if by == 0 {
		return "exited"
	}
	return by.String()
}

func pid(e job.Entry) string {
	if e.Host != "" {
		return fmt.Sprintf("%s:%d", Escape(e.Host), e.PID)
	}
	return fmt.Sprint(e.PID)
}

// Remarks writes all of a receipt that is not a stopped process.
func Remarks(w Page, r job.Receipt) {
	if r.Alarm != nil {
		alarm(w, *r.Alarm)
	}
	for _, p := range r.Survivors {
		fmt.Fprintf(w, "  SURVIVED %s: %s\n", pid(p.Entry), Cut(p.Command, commandWidth))
		survivor(w, p)
	}
	remarks(w, r)
}

func alarm(w Page, a job.Alarm) {
	if a.Source != "" {
		fmt.Fprintf(w, "  matched in %s: %s\n", Escape(a.Source), Cut(a.Line, 2*commandWidth))
		return
	}
	fmt.Fprintf(w, "  no progress for %s\n", a.Quiet.Round(100*time.Millisecond))
	for _, p := range a.Processes[:min(len(a.Processes), shortList)] {
		wait := Escape(cmp.Or(p.Wait, "-"))
		command := Cut(p.Command, commandWidth)
		fmt.Fprintf(w, "  %d was in state %s, waiting in %s: %s\n", p.PID, Escape(p.State), wait, command)
	}
	for _, line := range a.LastLines[max(len(a.LastLines)-shortList/2, 0):] {
		fmt.Fprintf(w, "  | %s\n", Cut(line, commandWidth))
	}
}

func survivor(w Page, p job.Survivor) {
	fmt.Fprintf(w, "    %s\n", Escape(p.Reason))
	if p.Diagnosis != nil {
		d := *p.Diagnosis
		if !w.Verbose {
			d.Evidence = nil
		}
		diagnosis(w, "    ", d)
	}
}

func remarks(w Page, r job.Receipt) {
	listed := map[string]bool{} // Several jobs may each have spared a process.
	for _, p := range r.Spared {
		if !listed[pid(p.Entry)] {
			fmt.Fprintf(w, "  spared %s (%s): %s\n", pid(p.Entry), Escape(p.Reason), Cut(p.Command, commandWidth))
		}
		listed[pid(p.Entry)] = true
	}
	for _, note := range r.Notes {
		fmt.Fprintf(w, "  note: %s\n", Escape(note))
	}
	for _, failure := range r.Errors {
		fmt.Fprintf(w, "  error: %s\n", Escape(failure))
	}
}

// withoutJob makes one entry of a process that two of the selected jobs have had.
func withoutJob(entry job.Entry) job.Entry {
	entry.Job = ""
	return entry
}

// Summary is a receipt in one line.
func Summary(style Style, r job.Receipt) string {
	r.Stopped = job.EachOnce(r.Stopped, withoutJob)
	parts := []string{processes(len(r.Stopped)) + " stopped"}
	if r.DryRun {
		parts[0] = processes(len(r.Stopped)) + " would be stopped"
	} else if len(r.Stopped) == 0 {
		parts[0] = "no process to stop"
	}
	if len(r.Settling) > 0 {
		parts = append(parts, fmt.Sprintf("%d leftover job(s) still running in the time that they get to shut down "+
			"(to end one now: quench cancel --now JOB)", len(r.Settling)))
	}
	if len(r.Nodes) > 1 {
		parts[0] += fmt.Sprintf(" on %d nodes", len(r.Nodes))
	}
	if len(r.Survivors) > 0 {
		parts = append(parts, fmt.Sprintf("%d still alive", len(r.Survivors)))
	}
	if r.GPUFreed != nil && *r.GPUFreed > 0 {
		parts = append(parts, Bytes(r.GPUFreed)+" of GPU memory freed")
	}
	teardowns, ids := map[job.TeardownState]bool{}, map[string]bool{}
	for _, j := range r.Jobs {
		ids[j.ID] = true
		if j.Teardown != nil {
			teardowns[j.Teardown.State] = true
		}
	}
	if len(teardowns) > 0 {
		parts = append(parts, "teardown "+join(slices.Sorted(maps.Keys(teardowns))))
	}
	subject := ""
	if len(ids) == 1 {
		subject = style.jobName(r.Jobs[0].ID) + ": "
		if user := r.Jobs[0].User; user != "" {
			parts = append(parts, "user "+user)
		}
	} else if len(ids) > 1 {
		subject = fmt.Sprintf("%d jobs: ", len(ids))
	}
	return fmt.Sprintf("%s: %s%s", style.outcome(r.Outcome), subject, Escape(strings.Join(parts, ", ")))
}
