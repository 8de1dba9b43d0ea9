package job

import (
	"context"
	"errors"
	"time"
)

// Key tells one of an authority's jobs from the others on a machine.
type Key struct {
	Owner OwnerID
	// Scope tells apart jobs with one id, such as those of two Ray clusters.
	Scope string
}

// Recognition is which of an authority's jobs a process belongs to. With the
// zero Key it belongs to none, whoever its parent is, like the scheduler's daemons.
type Recognition struct {
	Key
	// Evidence is empty for a process that names the job without being it.
	Evidence []Evidence
	// Nameless means that the key was made up for want of an id. It may be a
	// known job whose other processes have died, so it takes no member away.
	Nameless bool
}

// Subject is a job that an authority is asked about.
type Subject struct {
	Key
	// Processes are those that it recognised.
	Processes []*Process
}

// Answer is an authority's word on one job.
type Answer struct {
	Verdict Verdict
	Why     string
	// EndedAt is zero where the end is not known.
	EndedAt time.Time
	// Absent means that Ended rests on the job's absence, which has to be seen twice.
	Absent bool
	// Failed means that Unknown is a fault to report, not a job to leave be.
	Failed bool
	// Earlier, if set, picks out the leftovers of an earlier attempt at a job
	// that is wanted.
	Earlier func(*Process) bool
	// Stays, if set, picks out the processes that outlive the job by design.
	Stays func(*Process) bool
}

// Failure is the answer of an authority that could not be asked.
func Failure(err error) Answer { return Answer{Verdict: Unknown, Why: err.Error(), Failed: true} }

// ErrNoSuchJob is how an authority answers a cancel of an id that it does not know.
var ErrNoSuchJob = errors.New("no such job")

// ErrAmbiguous is how it answers one that several jobs here have.
var ErrAmbiguous = errors.New("the id is ambiguous")

// Authority knows whether jobs are still wanted.
type Authority interface {
	// Interest covers the processes that it could recognise. It may grow with
	// what Recognise has seen.
	Interest() Interest
	// Recognise returns what it knows of a snapshot's processes, by PID.
	Recognise(*Snapshot) map[int]Recognition
	// Ask answers for each subject, in a number of calls that does not grow with them.
	Ask(context.Context, []Subject) []Answer
}

// Scheduler is an authority that runs the jobs too.
type Scheduler interface {
	Authority
	Kind() Kind
	// Resolve says what an id, as users type it, stands for.
	Resolve(ctx context.Context, id string, here []Subject) (Resolution, error)
	// Cancel is the scheduler's own cancel. It returns processes here that have
	// to be stopped for that to take effect.
	Cancel(ctx context.Context, id string, here []Subject) ([]*Process, error)
	// Nodes returns the machines on which leftovers may be.
	Nodes(ctx context.Context, user string) []string
}

// Resolution is the jobs that an id stands for, such as an array's tasks.
type Resolution struct {
	IDs, Nodes []string
}

// Machine is what an authority may ask about processes beyond a snapshot.
type Machine interface {
	Read(pid int) *Process
	// Hidden reports whether a process exists that Read cannot see.
	Hidden(pid int) bool
	Started(ID) time.Time
	// UsesGPU reports whether a process holds memory on an accelerator.
	UsesGPU(*Process) bool
}

// StopRecord is what is remembered of a job that an authority has ended.
type StopRecord struct {
	// Authority names the table or scheduler, and Job the job.
	Authority string `json:"authority"`
	Job       string `json:"job"`
	ID        string `json:"id"`
	UID       int    `json:"uid"`
	Boot      string `json:"boot_id"`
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
	// Members are those that an unfinished stop had found, and Adopted the tag
	// that it gave them. Without their parent, nothing else may tie them to the job.
	Members []ID `json:"members,omitempty"`
	Adopted Tag  `json:"adopted_tag,omitempty"`
	// Reported means that the on-stopped statement has run.
	Reported bool `json:"reported,omitempty"`
}
