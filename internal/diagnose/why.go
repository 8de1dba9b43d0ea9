// Package diagnose explains, from evidence, why a process will not die and what
// is wrong with a machine. Only gather.go and examine.go do any I/O.
package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Facts is all that is known about one process.
type Facts struct {
	// Before and Now are two inspections, a moment apart. A single one cannot tell
	// a thread that is stuck from one that is passing through.
	Before, Now job.Inspection
	Command     string
	Log         []job.KernelEvent
	// LogHidden means that the caller may not read the kernel log.
	LogHidden bool
	// Permitted is whether the caller may signal it.
	Permitted bool
	Owner     string
	// System means that it is PID 1 or a kernel thread, which quench never signals.
	System bool
	// Run, if set, is the id of the run that was asked about.
	Run string
	// Name describes another process, such as a parent or a tracer.
	Name func(pid int) string
}

type diagnosis struct {
	job.Diagnosis
	Facts
}

func (d *diagnosis) conclude(cause job.Cause, summary string, next ...string) {
	d.Cause = cause
	d.Summary = summary
	d.NextSteps = append(d.NextSteps, next...)
}

func (d *diagnosis) note(evidence string) { d.Evidence = append(d.Evidence, evidence) }

// find returns a thread that is in both inspections and passes test.
func (d *diagnosis) find(test func(before, now job.Thread) bool) (job.Thread, bool) {
	for _, now := range d.Now.Threads {
		i := slices.IndexFunc(d.Before.Threads, func(t job.Thread) bool { return t.TID == now.TID })
		if i >= 0 && test(d.Before.Threads[i], now) {
			return now, true
		}
	}
	return job.Thread{}, false
}

// Process gives one cause, its evidence, and what to try next.
func Process(f Facts) job.Diagnosis {
	d := &diagnosis{
		Facts:     f,
		Diagnosis: job.Diagnosis{PID: f.Now.PID, Command: f.Command, Evidence: []string{}, NextSteps: []string{}},
	}
	if len(f.Now.Threads) == 0 {
		d.note("state Z, with no live thread")
		summary := fmt.Sprintf("it is dead and holds nothing; its parent, %s, has yet to reap it", f.Name(f.Now.PPID))
		next := fmt.Sprintf("quench show pid:%d   # nothing needs doing; "+
			"the entry goes when that parent reaps it or exits", f.Now.PPID)
		d.conclude(job.CauseZombie, summary, next)
		return d.Diagnosis
	}
	if f.Now.Defunct {
		live := len(f.Now.Threads)
		d.note(fmt.Sprintf("its main thread has exited, so ps shows it as defunct, but %d thread(s) live", live))
	}
	if slices.ContainsFunc(f.Now.Threads, func(t job.Thread) bool { return job.Kill.In(t.Pending) }) {
		d.note("KILL is pending")
	} else if f.Now.Doomed() {
		d.note("it has begun to exit, and so takes no further signal")
	}
	if !d.inKernel() {
		d.bySignals()
	}
	if f.System {
		d.note("it is a part of the system, and quench never signals it")
		cancels := func(step string) bool { return strings.Contains(step, "quench cancel") }
		d.NextSteps = slices.DeleteFunc(d.NextSteps, cancels)
		d.NextSteps = append(d.NextSteps, "quench ls   # the jobs that can be cancelled")
	}
	return d.Diagnosis
}

// inKernel looks for a cause that no signal can overcome, and reports whether it found one.
func (d *diagnosis) inKernel() bool {
	if file := d.Now.Frozen; file != "" {
		d.note(file + " has frozen it")
		thaw := "echo 0 | sudo tee "
		if strings.HasSuffix(file, ".state") {
			thaw = "echo THAWED | sudo tee "
		}
		summary := "its cgroup is frozen, as by docker pause or a suspended job"
		d.conclude(job.CauseFrozen, summary, thaw+job.ShellQuote(file))
		return true
	}
	if t, ok := d.find(sleeps); ok {
		where := d.locate(t)
		summary := "it is asleep in " + place(where) + ", and no signal takes effect until that answers"
		if !job.Kill.In(t.Pending) && !t.Exiting {
			summary = "it is asleep in " + place(where) + "; only KILL can end such a wait, and not always"
			d.NextSteps = append(d.NextSteps, d.cancel("--now"))
		}
		d.conclude(job.CauseUninterruptible, summary, remedy(where)...)
		return true
	}
	if t, ok := d.find(spins); ok {
		where := d.locate(t)
		summary := "it is running in " + place(where) + " with KILL pending, and does not come out"
		if t.Exiting {
			summary = "it has exited, but is running in " + place(where) + " to close its files, and does not come out"
		}
		d.conclude(job.CauseKernelSpin, summary, remedy(where)...)
		return true
	}
	if starved(d.Before, d.Now) {
		summary := "it is dying, but has had no turn on a CPU: wait"
		d.conclude(job.CauseExiting, summary, fmt.Sprintf("quench why %d   # again, in a minute", d.PID))
		return true
	}
	if !slices.ContainsFunc(d.Now.Threads, func(t job.Thread) bool { return !t.Exiting }) {
		d.note("every thread has begun to exit")
		summary := "it is still freeing its memory, which can take minutes for a large process: wait"
		d.conclude(job.CauseExiting, summary, fmt.Sprintf("quench why %d   # again, in a minute", d.PID))
		return true
	}
	return false
}

// sleeps reports whether a thread is held in an uninterruptible sleep. Busy I/O passes through such sleeps too,
// but not after a fatal signal. A driver may wake up to poll its device, and get no further.
func sleeps(before, now job.Thread) bool {
	killed := job.Kill.In(before.Pending) && !now.Exiting
	polls := now.Exiting && Culprit(append([]string{now.Wait}, now.Stack...)) == job.CulpritGPU
	return before.State == 'D' && now.State == 'D' && (before.Switches == now.Switches || killed || polls)
}

// spins reports whether a thread that should be dying runs in the kernel, other than to free its memory.
func spins(before, now job.Thread) bool {
	if now.State != 'R' || now.KernelTicks <= before.KernelTicks {
		return false
	}
	if !now.Exiting {
		return job.Kill.In(before.Pending)
	}
	// The stack of a running thread is often empty, and only root can read it.
	frees := slices.ContainsFunc(now.Stack, func(frame string) bool { return strings.Contains(frame, "truncate") })
	return Culprit(now.Stack) == job.CulpritGPU || before.Closing && !frees
}

// starved reports whether a dying process has a thread that wants to run, and has not been seen to.
func starved(before, now job.Inspection) bool {
	d := diagnosis{Facts: Facts{Before: before, Now: now}}
	_, waits := d.find(func(before, now job.Thread) bool {
		return now.State == 'R' && now.KernelTicks == before.KernelTicks
	})
	return waits && now.Doomed()
}

// locate notes where a thread is, and returns who is to blame.
func (d *diagnosis) locate(t job.Thread) job.Culprit {
	const shown = 12
	d.note(fmt.Sprintf("thread %d is in state %c, at %s", t.TID, t.State, cmp.Or(t.Wait, "an unknown place")))
	frames := append([]string{t.Wait}, t.Stack...)
	if len(t.Stack) > 0 {
		d.note("its stack: " + strings.Join(t.Stack[:min(shown, len(t.Stack))], " < "))
	}
	for _, event := range slices.Backward(d.Log) {
		// The log is only a last resort, since it may describe an earlier wait or another process with this id.
		if event.Hung && event.Task == t.TID && len(t.Stack) == 0 && Culprit(frames) == "" {
			d.note("the kernel logged: " + event.Line)
			frames = append(frames, event.Frames...)
			break
		}
	}
	where := Culprit(frames)
	if where != "" {
		d.StuckIn = &where
	}
	isOwnXid := func(e job.KernelEvent) bool { return e.Xid != 0 && e.Task == d.PID }
	if i := slices.IndexFunc(d.Log, isOwnXid); i >= 0 && where == job.CulpritGPU {
		d.note("the kernel logged: " + d.Log[i].Line)
	}
	if d.Now.StackHidden || d.LogHidden {
		d.note("root would also see its kernel stack and the kernel log")
		d.NextSteps = append(d.NextSteps, fmt.Sprintf("sudo quench why %d", d.PID))
	}
	return where
}

func (d *diagnosis) cancel(flags ...string) string {
	target := cmp.Or(d.Run, fmt.Sprint("--pid ", d.PID))
	command := strings.Join(slices.Concat([]string{"quench cancel"}, flags, []string{target}), " ")
	switch {
	case d.Permitted:
		return command
	case d.Now.UID == 0:
		return "if you have started it with sudo: sudo " + command
	}
	return "ask " + d.Owner + " to run: " + command
}

// bySignals concludes the causes that the right signal, from the right user, overcomes.
func (d *diagnosis) bySignals() {
	threads := d.Now.Threads
	deaf := func(sig job.Signal) string {
		if sig.In(d.Now.Ignored) {
			return sig.String() + " is ignored"
		}
		if d.Now.Init && !sig.In(d.Now.Caught) {
			return sig.String() + " is dropped, since it is PID 1 of a container and has no handler"
		}
		unblocked := func(before, now job.Thread) bool { return !sig.In(before.Blocked & now.Blocked) }
		if _, hears := d.find(unblocked); !hears {
			return sig.String() + " is blocked in every thread"
		}
		return ""
	}
	term, interrupt := deaf(job.Term), deaf(job.Int)
	// A script's background jobs all ignore INT and QUIT, which is no fault.
	if job.Quit.In(d.Now.Ignored) && term == "" {
		interrupt = ""
	}
	switch traced := slices.IndexFunc(threads, func(t job.Thread) bool { return t.Tracer != 0 || t.State == 't' }); {
	case traced >= 0:
		tracer := d.Name(threads[traced].Tracer)
		d.note(fmt.Sprintf("thread %d is traced by %s", threads[traced].TID, tracer))
		summary := "a debugger, " + tracer + ", gets its signals first; detach that, or send KILL"
		d.conclude(job.CauseTraced, summary, d.cancel("--now"))
	case !d.Permitted:
		d.note("it belongs to " + d.Owner)
		d.conclude(job.CauseNotPermitted, "only "+d.Owner+" or root may signal it", d.cancel())
	case d.Now.Defunct:
		summary := "it looks like a zombie, but its other threads still run and hold all its memory"
		d.conclude(job.CauseDefunct, summary, d.cancel())
	case threads[0].State == 'T':
		d.note("state T")
		summary := "it is suspended, as by Ctrl-Z, and acts on no signal but KILL until it gets CONT"
		d.conclude(job.CauseStopped, summary, d.cancel())
	case term == "" && interrupt != "":
		d.note(interrupt)
		d.conclude(job.CauseIgnoresSignals, "it does not listen to Ctrl-C; a cancel sends it TERM", d.cancel())
	case term != "":
		d.note(term)
		if interrupt != "" {
			d.note(interrupt)
		}
		d.conclude(job.CauseIgnoresSignals, "it does not listen to polite signals; KILL will end it", d.cancel("--now"))
	default:
		d.note(fmt.Sprintf("%d thread(s); the first is in state %c", len(threads), threads[0].State))
		summary := "nothing in the kernel keeps it from dying"
		switch {
		case job.Term.In(d.Now.Caught):
			d.note("it has a handler for TERM")
			summary += ", but it catches TERM and may choose to live; a cancel follows that with KILL"
		case job.Int.In(d.Now.Caught):
			summary += ", and TERM will end it"
		}
		if job.Int.In(d.Now.Caught) {
			d.note("it has a handler for INT: if it survives Ctrl-C, that handler does not exit, " +
				"or never runs, as Python's during a blocking CUDA or NCCL call")
		}
		if where := Culprit([]string{threads[0].Wait}); where != "" {
			d.note("it is waiting in " + place(where) + ", at " + threads[0].Wait)
		}
		d.conclude(job.CauseNone, summary, d.cancel())
	}
}
