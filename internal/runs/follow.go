package runs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"path/filepath"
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
		var some []*Followed
		if job.IsPattern(arg) {
			some, err = o.expand(ctx, arg, users)
		} else {
			some = []*Followed{{owner: o, users: users}}
			err = some[0].find(ctx, arg)
		}
		if err != nil {
			return nil, err
		}
		all = append(all, some...)
	}
	return all, nil
}

// expand returns the runs that a pattern means, oldest first, but not one that this quench is a part of.
func (o *Owner) expand(ctx context.Context, pattern string, users job.Users) ([]*Followed, error) {
	sightings, snapshot, err := o.scan(ctx, records.Query{Closed: true}, users.UID)
	if err != nil {
		return nil, err
	}
	byName := map[string]*Followed{}
	for _, v := range sightings {
		id := v.id()
		if !users.Covers(v.run.UID) || !(job.Patterns{pattern}).Match(id) || o.isInside(id) {
			continue
		}
		step, name := o.step(v, snapshot), fmt.Sprint(v.run.UID, " ", id.Name())
		if other := byName[name]; other == nil || byClaimToName(step, other.step) > 0 {
			byName[name] = &Followed{owner: o, users: users}
			byName[name].see(step)
		}
	}
	if len(byName) == 0 {
		return nil, job.NotFoundError{Name: pattern, Hint: "no run of yours on this machine matches; see: quench ls -a"}
	}
	older := func(a, b *Followed) int { return a.step.Started.Compare(b.step.Started) }
	return slices.SortedFunc(maps.Values(byName), older), nil
}

func (o *Owner) isInside(id job.RunID) bool {
	return o.host.Getenv(job.MarkerVar) == string(id) || o.host.Getenv(job.HookVar) == string(id)
}

func (f *Followed) find(ctx context.Context, name string) error {
	p, err := f.owner.selectByScan(ctx, name, plan.Order{Users: f.users, Shown: true, DryRun: true})
	if err != nil {
		return err
	}
	f.see(slices.MaxFunc(p.Steps, byClaimToName))
	return nil
}

// byClaimToName puts last the run that a name means: the latest, unless that is waiting for a live one.
func byClaimToName(a, b plan.Step) int {
	waitsFor := func(a, b plan.Step) bool { return a.NotBegun && b.Run != nil && !b.Run.Closed }
	switch {
	case waitsFor(a, b):
		return -1
	case waitsFor(b, a):
		return 1
	}
	return a.Started.Compare(b.Started)
}

func (f *Followed) see(step plan.Step) {
	f.step = step
	f.step.User = f.owner.host.Accounts.Name(step.UID)
	f.step.Host = cmp.Or(step.Target.Run.Host, f.owner.host.Place.Host)
	if step.Run == nil {
		f.owner.Describe([]*job.Job{&f.step.Job})
	}
}

// refresh looks at the run again. A record that is closed says all, which saves a scan.
func (f *Followed) refresh(ctx context.Context) error {
	o, id := f.owner, job.RunID(f.step.ID)
	if store := o.store(*f.step.Target.Run); store != nil && id.Valid() {
		if run, err := store.Load(id); err == nil && run.Closed && run.UID == f.step.UID {
			f.see(o.step(&sighting{run: o.sanitised(run), recorded: true, tag: id.Tag()}, job.NewSnapshot(nil)))
			return nil
		}
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return f.find(context.WithoutCancel(ctx), f.step.ID)
}

// Job is the run as it was last seen.
func (f *Followed) Job() job.Job { return f.step.Job }

// Output opens the run's part of its log.
func (f *Followed) Output() (io.ReadCloser, error) {
	run := f.step.Run
	if run == nil || run.Log == "" || run.Log == os.DevNull {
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
	from, to := run.LogFrom, nextUse(store, *run)
	if info, _ := log.Stat(); info == nil || info.Size() < from { // It has been emptied since.
		return log, nil
	}
	return struct {
		io.Reader
		io.Closer
	}{io.NewSectionReader(log, from, to-from), log}, nil
}

// nextUse returns where a later run began to write to the same log, or an offset that no file reaches.
func nextUse(store *records.Store, run job.Run) int64 {
	next := int64(math.MaxInt64)
	ended, _, over := run.Span()
	if !over || filepath.Dir(run.Log) == store.Dir() {
		return next
	}
	all, _ := store.List(records.Query{Closed: true}) // At worst, later output is shown too.
	for _, later := range all {
		if later.Log == run.Log && later.Started.After(ended) && later.LogFrom >= run.LogFrom {
			next = min(next, later.LogFrom)
		}
	}
	return next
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
		case ctx.Err() != nil: // Its record may have been closed meanwhile.
		case kept(*keepers):
			f.awaitExit(ctx, keepers.Supervisor, keepers.Guard)
		case run == nil:
			return job.Run{}, f.lost()
		case f.mayBeConcluded(*run):
			time.Sleep(followPoll)
		default:
			const text = "%s has lost its supervisor and its guard, so nothing will end it; " +
				"do that with: quench cancel %[1]s"
			return job.Run{}, fmt.Errorf(text, f.step.Name)
		}
		if err := f.refresh(ctx); job.IsNotFound(err) {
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
