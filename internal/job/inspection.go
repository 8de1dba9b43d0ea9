package job

import (
	"slices"
	"strings"
	"time"
)

// Thread is one thread of a process that is being looked at closely.
type Thread struct {
	TID   int
	State byte
	// Wait is the kernel function that it sleeps in, and Stack all its frames,
	// innermost first. Only root can read a stack.
	Wait  string
	Stack []string
	// Pending and Blocked are masks of signals.
	Pending, Blocked uint64
	// Exiting means that it is on its way out. Closing means that it has come as far as its
	// files, after its memory: that is when a driver releases what the process had.
	Exiting, Closing bool
	// KernelTicks and Switches show, between two looks, whether it has run.
	KernelTicks, Switches uint64
	Tracer                int
}

// Inspection is a close look at one process. It reads nothing that can block.
type Inspection struct {
	ID
	PPID            int
	Comm            string
	UID             int
	Ignored, Caught uint64
	// Threads is empty for a zombie.
	Threads []Thread
	// Defunct means that the main thread has exited.
	Defunct bool
	// Init means that it is PID 1 of its namespace, and so gets only the signals that it catches.
	Init bool
	// Frozen is the cgroup that has frozen it, if one has.
	Frozen string
	// StackHidden means that the caller may not read its stacks.
	StackHidden bool
}

// In reports whether a mask of signals includes s.
func (s Signal) In(mask uint64) bool { return mask&(1<<(s-1)) != 0 }

// Doomed reports whether the process has had a fatal signal, or is on its way out.
func (i Inspection) Doomed() bool {
	for _, t := range i.Threads {
		if !Kill.In(t.Pending) && !t.Exiting {
			return false
		}
	}
	return true
}

// Cause is why a process will not die.
type Cause string

// The causes.
const (
	CauseNone            Cause = "none"
	CauseIgnoresSignals  Cause = "ignores-signals"
	CauseStopped         Cause = "stopped"
	CauseTraced          Cause = "traced"
	CauseFrozen          Cause = "frozen"
	CauseUninterruptible Cause = "uninterruptible"
	CauseKernelSpin      Cause = "kernel-spin"
	CauseExiting         Cause = "exiting"
	CauseDefunct         Cause = "defunct-with-threads"
	CauseZombie          Cause = "zombie"
	CauseMemoryKept      Cause = "memory-kept"
	CauseNotPermitted    Cause = "not-permitted"
)

// Holds reports whether the cause keeps a dying process from dying.
func (c Cause) Holds() bool {
	return c == CauseUninterruptible || c == CauseKernelSpin || c == CauseFrozen || c == CauseTraced
}

// Culprit is the part of the kernel that a thread is stuck in.
type Culprit string

// The culprits.
const (
	CulpritGPU    Culprit = "gpu-driver"
	CulpritNFS    Culprit = "nfs"
	CulpritLustre Culprit = "lustre"
	CulpritFUSE   Culprit = "fuse"
	CulpritDisk   Culprit = "disk"
)

// Diagnosis is the answer to why one process will not die.
type Diagnosis struct {
	PID     int    `json:"pid"`
	Command string `json:"command"`
	Cause   Cause  `json:"cause"`
	// StuckIn is nil if it is not stuck, or there is no telling.
	StuckIn   *Culprit `json:"stuck_in"`
	Summary   string   `json:"summary"`
	Evidence  []string `json:"evidence"`
	NextSteps []string `json:"next_steps"`
}

// In reports whether the process is known to be stuck in that part of the kernel.
func (d Diagnosis) In(c Culprit) bool { return d.StuckIn != nil && *d.StuckIn == c }

// KernelEvent is one thing that the kernel logged about a GPU or a task.
type KernelEvent struct {
	// Xid is NVIDIA's number for an error, or 0.
	Xid int
	// Bus is the GPU's address, without its function.
	Bus string
	// OffBus means that a GPU has fallen off the bus, and AMD that amdgpu has hung or reset.
	OffBus, AMD bool
	// Task is a hung task's id, and Frames its stack. For an Xid it is the PID
	// on the host, which may be an innocent monitor's.
	Task   int
	Hung   bool
	Frames []string
	Line   string
	// Cured means that the GPU has been reset since, and worked after that.
	Cured bool
}

// Sleeper is where a process of a stalled job was waiting.
type Sleeper struct {
	Entry
	State string `json:"state"`
	Wait  string `json:"wait_channel"`
}

// Alarm is why a watchdog stopped a run: a line that matched, or a stall.
type Alarm struct {
	Source    string        `json:"source,omitempty"`
	Line      string        `json:"line,omitempty"`
	Quiet     time.Duration `json:"quiet_ns,omitempty"`
	Processes []Sleeper     `json:"processes,omitempty"`
	LastLines []string      `json:"last_lines,omitempty"`
}

// ParseFrames returns the functions of a kernel stack, each with its module, from
// /proc or from the log. Frames that the kernel marks as guesses are left out.
func ParseFrames(text string) (frames []string) {
	for line := range strings.Lines(text) {
		words := strings.Fields(line)
		i := slices.IndexFunc(words, func(word string) bool {
			return strings.Contains(word, "+0x") && strings.Contains(word, "/0x")
		})
		if i < 0 || i > 0 && words[i-1] == "?" {
			continue
		}
		frame, _, _ := strings.Cut(words[i], "+")
		if i+1 < len(words) && strings.HasPrefix(words[i+1], "[") {
			frame += " " + strings.TrimSuffix(words[i+1], "]") + "]"
		}
		frames = append(frames, frame)
	}
	return frames
}
