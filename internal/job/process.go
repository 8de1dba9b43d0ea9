// Package job holds the words of quench as values: processes, evidence, jobs,
// verdicts and receipts. It does no I/O, so every stage can import it.
package job

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"syscall"
)

// ID names one process within a boot. A PID alone is reused; with the start
// time it is not.
type ID struct {
	PID   int    `json:"pid"`
	Start uint64 `json:"start_ticks"`
}

// NoUID stands for an owner that was not read.
const NoUID = -1

// commLimit is how much of a program's name the kernel keeps.
const commLimit = 15

// Process is what one look at a live process found. Its identity is always
// read before the rest, so evidence from a reused PID is attached to a dead
// identity, which can no longer be signalled.
type Process struct {
	ID
	PPID, PGID, SID int
	// State is the kernel's letter for the main thread. 'Z' here means a
	// defunct leader with live threads: plain zombies are gone, and not listed.
	State   byte
	Threads int
	Kernel  bool
	// Dying means that it has had a fatal signal or has begun to exit, and so will run no more code of its own.
	Dying bool
	// Terminal means that it has a controlling terminal.
	Terminal bool
	// Forked means that it has run no program of its own since its parent forked it.
	Forked bool
	// CPU is the time that it has used, with the children that it has reaped, in ticks.
	CPU uint64
	// InnerPID is its PID in its own namespace, if that is not this one.
	InnerPID int
	// Ignored is the mask of ignored signals.
	Ignored uint64
	Comm    string
	Args    []string
	Tag     Tag
	UID     int
	Groups  []int
	Env     Environ
	// Cgroups is the text of /proc/PID/cgroup, if it was asked for.
	Cgroups string
	// Container is the one that it runs in. First means that it is the first process there, by a monitor's word.
	Container Container
	First     bool
	// LentTo, if set, is a user who can stop it, whoever's it is: through its engine, or as the maker of its namespace.
	LentTo *int
	// RunCgroups lists which of the cgroup folders asked about contain it.
	RunCgroups []string
	// Stdin, Stdout and Stderr are the targets of descriptors 0 to 2.
	Stdin, Stdout, Stderr string
	// OpenFiles number the open files behind Stdout and Stderr, or are 0. Processes have
	// one in common only by inheritance. They are read for an interest in the Anonymous.
	OpenFiles [2]int
	// Folders are its working folder and the sources of its mounts, as far as they were asked for.
	Folders []string
	Holds   []Hold
	// PoolWorker means that it has the files which Python's multiprocessing leaves a forked worker.
	// It is read with Holds.
	PoolWorker bool
	// Opaque means that its descriptors may not be read, so Holds says nothing.
	Opaque bool
	// EnvRefused means that its variables may not be read, though it may be signalled.
	EnvRefused bool
	// Hidden means that /proc does not show it, so that little but its tag is
	// known. HiddenChildren are the PIDs of its children that /proc does not show.
	Hidden         bool
	HiddenChildren []int
	// UnreadChild means that it may have a child which a failed read has kept out of the snapshot.
	UnreadChild bool
}

// Command is the command line joined by spaces, or the name in brackets when
// there is none to read.
func (p *Process) Command() string {
	if len(p.Args) == 0 {
		return "[" + p.Comm + "]"
	}
	return strings.Join(p.Args, " ")
}

// Unread reports whether the process is known only by its identity.
func (p *Process) Unread() bool { return p.State == 0 }

// Describe names the process in a sentence.
func (p *Process) Describe() string {
	if p.Comm == "" {
		return fmt.Sprintf("pid %d", p.PID)
	}
	return fmt.Sprintf("pid %d (%s)", p.PID, p.Comm)
}

// Program is the name of the executable or script. The kernel cuts names
// short, so a long one is completed from the command line.
func (p *Process) Program() string {
	if len(p.Comm) == commLimit {
		for _, arg := range p.Args[:min(2, len(p.Args))] {
			if base := path.Base(arg); strings.HasPrefix(base, p.Comm) {
				return base
			}
		}
	}
	return p.Comm
}

// Runs reports whether this is the base name of the process's executable, or of the script that it interprets.
func (p *Process) Runs(name string) bool {
	if len(p.Args) == 0 {
		return false
	}
	script := p.Script()
	names := []string{path.Base(p.Args[0]), p.Program(), path.Base(script), path.Base(p.ipythonsScript(script))}
	return slices.Contains(names, name)
}

// IsShell reports whether the process is a shell, or a script that one runs.
func (p *Process) IsShell() bool {
	shells := []string{"sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish"}
	if slices.Contains(shells, p.Comm) {
		return true
	}
	// A script goes by its own name, with its interpreter as first argument.
	return len(p.Args) > 0 && slices.Contains(shells, strings.TrimPrefix(path.Base(p.Args[0]), "-"))
}

// Ignores reports whether the process has set sig to be ignored.
func (p *Process) Ignores(sig Signal) bool { return sig.In(p.Ignored) }

// Stopped reports whether a stop signal has suspended the process.
func (p *Process) Stopped() bool { return p.State == 'T' }

// Suspended reports whether that or a debugger has.
func (p *Process) Suspended() bool { return p.Stopped() || p.State == 't' }

// Service is whom a process is known to serve.
type Service int

// The kinds of service.
const (
	ServesNobody Service = iota
	// ServesFiles means that it is the helper behind a FUSE mount.
	ServesFiles
	// ServesOutsiders means that something outside its job depends on it now, such as the client of a Unix socket.
	ServesOutsiders
)

// IsPipe reports whether a descriptor's target is an anonymous pipe.
func IsPipe(target string) bool { return strings.HasPrefix(target, "pipe:") }

// Environ is an environment as the kernel gives it: entries ended by NUL.
type Environ string

// Lookup returns the value of key. Keys match whole: RUN_ID is not MY_RUN_ID.
func (e Environ) Lookup(key string) (string, bool) {
	return e.After(key + "=")
}

// Get returns the value of key, or "".
func (e Environ) Get(key string) string {
	value, _ := e.Lookup(key)
	return value
}

// After returns the rest of the first entry that starts with prefix.
func (e Environ) After(prefix string) (string, bool) {
	rest, ok := strings.CutPrefix(string(e), prefix)
	if !ok {
		_, rest, ok = strings.Cut(string(e), "\x00"+prefix)
	}
	if !ok {
		return "", false
	}
	value, _, _ := strings.Cut(rest, "\x00")
	return value, true
}

// Account is a user that a process can be started as.
type Account struct {
	Name, Home string
	UID, GID   int
	Groups     []int
}

// ExitCode turns a wait status into the number that a shell would report.
func ExitCode(status syscall.WaitStatus) int {
	if status.Signaled() {
		return Signal(status.Signal()).ExitCode()
	}
	return status.ExitStatus()
}

// FlagValue returns the value given as `flag value` or `flag=value`. Of several,
// it is the last, as it is to argparse.
func FlagValue(args []string, flag string) (string, bool) {
	for i, arg := range slices.Backward(args) {
		if value, ok := strings.CutPrefix(arg, flag+"="); ok {
			return value, true
		}
		if arg == flag && i+1 < len(args) {
			return args[i+1], true
		}
	}
	return "", false
}

// Redact hides the password of each URL in text.
func Redact(text string) string {
	var out strings.Builder
	for {
		before, rest, found := strings.Cut(text, "://")
		out.WriteString(before)
		if !found {
			return out.String()
		}
		out.WriteString("://")
		word := rest[:strings.IndexAny(rest+" ", " \t\n")]
		colon, at := strings.IndexByte(word, ':'), strings.LastIndexByte(word, '@')
		if colon >= 0 && colon < at {
			out.WriteString(word[:colon] + ":***")
			rest = rest[at:]
		}
		text = rest
	}
}
