package report

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// JobDetail is what `show --json` prints.
type JobDetail struct {
	JobRow
	Processes []ProcessRow  `json:"processes"`
	Spared    []job.Spared  `json:"spared"`
	Dir       string        `json:"dir,omitempty"`
	Teardown  *job.Teardown `json:"teardown"`
	Receipt   *job.Receipt  `json:"receipt"`
}

// ProcessRow is one process of a job. Parents come before their children.
type ProcessRow struct {
	PID      int            `json:"pid"`
	PPID     int            `json:"ppid"`
	Depth    int            `json:"depth"`
	State    string         `json:"state"`
	Command  string         `json:"command"`
	Evidence []job.Evidence `json:"evidence"`
	// Devices are the accelerator nodes that it has open or mapped.
	Devices []string `json:"devices"`
}

// Detail describes a job in full.
func Detail(j job.Job) JobDetail {
	d := JobDetail{JobRow: Row(j), Processes: []ProcessRow{}, Spared: []job.Spared{}}
	depths := map[int]int{}
	add := func(p *job.Process, evidence []job.Evidence) {
		depths[p.PID] = depths[p.PPID] + 1
		devices := []string{}
		for _, hold := range p.Holds {
			devices = job.Union(devices, []string{strings.TrimPrefix(hold.Node, "/dev/")})
		}
		d.Processes = append(d.Processes, ProcessRow{
			PID: p.PID, PPID: p.PPID, Depth: depths[p.PID] - 1, State: string(rune(p.State)),
			Command: job.EntryOf(p, "").Command, Evidence: evidence, Devices: devices,
		})
	}
	for _, m := range j.Members {
		add(m.Process, m.Evidence)
	}
	for _, p := range j.Keepers {
		add(p, []job.Evidence{job.ByLineage})
	}
	for _, p := range j.Spared {
		d.Spared = append(d.Spared, job.Spared{Entry: job.EntryOf(p.Process, j.ID), Reason: p.Reason})
	}
	if run := j.Run; run != nil {
		d.Dir = run.Dir
		d.Teardown = run.Teardown
		d.Receipt = run.Receipt
	}
	return d
}

// Text writes the job's facts, its process tree and its receipt.
func (d JobDetail) Text(w Page) {
	facts := [][]string{}
	fact := func(name, value string) {
		if value != "" {
			facts = append(facts, []string{name, Cut(value, 400)})
		}
	}
	fact("job", w.jobName(d.ID))
	if d.Owner != string(job.KindNobody) {
		fact("owner", d.Owner)
	}
	fact("verdict", d.State()+" ("+d.Why+")")
	fact("user", d.User+" on "+d.Host)
	fact("started", d.Started.Format(time.DateTime)+", "+Age(time.Since(d.Started))+" ago")
	if ended, lasted := d.span(); d.Ended != nil {
		fact("ended", ended+", after "+lasted)
	}
	fact("command", d.Command)
	if devices, memory := Uses(d.GPUs); len(d.GPUs) > 0 {
		fact("gpus", devices+" ("+memory+")")
	}
	fact("folder", d.Dir)
	fact("log", d.Log)
	if w.Verbose {
		fact("layers", join(d.Layers))
	}
	if d.Teardown != nil {
		fact("teardown", string(d.Teardown.State)+": "+d.Teardown.Command)
	}
	table(w, "", facts)
	if len(d.Processes) > 0 {
		fmt.Fprintln(w)
		table(w, "", w.withoutColumn("EVIDENCE", d.Tree(commandWidth)))
	}
	remarks(w, job.Receipt{Spared: d.Spared})
	if d.Receipt != nil {
		fmt.Fprintln(w, "\nreceipt")
		Receipt(w, *d.Receipt)
	}
}

// Tree returns the process tree as rows, under a heading.
func (d JobDetail) Tree(width int) [][]string {
	const deepest = 20
	rows := [][]string{{"PID", "STATE", "EVIDENCE", "GPU", "COMMAND"}}
	for _, p := range d.Processes {
		branch := ""
		if p.Depth > 0 {
			branch = strings.Repeat("  ", min(p.Depth, deepest)-1) + "└ "
		}
		devices := cmp.Or(Cut(join(p.Devices), 24), "-")
		command := branch + Cut(p.Command, width)
		rows = append(rows, []string{strconv.Itoa(p.PID), Escape(p.State), join(p.Evidence), devices, command})
	}
	return rows
}
