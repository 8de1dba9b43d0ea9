package attribute

import (
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// PIDRule selects a process, and a group or session that it leads.
//
// The kernel does not reuse a PID while a group or session still bears it. So
// the number is evidence for as long as something has held it without a break.
type PIDRule struct {
	// Root has no start time if it had died before it was selected.
	Root job.ID

	group, session bool
	// heldAt is a time at which the number was still the root's, in ticks since boot.
	heldAt uint64
	// bound means that a snapshot has shown it held.
	bound bool
	// counters are those at the start of the last snapshot in which the number was held.
	counters job.Counters
	// unproven means that the number may have been free since then.
	unproven bool
	// lappedAt, unless 0, is the start of the latest scan, during which the number may have been given out again.
	lappedAt uint64
}

// ForPID returns the rule for p, which was alive at now.
func ForPID(p *job.Process, now uint64) PIDRule {
	return PIDRule{Root: p.ID, group: p.PGID == p.PID, session: p.SID == p.PID, heldAt: now}
}

// ForDeadPID returns the rule for the group or session that has this number now.
func ForDeadPID(pid int, now uint64) PIDRule {
	return PIDRule{Root: job.ID{PID: pid}, group: true, session: true, heldAt: now}
}

// Interest implements Rule.
func (r PIDRule) Interest() job.Interest {
	want := job.Interest{PIDs: []int{r.Root.PID}}
	if r.group || r.session {
		want.Leaders = want.PIDs
	}
	return want
}

// Bind implements Binder.
func (r PIDRule) Bind(snapshot *job.Snapshot, c Context) (Rule, error) {
	return r.After(snapshot, c), nil
}

// After returns the rule as it stands once a snapshot has shown who has its number.
func (r PIDRule) After(snapshot *job.Snapshot, c Context) PIDRule {
	holders := slices.DeleteFunc(slices.Clone(snapshot.Processes), func(p *job.Process) bool {
		return !slices.Contains([]int{p.PID, p.PGID, p.SID}, r.Root.PID)
	})
	reused := snapshot.Get(r.Root.PID) != nil && !snapshot.Has(r.Root)
	switch {
	// The group of a part of the caller holds the user's other commands.
	case reused || len(holders) == 0 && snapshot.Complete() || c.Caller.Protects(r.Root) != "":
		r = r.withoutGroup()
	case len(holders) == 0: // The scan may have missed them, so it has shown nothing.
	case slices.ContainsFunc(holders, func(p *job.Process) bool { return r.heldSince(p, snapshot, c) }):
		r.unproven = false
		r.heldAt = max(r.heldAt, snapshot.Began)
		r.counters = snapshot.First
	// A group that keeps replacing its processes has no old one, and may never have been tagged.
	case r.notPassed(holders, snapshot) && !c.AllTagged:
		r.heldAt = max(r.heldAt, snapshot.Began)
		r.counters = snapshot.First
	// What a tagged job forks has its tag, and is found by that.
	case c.AllTagged && !r.notPassed(holders, snapshot):
		r = r.withoutGroup()
	default:
		r.unproven = true
		r.counters = job.Counters{}
	}
	r.lappedAt = 0
	passed, sure := snapshot.First.HandedOut(r.Root.PID, snapshot.Last)
	if snapshot.First.PID != 0 && (passed || !sure) {
		r.lappedAt = snapshot.Began
	}
	r.bound = r.bound || len(holders) > 0
	return r
}

func (r PIDRule) withoutGroup() PIDRule {
	r.group = false
	r.session = false
	return r
}

// heldSince reports whether p had the number when that was known to be the root's.
func (r PIDRule) heldSince(p *job.Process, snapshot *job.Snapshot, c Context) bool {
	_, known := c.Known[p.ID]
	// If the root was dead, the user has named whichever group is there first, unless that has formed during the scan.
	passed, sure := snapshot.First.HandedOut(r.Root.PID, snapshot.Last)
	named := r.Root.Start == 0 && (sure && !passed || snapshot.First.PID == 0)
	first := !r.bound && (p.Start <= r.heldAt || named)
	return known || first || p.ID == r.Root || p.Start < r.heldAt
}

// notPassed reports whether the kernel's counter of PIDs has gone on to one of
// the holders since the last snapshot, without passing the root's number.
func (r PIDRule) notPassed(holders []*job.Process, snapshot *job.Snapshot) bool {
	isNew := func(p *job.Process) bool {
		handedOut, _ := r.counters.HandedOut(p.PID, snapshot.Last)
		return handedOut
	}
	passed, sure := r.counters.HandedOut(r.Root.PID, snapshot.Last)
	return sure && !passed && slices.ContainsFunc(holders, isNew)
}

// Test implements Rule.
func (r PIDRule) Test(p *job.Process) Finding {
	var evidence job.Evidence
	switch {
	case p.ID == r.Root:
		return Finding{Standing: Claimed, Evidence: []job.Evidence{job.ByPID}, Main: true}
	case p.Start < r.Root.Start:
		return Finding{}
	case r.group && p.PGID == r.Root.PID:
		evidence = job.ByGroup
	case r.session && p.SID == r.Root.PID:
		evidence = job.BySession
	default:
		return Finding{}
	}
	if r.unproven || r.lappedAt != 0 && p.Start >= r.lappedAt {
		reason := fmt.Sprintf("is in %s %d, but that number may have been reused", evidence, r.Root.PID)
		return Finding{Standing: Doubtful, Why: job.Suspect, Reason: reason}
	}
	return claimed(evidence)
}
