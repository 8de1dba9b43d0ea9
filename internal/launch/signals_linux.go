package launch

import (
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// echo is how soon after one INT another is taken for a copy of it: `timeout`
// signals both its child and the child's group.
const echo = 50 * time.Millisecond

// terminal is the controlling terminal, if there is one.
//
// With a terminal the job stays in quench's process group, so that Ctrl-C,
// Ctrl-Z, fg and pipelines work as if quench were not there. Without one it
// gets a group of its own, so that a signal to quench's group reaches the job
// once, through the ladder, and not twice.
type terminal struct{ fd int }

func openTerminal() terminal {
	fd, err := unix.Open("/dev/tty", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		fd = -1
	}
	return terminal{fd}
}

func (t terminal) present() bool { return t.fd >= 0 }

// foreground reports whether keys typed now signal quench's group. Go does
// not tell who sent a signal, so this stands in for "it came from a key".
func (t terminal) foreground() bool {
	group, err := unix.IoctlGetInt(t.fd, unix.TIOCGPGRP)
	return err == nil && group == unix.Getpgrp()
}

func (s *supervisor) catchSignals() <-chan os.Signal {
	// PIPE is caught, not ignored, because the job would inherit its being ignored.
	wanted := []os.Signal{
		syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGXCPU,
		syscall.SIGABRT, syscall.SIGPIPE, syscall.Signal(job.Cancelled),
	}
	// Catching these would take away the protection that nohup gave the job.
	for _, sig := range []os.Signal{syscall.SIGHUP, syscall.SIGINT} {
		if !signal.Ignored(sig) {
			wanted = append(wanted, sig)
		}
	}
	if !s.terminal.present() {
		wanted = append(wanted, syscall.SIGTSTP, syscall.SIGCONT)
	}
	if s.spec.Watch.Wanted() {
		wanted = append(wanted, syscall.SIGWINCH)
	}
	if s.spec.Transparent {
		wanted = append(wanted, syscall.SIGWINCH, syscall.SIGXFSZ, syscall.SIGVTALRM, syscall.SIGIO, syscall.SIGPWR)
	}
	signals := make(chan os.Signal, len(wanted))
	signal.Notify(signals, wanted...)
	if s.spec.Transparent {
		ignoreAsTold()
	}
	return signals
}

// ignoreAsTold has the job inherit the ignored signals that a wrapper has noted, as Go resets most before quench runs.
func ignoreAsTold() {
	const ignoredVar = "QUENCH_IGNORED_SIGNALS"
	mask, _ := strconv.ParseUint(os.Getenv(ignoredVar), 16, 64) // Without a mask, none is ignored.
	_ = os.Unsetenv(ignoredVar)                                 // It fails only on a malformed name.
	// The others must still reach quench, which passes them on to a job that has set a handler since.
	for _, sig := range []syscall.Signal{syscall.SIGPIPE, syscall.SIGXFSZ} {
		if job.Signal(sig).In(mask) {
			signal.Ignore(sig)
		}
	}
}

func (s *supervisor) handleSignals(signals <-chan os.Signal) {
	var interrupted time.Time
	for received := range signals {
		sig, _ := received.(syscall.Signal)
		stop := cause{reason: job.ReasonSignalled, exitCode: job.Signal(sig).ExitCode()}
		typed := s.terminal.foreground()
		if sig == syscall.SIGINT {
			s.interrupted.Store(true)
		}
		switch {
		case sig == syscall.SIGPIPE:
		case sig == syscall.Signal(job.Cancelled):
			s.end(takenOver())
		case s.spec.Transparent && s.hasMain():
			if !typed || sig != syscall.SIGINT && sig != syscall.SIGQUIT {
				s.forward(sig)
			}
		case sig == syscall.SIGWINCH:
			// The job has had it too, but before its own terminal had the new size.
			if dog := s.dog.Load(); dog != nil && dog.Resize() {
				s.forward(sig)
			}
		case sig == syscall.SIGTERM || sig == syscall.SIGHUP:
			s.end(stop)
		case sig == syscall.SIGINT && (!s.spec.Interactive || s.current().Ending != nil):
			if !interrupted.IsZero() && (typed || time.Since(interrupted) > echo) {
				stop.override.Grace = new(time.Duration)
				s.waits.cutShort()
			} else if s.waits.any() {
				s.Console.Progress(job.Progress{Warning: "the job has ended; press Ctrl-C again to stop waiting"})
			}
			interrupted = time.Now()
			if typed {
				stop.interrupted = unix.Getpgrp()
			} else {
				stop.forward = job.Int
			}
			s.end(stop)
		case typed && (sig == syscall.SIGINT || sig == syscall.SIGQUIT):
			// The job has had it from the terminal.
		default:
			s.forward(sig)
		}
	}
}

// hasMain reports whether the job has been started, after waiting for a start that is in progress.
func (s *supervisor) hasMain() bool {
	s.starting.Lock()
	defer s.starting.Unlock()
	return s.main.Load() != nil
}

func (s *supervisor) forward(sig syscall.Signal) {
	s.starting.Lock()
	defer s.starting.Unlock()
	switch main := s.main.Load(); {
	case main == nil:
	case sig == syscall.SIGTSTP || sig == syscall.SIGCONT: // a scheduler suspends the job
		main.SignalGroup(sig)
	default:
		main.Signal(sig)
	}
}

// dieOf ends quench by the signal that has ended its job, so that its parent sees what it would have without quench.
func dieOf(env Env, sig syscall.Signal) {
	env.Console.Flush()
	// Neither fails, and they only keep quench's core from replacing the job's.
	_ = unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{})
	_ = unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
	// Go's own handler would ignore some signals, and print a trace for others. KILL has none, and refuses this call.
	const maskBytes = 8
	var byDefault [4]uint64
	_, _, _ = unix.RawSyscall6(
		unix.SYS_RT_SIGACTION, uintptr(sig), uintptr(unsafe.Pointer(&byDefault)), 0, maskBytes, 0, 0)
	if syscall.Kill(os.Getpid(), sig) == nil {
		time.Sleep(time.Second) // It may be delivered to another thread.
	}
}
