package job

import (
	"context"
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
	// Inherited means that the process may only have inherited a job's labels. It belongs to none,
	// unless it has been a member already.
	Inherited bool
	// OpensOutput means that the process is the owner's own, and opens the output files of a single job.
	OpensOutput bool
	// Claimed is as in Member. Elsewhere takes its place if that claim is of another authority's job.
	Claimed, Elsewhere Tenure
}

// Idle is the recognition of a pooled worker that has released its claim.
func Idle(claimed Tenure) Recognition { return Recognition{Nameless: true, Claimed: claimed} }

// Subject is a job that an authority is asked about.
type Subject struct {
	Key
	// Processes are those that it recognised.
	Processes []*Process
	// Share, if set, tells apart the parts of a job whose labels several users wear.
	Share string
	// Nameless is as in Recognition. An earlier stop of the job may then have gone by another id.
	Nameless bool
}

// Answer is an authority's word on one job.
type Answer struct {
	Verdict Verdict
	Why     string
	// Began and EndedAt are zero where they are not known.
	Began, EndedAt time.Time
	// ShutdownBy, if set, is until when the scheduler lets an Ended job shut down by itself.
	ShutdownBy time.Time
	// Finishing means that a job is Wanted after its cancel, for last steps that have no time limit.
	Finishing bool
	// Absent means that Ended rests on the job's absence, which has to be seen twice.
	Absent bool
	// Failed means that Unknown is a fault to report, not a job to leave be.
	Failed bool
	// Finished means that a job has run its course, and so has not been requeued. It is
	// Ended only if the user has asked for that.
	Finished bool
	// Unsuccessful means that a Finished job has failed, as one does that is stopped.
	Unsuccessful bool
	// Waiting means that a job which is Wanted is not to be running yet.
	Waiting bool
	// Hint, if set, says why a job that is Wanted looks cancelled, and how to have it taken for that.
	Hint string
	// Closing means that an Ended job is still being cleaned up by its scheduler.
	Closing bool
	// Earlier, if set, picks out the leftovers of an earlier attempt at a job
	// that is wanted.
	Earlier func(*Process) bool
	// Stays, if set, picks out the processes that outlive the job by design.
	Stays func(*Process) bool
}

// Failure is the answer of an authority that could not be asked.
func Failure(err error) Answer { return Answer{Verdict: Unknown, Why: err.Error(), Failed: true} }

// Asker says whether jobs are still wanted.
type Asker interface {
	// Ask answers for each subject, in a number of calls that does not grow with them.
	Ask(context.Context, []Subject) []Answer
}

// Authority is a scheduler or a table: something outside quench that knows
// whether jobs are still wanted. It may have the optional interfaces below too.
type Authority interface {
	Asker
	Traits() Traits
	// Interest covers the processes that it could recognise. It may grow with
	// what Recognise has seen.
	Interest() Interest
	// Recognise returns what it knows of a snapshot's processes, by PID.
	Recognise(*Snapshot) map[int]Recognition
	// Resolve says what an id, as users type it, stands for. It changes nothing.
	Resolve(ctx context.Context, id string, here []Subject) (Resolution, error)
	// Cancel is the authority's own cancel.
	Cancel(ctx context.Context, id string, here []Subject) (Cancellation, error)
}

// Resolution is the jobs that an id stands for, such as an array's tasks.
type Resolution struct {
	IDs, Nodes []string
	// Users are whose jobs those are, by name or number, as far as the authority says.
	Users []string
	// Local are the authority's own names for this node, which need not be its host name.
	Local []string
	// Allocations has, for entries of Nodes, the allocation in which the authority's own transport reaches them.
	Allocations map[string]string
	// Occupied means that the job has processes on its nodes now, though perhaps under another account.
	Occupied bool
	// Released means that the job is ending, and has given up some nodes which are no longer listed.
	Released bool
	// Growing means that some of the jobs still wait for their nodes.
	Growing bool
	// OutOfReach means that its work on this node runs under an account whose processes the caller cannot read.
	OutOfReach bool
	// Proxied are those of the IDs whose work runs as another job, of which nothing is known.
	Proxied []string
}

// Runs reports whether a scheduler says that any of the jobs is running.
func (r Resolution) Runs() bool { return r.Occupied || len(r.Allocations) > 0 }

// Standing is how a row stood before a cancel.
type Standing int

// The standings. The zero value assumes the most.
const (
	RowLive Standing = iota
	RowWaiting
	RowEnded
	RowFinished
)

// Over reports whether the row's job had been cancelled or had finished.
func (s Standing) Over() bool { return s == RowEnded || s == RowFinished }

// Cancellation is what came of an authority's own cancel.
type Cancellation struct {
	// Note tells the user what has changed.
	Note string
	// Unsuccessful is as in Answer.
	Unsuccessful bool
	// Ended means that the authority now answers Ended for the job.
	Ended bool
	// Finished means that it had finished by itself, and that the authority says so from now on.
	Finished bool
	Was      Standing
	// Drivers are processes here that have to be stopped for the cancel to take
	// effect. Apart picks out those of their descendants that are not the job.
	Drivers []*Process
	Apart   func(*Process) bool
}

// Anchored is an authority whose own cancel would end quench too, wherever that is
// at work in the job. Its job is held until every node is cleared, and cancelled last.
type Anchored interface {
	// CancelWaiting cancels those of an id's jobs that have not started.
	CancelWaiting(ctx context.Context, id string) error
	// Anchor returns the process whose exit ends the whole job, if that is here.
	Anchor(Subject) *Process
	// Clients returns the processes here that stand for the job's tasks, and kill those at once if they get a signal.
	Clients(Subject) []ID
	// Scheduler and AnchorName are what users call the authority and that process.
	Scheduler() string
	AnchorName() string
	// HoldReason is why a receipt spares it. Nodes send this text, so it never changes.
	HoldReason() string
	// Inquiry is the command that shows a job's state.
	Inquiry(id string) string
}

// Clustered is a scheduler of which a node may serve several, each with ids of its own.
type Clustered interface {
	// OfAnotherCluster reports whether p is not of the one whose epilog has started this quench.
	OfAnotherCluster(p *Process) bool
}

// Retrier is a scheduler whose labels say which attempt of a job they are from.
type Retrier interface {
	// Attempt is higher for a later attempt, and never below 0. It is not known for a process without those labels.
	Attempt(p *Process) (number int, known bool)
}

// Checker is an authority whose settings can be tried out.
type Checker interface {
	// Check fails with a UsageError if they cannot work. With hooks, it tries
	// what follows a stop too, without running it.
	Check(ctx context.Context, hooks bool) error
}

// Reporter is an authority that can be told how a stop came out.
type Reporter interface {
	Report(ctx context.Context, id, host string, outcome Outcome) error
}

// Notifier is an authority that can say when to ask it again.
type Notifier interface {
	// Listen calls wake for each change, and returns when it can no longer listen.
	Listen(ctx context.Context, wake func()) error
}

// NodeLister is an authority that knows on which machines leftovers may be.
type NodeLister interface {
	Nodes(ctx context.Context, user string) []string
}

// Matcher is an authority whose user says how its processes are recognised.
type Matcher interface {
	// Runs reports whether p is the program that the user has named as the job.
	Runs(p *Process) bool
	// Unmatched explains what to try when no process has this id.
	Unmatched(id string) []string
}

// Machine is what an authority may ask about processes beyond a snapshot.
type Machine interface {
	// Read returns nil for a process that is gone. If the read fails instead, the
	// authority's answer is thrown away, so it need not tell the two apart.
	Read(pid int) *Process
	// Hidden reports whether a process exists that Read cannot see.
	Hidden(pid int) bool
	Started(ID) time.Time
	// As does some reading with the rights of a process's user, and within a deadline.
	As(p *Process, read func() error) error
	// UsesGPU reports whether a process holds memory on an accelerator.
	UsesGPU(*Process) bool
	// Launchers are those of all batch systems.
	Launchers() []Launcher
	// Lists reports whether a list of nodes, such as n[01-03], has this one.
	Lists(nodes, node string) bool
}
