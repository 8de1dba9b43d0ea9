package runs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/records"
)

// followPoll is how soon a wait notices that it has been called off, or that a record has changed.
const followPoll = 250 * time.Millisecond

// Followed is a run whose output or end somebody is after.
type Followed struct {
	owner *Owner
	users job.Users
	step  plan.Step
}

// Follow returns the runs that some names and patterns mean: for each name the live one, or else the last.
func (o *Owner) Follow(ctx context.Context, args job.Patterns, users job.Users) (all []*Followed, err error) {
	for _, arg := range args {
		names, err := o.expand(ctx, arg, users)
		if err != nil {
			return nil, err
		}
		var some []*Followed
		for _, name := range names {
			f := &Followed{owner: o, users: users}
			if err := f.find(ctx, name); err != nil {
				return nil, err
			}
			some = append(some, f)
		}
		slices.SortFunc(some, func(a, b *Followed) int { return a.step.Started.Compare(b.step.Started) })
		all = append(all, some...)
	}
	return all, nil
}

// expand returns the names that a pattern stands for, but not that of a run which this quench is a part of.
func (o *Owner) expand(ctx context.Context, arg string, users job.Users) (names []string, err error) {
	if !job.IsPattern(arg) {
		return []string{arg}, nil
	}
	sightings, _, err := o.scan(ctx, records.Query{Closed: true}, users.UID)
	if err != nil {
		return nil, err
	}
	for _, v := range sightings {
		if id := v.id(); users.Covers(v.run.UID) && (job.Patterns{arg}).Match(id) && !o.isInside(id) {
			names = append(names, id.Name())
		}
	}
	if len(names) == 0 {
		return nil, job.NotFoundError{Name: arg, Hint: "no run of yours on this machine matches; see: quench ls -a"}
	}
	return slices.Compact(slices.Sorted(slices.Values(names))), nil
}

func (o *Owner) isInside(id job.RunID) bool {
	return o.host.Getenv(job.MarkerVar) == string(id) || o.host.Getenv(job.HookVar) == string(id)
}

func (f *Followed) find(ctx context.Context, name string) error {
	p, err := f.owner.selectByScan(ctx, name, plan.Order{Users: f.users, Shown: true, DryRun: true})
	if err != nil {
		return err
	}
	f.step = slices.MaxFunc(p.Steps, func(a, b plan.Step) int { return a.Started.Compare(b.Started) })
	f.step.User = f.owner.host.Accounts.Name(f.step.UID)
	f.step.Host = cmp.Or(f.step.Target.Run.Host, f.owner.host.Place.Host)
	f.owner.Describe([]*job.Job{&f.step.Job})
	return nil
}

// Job is the run as it was last seen.
func (f *Followed) Job() job.Job { return f.step.Job }

// Output opens the run's log, at the place where the run began to write.
func (f *Followed) Output() (*os.File, error) {
	run := f.step.Run
	if run == nil || run.Log == "" {
		return nil, fmt.Errorf("%s has no log; only a run that was started with --detach or --log has", f.step.Name)
	}
	store := f.owner.store(*f.step.Target.Run)
	if store == nil {
		return nil, fmt.Errorf("the log of %s is another user's", f.step.Name)
	}
	log, err := store.ReadLog(*run)
	if err != nil {
		return nil, fmt.Errorf("the log of %s: %w", f.step.Name, err)
	}
	if info, err := log.Stat(); err == nil && info.Size() >= run.LogFrom { // Otherwise it has been emptied since.
		_, _ = log.Seek(run.LogFrom, 0) // At worst, earlier output is shown too.
	}
	return log, nil
}

// Await returns the run's record once it is over, teardown included. It signals nothing.
func (f *Followed) Await(ctx context.Context) (job.Run, error) {
	if f.owner.isInside(job.RunID(f.step.ID)) {
		return job.Run{}, job.Usage(errors.New("this quench is a part of " + f.step.Name + ", and would wait for ever"))
	}
	for {
		keepers, run := f.step.Target.Run, f.step.Run
		switch {
		case run != nil && run.Closed && run.Ending != nil && run.Receipt != nil:
			// Its keepers have yet to write their last lines, and to let go of its name and its GPUs.
			brief, cancel := context.WithTimeout(ctx, keeperWait)
			f.awaitExit(brief, keepers.Supervisor, keepers.Guard)
			cancel()
			return *run, nil
		case ctx.Err() != nil:
			return job.Run{}, ctx.Err()
		case kept(*keepers):
			f.awaitExit(ctx, keepers.Supervisor, keepers.Guard)
		case run == nil:
			return job.Run{}, f.lost()
		case f.mayBeConcluded(*run):
			time.Sleep(followPoll)
		default:
			const text = "%s has lost its supervisor and its guard, so nothing will end it; do that with: quench cancel %[1]s"
			return job.Run{}, fmt.Errorf(text, f.step.Name)
		}
		if err := f.find(context.WithoutCancel(ctx), f.step.ID); job.IsNotFound(err) {
			return job.Run{}, f.lost()
		} else if err != nil {
			return job.Run{}, err
		}
	}
}

func (f *Followed) lost() error {
	return fmt.Errorf("%s has left no record, so how it ended is not known", f.step.Name)
}

// mayBeConcluded reports whether a run without a keeper here may have one elsewhere, or a cancel at work on it.
func (f *Followed) mayBeConcluded(run job.Run) bool {
	stopping := run.Ending != nil && time.Since(run.Ending.At) < longestStop(run, job.Override{})
	return stopping || judge.Elsewhere(run, f.owner.host.Place)
}

func (f *Followed) awaitExit(ctx context.Context, keepers ...job.ID) {
	for _, id := range keepers {
		for id.PID != 0 && ctx.Err() == nil && !f.owner.host.Await(id, followPoll) {
			continue
		}
	}
}
