package job

import (
	"fmt"
	"hash/fnv"
	"slices"
	"syscall"
	"time"
)

// Tick is the unit of start times and of CPU time.
const Tick = 10 * time.Millisecond

// Observation is what a listing has stored of one job. Its times are in ticks since boot.
type Observation struct {
	// Root is the job's first process, and Members stands for the whole set of them.
	Root    ID     `json:"root"`
	Members string `json:"members"`
	// CPU and GPUBytes are what the job had used at At.
	At       uint64 `json:"at_ticks"`
	CPU      uint64 `json:"cpu_ticks"`
	GPUBytes int64  `json:"gpu_bytes"`
	// Since is the first of the observations between which it has done nothing.
	Since uint64 `json:"quiet_since_ticks"`
	// AtWork means that its GPU was not known to be quiet, so that no idle time begins here.
	AtWork bool `json:"gpu_at_work,omitempty"`
	// Uncounted means that it has the kernel reap its children, which throws their CPU time away.
	Uncounted bool `json:"-"`
}

// Observe returns the first observation of a job with these processes.
func Observe(processes []*Process, gpuBytes int64, now uint64) Observation {
	o := Observation{At: now, Since: now, GPUBytes: gpuBytes}
	processes = slices.SortedFunc(slices.Values(processes), func(a, b *Process) int { return a.PID - b.PID })
	hash := fnv.New64a()
	for _, p := range processes {
		fmt.Fprint(hash, p.PID, ".", p.Start, " ")
		o.CPU += p.CPU
		o.Uncounted = o.Uncounted || p.Ignores(Signal(syscall.SIGCHLD))
		if o.Root.PID == 0 || p.Start < o.Root.Start {
			o.Root = p.ID
		}
	}
	o.Members = fmt.Sprintf("%x", hash.Sum64())
	return o
}

// Activity is how busy a job has been between observations.
type Activity struct {
	// Idle is for how long it has been seen to do nothing. If that is nil, Unknown says why.
	Idle    *time.Duration
	Unknown string
	// CPU is its share of a core since the observation before, in percent, if there was one.
	CPU *int
	// Now is the latest observation.
	Now Observation
}

// Narrowing leaves out the jobs that are younger, or have been busy more lately, than it says. Zero leaves out none.
type Narrowing struct {
	OlderThan time.Duration `json:"older_than_ns,omitempty"`
	Idle      time.Duration `json:"idle_ns,omitempty"`
}

// Narrows reports whether it leaves out anything.
func (n Narrowing) Narrows() bool { return n != Narrowing{} }
