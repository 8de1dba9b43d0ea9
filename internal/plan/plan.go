// Package plan is the one path of every command that stops jobs:
//
//	select -> plan -> execute
//
// It has the Owner interface, behind which runs, rows and schedulers sit, and
// the two things that can be done with a Plan: to show it, and to carry it out.
package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/stop"
)

// Order is how jobs are to be chosen and stopped.
type Order struct {
	Users    job.Users
	Override job.Override
	// Reason, if set, is what a run is told instead of "cancelled".
	Reason job.Reason
	// Automatic means that the jobs are stopped on their owners' word, and not on a user's.
	Automatic bool
	// Declared means that the caller says that the job has just ended, as its scheduler's epilog does.
	Declared bool
	// Watching means that the next pass will look at the jobs again.
	Watching bool
	// Shown means that the plan will be shown, and DryRun that it will not be carried out.
	Shown, DryRun bool
	// Tentative means that a name may be another owner's.
	Tentative bool
	// LiveOnly leaves out a job that is over and concluded.
	LiveOnly bool
	// InFleet, RanksOnly and Follower are as in job.CancelRequest.
	InFleet, RanksOnly, Follower bool
	// Wait is as in job.CancelRequest.
	Wait time.Duration
	// Reached, if set, is closed when every other node has been reached. A
	// scheduler's own cancel waits for that, as it may close them.
	Reached <-chan struct{}
}

// Request is what a user has asked an owner to cancel. The jobs that it stands for share it.
type Request struct {
	ID         string
	Resolution job.Resolution
	// Err is why the owner could not resolve it.
	Err error
}

// Step is one job, as it was seen, with the means to stop it.
type Step struct {
	job.Job
	// Owner is nil for a selection of processes that nobody is known to own.
	Owner  Owner
	Target stop.Target
	Order  Order
	// Request, if set, is to be passed on to the owner before the stop.
	Request *Request
	// Doubts are the gaps that choosing the job has left.
	Doubts []job.Gap

	// Quiet are the jobs for whose idleness it was chosen. They are measured again before any signal.
	Quiet []job.Job
	// NotBefore is when the job has had its time to settle.
	NotBefore time.Time
	// Stale means that the owner must be asked again before any signal.
	Stale bool
	// Resumed means that the step finishes a stop which an earlier command began.
	Resumed bool

	// preview is set by Look.
	preview *judge.Facts
	// HadMembers means that a watch has seen the job with a process outside any run, which may have gone by now.
	HadMembers bool
}

// Under returns the step as an order would have it stopped.
func (s Step) Under(order Order) Step {
	s.Order = order
	s.Target.Policy = s.Target.Policy.With(order.Override)
	s.Target.Inner = order.Override
	s.Target.EndedAt = s.Answer.EndedAt
	return s
}

// Failure says that the owner could not answer for the job.
func (s Step) Failure(answer job.Answer) error {
	if !s.Owner.Traits().Scheduler {
		return errors.New(answer.Why) // It names the table, and is the same for every row.
	}
	const text = "%s is unknown, and was left alone: %s. " +
		"If you know that it has ended: quench sweep --declare-ended %s"
	return fmt.Errorf(text, s.ID, strings.TrimSuffix(answer.Why, "."), job.ShellQuote(s.ID))
}

// requeued is the error for an ended job whose leftovers have become those of an earlier attempt.
func (s Step) requeued() error {
	return fmt.Errorf("%s was left alone, since its job has been requeued meanwhile; run this again", s.ID)
}

// Plan is what a command is going to stop.
type Plan struct {
	Steps []Step
	// Gaps may have kept a job out of the plan.
	Gaps []job.Gap
	// Left and Settling are as in judge.Facts.
	Left     []job.Spared
	Settling []string
	// CheckGPUs is as in job.SweepRequest.
	CheckGPUs bool
	// Searched, if set, are the users whose orphans are worth a word should the plan match nothing.
	Searched *job.Users
	// Newcomers, if set, names the jobs that the selection has come to match by the end of the stop.
	Newcomers func(context.Context) []job.Gap
}

// Add adds the steps and the gaps of another plan.
func (p *Plan) Add(other Plan) {
	p.Steps = append(p.Steps, other.Steps...)
	p.Gaps = append(p.Gaps, other.Gaps...)
}

// Look returns the plan with the processes of each step as they are now. If it is
// carried out, it covers only those and their descendants. Look acts on no process.
func (p Plan) Look(ctx context.Context, stopper stop.Stopper) Plan {
	p.Steps = slices.Clone(p.Steps)
	var targets []stop.Target
	var looked []*Step
	for i := range p.Steps {
		step := &p.Steps[i]
		step.preview = new(judge.OfParts(true, nil))
		if step.Target.Rule != nil {
			targets = append(targets, step.Target)
			looked = append(looked, step)
		}
	}
	for i, preview := range stopper.Look(ctx, targets) {
		step := looked[i]
		step.preview = &preview.Facts
		// All that is ever found of a run descends from its supervisor.
		if step.Target.Run == nil {
			step.Doubts = slices.Concat(step.Doubts, unshown(step.Target.Seen, preview))
			step.Target.Seen = preview.Seen
			step.Target.Grant = stop.Confirmed
		}
	}
	return p
}

// unshown returns a gap for each member that a failed look has lost.
// Nothing may tie it to its job by the time of the stop.
func unshown(seen []job.Member, preview stop.Preview) (gaps []job.Gap) {
	if preview.Err == nil {
		return nil
	}
	for _, m := range seen {
		if !slices.ContainsFunc(preview.Seen, func(shown job.Member) bool { return shown.ID == m.ID }) {
			gaps = append(gaps, job.NewcomerSpared.About(m.Process, "could not be read for the plan; run this again"))
		}
	}
	return gaps
}

// Preview is the receipt of a plan that has been looked at.
func (p Plan) Preview() job.Receipt {
	var parts []job.Receipt
	for _, step := range p.Steps {
		step.preview = cmp.Or(step.preview, &judge.Facts{Preview: true})
		if step.Resumed && len(step.preview.Members) == 0 {
			continue
		}
		doubts := slices.DeleteFunc(slices.Clone(step.Doubts), func(gap job.Gap) bool {
			isIt := func(m judge.Member) bool { return m.ID == gap.Process.ID }
			return gap.Process != nil && slices.ContainsFunc(step.preview.Members, isIt)
		})
		parts = append(parts, judge.Receipt(step.ID, step.preview.With(doubts...)))
	}
	f := judge.OfParts(true, parts, p.Gaps...)
	f.Left = p.Left
	f.Supervisors = supervisorsOf(p.Steps)
	return judge.Receipt("", f)
}

func supervisorsOf(steps []Step) (pids []int) {
	for _, step := range steps {
		if run := step.Target.Run; run != nil {
			pids = append(pids, run.Supervisor.PID)
		}
	}
	return pids
}

// Shown returns the processes of a plan that has been looked at.
func (p Plan) Shown() (ids []job.ID) {
	for _, step := range p.Steps {
		for _, m := range step.Target.Seen {
			ids = append(ids, m.ID)
		}
	}
	return ids
}

// Within returns the part of the plan that a user has agreed to on the strength of an earlier one.
func (p Plan) Within(ctx context.Context, stopper stop.Stopper, consent job.Consent) Plan {
	if consent == nil {
		return p
	}
	shown, listed := consent.Processes(stopper.Host.Place)
	wasShown := map[job.ID]bool{}
	for _, id := range shown {
		wasShown[id] = true
	}
	all := p.Steps
	p.Steps = nil
	for _, step := range all {
		onlyHooks := step.Resumed && len(step.Target.Seen) == 0
		switch {
		case onlyHooks || consent.Covers(step.ID):
			p.Steps = append(p.Steps, step)
		case step.Answer.Earlier != nil && slices.ContainsFunc(step.IDs(), func(id job.ID) bool { return wasShown[id] }):
			p.Gaps = append(slices.Clip(p.Gaps), job.NotAsked.Gap(step.requeued().Error()))
		}
	}
	if !listed {
		return p
	}
	p = p.Look(ctx, stopper)
	for i := range p.Steps {
		target := &p.Steps[i].Target
		target.Seen = slices.DeleteFunc(target.Seen, func(m job.Member) bool { return !wasShown[m.ID] })
	}
	return p
}

// Unseen returns the gaps of a snapshot that may have kept a job of these users from being found.
func Unseen(snapshot *job.Snapshot, users job.Users, found []Step) []job.Gap {
	return slices.DeleteFunc(slices.Clone(snapshot.Gaps), func(gap job.Gap) bool {
		if gap.Kind != job.ReadStuck {
			return gap.Kind != job.ReadFailed
		}
		has := func(step Step) bool { return slices.Contains(step.IDs(), gap.Process.ID) }
		return !users.Covers(gap.Process.UID) || slices.ContainsFunc(found, has)
	})
}
