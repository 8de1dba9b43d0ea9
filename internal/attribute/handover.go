package attribute

import (
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// A shared daemon hands the labels of the job that started it to whatever it
// starts for others. This file tells those strangers from the job's own orphans.

// OwnAct reports whether evidence has what no daemon hands on: a command line, or a claim.
func OwnAct(evidence []job.Evidence) bool {
	return slices.Contains(evidence, job.ByArgument) || slices.Contains(evidence, job.ByClaim)
}

// handedOn weakens a claim on a process that may have its labels from a daemon
// which an earlier stop has spared.
func (w *walk) handedOn(p *job.Process, f Finding) Finding {
	// The user may overrule a comparison that is only a guess. A hidden process has no start time.
	overruled := w.IncludeShared && (p.Hidden || w.Handover.Guessed)
	later := w.Handover.SparedAt != 0 && p.Start > w.Handover.SparedAt && !overruled
	switch {
	case OwnAct(f.Evidence):
		return f
	case !w.IncludeShared && slices.Contains(w.Handover.Sheltered, p.ID):
		return bystander("was spared when the job ended, as another's work")
	case later:
		return bystander("started after the job ended, and may have its tag from a shared daemon")
	}
	return f
}

// byAdoptedTag is the finding about a process with a tag that a stop has given to the job.
// A daemon that was spared before that stop cannot hand on what it never had.
func (w *walk) byAdoptedTag(p *job.Process) Finding {
	if w.movedOnWith(p.Tag) {
		const text = "comes from pid %d, a worker that has moved on, and may be of its next job"
		return Finding{Standing: Doubtful, Why: job.Suspect, Reason: fmt.Sprintf(text, p.Tag.Lineage().PID())}
	}
	handsItOn := func(other *job.Process) bool { return other.Tag == p.Tag && SharedDaemon(other, w.Daemons) }
	if slices.ContainsFunc(w.snapshot.Processes, handsItOn) || slices.Contains(w.Handover.Sheltered, p.ID) {
		return w.handedOn(p, claimed(job.ByTag))
	}
	return claimed(job.ByTag)
}

// movedOnWith reports whether a pooled worker has left the job with this tag, and hands it to its next one.
// That happens if the stop has tagged the worker just after its next claim, which would have taken the tag away.
func (w *walk) movedOnWith(tag job.Tag) bool {
	worker := w.snapshot.Get(tag.Lineage().PID())
	return worker != nil && worker.Tag == tag && w.MovedOn(worker, w.rule.Test(worker))
}

// window returns why a process that began in a tmux or screen window is spared,
// though it has left the server's tree; or an empty reason.
func (w *walk) window(p *job.Process, f Finding, from heritage) (job.Exemption, string) {
	if len(w.servers)+len(w.snapshot.Unread) == 0 && !f.Windowed {
		return 0, ""
	}
	servers := job.WindowOf(p.Env)
	besideMember := from.parent != nil && slices.Equal(servers, job.WindowOf(from.parent.Env))
	if w.IncludeShared || f.Main || besideMember || OwnAct(f.Evidence) || w.Known[p.ID].Vouched {
		return 0, ""
	}
	for _, server := range w.servers {
		if slices.Contains(servers, server.PID) && server.PID != p.PID && server.Start <= p.Start {
			return job.Shared, fmt.Sprintf("started in a window of pid %d, a shared daemon", server.PID)
		}
	}
	_, known := w.Known[p.ID]
	if !known && slices.ContainsFunc(servers, func(pid int) bool { return slices.Contains(w.snapshot.Unread, pid) }) {
		return job.Suspect, "started in a window of a server that could not be read"
	}
	if !known && from.parent == nil && w.mayHideItsWindow(p) {
		return job.Suspect, HiddenWindow
	}
	serverLives := slices.ContainsFunc(servers, func(pid int) bool { return w.snapshot.Get(pid) != nil })
	if f.Windowed && !known && !serverLives && !SharedDaemon(p, w.Daemons) {
		return job.Suspect, ClosedWindow
	}
	return 0, ""
}

// mayHideItsWindow reports whether an orphan whose variables may not be read could have come from a spared server.
func (w *walk) mayHideItsWindow(p *job.Process) bool {
	if !p.EnvRefused || SharedDaemon(p, w.Daemons) {
		return false
	}
	mayHaveStartedIt := func(server job.ID) bool {
		return w.snapshot.Has(server) && multiplexer(w.snapshot.Get(server.PID)) && server.Start <= p.Start
	}
	adopter := w.snapshot.Parent(p)
	inJobsSession := adopter != nil && adopter.SID == p.SID
	return !inJobsSession && slices.ContainsFunc(w.servers, mayHaveStartedIt)
}

// BegunAfterwards reports whether a daemon's process comes from nothing that was beneath it when the job ended.
func BegunAfterwards(p *job.Process, snapshot *job.Snapshot, h job.Handover) bool {
	if h.SparedAt == 0 || h.Guessed || p.Start <= h.SparedAt {
		return false
	}
	for ; p != nil; p = snapshot.Parent(p) {
		if slices.Contains(h.Sheltered, p.ID) {
			return false
		}
	}
	return true
}

// HandoverOf returns what a stop that has spared these processes leaves for the next one.
func HandoverOf(spared []job.Exempt, daemons []string, now uint64) (h job.Handover) {
	for _, p := range spared {
		// What cast doubt on these may be gone by the next stop.
		inDoubt := slices.Contains([]string{submittedJob, HiddenWindow, mayBeRetry}, p.Reason)
		if inDoubt || p.Reason == ClosedWindow && !p.Tag.OfRun() {
			h.Sheltered = append(h.Sheltered, p.ID)
		}
		if p.Why != job.Shared {
			continue
		}
		h.SparedAt = now
		byName := SharedDaemon(p.Process, daemons)
		if byName || p.Reason == inUse {
			h.Daemons = append(h.Daemons, p.ID)
		}
		if !byName && p.Reason != HiddenLeader {
			h.Sheltered = append(h.Sheltered, p.ID)
		}
	}
	return h
}

// BeneathDaemons returns those of some processes that run beneath a handover's daemons.
func BeneathDaemons(processes []*job.Process, h job.Handover) (ids []job.ID) {
	isOther := func(p *job.Process) bool { return !slices.Contains(h.Daemons, p.ID) }
	daemons := slices.DeleteFunc(slices.Clone(processes), isOther)
	for _, p := range job.NewSnapshot(processes).Beneath(daemons).Processes {
		if isOther(p) {
			ids = append(ids, p.ID)
		}
	}
	return ids
}

// SharedOfJob returns what has been spared as shared, and was there before the job ended, as members.
func SharedOfJob(spared []job.Exempt, h job.Handover) (members []job.Member) {
	for _, p := range spared {
		if p.Why == job.Shared && (h.SparedAt == 0 || p.Start <= h.SparedAt) {
			members = append(members, job.Member{Process: p.Process, Evidence: []job.Evidence{job.ByLineage}})
		}
	}
	return members
}
