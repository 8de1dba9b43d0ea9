package plan

import (
	"context"
	"reflect"
	"time"

	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/stop"
)

// Owner is whatever jobs run for: quench's own runs, a table, a scheduler. It may
// have the optional interfaces below too. Only Begin may act on a job.
type Owner interface {
	Traits() job.Traits
	// Interest covers the processes of its jobs. A standing one is for a watch,
	// which scans all the time, and so should seldom change.
	Interest(standing bool) job.Interest
	// Find returns its jobs in a snapshot, each with its verdict.
	Find(context.Context, Survey) []Step
	// Names returns what users may call its jobs, without asking about them.
	Names(snapshot *job.Snapshot, ended bool) []string
	// Select plans the cancel of a job, by its id without the prefix. It fails
	// with a job.NotFoundError if there is none.
	Select(ctx context.Context, id string, order Order) (Plan, error)
	// Leftovers says what a sweep does with the jobs that Find has returned.
	Leftovers(ctx context.Context, found []Step, sweep Sweep) Triage
	// Begin records the intent to stop these jobs, and passes on their requests.
	Begin(ctx context.Context, steps []Step, steering job.Steering) []Task
}

// Survey is one look at the machine.
type Survey struct {
	Snapshot *job.Snapshot
	// Caller is spared. For a listing it is only this quench itself.
	Caller job.Caller
	// Ended adds the jobs that are over and have no process.
	Ended bool
	// Patient means that there is time to ask twice.
	Patient bool
	// Standing means that the snapshot is a watch's, and Chores that the owner
	// should also look for the work that no process shows.
	Standing, Chores bool
}

// Sweep is how leftovers are chosen.
type Sweep struct {
	Order
	// Wait is how long the sweep will wait for a job to settle.
	Wait time.Duration
	// Standing is as in Survey.
	Standing bool
	// Holders, if set, is a snapshot in which the jobs were found, and that has every holder of a device.
	Holders *job.Snapshot
}

// Triage is jobs sorted by what a sweep does with them.
type Triage struct {
	Due []Step
	// Left are ended jobs that are not stopped, each with the reason as its Why.
	Left []Step
	// Settling are the ids of those among them that a later sweep will stop.
	Settling []string
	// Doubted are the ids of those among them that may be at work again.
	Doubted []string
	// Unknown are the jobs that nobody can answer for, and Failures why some could not be asked about.
	Unknown  []Step
	Failures []error
	// Gaps are about ended jobs that are not due.
	Gaps []job.Gap
}

// Task is a job whose stop has begun.
type Task struct {
	Step Step
	// Target is what goes down the ladder. It is nil if there is nothing to stop, or Finish sees to that.
	Target *stop.Target
	// Finish does what follows the stop, such as hooks. The facts include the step's doubts.
	Finish func(judge.Facts) job.Receipt
}

// Learner is an owner whose interest may grow with what it sees.
type Learner interface {
	Learn(*job.Snapshot)
}

// Witness is an owner that remembers what each look of a watch shows, however seldom it is asked about its jobs.
type Witness interface {
	Saw(Survey)
}

// Resumer is an owner whose stops can be left unfinished.
type Resumer interface {
	// Unfinished returns the steps that finish them. found are as for Leftovers.
	Unfinished(ctx context.Context, found []Step, order Order) []Step
}

// Followed is an owner that may keep track of its jobs from one pass of a watch to the next.
type Followed interface {
	// Follower returns nil if it does not.
	Follower(interval time.Duration, dryRun bool) Follower
}

// Follower hears what a watch sees and does of one owner's jobs.
type Follower interface {
	// Found comes first in a pass, before any stop is begun.
	Found(*job.Snapshot, []Step)
	// Passed returns the jobs that have turned out to be lost.
	Passed(context.Context, Pass) ([]job.Loss, error)
	// Stopping returns the step with what only the watch knows of its job.
	Stopping(Step) Step
	Stopped(context.Context, Step, job.Receipt)
}

// Pass is what one look of a watch has found.
type Pass struct {
	Snapshot *job.Snapshot
	Found    []Step
	// Stopping reports whether a job's stop was under way during the look, and Owed whether it still needs one.
	Stopping, Owed func(Step) bool
	// HooksDue has the unfinished stops looked at in this very pass.
	HooksDue func()
}

// Tidier is an owner that has things to clear away after a sweep.
type Tidier interface {
	Tidy(context.Context)
}

// Describer is an owner that can tell more about its jobs, at some cost.
type Describer interface {
	// Describe fills in what it can. That is only shown, and is no ground for a signal.
	Describe(jobs []*job.Job)
}

// Declarer is an owner whose jobs can be swept on the caller's word.
type Declarer interface {
	Declared(ctx context.Context, id string, order Order) (Plan, error)
}

// Span is what a job is on other nodes.
type Span struct {
	// Names are what those nodes know it by, if that is not the name given.
	Names []string
	// HereToo means that this node must go by those too, since the name given might mean another job here.
	HereToo bool
	// Nodes are the other nodes that it is on, and Placed means that its owner has said where it is.
	Nodes  []string
	Placed bool
	// Allocations, Occupied and Released are as in job.Resolution, but by single nodes.
	Allocations map[string]string
	Occupied    bool
	Released    bool
	// Growing is as in job.Resolution.
	Growing bool
	// Policy, if set, is its own.
	Policy *job.Policy
	// Refusal, if set, is why the job must not be cancelled on any node.
	Refusal error
}

// Spanner is an owner whose jobs may have processes on other nodes.
type Spanner interface {
	Span(ctx context.Context, id string) (Span, error)
	// RecentNodes returns the other nodes on which its leftovers may be.
	RecentNodes(ctx context.Context) []string
}

// Launching is an owner whose jobs may have begun on other machines, or have started unmarked ranks there.
type Launching interface {
	// Meant returns the ids to send other nodes in place of a name, if these users have jobs of that name here.
	Meant(ctx context.Context, name string, users job.Users) Span
	// Launches describes those of these users' live and recent jobs here that the patterns match.
	Launches(context.Context, job.Patterns, job.Users) []judge.Launch
	// Elsewhere returns one of the caller's that they match and that another machine has open, or nil.
	Elsewhere(job.Patterns) *job.Run
}

// Closer is an owner that may have to be told of a cancel last, once all nodes are cleared.
type Closer interface {
	// Halt keeps a growing job from starting on more nodes until then. It returns a gap if it could not.
	Halt(ctx context.Context, id string) []job.Gap
	// Close adds what came of that to the facts of the whole command. It reports
	// false if it has done nothing.
	Close(
		ctx context.Context, id string, order Order, steering job.Steering, whole judge.Facts, kill Killer,
	) (judge.Facts, bool)
}

// Killer kills what is left of a job on all nodes of a command, without asking its owner.
type Killer func(name string) job.Receipt

// Scan takes a snapshot for these owners. It scans again if what they have seen
// widens their interest, as the sight of HTCondor does to its tracking groups.
func Scan(ctx context.Context, h *host.Host, owners []Owner, want job.Interest) (*job.Snapshot, error) {
	asked := make([]job.Interest, len(owners))
	for i, o := range owners {
		asked[i] = o.Interest(false)
		want = want.Union(asked[i])
	}
	snapshot, err := h.Processes.Scan(ctx, want)
	if err != nil {
		return nil, err
	}
	widened := false
	for i, o := range owners {
		learner, learns := o.(Learner)
		if !learns {
			continue
		}
		learner.Learn(snapshot)
		if now := o.Interest(false); !reflect.DeepEqual(now, asked[i]) {
			want = want.Union(now)
			widened = true
		}
	}
	if widened {
		return h.Processes.Scan(ctx, want)
	}
	return snapshot, nil
}
