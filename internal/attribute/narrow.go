package attribute

import (
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// RootsRule selects some processes and their descendants. Unlike PIDRule, it takes no group or session.
type RootsRule []job.ID

// Interest implements Rule.
func (r RootsRule) Interest() (want job.Interest) {
	for _, id := range r {
		want.PIDs = append(want.PIDs, id.PID)
	}
	return want
}

// Test implements Rule.
func (r RootsRule) Test(p *job.Process) Finding {
	if slices.Contains(r, p.ID) {
		return Finding{Standing: Claimed, Evidence: []job.Evidence{job.ByPID}, Main: true}
	}
	return Finding{}
}

// Except returns a rule that leaves these other jobs alone, with their descendants.
func Except(rule Rule, others []job.ID) Rule { return except{rule, others} }

type except struct {
	Rule
	others []job.ID
}

func (r except) Test(p *job.Process) Finding {
	if slices.Contains(r.others, p.ID) {
		return Finding{Standing: Foreign, Reason: "was started as a job of its own"}
	}
	return r.Rule.Test(p)
}

// Narrowed returns a rule that claims only these of the processes that the one given claims, with their descendants.
func Narrowed(rule Rule, roots []job.ID) Rule { return narrowed{rule, roots} }

type narrowed struct {
	rule  Rule
	roots RootsRule
}

func (r narrowed) Interest() job.Interest { return r.roots.Interest() }

func (r narrowed) Test(p *job.Process) Finding {
	f := r.rule.Test(p)
	if f.Standing == Claimed && !slices.Contains(r.roots, p.ID) {
		return Finding{}
	}
	return f
}
