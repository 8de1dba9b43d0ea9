package job

import (
	"slices"
	"time"
)

// StopRecord is what is remembered of a job that an authority has ended.
type StopRecord struct {
	// Authority names the table or scheduler, and Job the job.
	Authority string `json:"authority"`
	Job       string `json:"job"`
	ID        string `json:"id"`
	UID       int    `json:"uid"`
	Boot      string `json:"boot_id"`
	// ExactAuthority means that Authority stands for no owner's former identity.
	ExactAuthority bool `json:"exact_authority,omitempty"`
	// EndSeen is when the job was first found to have ended.
	EndSeen time.Time `json:"end_seen,omitzero"`
	// Outcome is empty until a stop has finished.
	Outcome Outcome `json:"outcome,omitempty"`
	// VerifiedAt is when it was verified gone, in ticks since boot.
	VerifiedAt uint64 `json:"verified_at_ticks,omitempty"`
	// FirstVerifiedAt is the same for the job's first stop, if this is a later one.
	FirstVerifiedAt uint64 `json:"first_verified_at_ticks,omitempty"`
	// Owed means that a stop has begun, and it or its hooks are not finished.
	Owed     bool          `json:"owed,omitempty"`
	Teardown TeardownState `json:"teardown,omitempty"`
	// Command is a hash of that teardown's command. Mirror means that root has run it, and has written this record.
	Command string `json:"teardown_hash,omitempty"`
	Mirror  bool   `json:"mirror,omitempty"`
	// Members are those that an unfinished stop had found. Without their parent,
	// nothing else may tie them to the job.
	Members []ID `json:"members,omitempty"`
	// Workers are those of them that had made a claim.
	Workers []Worker `json:"workers,omitempty"`
	// Suspects were left alone for want of evidence. The teardown waits for them.
	// OnlySuspects means that nothing else has kept the outcome from being gone.
	Suspects     []ID `json:"suspects,omitempty"`
	OnlySuspects bool `json:"only_suspects,omitempty"`
	// TeardownDue and ReportDue say which hooks a quench that has them has had to leave for later.
	TeardownDue bool `json:"teardown_due,omitempty"`
	ReportDue   bool `json:"report_due,omitempty"`
	// Runs are those that it had found inside the job, and left open.
	Runs []RunID `json:"runs,omitempty"`
	// RunsInDoubt are those that it has ended, until they are verified.
	RunsInDoubt []RunID `json:"runs_in_doubt,omitempty"`
	// Adopted is the tag that an earlier release gave them.
	Adopted Tag `json:"adopted_tag,omitempty"`
	// Unstarted means that it was cancelled before it had begun.
	Unstarted bool `json:"unstarted,omitempty"`
	// UnprovenSince is when it was cancelled while live, if nothing has proven it gone since. No older proof counts.
	UnprovenSince time.Time `json:"unproven_since,omitzero"`
	// Reported means that the on-stopped statement has run.
	Reported bool `json:"reported,omitempty"`
	Handover
	// GPU is what the job had on GPUs, until that is seen to be released.
	GPU *GPUClaim `json:"gpu,omitempty"`
}

// Worker is a member, and when it had made its latest claim. With a later one it has moved on.
type Worker struct {
	ID      ID     `json:"process"`
	Claimed Tenure `json:"claimed"`
}

// Unreleased reports whether the job, or a run inside it, has GPU memory that was not seen to come back.
func (r *StopRecord) Unreleased() bool { return r.GPU != nil || len(r.RunsInDoubt) > 0 }

// Remember adds a member to the record, or brings it up to date.
func (r *StopRecord) Remember(m Member) {
	if !slices.Contains(r.Members, m.ID) {
		r.Members = append(r.Members, m.ID)
	}
	if m.Claimed.After(r.ClaimOf(m.ID)) {
		r.Workers = slices.DeleteFunc(slices.Clone(r.Workers), func(w Worker) bool { return w.ID == m.ID })
		r.Workers = append(r.Workers, Worker{m.ID, m.Claimed})
	}
}

// ClaimOf returns what is remembered of a member's claim.
func (r *StopRecord) ClaimOf(id ID) Tenure {
	for _, w := range r.Workers {
		if w.ID == id {
			return w.Claimed
		}
	}
	return Tenure{}
}

// ForgetMembers empties the record's list of them.
func (r *StopRecord) ForgetMembers() {
	r.Members = nil
	r.Workers = nil
}
