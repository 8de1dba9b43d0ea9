package job

import (
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Signal is a signal that reads and prints by its short name, such as TERM.
// Zero is no signal.
type Signal syscall.Signal

// The signals that the ladder itself uses.
const (
	Term    = Signal(syscall.SIGTERM)
	Kill    = Signal(syscall.SIGKILL)
	Cont    = Signal(syscall.SIGCONT)
	Int     = Signal(syscall.SIGINT)
	Quit    = Signal(syscall.SIGQUIT)
	Suspend = Signal(syscall.SIGSTOP)
	// Cancelled tells a supervisor that another quench has taken over the
	// stop of its run. It is a real-time signal on Linux, so it stays queued
	// for as long as the supervisor cannot run.
	Cancelled = Signal(49)
)

const lastSignal = 64

// ParseSignal accepts TERM, term, SIGTERM and 15 alike.
func ParseSignal(text string) (Signal, error) {
	if n, err := strconv.Atoi(text); err == nil && n >= 1 && n <= lastSignal {
		return Signal(n), nil
	}
	if n := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(text), "SIG")); n != 0 {
		return Signal(n), nil
	}
	return 0, fmt.Errorf("unknown signal %q; use a name such as TERM, INT or KILL, or a number", text)
}

func (s Signal) String() string {
	if s == 0 {
		return "none"
	}
	if name := unix.SignalName(syscall.Signal(s)); name != "" {
		return strings.TrimPrefix(name, "SIG")
	}
	return strconv.Itoa(int(s))
}

// ExitCode is what a shell reports for a process that s ended.
func (s Signal) ExitCode() int { return 128 + int(s) }

// MarshalText writes the short name, which means the same on every system.
func (s Signal) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText reads what MarshalText wrote, or any spelling of a signal.
func (s *Signal) UnmarshalText(text []byte) (err error) {
	if string(text) == "none" {
		*s = 0
		return nil
	}
	*s, err = ParseSignal(string(text))
	return err
}

// Policy is how a job is to be stopped.
type Policy struct {
	// Signal asks the job to end. With none, the ladder only waits and kills.
	Signal Signal `json:"signal"`
	// Grace is the time from that signal to KILL.
	Grace time.Duration `json:"grace_ns"`
	// Timeout is how long to wait, after KILL, for the job to be gone.
	Timeout       time.Duration `json:"timeout_ns"`
	IncludeShared bool          `json:"include_shared"`
	// Daemons extends the built-in list of shared daemons.
	Daemons []string `json:"shared_daemons,omitempty"`
}

// DefaultPolicy keeps the grace inside the 30 s that Slurm and Kubernetes allow.
func DefaultPolicy() Policy {
	return Policy{Signal: Term, Grace: 20 * time.Second, Timeout: time.Minute}
}

// Immediate reports whether the first signal is KILL.
func (p Policy) Immediate() bool { return p.Grace == 0 || p.Signal == Kill }

// Override holds the parts of a policy that the user gave; a run keeps its own
// settings for the rest.
type Override struct {
	Signal        *Signal        `json:"signal,omitempty"`
	Grace         *time.Duration `json:"grace_ns,omitempty"`
	Timeout       *time.Duration `json:"timeout_ns,omitempty"`
	IncludeShared bool           `json:"include_shared,omitempty"`
}

// Override returns the override that turns any policy into p.
func (p Policy) Override() Override {
	return Override{Signal: &p.Signal, Grace: &p.Grace, Timeout: &p.Timeout, IncludeShared: p.IncludeShared}
}

// With returns p with the parts that o gives replaced.
func (p Policy) With(o Override) Policy {
	if o.Signal != nil {
		p.Signal = *o.Signal
	}
	if o.Grace != nil {
		p.Grace = *o.Grace
	}
	if o.Timeout != nil {
		p.Timeout = *o.Timeout
	}
	p.IncludeShared = p.IncludeShared || o.IncludeShared
	return p
}
