package authority

import (
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
)

// InAnothersJob reports whether p is in a job of a batch system other than kind.
// Its variables of that kind may then have come from the machine it was submitted on.
func InAnothersJob(p *job.Process, kind job.Kind, machine job.Machine) bool {
	return slices.ContainsFunc(machine.Launchers(), func(l job.Launcher) bool {
		return l.Kind != kind && p.Env.Get(l.Variable) != ""
	})
}

// submission is a job of one batch system that was submitted from inside key's job.
type submission struct {
	key             job.Key
	variable, value string
}

type walk struct {
	snapshot  *job.Snapshot
	found     map[int]job.Recognition
	submitted map[submission]bool
	machine   job.Machine
}

// Each recognises a snapshot's processes one by one, and leaves out those that
// have merely inherited a job's variables: a login shell that does not descend from the
// scheduler, with all that is typed into it, and another scheduler's job that was submitted from inside this one.
func Each(
	snapshot *job.Snapshot, machine job.Machine, recognise func(*job.Process) (job.Recognition, bool),
) map[int]job.Recognition {
	w := walk{
		snapshot:  snapshot,
		found:     map[int]job.Recognition{},
		submitted: map[submission]bool{},
		machine:   machine,
	}
	for _, p := range snapshot.Processes {
		if r, ok := recognise(p); ok {
			w.found[p.PID] = r
		}
	}
	for pid, r := range w.found {
		if p := snapshot.Get(pid); len(r.Evidence) > 0 && InAnothersJob(p, r.Owner.Kind, machine) {
			w.noteSubmission(p, r)
		}
	}
	for _, p := range snapshot.Processes {
		if len(w.found) > 0 && snapshot.Parent(p) == nil {
			w.visit(p, nil, job.Key{})
		}
	}
	return w.found
}

// ParentOf returns p's parent, which a snapshot need not hold; or nil.
func ParentOf(p *job.Process, snapshot *job.Snapshot, machine job.Machine) *job.Process {
	if parent := snapshot.Parent(p); parent != nil {
		return parent
	}
	return machine.Read(p.PPID)
}

func (w *walk) noteSubmission(p *job.Process, r job.Recognition) {
	parent := ParentOf(p, w.snapshot, w.machine)
	for _, l := range w.machine.Launchers() {
		switch {
		case parent == nil || parent.Comm != l.Daemon || l.Kind == r.Owner.Kind:
		// A launcher that is itself in the job, as a glidein's is, passes the job on.
		case w.found[parent.PID].Key != r.Key && !slices.Contains(r.Evidence, job.ByCgroup):
			w.submitted[submission{r.Key, l.Variable, p.Env.Get(l.Variable)}] = true
		}
	}
}

// launched reports whether p descends from a daemon that starts the jobs of this kind. A shared
// daemon on the way, such as sshd, breaks that tie.
func (w *walk) launched(p *job.Process, kind job.Kind) bool {
	parentOf := func(p *job.Process) *job.Process { return ParentOf(p, w.snapshot, w.machine) }
	for above := range p.Ancestors(parentOf) {
		if attribute.SharedDaemon(above, nil) {
			return false
		}
		isAbove := func(l job.Launcher) bool { return l.Kind == kind && l.Daemon == above.Comm }
		if slices.ContainsFunc(w.machine.Launchers(), isAbove) {
			return true
		}
	}
	return false
}

// visit clears what lies beneath a login shell, or has a key that is only borrowed.
// login is the key that such a shell above p has, or nil.
func (w *walk) visit(p *job.Process, login *job.Key, borrowed job.Key) {
	r, recognised := w.found[p.PID]
	for s := range w.submitted {
		if s.key == r.Key && s.value != "" && p.Env.Get(s.variable) == s.value {
			borrowed = r.Key
		}
	}
	if login == nil && recognised && loginShell(p) && !w.launched(p, r.Owner.Kind) {
		login = &r.Key
	}
	if recognised && r.Key == borrowed {
		w.found[p.PID] = job.Recognition{OpensOutput: r.OpensOutput}
	} else if login != nil { // What names another job than its shell does is not that shell's job's in any case.
		w.found[p.PID] = job.Recognition{Inherited: !recognised || r.Key == *login}
	}
	for _, child := range w.snapshot.Children(p) {
		w.visit(child, login, borrowed)
	}
}

// loginShell reports whether p is a login shell on a terminal. The terminal matters
// because PBS starts batch scripts in a login shell that has none.
func loginShell(p *job.Process) bool {
	if len(p.Args) == 0 || !strings.HasSuffix(p.Comm, "sh") {
		return false
	}
	if !strings.HasPrefix(p.Stdin, "/dev/pts/") && !strings.HasPrefix(p.Stdin, "/dev/tty") {
		return false
	}
	login := false
	for _, arg := range p.Args[1:] {
		if !strings.HasPrefix(arg, "-") { // a script or a command
			return strings.HasPrefix(p.Args[0], "-")
		}
		login = login || arg == "--login" || !strings.HasPrefix(arg, "--") && strings.Contains(arg, "l")
	}
	return login || strings.HasPrefix(p.Args[0], "-")
}
