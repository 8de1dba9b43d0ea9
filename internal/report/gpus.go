package report

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// GPUList is what `gpu --json` prints.
type GPUList struct {
	GPUs []GPURow `json:"gpus"`
	// Commands would stop each of the caller's leftovers and orphans.
	Commands []string `json:"commands"`
	Errors   []string `json:"errors"`
}

// GPURow is one device.
type GPURow struct {
	Host        string      `json:"host"`
	Index       int         `json:"index"`
	UUID        *string     `json:"uuid"`
	Vendor      string      `json:"vendor"`
	Name        string      `json:"name"`
	Used        *int64      `json:"memory_used_bytes"`
	Total       *int64      `json:"memory_total_bytes"`
	Utilisation *int        `json:"utilization_percent"`
	Problem     string      `json:"problem,omitempty"`
	Holders     []HolderRow `json:"holders"`
	ReservedBy  []string    `json:"reserved_by,omitempty"`
	// Used is the sum of these three.
	Idle        *int64 `json:"idle_bytes"`
	Explained   int64  `json:"explained_bytes"`
	Unexplained *int64 `json:"unexplained_bytes"`
	Likely      string `json:"unexplained_reason,omitempty"`
}

// HolderRow is one process on a device.
type HolderRow struct {
	PID        int         `json:"pid"`
	User       string      `json:"user"`
	Job        *string     `json:"job"`
	Verdict    job.Verdict `json:"verdict"`
	Leftover   bool        `json:"leftover"`
	Orphan     bool        `json:"orphan"`
	Suspended  bool        `json:"suspended"`
	Unkillable bool        `json:"unkillable"`
	// Name, Why and Activity are its job's.
	Name string `json:"name"`
	Why  string `json:"why"`
	Activity
	System   bool      `json:"system"`
	Desktop  bool      `json:"desktop"`
	Started  time.Time `json:"started"`
	Command  string    `json:"command"`
	Bytes    *int64    `json:"memory_bytes"`
	Proven   bool      `json:"proven"`
	Evidence string    `json:"evidence"`
}

// GPUs describes the devices of one host, to the user with this UID.
func GPUs(host string, uid int, devices []job.Occupancy, failures []error) GPUList {
	list := GPUList{GPUs: []GPURow{}, Commands: []string{}, Errors: []string{}}
	for _, err := range failures {
		list.Errors = append(list.Errors, err.Error())
	}
	for _, o := range devices {
		row := GPURow{
			Host: host, Index: o.Index, Vendor: o.Vendor, Name: o.Name, Used: o.Used, Total: o.Total,
			Utilisation: o.Utilisation, Problem: o.Problem, Holders: []HolderRow{}, ReservedBy: o.ReservedBy,
			Idle: o.Idle, Explained: o.Explained, Unexplained: o.Unexplained, Likely: o.Likely,
		}
		if o.UUID != "" {
			row.UUID = &o.UUID
		}
		for _, h := range o.Holders {
			row.Holders = append(row.Holders, holderRow(h))
			if command := stopCommand(h.Job, uid); command != "" && !slices.Contains(list.Commands, command) {
				list.Commands = append(list.Commands, command)
			}
		}
		list.GPUs = append(list.GPUs, row)
	}
	return list
}

// AdviseOn makes the commands run on host.
func (l GPUList) AdviseOn(host string) {
	for i, command := range l.Commands {
		l.Commands[i] = job.CommandOn(host, command)
	}
}

// With adds one node's devices.
func (l GPUList) With(other GPUList, node job.NodeResult) GPUList {
	return GPUList{
		GPUs:     append(nonNil(l.GPUs), other.GPUs...),
		Commands: append(nonNil(l.Commands), other.Commands...),
		Errors:   nonNil(withNode(l.Errors, other.Errors, node)),
	}
}

// Failed reports whether a driver or a node did not answer.
func (l GPUList) Failed() bool { return len(l.Errors) > 0 }

func holderRow(h job.Holder) HolderRow {
	row := HolderRow{
		PID: h.PID, User: h.User, Verdict: job.Wanted, System: !h.Works(), Desktop: h.Desktop,
		Started: h.Started, Command: job.EntryOf(h.Process, "").Command,
		Bytes: h.Bytes, Proven: h.Proven, Evidence: h.How,
	}
	if h.Job != nil {
		row.Job = &h.Job.ID
		row.Verdict = h.Job.Verdict
		row.Leftover = h.Job.Leftover()
		row.Orphan = h.Job.Orphan
		row.Suspended = h.Job.Suspended()
		row.Unkillable = slices.ContainsFunc(h.Job.Unkillable, func(d job.Diagnosis) bool { return d.PID == h.PID })
		row.Name = h.Job.Name
		row.Why = h.Job.Why
		row.Activity = activityOf(h.Job)
	}
	return row
}

func stopCommand(j *job.Job, uid int) string {
	switch {
	case j == nil || j.UID != uid || len(j.Unkillable) == len(j.Members) && len(j.Members) > 0:
		return ""
	case j.Orphan || j.Leftover() && j.Run == nil && j.Owner.Kind != job.KindRun:
		// The command names PIDs, because a cancel by id would also cancel the job
		// at its scheduler, or would need to be told the job's table.
		command := "quench cancel"
		listed := map[int]bool{}
		add := func(p *job.Process) {
			listed[p.PID] = true
			if !listed[p.PPID] {
				command += " --pid " + strconv.Itoa(p.PID)
			}
		}
		for _, m := range j.Members {
			add(m.Process)
		}
		for _, keeper := range j.Keepers {
			add(keeper)
		}
		return command
	case j.Leftover():
		return "quench cancel " + job.ShellQuote(j.ID)
	}
	return ""
}

// Memory is a device's use of memory, in words.
func (g GPURow) Memory() string {
	if g.Used == nil && g.Total == nil {
		return "memory unknown"
	}
	return Bytes(g.Used) + " of " + Bytes(g.Total)
}

// Text writes each device with its holders, and ends with the commands.
func (l GPUList) Text(w Page) {
	if len(l.GPUs) == 0 {
		fmt.Fprintln(w, "no GPUs")
	}
	for _, g := range l.GPUs {
		g.text(w)
	}
	for _, failure := range l.Errors {
		fmt.Fprintf(w, "error: %s\n", Escape(failure))
	}
	if len(l.Commands) > 0 {
		fmt.Fprintln(w, "\n`quench free` stops your leftovers and orphans. To stop them one by one:")
	}
	for _, command := range l.Commands {
		fmt.Fprintf(w, "  %s\n", Escape(command))
	}
}

func (g GPURow) text(w Page) {
	heading := []string{fmt.Sprintf("GPU %d", g.Index), g.Name, g.Memory()}
	if g.Utilisation != nil {
		heading = append(heading, fmt.Sprintf("%d%% busy", *g.Utilisation))
	}
	if g.UUID != nil && w.Verbose {
		heading = append(heading, *g.UUID)
	}
	heading = append(heading, g.Problem)
	heading = slices.DeleteFunc(heading, func(s string) bool { return s == "" })
	fmt.Fprintln(w, Escape(strings.Join(heading, "  ")))
	if len(g.ReservedBy) > 0 {
		fmt.Fprintf(w, "  reserved by %s\n", Escape(strings.Join(g.ReservedBy, ", and by ")))
	}
	rows := [][]string{{"PID", "USER", "JOB", "VERDICT", "AGE", "MEMORY", "CPU", "IDLE", "EVIDENCE", "COMMAND"}}
	for _, h := range g.Holders {
		name := "-"
		asJob := JobRow{
			Verdict: h.Verdict, Leftover: h.Leftover, Orphan: h.Orphan, Suspended: h.Suspended,
			Unkillable: h.Unkillable, Name: h.Name, Command: h.Command,
		}
		state, evidence := asJob.State(), h.Evidence
		cpu, idle := h.Words()
		switch {
		case h.Desktop:
			state = "desktop"
		case h.System:
			state = "system"
		case h.Job != nil:
			name = w.jobName(*h.Job)
			asJob.ID = *h.Job
		}
		if h.Orphan {
			evidence = h.Why
		} else if !h.Proven {
			evidence = "unproven: " + evidence
		}
		rows = append(rows, []string{
			strconv.Itoa(h.PID), Escape(h.User), name, state,
			Age(time.Since(h.Started)), h.memory(), cpu, idle, Escape(evidence), asJob.Titled(60),
		})
	}
	if len(g.Holders) > 0 {
		table(w, "  ", w.withoutColumn("EVIDENCE", rows))
	}
	told := map[string]bool{}
	for _, h := range g.Holders {
		if h.Orphan && !w.Verbose && !told[*h.Job] {
			told[*h.Job] = true
			fmt.Fprintf(w, "  %s is an orphan: %s\n", w.jobName(*h.Job), Escape(h.Why))
		}
		if h.Unkillable {
			fmt.Fprintf(w, "  "+unkillableAdvice, fmt.Sprint("pid ", h.PID), strconv.Itoa(h.PID))
		}
	}
	if g.Idle != nil && job.OrZero(g.Used) > 0 {
		const sum = "  in use: %s idle + %s of these processes + %s unexplained\n"
		fmt.Fprintf(w, sum, Bytes(g.Idle), Bytes(&g.Explained), Bytes(g.Unexplained))
	}
	if g.Likely != "" && (len(told) == 0 || w.Verbose) { // An orphan's line has said it.
		fmt.Fprintf(w, "  %s unexplained; likely %s\n", Bytes(g.Unexplained), Escape(g.Likely))
	}
}

// memory does not let a process that has merely opened the device pass for one that uses it.
func (h HolderRow) memory() string {
	if h.Bytes == nil && !h.Proven && !h.Orphan {
		return "only open"
	}
	return Bytes(h.Bytes)
}

// Uses writes a job's devices and its memory on them. A question mark follows
// a device that is only open.
func Uses(all []job.Use) (devices, memory string) {
	if len(all) == 0 {
		return "-", "-"
	}
	proven := slices.ContainsFunc(all, func(u job.Use) bool { return u.Proven })
	var names []string
	for _, u := range all {
		if u.Proven {
			names = append(names, strconv.Itoa(u.Index))
		} else if !proven {
			names = append(names, strconv.Itoa(u.Index)+"?")
		}
	}
	return strings.Join(names, ","), Bytes(totalUse(all))
}

// totalUse adds up the figures that are known, and is nil if none is.
func totalUse(all []job.Use) (total *int64) {
	if len(all) == 0 {
		return new(int64)
	}
	for _, u := range all {
		if total == nil {
			total = u.Bytes
		} else if u.Bytes != nil {
			total = job.Sum(total, u.Bytes)
		}
	}
	return total
}
