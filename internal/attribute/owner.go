package attribute

import (
	"cmp"

	"github.com/quench-run/quench/internal/job"
)

// OwnerRule selects the processes that an authority recognises as one job's.
type OwnerRule struct {
	Key  job.Key
	Want job.Interest
	// Found is what the authority made of the snapshot in hand.
	Found map[int]job.Recognition
	// Only, if set, narrows the job to one attempt. Stays is as in job.Answer.
	Only, Stays func(*job.Process) bool
	// Why, if set, is the reason that they stay.
	Why string
}

// Interest implements Rule.
func (r *OwnerRule) Interest() job.Interest { return r.Want }

// Test implements Rule.
func (r *OwnerRule) Test(p *job.Process) Finding {
	found, recognised := r.Found[p.PID]
	switch {
	case found.Key != r.Key && found.Nameless:
		return Finding{}
	case recognised && found.Key != r.Key:
		return Finding{Standing: Foreign}
	case recognised && r.Stays != nil && r.Stays(p):
		return Finding{Standing: Kept, Reason: cmp.Or(r.Why, "outlives its job by design")}
	case r.Only != nil && !r.Only(p):
		return Finding{}
	}
	return claimed(found.Evidence...)
}
