// Package stop ends jobs. It holds the one stop ladder, the only code that
// signals processes, and the check that their GPU memory came back. It returns
// facts, and leaves it to package judge to say what they mean.
package stop

import (
	"context"
	"iter"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// Grant is how far the permission for a stop reaches.
type Grant int

// The grants. The zero value is the narrowest.
const (
	// Confirmed covers the processes that were seen, and their descendants.
	Confirmed Grant = iota
	// Ended also covers a newcomer, if the job's owner still says that the job has ended.
	Ended
	// Named covers all that matches, for as long as the stop lasts.
	Named
)

// Target is one job that has been chosen.
type Target struct {
	ID    string
	Rule  attribute.Rule
	Users job.Users
	// UID is whose job it is, where that is known.
	UID    int
	Policy job.Policy
	Grant  Grant
	Asked  Asked
	// Halfway, if set, is the lock by which the job's stops keep pace with each other.
	Halfway control.Address
	// Seen are the members that it had when it was chosen.
	Seen []job.Member
	// Inside were the processes of the runs among those.
	Inside []job.InRun
	// Handover is what an earlier stop of it has spared.
	Handover job.Handover
	// Requeued means that the job has been wanted again since that stop.
	Requeued bool
	// Inner is how to stop the runs that are found inside it, and Unfinished are
	// those that an earlier stop has found there and left open.
	Inner      job.Override
	Unfinished []job.RunID

	// Asker and Subject are whom to ask, and about what, under the grant Ended.
	Asker   job.Asker
	Subject job.Subject
	// EndedAt is when its owner says that it has ended, if that is known.
	EndedAt time.Time

	// Run is set for a quench run, whose members carry a tag already. Those of
	// any other job are given one, as Adoption says.
	Run      *job.Run
	Adoption attribute.Adoption

	// Enclosed is the supervisor of a run that is in another container or PID namespace. Its
	// keepers are told only after the first look, which must see what would end with the job.
	Enclosed *job.Process

	// Containers go with the job, if they still run by the start that is given.
	Containers []job.Started

	// Claim, if set, is what it had on GPUs when it was chosen. A run's is in its record.
	Claim *job.GPUClaim

	// Hold, if set, is a member to suspend and spare, for the reason given.
	Hold       job.ID
	HoldReason string

	// KillFirst are members that get KILL in place of a polite signal, so that they cannot exit as if all were well.
	KillFirst []job.ID

	// measuredInside means that Claim covers the processes of its runs too.
	measuredInside bool
	// takeKeepers is as in attribute.Context.
	takeKeepers bool
}

// Seen returns a membership as a Target takes it.
func Seen(m job.Membership) []job.Member {
	seen := slices.Clone(m.Members)
	for _, keeper := range m.Keepers {
		seen = append(seen, job.Member{Process: keeper, Evidence: []job.Evidence{job.ByLineage}})
	}
	return seen
}

// Nested deals with the runs that are found inside other jobs. Those are
// cancelled whole, so that each gets its own teardown.
type Nested interface {
	// CancelInner cancels the run whose tag p has, and PreviewInner plans that.
	CancelInner(ctx context.Context, p *job.Process, override job.Override, steering job.Steering) job.Receipt
	PreviewInner(ctx context.Context, p *job.Process, override job.Override) job.Receipt
	// Abandoned reports whether p is of a foreground run that has lost its supervisor.
	Abandoned(p *job.Process, snapshot *job.Snapshot) bool
	// HandedOver returns what was spared at the end of the run whose tag p has, if that is over.
	HandedOver(p *job.Process) job.Handover
}

// Stopper stops jobs on one machine.
type Stopper struct {
	Host   *host.Host
	Nested Nested
}

// Run takes targets down the ladder together. It yields the index and the facts
// of each as soon as those are complete, while the others go on.
func (s Stopper) Run(ctx context.Context, targets []Target, steering job.Steering) iter.Seq2[int, judge.Facts] {
	return func(yield func(int, judge.Facts) bool) {
		if len(targets) == 0 {
			return
		}
		session := newSession(ctx, s, targets, steering)
		defer session.gauge.Close()
		type finished struct {
			index int
			facts judge.Facts
		}
		results := make(chan finished, len(targets))
		jobs := session.begin()
		for i := range jobs {
			p := session.pursuits[i]
			pacer := &pacer{locks: s.Host.Locks, lock: p.Halfway, asks: p.Policy.Signal != 0, tried: time.Now()}
			jobs[i].KeepPace = pacer.keepPace
			jobs[i].Done = func(result Result) {
				pacer.end()
				go func() { results <- finished{i, session.takePretenders(p, session.facts(p, result))} }()
			}
		}
		go func() {
			All(kernel{s.Host}, jobs, session.look, steering)
			session.gauge.AllStopped()
		}()
		wanted := true
		for range targets {
			result := <-results
			wanted = wanted && yield(result.index, result.facts)
		}
	}
}

// kernel joins the ladder to a host.
type kernel struct{ h *host.Host }

func (k kernel) Send(id job.ID, signals ...job.Signal) error     { return k.h.Signals.Send(id, signals...) }
func (k kernel) Wait(ids []job.ID, limit time.Duration) []job.ID { return k.h.Exits.Wait(ids, limit) }
func (k kernel) KillCgroup(dir string) error                     { return k.h.Signals.KillCgroup(dir) }
func (k kernel) KillGroup(pgid int) error                        { return k.h.Signals.KillGroup(pgid) }
func (kernel) Now() time.Time                                    { return time.Now() }
