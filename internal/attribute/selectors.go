package attribute

import (
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// EnvRule selects by a variable: by its presence, or by its whole value.
type EnvRule struct {
	Key      string
	Value    string
	AnyValue bool
	// Also are the other variables that a process must have.
	Also []EnvRule
}

// Interest implements Rule.
func (r EnvRule) Interest() job.Interest {
	return job.Interest{Env: []string{r.Key + "=" + r.Value}, ContainerEnv: true}
}

// Test implements Rule.
func (r EnvRule) Test(p *job.Process) Finding {
	f := claimed(job.ByMarker)
	for _, wanted := range append([]EnvRule{r}, r.Also...) {
		switch value, ok := p.Env.Lookup(wanted.Key); {
		case !ok:
			f = Finding{}
		case !wanted.AnyValue && value != wanted.Value:
			return Finding{Standing: Foreign, Reason: "has another " + wanted.Key}
		}
	}
	return f
}

// ForEnv returns the rule for all of these together, each KEY or KEY=VALUE.
func ForEnv(first string, others ...string) EnvRule {
	key, value, hasValue := strings.Cut(first, "=")
	rule := EnvRule{Key: key, Value: value, AnyValue: !hasValue}
	for _, other := range others {
		rule.Also = append(rule.Also, ForEnv(other))
	}
	return rule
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
type KnownRule struct {
	// Want is how the job's processes were found, so that one which cannot be read that way is noticed.
	Want job.Interest
}

// Interest implements Rule.
func (r KnownRule) Interest() job.Interest { return r.Want }

// Test implements Rule.
func (KnownRule) Test(*job.Process) Finding { return Finding{} }

// Keeping returns a rule that spares one process, for this reason, and is otherwise the one given.
func Keeping(rule Rule, id job.ID, reason string) Rule { return keeping{rule, id, reason} }

type keeping struct {
	Rule
	id     job.ID
	reason string
}

func (r keeping) Test(p *job.Process) Finding {
	if p.ID == r.id {
		return Finding{Standing: Kept, Reason: r.reason}
	}
	return r.Rule.Test(p)
}
