// Package attribute decides, from a snapshot alone, which processes belong to
// a job and which of them must be left alone.
package attribute

import (
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// Rule is one way of selecting a job's processes.
type Rule interface {
	// Interest covers every process that Test could claim.
	Interest() job.Interest
	Test(p *job.Process) Finding
}

// Standing is how a process relates to a rule, before descent is considered.
type Standing int

// The standings.
const (
	// Unrelated is a member only if its parent is.
	Unrelated Standing = iota
	// Claimed is a member on evidence of its own.
	Claimed
	// Doubtful matches in a way that proves nothing. It is a member only if
	// its parent is, and is otherwise listed as spared.
	Doubtful
	// Foreign belongs to something else, whoever its parent is.
	Foreign
	// Kept is the job's, but is meant to outlive it.
	Kept
	// Reaper is the job's supervisor: no member, but its children are.
	Reaper
	// Overseer is a supervisor that has other children too, so that being one
	// proves nothing.
	Overseer
)

// Finding is a rule's answer about one process.
type Finding struct {
	Standing Standing
	Evidence []job.Evidence
	// Reason explains a Doubtful or Foreign standing.
	Reason string
	// Main marks the command that was asked for, which is never spared as a
	// shared daemon.
	Main bool
}

func claimed(evidence ...job.Evidence) Finding {
	if len(evidence) == 0 {
		return Finding{}
	}
	return Finding{Standing: Claimed, Evidence: evidence}
}

// Context is what attribution needs to know beyond the rule.
type Context struct {
	// Self is this quench. Neither it nor its helpers are ever members.
	Self job.ID
	// Protected returns why a process is a part of the caller, or "".
	Protected func(*job.Process) string
	Users     job.Users
	// Daemons extends the built-in list of shared daemons.
	Daemons       []string
	IncludeShared bool

	// Known are the members found earlier in the same stop. They stay members
	// after the parent that tied them to the job has died.
	Known map[job.ID][]job.Evidence
	// Adopted is the tag that this stop gave to its members, if any.
	Adopted job.Tag
	// Closed means that the job's verdict is older than the snapshot, so that a
	// newcomer may be of its next attempt, and is a member only by descent.
	Closed bool
	// Delegated are the runs that are already being cancelled whole.
	Delegated []job.Tag
}

// Newcomer is why a process is spared while a Context is Closed.
const Newcomer = "started after the job was last seen to have ended"

// HiddenLeader is why a member is spared whose name cannot be read.
const HiddenLeader = "is hidden by /proc (hidepid), and may be a shared daemon such as ssh-agent"

// heritage is what a process gets from its parent.
type heritage struct {
	member bool
	// daemon is the spared shared daemon above it, if any.
	daemon *job.Process
}

type walk struct {
	Context
	snapshot *job.Snapshot
	rule     Rule
	found    job.Membership
}

// Members applies a rule to a snapshot.
func Members(snapshot *job.Snapshot, rule Rule, c Context) job.Membership {
	w := walk{Context: c, snapshot: snapshot, rule: rule}
	w.Delegated = slices.Clone(c.Delegated)
	for _, p := range snapshot.Processes {
		if snapshot.Parent(p) == nil {
			w.visit(p, heritage{})
		}
	}
	// A run's orphans may have been met before its guard.
	w.found.Members = slices.DeleteFunc(w.found.Members, func(m job.Member) bool { return w.delegated(m.Process) })
	return w.found
}

func (w *walk) delegated(p *job.Process) bool {
	return p.Tag.OfRun() && slices.Contains(w.Delegated, p.Tag.Run())
}

func (w *walk) visit(p *job.Process, from heritage) {
	next, descend := w.place(p, from)
	if descend {
		for _, child := range w.snapshot.Children(p) {
			w.visit(child, next)
		}
	}
}

// test is the rule's finding, with what the stop itself has learnt.
func (w *walk) test(p *job.Process) Finding {
	f := w.rule.Test(p)
	if f.Standing == Claimed && p.UID != job.NoUID && !w.Users.Covers(p.UID) {
		f.Standing = Unrelated
		w.found.Others = append(w.found.Others, p)
	}
	if f.Standing == Claimed && w.Closed && w.Protected(p) == "" && (w.IncludeShared || !SharedDaemon(p, w.Daemons)) {
		f = Finding{Standing: Doubtful, Reason: Newcomer}
	}
	if f.Standing != Unrelated && f.Standing != Doubtful {
		return f
	}
	if evidence, ok := w.Known[p.ID]; ok {
		return Finding{Standing: Claimed, Evidence: evidence, Main: f.Main}
	}
	if w.Adopted != 0 && p.Tag == w.Adopted {
		return claimed(job.ByTag)
	}
	f.Evidence = nil
	return f
}

// place files one process, and says what its children inherit.
func (w *walk) place(p *job.Process, from heritage) (next heritage, descend bool) {
	f := w.test(p)
	switch {
	case f.Standing == Reaper || f.Standing == Overseer:
		return heritage{member: f.Standing == Reaper}, true
	case p.ID == w.Self || w.delegated(p):
		return heritage{}, false
	case p.Kernel || p.PID <= 1 && !p.Tag.Keeper():
		return heritage{daemon: from.daemon}, true
	case p.Tag.Role() == job.RoleDetached && from.member && f.Standing != Claimed:
		w.spare(p, job.Separate, "supervises a detached run")
		return heritage{}, false
	case f.Standing == Foreign || f.Standing == Kept:
		if (from.member || f.Standing == Kept) && f.Reason != "" {
			w.spare(p, job.Separate, f.Reason)
		}
		return heritage{daemon: from.daemon}, true
	// A daemon passes on tags and variables, but not its command line.
	case from.daemon != nil && (f.Standing != Claimed || !slices.Contains(f.Evidence, job.ByArgument)):
		w.spare(p, job.Shared, fmt.Sprintf("runs beneath %s (pid %d), a shared daemon", from.daemon.Program(), from.daemon.PID))
		return from, true
	case f.Standing == Doubtful && !from.member:
		w.spare(p, job.Bystander, f.Reason)
		return heritage{}, true
	case f.Standing != Claimed && !from.member:
		return heritage{}, true
	}
	// A part of the caller passes nothing down: its other children are the
	// user's other commands. A run may still name its own supervisor.
	if reason := w.Protected(p); reason != "" && (!f.Main || !p.Tag.Keeper()) {
		w.spare(p, job.Caller, reason)
		return heritage{}, true
	}
	if p.Tag.Keeper() {
		w.found.Keepers = append(w.found.Keepers, p)
		w.Delegated = append(w.Delegated, p.Tag.Run())
		return heritage{}, false
	}
	if !f.Main && !w.IncludeShared && SharedDaemon(p, w.Daemons) {
		w.spare(p, job.Shared, "shared daemon")
		return heritage{daemon: p}, true
	}
	// An agent is not dumpable, and leads a session.
	if !f.Main && !w.IncludeShared && p.Hidden && p.SID == p.PID {
		w.spare(p, job.Shared, HiddenLeader)
		return heritage{daemon: p}, true
	}
	if from.member && !slices.Contains(f.Evidence, job.ByLineage) {
		f.Evidence = append(slices.Clip(f.Evidence), job.ByLineage)
	}
	w.found.Members = append(w.found.Members, job.Member{Process: p, Evidence: f.Evidence})
	return heritage{member: true}, true
}

func (w *walk) spare(p *job.Process, why job.Exemption, reason string) {
	w.found.Spared = append(w.found.Spared, job.Exempt{Process: p, Why: why, Reason: reason})
}
