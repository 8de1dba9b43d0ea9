package plan

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/stop"
)

// poll is how often a wait looks whether it is over.
const poll = 100 * time.Millisecond

// Executor carries plans out.
type Executor struct {
	stop.Stopper
	Steering job.Steering
	// Finished, if set, gets each job's receipt as soon as that is complete. It is called from many goroutines.
	Finished func(Step, job.Receipt)
}

// Execute waits for the jobs to settle, asks their owners again, records the
// intent, tells the owners, stops the jobs, judges the facts, and runs the hooks.
func (x Executor) Execute(ctx context.Context, p Plan) job.Receipt {
	x.awaitSettling(p.Steps)
	steps, failures := Confirm(ctx, p.Steps)
	gaps := slices.Clone(p.Gaps)
	for _, err := range failures {
		gaps = append(gaps, job.OwnerFailed.Gap(err.Error()))
	}
	groups := byOwner(steps)
	// An owner that is slow to begin holds up the ladder, which all jobs share. It
	// does not hold up the jobs that other owners stop by themselves.
	own := make([][]job.Receipt, len(groups))
	shared := make([][]Task, len(groups))
	var begun, done sync.WaitGroup
	for i, group := range groups {
		begun.Add(1)
		done.Go(func() {
			var direct []Task
			shared[i], direct = split(x.begin(ctx, group))
			begun.Done()
			own[i] = x.Carry(ctx, direct)
		})
	}
	begun.Wait()
	receipts := x.Carry(ctx, slices.Concat(shared...))
	done.Wait()
	if p.Newcomers != nil {
		gaps = append(gaps, p.Newcomers(ctx)...)
	}
	f := judge.OfParts(false, slices.Concat(slices.Concat(own...), receipts), x.stillOpen(ctx, gaps)...)
	f.Left = p.Left
	f.Supervisors = supervisorsOf(steps)
	f.Settling = p.Settling
	return judge.Receipt("", f)
}

func (x Executor) awaitSettling(steps []Step) {
	var at time.Time
	for _, step := range steps {
		if step.NotBefore.After(at) {
			at = step.NotBefore
		}
	}
	for time.Now().Before(at) {
		x.Steering.Report(job.Progress{Waiting: "the jobs to settle", Until: at})
		time.Sleep(min(time.Until(at), poll))
	}
}

// stillOpen leaves out the gaps that are about a process which has died, or does so in time.
func (x Executor) stillOpen(ctx context.Context, gaps []job.Gap) []job.Gap {
	return slices.DeleteFunc(slices.Clone(gaps), func(gap job.Gap) bool {
		if time.Now().Before(gap.Until) {
			wait := job.Progress{Waiting: gap.Process.Describe() + " to end", Until: gap.Until}
			ctx, over := x.Steering.Await(ctx, wait)
			defer over()
			for ctx.Err() == nil && time.Now().Before(gap.Until) && x.Host.MayLive(gap.Process.ID) {
				time.Sleep(poll)
			}
		}
		return gap.Process != nil && x.Host.IsDead(gap.Process.ID)
	})
}

// byOwner groups steps, in the order in which their owners first appear.
func byOwner(steps []Step) (groups [][]Step) {
	for _, step := range steps {
		i := slices.IndexFunc(groups, func(group []Step) bool { return group[0].Owner == step.Owner })
		if i < 0 {
			i = len(groups)
			groups = append(groups, nil)
		}
		groups[i] = append(groups[i], step)
	}
	return groups
}

// Confirm asks again about the jobs whose verdict is stale. It returns the steps
// that still stand, and why some others could not be confirmed.
func Confirm(ctx context.Context, steps []Step) (still []Step, failures []error) {
	for _, group := range byOwner(steps) {
		var stale []Step
		var subjects []job.Subject
		for _, step := range group {
			if step.Stale {
				stale = append(stale, step)
				subjects = append(subjects, step.Subject)
			} else {
				still = append(still, step)
			}
		}
		if len(stale) == 0 {
			continue
		}
		for i, answer := range stale[0].Target.Asker.Ask(ctx, subjects) {
			step := stale[i]
			step.Stale = false
			switch {
			case answer.Failed:
				failures = append(failures, step.Failure(answer))
			case judge.StillOver(step.Answer, answer) || step.Resumed && judge.StopStands(answer):
				still = append(still, step)
			case answer.Earlier != nil:
				failures = append(failures, step.requeued())
			}
		}
	}
	return still, failures
}

// begin begins the steps of one owner.
func (x Executor) begin(ctx context.Context, steps []Step) []Task {
	if owner := steps[0].Owner; owner != nil {
		return owner.Begin(ctx, steps, x.Steering)
	}
	tasks := make([]Task, len(steps))
	for i, step := range steps {
		tasks[i] = Plain(x.Host, step)
	}
	return tasks
}

// Plain begins the stop of a job for which nothing has to be recorded, told or run afterwards.
func Plain(h *host.Host, step Step) Task {
	target := step.Target
	if target.Rule == nil {
		return Task{Step: step, Finish: func(f judge.Facts) job.Receipt { return judge.Receipt(step.ID, f) }}
	}
	release := func() {}
	// Of ten cancels of one process, one asks it to end, and the others only wait and kill.
	if root := step.Root; root.PID != 0 && !target.Policy.Immediate() {
		// Earlier releases take the same lock, so its name never changes.
		name := fmt.Sprintf("{%d %d} %v", root.PID, root.Start, target.Policy.Signal)
		var leading bool
		release, leading = h.Locks.TryLock(h.Address(h.UID, job.NameHash(name)))
		target.Halfway = h.Address(h.UID, job.NameHash(name+" halfway"))
		if !leading {
			target.Policy.Signal = 0
		}
	}
	return Task{Step: step, Target: &target, Finish: func(f judge.Facts) job.Receipt {
		release()
		return judge.Receipt(step.ID, f)
	}}
}

func split(tasks []Task) (withTarget, without []Task) {
	for _, task := range tasks {
		if task.Target != nil {
			withTarget = append(withTarget, task)
		} else {
			without = append(without, task)
		}
	}
	return withTarget, without
}

// Carry sees tasks to their end, all at the same time, and returns their receipts.
func (x Executor) Carry(ctx context.Context, tasks []Task) []job.Receipt {
	receipts := make([]job.Receipt, len(tasks))
	var finishing sync.WaitGroup
	finish := func(i int, f judge.Facts) {
		finishing.Go(func() {
			receipts[i] = tasks[i].Finish(f.With(x.stillOpen(ctx, tasks[i].Step.Doubts)...))
			if x.Finished != nil {
				x.Finished(tasks[i].Step, receipts[i])
			}
		})
	}
	var targets []stop.Target
	var indexes []int
	for i, task := range tasks {
		if task.Target == nil {
			finish(i, judge.OfParts(false, nil))
		} else {
			targets = append(targets, *task.Target)
			indexes = append(indexes, i)
		}
	}
	for n, f := range x.Run(ctx, targets, x.Steering) {
		finish(indexes[n], f)
	}
	finishing.Wait()
	return receipts
}
