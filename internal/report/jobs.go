package report

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

const unkillableAdvice = "%s is stuck in the kernel, where no signal can end it; see: quench why %s\n"

// JobList is what `ls --json` prints.
type JobList struct {
	Jobs []JobRow `json:"jobs"`
	// Errors are the nodes that could not be asked.
	Errors []string `json:"errors,omitempty"`
}

// AdviseOn does nothing: a list gives no advice.
func (JobList) AdviseOn(string) {}

// With adds one node's list.
func (l JobList) With(other JobList, node job.NodeResult) JobList {
	return JobList{Jobs: append(nonNil(l.Jobs), other.Jobs...), Errors: withNode(l.Errors, nil, node)}
}

// Failed reports whether the list may be incomplete.
func (l JobList) Failed() bool { return len(l.Errors) > 0 }

func nonNil[T any](items []T) []T {
	if items == nil {
		return []T{}
	}
	return items
}

// withNode adds a node's errors to all. If the node could not be asked, it adds the reason instead.
func withNode(all, its []string, node job.NodeResult) []string {
	if node.Error != "" {
		its = []string{node.Error}
	}
	for _, text := range its {
		all = append(all, node.Host+": "+text)
	}
	return all
}

// JobRow is one job in a list.
type JobRow struct {
	ID         string      `json:"id"`
	Name       string      `json:"name"`
	Owner      string      `json:"owner"`
	Verdict    job.Verdict `json:"verdict"`
	Why        string      `json:"why"`
	Leftover   bool        `json:"leftover"`
	Orphan     bool        `json:"orphan"`
	Suspended  bool        `json:"suspended"`
	Unkillable bool        `json:"unkillable"`
	PIDs       []int       `json:"pids"`
	User       string      `json:"user"`
	Host       string      `json:"host"`
	Started    time.Time   `json:"started"`
	Command    string      `json:"command"`
	GPUs       []job.Use   `json:"gpus"`
	GPUBytes   *int64      `json:"gpu_memory_bytes"`
	Activity
	// The rest is known only for quench's own runs.
	Layers     []job.Layer `json:"layers"`
	Supervisor *int        `json:"supervisor_pid"`
	Guard      *int        `json:"guard_pid"`
	Reason     *job.Reason `json:"reason"`
	ExitCode   *int        `json:"exit_code"`
	Attempt    int         `json:"attempt,omitempty"`
	Log        string      `json:"log,omitempty"`
	// Waiting means that it has yet to get its GPUs, and Reserved are those that it has got.
	Waiting  bool  `json:"waiting"`
	Reserved []int `json:"reserved_gpus,omitempty"`
	// Ended and Duration are nil until it is over.
	Ended    *time.Time `json:"ended"`
	Duration *float64   `json:"duration_seconds"`
}

// Activity is how busy a job has been since it was last listed. A figure is nil if it is unknown.
type Activity struct {
	CPU  *int     `json:"cpu_percent"`
	Idle *float64 `json:"idle_seconds"`
}

func activityOf(j *job.Job) Activity {
	a := Activity{CPU: j.Activity.CPU}
	if idle := j.Activity.Idle; idle != nil {
		a.Idle = new(idle.Seconds())
	}
	return a
}

// Words writes the share of a core and the idle time.
func (a Activity) Words() (cpu, idle string) {
	cpu, idle = "?", "?"
	if a.CPU != nil {
		cpu = strconv.Itoa(*a.CPU) + "%"
	}
	if a.Idle != nil && *a.Idle == 0 {
		idle = "busy"
	} else if a.Idle != nil {
		idle = Age(time.Duration(*a.Idle * float64(time.Second)))
	}
	return cpu, idle
}

// Row summarises a job.
func Row(j job.Job) JobRow {
	row := JobRow{
		ID: j.ID, Name: j.Name, Owner: j.Owner.String(), Verdict: j.Verdict, Why: j.Why, Leftover: j.Leftover(),
		PIDs: []int{}, User: j.User, Host: j.Host, Started: j.Started, Command: job.Redact(j.Command),
		Layers: []job.Layer{}, GPUs: append([]job.Use{}, j.GPUs...), GPUBytes: totalUse(j.GPUs),
		Orphan: j.Orphan, Suspended: j.Suspended(), Unkillable: len(j.Unkillable) > 0, Activity: activityOf(&j),
	}
	for _, m := range j.Members {
		row.PIDs = append(row.PIDs, m.PID)
	}
	for _, p := range j.Keepers {
		row.PIDs = append(row.PIDs, p.PID)
	}
	if run := j.Run; run != nil {
		row.Layers = append(row.Layers, run.Layers...)
		row.Log = run.Log
		row.Attempt = run.Attempt
		row.Waiting = run.Waiting != "" && j.Verdict == job.Wanted
		row.Reserved = run.Reserved
		if ended, lasted, over := run.Span(); over {
			row.Ended = &ended
			row.Duration = new(lasted.Seconds())
		}
		row.Supervisor = known(run.Supervisor.PID)
		row.Guard = known(run.Guard.PID)
		if run.Ending != nil {
			row.Reason = &run.Ending.Reason
			row.ExitCode = &run.Ending.ExitCode
		}
	}
	return row
}

func known(pid int) *int {
	if pid == 0 {
		return nil
	}
	return &pid
}

// List summarises jobs.
func List(jobs []job.Job) JobList {
	list := JobList{Jobs: make([]JobRow, len(jobs))}
	for i, j := range jobs {
		list.Jobs[i] = Row(j)
	}
	return list
}

// Handle is the shortest thing that `cancel` and `show` take for the job.
func (r JobRow) Handle() string {
	if r.Owner == (job.OwnerID{Kind: job.KindRun, ID: r.Name}).String() && r.Name != "tag" {
		return r.Name
	}
	return r.ID
}

// State returns the verdict, unless there is something more to the point to say.
func (r JobRow) State() string {
	switch {
	case r.Unkillable:
		return "UNKILLABLE"
	case r.Leftover:
		return "LEFTOVER"
	case r.Orphan:
		return "ORPHAN"
	case r.Suspended:
		return "suspended"
	case r.Waiting:
		return "waiting"
	}
	return string(r.Verdict)
}

// Titled returns the command, cut to a width. The name of a job that goes by its PID comes first, unless that shows it.
func (r JobRow) Titled(width int) string {
	command := Cut(r.Command, width)
	if _, byPID := job.ParsePIDJob(r.ID); !byPID || strings.Contains(command, Escape(r.Name)) {
		return command
	}
	return Cut("["+r.Name+"] "+r.Command, width)
}

// shortWhy leaves a waiter the room to say who is in its way.
func (r JobRow) shortWhy() string {
	if r.Waiting {
		return Cut(r.Why, 80)
	}
	return Cut(r.Why, 40)
}

// uses shows the GPUs that a live run has reserved, until it uses any.
func (r JobRow) uses() (devices, memory string) {
	devices, memory = Uses(r.GPUs)
	if len(r.GPUs) > 0 || len(r.Reserved) == 0 || r.Ended != nil {
		return devices, memory
	}
	indexes := make([]string, len(r.Reserved))
	for i, index := range r.Reserved {
		indexes[i] = strconv.Itoa(index)
	}
	return strings.Join(indexes, ","), memory
}

func (r JobRow) span() (ended, lasted string) {
	if r.Ended == nil || r.Duration == nil {
		return "-", "-"
	}
	return r.Ended.Local().Format("Jan 02 15:04"), Age(time.Duration(*r.Duration * float64(time.Second)))
}

// Text writes the list as a table.
func (l JobList) Text(w Page) {
	if len(l.Jobs) == 0 {
		fmt.Fprintln(w, "no jobs")
		return
	}
	heading := []string{"JOB", "USER", "VERDICT", "WHY", "PROCS", "GPUS", "GPU-MEMORY", "AGE"}
	anyEnded := slices.ContainsFunc(l.Jobs, func(j JobRow) bool { return j.Ended != nil })
	if anyEnded {
		heading = append(heading, "ENDED", "DURATION")
	}
	rows := [][]string{append(heading, "COMMAND")}
	for _, j := range l.Jobs {
		devices, memory := j.uses()
		row := []string{
			Escape(j.Handle()), Escape(j.User), j.State(), j.shortWhy(),
			strconv.Itoa(len(j.PIDs)), devices, memory, Age(time.Since(j.Started)),
		}
		if anyEnded {
			ended, lasted := j.span()
			row = append(row, ended, lasted)
		}
		rows = append(rows, append(row, j.Titled(60)))
	}
	table(w, "", rows)
	for _, j := range l.Jobs {
		if j.Unkillable {
			fmt.Fprintf(w, unkillableAdvice, Escape(j.Handle()), Escape(job.ShellQuote(j.Handle())))
		}
	}
}
