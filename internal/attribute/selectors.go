package attribute

import (
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// PIDRule selects a process, and a group or session that it leads. The kernel
// does not reuse a PID while a group or session still bears it.
type PIDRule struct {
	Root job.ID
	// LeadsGroup and LeadsSession are as the root was first seen.
	LeadsGroup, LeadsSession bool
}

// ForPID returns the rule for p.
func ForPID(p *job.Process) PIDRule {
	return PIDRule{Root: p.ID, LeadsGroup: p.PGID == p.PID, LeadsSession: p.SID == p.PID}
}

// Interest implements Rule.
func (r PIDRule) Interest() job.Interest {
	want := job.Interest{PIDs: []int{r.Root.PID}}
	if r.LeadsGroup || r.LeadsSession {
		want.Leaders = want.PIDs
	}
	return want
}

// Test implements Rule.
func (r PIDRule) Test(p *job.Process) Finding {
	switch {
	case p.ID == r.Root:
		return Finding{Standing: Claimed, Evidence: []job.Evidence{job.ByPID}, Main: true}
	case p.PID == r.Root.PID:
		return Finding{Standing: Foreign} // the PID has been reused
	case p.Start < r.Root.Start:
		return Finding{}
	case r.LeadsGroup && p.PGID == r.Root.PID:
		return claimed(job.ByGroup)
	case r.LeadsSession && p.SID == r.Root.PID:
		return claimed(job.BySession)
	}
	return Finding{}
}

// EnvRule selects by a variable: by its presence, or by its whole value.
type EnvRule struct {
	Key      string
	Value    string
	AnyValue bool
}

// Interest implements Rule.
func (r EnvRule) Interest() job.Interest { return job.Interest{Env: []string{r.Key + "=" + r.Value}} }

// Test implements Rule.
func (r EnvRule) Test(p *job.Process) Finding {
	switch value, ok := p.Env.Lookup(r.Key); {
	case !ok:
		return Finding{}
	case r.AnyValue || value == r.Value:
		return claimed(job.ByMarker)
	}
	return Finding{Standing: Foreign, Reason: "has another " + r.Key}
}

// GIDRule selects the processes that have a group.
type GIDRule int

// Interest implements Rule.
func (r GIDRule) Interest() job.Interest { return job.Interest{GIDs: []int{int(r)}} }

// Test implements Rule.
func (r GIDRule) Test(p *job.Process) Finding {
	if slices.Contains(p.Groups, int(r)) {
		return claimed(job.ByGID)
	}
	return Finding{}
}

// AccountRule selects the processes of a UID.
type AccountRule int

// Interest implements Rule.
func (r AccountRule) Interest() job.Interest { return job.Interest{UIDs: []int{int(r)}} }

// Test implements Rule.
func (r AccountRule) Test(p *job.Process) Finding {
	if p.UID == int(r) {
		return claimed(job.ByAccount)
	}
	return Finding{}
}

// TreeRule selects a process and its descendants, but for those that Except
// picks out and all beneath them.
type TreeRule struct {
	Root   job.ID
	Except func(*job.Process) bool
}

// Interest implements Rule.
func (r TreeRule) Interest() job.Interest { return job.Interest{PIDs: []int{r.Root.PID}} }

// Test implements Rule.
func (r TreeRule) Test(p *job.Process) Finding {
	switch {
	case p.ID == r.Root:
		return claimed(job.ByPID)
	case r.Except(p):
		return Finding{Standing: Foreign}
	}
	return Finding{}
}

// KnownRule selects nothing of itself, which leaves a Context's known members.
type KnownRule struct{}

// Interest implements Rule.
func (KnownRule) Interest() job.Interest { return job.Interest{} }

// Test implements Rule.
func (KnownRule) Test(*job.Process) Finding { return Finding{} }
