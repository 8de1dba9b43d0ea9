// Package attribute decides, from a snapshot alone, which processes belong to
// a job and which of them must be left alone.
package attribute

import (
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// Context is what attribution needs to know beyond the rule.
type Context struct {
	// Caller is never a member, and neither are this quench's own helpers.
	Caller job.Caller
	Users  job.Users
	// Daemons extends the built-in list of shared daemons.
	Daemons       []string
	IncludeShared bool
	// Handover is what an earlier stop of the job has spared.
	Handover job.Handover
	// BeforeRequeue is the same, if the job has been wanted again since.
	BeforeRequeue job.Handover

	// Known are the members found earlier. They stay members after the parent
	// that tied them to the job has died.
	Known map[job.ID]job.Member
	// Departed are the pooled workers that have been seen to move on, and what they keep.
	// Only a claim of this job takes one back.
	Departed map[job.ID]Departure
	// Begun means that the stop has had its first look.
	Begun bool
	// Adoption says which of the tags that stops give are this job's.
	Adoption Adoption
	// AllTagged means that there has been a moment at which every member had such a tag.
	AllTagged bool
	// SpareNewcomers, unless empty, is why a process that is not Known is a member only by descent.
	SpareNewcomers string
	// Delegated are the runs that are already being cancelled whole.
	Delegated []job.Label
	// TakeKeepers makes plain members of the processes that have a keeper's tag.
	TakeKeepers bool
	// Services says whom the members serve, as far as that has been asked.
	Services  map[job.ID]job.Service
	Contained Contained
}

// Why a process is spared that may well be a run's. Records keep these texts, so they never change.
const (
	HiddenLeader  = "is hidden by /proc (hidepid), and may be a shared daemon such as ssh-agent"
	HiddenWindow  = "hides its variables, and may have started in a window of a shared daemon"
	ClosedWindow  = "started in a tmux or screen window that has closed, where anyone may have typed it"
	BorrowedLabel = "has the run's label, but is another user's"
)

const (
	submittedJob = "is in a scheduler's job that may only have been submitted from inside this one"
	inItsLogin   = "holds a GPU beneath a login shell that the job has started, where anyone may have typed it"
)

// heritage is what a process gets from its parent.
type heritage struct {
	// member is set beneath a member, and beneath the supervisor that adopts the job's orphans.
	member bool
	// parent is set beneath a member only.
	parent *job.Process
	// vouched is as in job.Member, for that parent.
	vouched bool
	// shelter, if set, is why everything beneath a process above it is spared.
	shelter *job.Exempt
	// service means that the shelter is that of a service with outside clients.
	service bool
	// retry means that the job's next attempt may have had that service start its work.
	retry bool
	// login is set beneath a login shell that a member has started, and that may be anyone's.
	login bool
	// borrowed is why the labels of a process above it prove nothing, if they do not.
	borrowed string
	// apart is the tag of another job's process above. That may have had it from this job, and handed it on since.
	apart job.Tag
	// other is that process, while everything from there down is sheltered and has no id of this job.
	other *job.Process
	// run is set inside a run that is cancelled whole.
	run *job.Label
	// anothers is set there from a process of another job on.
	anothers bool
}

type walk struct {
	Context
	snapshot *job.Snapshot
	rule     Rule
	// adopted and servers are what an earlier pass has learnt.
	adopted map[job.ID]bool
	servers []job.ID
	// runsServers are the shared daemons that the runs inside the job will spare.
	runsServers []job.ID
	// oldest is the first process of a job that is known by a variable.
	oldest *job.Process
	found  job.Membership
}

// Members applies a rule to a snapshot. A Binder must have been bound to it.
func Members(snapshot *job.Snapshot, rule Rule, c Context) job.Membership {
	w := walk{Context: c, snapshot: snapshot, rule: rule}
	if !c.IncludeShared {
		w.servers = c.Handover.Daemons
	}
	w.oldest = w.oldestLabelled()
	w.pass()
	// A pass can show which tags are the job's, and which tmux servers are spared.
	// Both bear on processes that it has already placed.
	for w.learn() {
		w.pass()
	}
	w.found.Gaps = w.gaps()
	return w.found
}

func (w *walk) pass() {
	given := w.Delegated
	w.Delegated = slices.Clone(given)
	w.found = job.Membership{}
	for _, p := range w.snapshot.Processes {
		if w.snapshot.Parent(p) == nil {
			w.visit(p, heritage{})
		}
	}
	// A run's orphans may have been met before its guard.
	w.found.Members = slices.DeleteFunc(w.found.Members, func(m job.Member) bool { return w.delegated(m.Process) })
	w.Delegated = given
}

// learn reports whether another pass could come out differently.
func (w *walk) learn() bool {
	before := len(w.servers) + len(w.adopted)
	w.servers = job.Union(w.servers, w.runsServers)
	for _, spared := range w.found.Spared {
		if spared.Why == job.Shared && SharedDaemon(spared.Process, w.Daemons) {
			w.servers = job.Union(w.servers, []job.ID{spared.ID})
		}
	}
	for _, id := range w.Adoption.bearers(w.snapshot, w.Context, w.found.Members) {
		if w.adopted == nil {
			w.adopted = map[job.ID]bool{}
		}
		w.adopted[id] = true
	}
	return w.learnOutlived() || len(w.servers)+len(w.adopted) > before
}

func (w *walk) delegated(p *job.Process) bool {
	return slices.ContainsFunc(w.Delegated, func(l job.Label) bool { return l.Covers(p) })
}

func (w *walk) visit(p *job.Process, from heritage) {
	next, descend := w.place(p, from)
	if descend {
		for _, child := range w.snapshot.Children(p) {
			w.visit(child, w.handedDown(p, child, next))
		}
	}
}

// handedDown returns what a child inherits. The init of an Apptainer instance adopts the orphans of whoever has
// joined it, so where the job has a label, those go by that alone. What the init has started is never a visitor's.
func (w *walk) handedDown(parent, child *job.Process, next heritage) heritage {
	_, ofRun := w.rule.(RunRule)
	switch {
	case parent.Comm != "appinit" || next.run != nil:
	case child.SID == parent.SID && next.service:
		return heritage{member: true}
	case child.SID != parent.SID && (ofRun || w.byVariable()):
		return heritage{}
	}
	return next
}

// test is the rule's finding, weighed against what the stop itself has learnt.
func (w *walk) test(p *job.Process, from heritage) Finding {
	own := w.rule.Test(p)
	f := w.weigh(p, own, from)
	f.Claimed = own.Claimed
	f.Elsewhere = own.Elsewhere
	f.LeftOut = own.LeftOut
	return f
}

func (w *walk) weigh(p *job.Process, f Finding, from heritage) Finding {
	known, isKnown := w.Known[p.ID]
	movedOn := w.MovedOn(p, f)
	vouched := known.Vouched || OwnAct(f.Evidence)
	sheltered := !w.IncludeShared && !vouched && slices.Contains(w.Handover.Sheltered, p.ID)
	isKnown = isKnown && !movedOn && !sheltered
	if f.Standing == Claimed && p.UID != job.NoUID && !w.Users.Take(p) {
		f = Finding{}
		w.found.Others = append(w.found.Others, p)
	}
	if f.Standing == Claimed && !isKnown {
		f = w.doubt(p, f, from)
	}
	switch {
	case f.Inherited && isKnown: // What has shown whose it is may have died in this very stop.
		return claimed(known.Evidence...)
	case f.Standing != Unrelated && f.Standing != Doubtful:
		return f
	case w.Departed[p.ID].Doubtful:
		return Finding{Standing: Doubtful, Why: job.Suspect, Reason: ofAHelper}
	case isKnown:
		return Finding{Standing: Claimed, Evidence: known.Evidence, Main: f.Main}
	case w.adopted[p.ID] && p.Tag != from.apart && !movedOn:
		return w.byAdoptedTag(p)
	}
	return f
}

// doubt weakens a claim that rests on a label which others may have too, or that came too late.
func (w *walk) doubt(p *job.Process, f Finding, from heritage) Finding {
	if from.borrowed != "" && onlyLabels(f.Evidence) {
		return Finding{Standing: Doubtful, Why: job.Separate, Reason: from.borrowed}
	}
	if reason := w.nearerOwner(p, f); reason != "" {
		return Finding{Standing: Doubtful, Why: job.Suspect, Reason: reason}
	}
	f = w.handedOn(p, f)
	// What would be spared anyway is better explained by its own reason.
	sparedAnyway := w.Caller.Protects(p.ID) != "" || !w.IncludeShared && SharedDaemon(p, w.Daemons)
	if f.Standing == Claimed && w.SpareNewcomers != "" && !sparedAnyway {
		return Finding{Standing: Doubtful, Why: job.Newcomer, Reason: w.SpareNewcomers}
	}
	return f
}

// place files one process, and says what its children inherit.
func (w *walk) place(p *job.Process, from heritage) (next heritage, descend bool) {
	if from.run != nil && !w.outlivesRun(p, from) {
		return w.withinRun(p, from), true
	}
	if next, placed := w.placeContained(p, from); placed {
		return next, true
	}
	f := w.test(p, from)
	switch {
	case f.Standing == Reaper || f.Standing == Overseer:
		return heritage{member: f.Standing == Reaper}, true
	// A shell that execs its last command hands quench its other children.
	case p.ID == w.Caller.Self:
		return heritage{}, true
	case w.Caller.Helper(p):
		return heritage{}, false
	case w.delegated(p):
		return w.withinRun(p, heritage{run: new(p.Label()), shelter: from.shelter}), true
	case p.Kernel || p.PID <= 1 && !p.Tag.Keeper():
		return heritage{shelter: from.shelter}, true
	case p.Tag.Role() == job.RoleDetached && from.member && f.Standing != Claimed:
		// A supervisor's helper has its tag for the moment between fork and exec.
		if p.Tag != w.snapshot.Parent(p).Tag {
			w.spare(p, job.Separate, "supervises a detached run")
		}
		return heritage{}, false
	case f.Inherited && (from.member || from.login || from.shelter != nil):
		return w.placeInLogin(p, from)
	case f.Standing == Foreign || f.Standing == Kept:
		if (from.member || f.Standing == Kept) && f.Reason != "" {
			w.spare(p, job.Separate, f.Reason)
		}
		if f.Standing == Kept {
			return heritage{shelter: from.shelter}, true
		}
		return heritage{shelter: from.shelter, apart: p.Tag, other: p}, true
	// A service that an earlier stop has spared is one still, and answers for the GPUs that it has opened since.
	case f.Why == job.Bystander && w.isFormerService(p):
		w.spare(p, job.Shared, inUse)
		return w.beneathFormerService(p), true
	case from.service && len(p.Holds) > 0 && !f.LeftOut:
		return w.admit(p, f, heritage{member: true})
	case from.shelter != nil && !OwnAct(f.Evidence):
		return w.keepSheltered(p, f, from), true
	case f.Standing == Unrelated && !from.member:
		return heritage{borrowed: from.borrowed, apart: from.apart}, true
	}
	if why, reason := w.window(p, f, from); reason != "" {
		w.spare(p, why, reason)
		return heritage{shelter: &job.Exempt{Why: why, Reason: reason}}, true
	}
	if f.Standing == Doubtful && !from.member {
		w.spare(p, f.Why, f.Reason)
		if f.Why != job.Newcomer {
			return heritage{borrowed: f.Reason}, true
		}
		if w.MovedOn(p, f) {
			return heritage{apart: p.Tag}, true
		}
		return heritage{}, true
	}
	return w.admit(p, f, from)
}

// placeInLogin files a process of a login shell that the job has started, as tmux does for each window.
func (w *walk) placeInLogin(p *job.Process, from heritage) (next heritage, descend bool) {
	switch {
	case from.shelter != nil:
		w.spare(p, from.shelter.Why, from.shelter.Reason)
		return from, true
	case from.member && w.IncludeShared:
		return w.admit(p, Finding{}, from)
	case MayUseGPU(p):
		w.spare(p, job.Suspect, inItsLogin)
	}
	return heritage{login: true, apart: p.Tag}, true
}

// admit makes a member of a process that is the job's, unless it must be spared.
func (w *walk) admit(p *job.Process, f Finding, from heritage) (next heritage, descend bool) {
	protected := w.Caller.Protects(p.ID)
	maySpare := !f.Main && !w.IncludeShared
	switch {
	// A run may name its own supervisor.
	case protected != "" && (!f.Main || !p.Tag.Keeper()):
		w.spare(p, job.OfCaller, protected)
		// The other children of an ancestor are the user's other commands.
		// Those of a trainer that feeds quench are the job.
		if !slices.Contains(w.Caller.Ancestors, p.ID) && w.ownWork(p) {
			return heritage{member: true, parent: p}, true
		}
		// If quench was typed into the job's tmux, the job's trainer may be in the next window.
		return heritage{login: SharedDaemon(p, w.Daemons)}, true
	case p.Tag.Keeper() && w.spareAnothersRun(p):
		return heritage{}, true
	case p.Tag.Keeper() && !w.TakeKeepers:
		w.found.Keepers = append(w.found.Keepers, p)
		w.Delegated = append(w.Delegated, p.Label())
		return heritage{run: new(p.Label())}, true
	case maySpare && SharedDaemon(p, w.Daemons):
		w.spare(p, job.Shared, "shared daemon")
		return beneathDaemon(p), true
	case maySpare && w.isService(p, f, from):
		w.spare(p, job.Shared, inUse)
		return w.beneathService(p, from), true
	// An agent is not dumpable, and leads a session.
	case maySpare && p.Hidden && p.SID == p.PID:
		w.spare(p, job.Shared, HiddenLeader)
		return beneathDaemon(p), true
	}
	if from.member && !slices.Contains(f.Evidence, job.ByLineage) {
		f.Evidence = append(slices.Clip(f.Evidence), job.ByLineage)
	}
	m := job.Member{Process: p, Evidence: f.Evidence, Claimed: f.Claimed}
	m.Vouched = from.vouched || OwnAct(f.Evidence) || w.Known[p.ID].Vouched
	w.found.Members = append(w.found.Members, m)
	return heritage{member: true, parent: p, vouched: m.Vouched}, true
}

// keepSheltered spares a process beneath a daemon of the job. Beneath another job's process it is that
// job's, though a new title may have wiped its variables, unless it has been given this job's id again.
func (w *walk) keepSheltered(p *job.Process, f Finding, from heritage) heritage {
	if from.other != nil && f.Standing == Unrelated && w.byVariable() {
		w.spare(p, job.Separate, fmt.Sprintf("runs beneath pid %d, which is another job's", from.other.PID))
		return from
	}
	if from.retry && !slices.Contains(w.BeforeRequeue.Sheltered, p.ID) {
		w.spare(p, job.Suspect, mayBeRetry)
		return from
	}
	w.spare(p, from.shelter.Why, from.shelter.Reason)
	from.other = nil
	return from
}

func beneathDaemon(p *job.Process) heritage {
	reason := fmt.Sprintf("runs beneath %s (pid %d), a shared daemon", p.Program(), p.PID)
	return heritage{shelter: &job.Exempt{Why: job.Shared, Reason: reason}}
}

func (w *walk) spare(p *job.Process, why job.Exemption, reason string) {
	w.found.Spared = append(w.found.Spared, job.Exempt{Process: p, Why: why, Reason: reason})
}
