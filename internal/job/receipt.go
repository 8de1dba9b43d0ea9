package job

import (
	"cmp"
	"slices"
	"strings"
)

// Outcome is how a stop ended.
type Outcome string

// The outcomes.
const (
	Gone       Outcome = "gone"
	Planned    Outcome = "planned"
	Unverified Outcome = "unverified"
	GPUHeld    Outcome = "gpu-held"
	Survivors  Outcome = "survivors"
)

// Worse returns whichever outcome needs more attention.
func (o Outcome) Worse(other Outcome) Outcome {
	order := []Outcome{Gone, Planned, Unverified, GPUHeld, Survivors}
	if slices.Index(order, other) > slices.Index(order, o) {
		return other
	}
	return o
}

// maxCommand bounds a command line in a receipt; the kernel allows megabytes.
const maxCommand = 4096

// Entry is what every line of a receipt says about its process.
type Entry struct {
	PID     int    `json:"pid"`
	Command string `json:"command"`
	Job     string `json:"job,omitempty"`
	Host    string `json:"host,omitempty"`
}

// EntryOf describes p as a process of the job with this id.
func EntryOf(p *Process, jobID string) Entry {
	command := Redact(p.Command())
	if len(command) > maxCommand {
		command = strings.ToValidUTF8(command[:maxCommand], "") + "..."
	}
	return Entry{PID: p.PID, Command: command, Job: jobID}
}

// Stopped is a member that ended, or that a dry run would stop.
type Stopped struct {
	Entry
	// Signal is the last one it was sent: none, if it left by itself.
	Signal   Signal     `json:"signal"`
	Evidence []Evidence `json:"evidence"`
}

// Survivor is a member that is still alive.
type Survivor struct {
	Entry
	Start    uint64     `json:"start_ticks"`
	Evidence []Evidence `json:"evidence"`
	Reason   string     `json:"reason"`
	// Cause is that of Diagnosis, which is nil only if the process has just gone.
	Cause     Cause      `json:"cause,omitempty"`
	Diagnosis *Diagnosis `json:"diagnosis,omitempty"`
}

// Spared is a process that was left alone on purpose.
type Spared struct {
	Entry
	Reason string `json:"reason"`
}

// Result is the part of a receipt that concerns one job.
type Result struct {
	ID       string    `json:"id"`
	Host     string    `json:"host,omitempty"`
	Outcome  Outcome   `json:"outcome"`
	Teardown *Teardown `json:"teardown,omitempty"`
	// BeganOn is the host of a run's supervisor, if that is another.
	BeganOn string `json:"began_on,omitempty"`
}

// Receipt is what a stop did and saw.
type Receipt struct {
	Outcome Outcome `json:"outcome"`
	// GPUFreed is nil when a device was held and the amount is unknown.
	GPUFreed  *int64       `json:"gpu_freed_bytes"`
	Stopped   []Stopped    `json:"stopped"`
	Survivors []Survivor   `json:"survivors"`
	Spared    []Spared     `json:"spared"`
	Jobs      []Result     `json:"jobs"`
	Nodes     []NodeResult `json:"nodes,omitempty"`
	Alarm     *Alarm       `json:"alarm,omitempty"`
	// Settling are the leftovers that a sweep has left to a later one.
	Settling []string `json:"settling,omitempty"`
	// Notes explain the outcome and say what to do next.
	Notes []string `json:"notes"`
	// Errors are the steps that failed.
	Errors []string `json:"errors"`
	// SharedLeft means that a shared daemon was spared, with Sheltered beneath it.
	SharedLeft bool `json:"-"`
	Sheltered  []ID `json:"-"`
	// Unreleased is the GPU claim whose release was not verified.
	Unreleased *GPUClaim `json:"-"`
}

// NewReceipt returns the receipt of a stop that has found nothing yet.
func NewReceipt(outcome Outcome) Receipt {
	return Receipt{
		Outcome: outcome, GPUFreed: new(int64),
		Stopped: []Stopped{}, Survivors: []Survivor{}, Spared: []Spared{},
		Jobs: []Result{}, Notes: []string{}, Errors: []string{},
	}
}

// Lower makes the outcome no better than o, and says why.
func (r *Receipt) Lower(o Outcome, note string) {
	r.Outcome = r.Outcome.Worse(o)
	r.Notes = Union(r.Notes, []string{note})
}

// Fail records a step that failed.
func (r *Receipt) Fail(err error) { r.Errors = Union(r.Errors, []string{err.Error()}) }

// Merge adds other to r.
func (r *Receipt) Merge(other Receipt) {
	r.Outcome = r.Outcome.Worse(other.Outcome)
	r.GPUFreed = Sum(r.GPUFreed, other.GPUFreed)
	r.Stopped = append(r.Stopped, other.Stopped...)
	r.Survivors = append(r.Survivors, other.Survivors...)
	r.Spared = append(r.Spared, other.Spared...)
	r.Jobs = append(r.Jobs, other.Jobs...)
	r.Alarm = cmp.Or(r.Alarm, other.Alarm)
	r.Nodes = append(r.Nodes, other.Nodes...)
	r.Settling = Union(r.Settling, other.Settling)
	r.Notes = Union(r.Notes, other.Notes)
	r.Errors = Union(r.Errors, other.Errors)
}

// DryRun reports whether nothing was signalled on purpose. A sweep that leaves
// jobs to settle is Planned too, since they are not gone.
func (r Receipt) DryRun() bool { return r.Outcome == Planned && len(r.Settling) == 0 }

// OK reports whether everything that was asked for was done and verified.
func (r Receipt) OK() bool {
	return (r.Outcome == Gone || r.Outcome == Planned) && len(r.Errors) == 0
}

// Sum adds two figures. An unknown one makes the sum unknown.
func Sum(a, b *int64) *int64 {
	if a == nil || b == nil {
		return nil
	}
	return new(*a + *b)
}
