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

// Worse returns whichever outcome needs more attention. One that is not known
// here, as a newer quench may send, counts as Unverified.
func (o Outcome) Worse(other Outcome) Outcome {
	order := []Outcome{Gone, Planned, Unverified, GPUHeld, Survivors}
	rank := func(outcome Outcome) int {
		if !slices.Contains(order, outcome) {
			outcome = Unverified
		}
		return slices.Index(order, outcome)
	}
	return order[max(rank(o), rank(other))]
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

// EachOnce merges the lines whose entries have the same key.
func EachOnce(all []Stopped, key func(Entry) Entry) []Stopped {
	once := make([]Stopped, 0, len(all))
	at := map[Entry]int{}
	for _, p := range all {
		if i, listed := at[key(p.Entry)]; listed {
			once[i].Signal = cmp.Or(once[i].Signal, p.Signal)
			continue
		}
		at[key(p.Entry)] = len(once)
		once = append(once, p)
	}
	return once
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
	ID   string `json:"id"`
	Host string `json:"host,omitempty"`
	// User is set for a run of another user's than the caller. Anyone can give a run any id.
	User     string    `json:"user,omitempty"`
	Outcome  Outcome   `json:"outcome"`
	Teardown *Teardown `json:"teardown,omitempty"`
	// BeganOn is the host of a run's supervisor, if that is another.
	BeganOn string `json:"began_on,omitempty"`
	// Open means that the job may still have processes, so that its teardown has to wait.
	Open bool `json:"open,omitempty"`
}

// Receipt is what a stop did and saw. Only package judge makes one, and nothing edits it.
type Receipt struct {
	Outcome Outcome `json:"outcome"`
	// GPUFreed is nil when a device was held and the amount is unknown.
	GPUFreed  *int64       `json:"gpu_freed_bytes"`
	Stopped   []Stopped    `json:"stopped"`
	Survivors []Survivor   `json:"survivors"`
	Spared    []Spared     `json:"spared"`
	Jobs      []Result     `json:"jobs"`
	Nodes     []NodeResult `json:"nodes,omitempty"`
	GPUs      []Fall       `json:"gpus,omitempty"`
	Alarm     *Alarm       `json:"alarm,omitempty"`
	// Settling are the leftovers that a sweep has left to a later one.
	Settling []string `json:"settling,omitempty"`
	// Notes explain the outcome and say what to do next.
	Notes []string `json:"notes"`
	// Errors are the steps that failed.
	Errors []string `json:"errors"`
	// DryRun means that this is a plan, and nothing was signalled.
	DryRun bool `json:"dry_run,omitempty"`
}

// LeftOpen reports whether a job on this machine was not seen to be clear of processes.
func (r Receipt) LeftOpen() bool {
	return slices.ContainsFunc(r.Survivors, func(s Survivor) bool { return s.Host == "" }) ||
		slices.ContainsFunc(r.Jobs, func(j Result) bool { return j.Open && j.Host == "" })
}

// OpenInside returns the runs on this machine that the receipt leaves open, other than the job with this id.
func (r Receipt) OpenInside(id string) (runs []RunID) {
	for _, j := range r.Jobs {
		if j.Open && j.Host == "" && j.ID != id && RunID(j.ID).Valid() {
			runs = append(runs, RunID(j.ID))
		}
	}
	return runs
}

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
