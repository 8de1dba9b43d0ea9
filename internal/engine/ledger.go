package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// intentWait is how long a stop waits for its intent to reach the disk.
const intentWait = 100 * time.Millisecond

// ledger remembers the stops of the jobs that authorities have ended, so that
// each gets its hooks once, whoever stops it and however often quench dies.
type ledger struct {
	store *records.Store
	warn  func(error)
	// unsaved holds the records that the state folder would not take.
	unsaved sync.Map
}

func (l *ledger) load(blank job.StopRecord) job.StopRecord {
	kept, _ := l.unsaved.Load(blank.Authority + blank.Job)
	r, ok := kept.(job.StopRecord)
	if !ok {
		var err error
		if r, err = l.store.LoadStop(blank.Authority, blank.Job); err != nil {
			if !errors.Is(err, fs.ErrNotExist) {
				l.warn(err)
			}
			return blank
		}
	}
	if r.Boot != blank.Boot { // its ticks mean nothing now
		r.Boot, r.VerifiedAt, r.FirstVerifiedAt, r.Members = blank.Boot, min(r.VerifiedAt, 1), min(r.FirstVerifiedAt, 1), nil
	}
	return r
}

func (l *ledger) save(r job.StopRecord) {
	if err := l.store.SaveStop(r); err != nil {
		l.warn(err)
		l.unsaved.Store(r.Authority+r.Job, r)
	} else {
		l.unsaved.Delete(r.Authority + r.Job)
	}
}

// forget drops the record of a job that is wanted again, unless its stop is unfinished.
func (l *ledger) forget(blank job.StopRecord) {
	if r := l.load(blank); !r.Owed && (r.Outcome != "" || !r.EndSeen.IsZero()) {
		l.drop(r)
	}
}

func (l *ledger) drop(r job.StopRecord) {
	l.unsaved.Delete(r.Authority + r.Job)
	l.warn(l.store.ForgetStop(r.Authority, r.Job))
}

func (l *ledger) owed() []job.StopRecord {
	all, err := l.store.OwedStops()
	l.warn(err)
	for _, kept := range l.unsaved.Range {
		if r, ok := kept.(job.StopRecord); ok && r.Owed {
			all = append(all, r)
		}
	}
	return all
}

// blankRecord is the record of a job of which nothing is remembered.
func (e *Engine) blankRecord(f *found) job.StopRecord {
	r := job.StopRecord{Authority: f.lane.identity, Job: f.ID + " " + f.subject.Scope, ID: f.subject.Owner.ID, UID: f.UID, Boot: e.place.Boot}
	if table := f.lane.table; table != nil {
		r.Job, r.ID = f.subject.Owner.String(), table.IDOf(f.subject.Key)
	}
	return r
}

// lockStop takes the right to signal a job and to run its hooks.
func (e *Engine) lockStop(r job.StopRecord) (release func(), won bool) {
	return control.Lock(e.address(e.uid, job.NameHash(r.Authority+"\x00"+r.Job)))
}

// beginStop records the intent to stop a job. It returns whether this quench is
// the one to signal it, and what must follow the stop.
func (e *Engine) beginStop(f *found) (leading bool, after func(*job.Receipt)) {
	blank, foreign := e.blankRecord(f), f.run == nil && (len(f.Members) > 0 || len(f.Keepers) == 0)
	release, leading := e.lockStop(blank)
	begun := e.ledger.load(blank)
	// Processes from before a verified stop are gone: that stop was this one.
	if begun.VerifiedAt != 0 && slices.ContainsFunc(f.Members, func(m job.Member) bool { return m.Start >= begun.VerifiedAt && e.table.Alive(m.ID) }) {
		first := cmp.Or(begun.FirstVerifiedAt, begun.VerifiedAt)
		begun = blank
		begun.FirstVerifiedAt = first
	}
	f.Members = slices.Concat(f.Members, remembered(begun))
	begun.Owed, begun.Members, begun.Adopted = true, nil, cmp.Or(begun.Adopted, newAdoptedTag())
	for _, m := range f.Members {
		begun.Members = append(begun.Members, m.ID)
	}
	f.adopted = begun.Adopted
	recorded := make(chan struct{})
	go func() {
		defer close(recorded)
		if leading {
			e.ledger.save(begun)
		}
	}()
	f.intent = recorded
	return leading, func(receipt *job.Receipt) {
		<-recorded
		won := leading
		for deadline := time.Now().Add(job.DefaultTeardownTimeout); !won; time.Sleep(20 * time.Millisecond) {
			if release, won = e.lockStop(blank); !won && (time.Now().After(deadline) || !f.lane.hasHooks()) {
				return
			}
		}
		defer release()
		r := e.ledger.load(blank)
		if r.Outcome != receipt.Outcome && (leading || r.Outcome == "") {
			r.Outcome, r.Reported = receipt.Outcome, false
		}
		e.settleUp(f.lane, r, foreign, receipt)
	}
}

func remembered(r job.StopRecord) (members []job.Member) {
	for _, id := range r.Members {
		members = append(members, job.Member{Process: &job.Process{ID: id}, Evidence: []job.Evidence{job.ByLineage}})
	}
	return members
}

// resume finishes a stop of which only the record tells, and returns its receipt.
func (e *Engine) resume(r job.StopRecord, override job.Override, dryRun bool) job.Receipt {
	t := e.target(strings.Fields(r.Job)[0], attribute.KnownRule{}, job.Users{All: true}, override)
	t.known, t.adopted = remembered(r), r.Adopted
	receipt := e.stopAll([]target{t}, job.Steering{}, dryRun)[0]
	if !dryRun && len(receipt.Stopped) == 0 && e.gpus.Present() {
		receipt.Lower(job.Unverified, "what it had on a GPU was known only to the quench that began the stop")
	}
	return receipt
}

// awaitIntents gives the records of these stops a moment to be written.
func awaitIntents(jobs []*found) {
	limit := time.After(intentWait)
	for _, f := range jobs {
		if f.intent != nil {
			select {
			case <-f.intent:
			case <-limit:
				return
			}
		}
	}
}

func (l *lane) hasHooks() bool { return l.teardown != nil || l.table != nil && l.table.OnStopped != "" }

// settleUp runs what is owed after a stop. The caller holds the stop's lock.
// foreign means that the job is no quench run, which has its own teardown.
func (e *Engine) settleUp(l *lane, r job.StopRecord, foreign bool, receipt *job.Receipt) {
	if r.Outcome != job.Survivors && r.VerifiedAt == 0 {
		r.VerifiedAt, r.Members, r.Adopted = e.table.Now(), nil, 0
	}
	if l.teardown != nil && foreign && r.Outcome != job.Survivors && (r.Teardown == "" || r.Teardown == job.TeardownRunning) {
		t := *l.teardown
		if t.State = job.TeardownInterrupted; r.Teardown == "" {
			r.Teardown, r.Owed = job.TeardownRunning, true
			e.ledger.save(r)
			t = e.runHook(context.Background(), hook{
				Teardown: t, name: r.ID, ending: job.Ending{Reason: job.ReasonCancelled, ExitCode: job.ExitCancelled},
				env: []string{"QUENCH_JOB=" + receipt.Jobs[0].ID, "QUENCH_OUTCOME=" + string(r.Outcome)}, output: os.Stderr,
				of: job.RunID("sweep@teardown"),
			})
		}
		r.Teardown, receipt.Jobs[0].Teardown = t.State, &t
		if err := teardownError(receipt.Jobs[0].ID, &t); err != nil {
			receipt.Fail(err)
		}
		e.ledger.save(r)
	}
	r.Owed = r.Outcome == job.Survivors
	if l.table != nil && l.table.OnStopped != "" && !r.Reported {
		err := l.table.Report(context.Background(), r.ID, e.place.Host, r.Outcome)
		if r.Reported = err == nil; err != nil {
			r.Owed = true
			receipt.Fail(fmt.Errorf("--on-stopped for %s failed, and will be tried again: %w", r.ID, err))
		}
	}
	e.ledger.save(r)
}

// settleOwed finishes the stops that an outage or a killed quench has left
// open, of the jobs that are not being swept anyway.
func (e *Engine) settleOwed(l *lane, live []*found, c cancelling) (receipts []job.Receipt) {
	for _, owed := range e.ledger.owed() {
		ongoing := slices.ContainsFunc(live, func(f *found) bool { return f.Verdict == job.Ended && e.blankRecord(f).Job == owed.Job })
		if owed.Authority != l.identity || ongoing && (owed.Outcome == "" || owed.Outcome == job.Survivors) {
			continue
		}
		release, won := e.lockStop(owed)
		if r := e.ledger.load(job.StopRecord{Authority: owed.Authority, Job: owed.Job, Boot: e.place.Boot}); won && r.Owed {
			receipts = append(receipts, e.settleOne(l, r, live, c)...)
		}
		release()
	}
	return receipts
}

// settleOne returns the receipt of one open stop, unless that is left alone.
func (e *Engine) settleOne(l *lane, r job.StopRecord, live []*found, c cancelling) []job.Receipt {
	id := strings.Fields(r.Job)[0]
	if r.Outcome == "" {
		if plan := e.resume(r, c.override, true); len(plan.Stopped) > 0 {
			verdict := e.verdictOn(l, r, live)
			if verdict == job.Wanted && !c.dryRun { // the cancel has been taken back
				e.ledger.drop(r)
			}
			if verdict != job.Ended || !c.agreed(id) {
				return nil
			} else if c.dryRun {
				return []job.Receipt{plan}
			}
		} else if !c.dryRun && slices.ContainsFunc(live, func(f *found) bool { return f.Verdict != job.Ended && e.blankRecord(f).Job == r.Job }) {
			// The job may have begun again, and the hooks would act on its new attempt.
			if e.verdictOn(l, r, live) == job.Wanted {
				e.ledger.drop(r)
			}
			return nil
		}
	}
	if c.dryRun {
		return nil
	}
	receipt := job.NewReceipt(r.Outcome)
	receipt.Jobs = []job.Result{{ID: id, Outcome: r.Outcome}}
	if r.Outcome == "" || r.Outcome == job.Survivors {
		receipt = e.resume(r, c.override, false)
		r.Outcome, r.Reported = receipt.Outcome, r.Reported && r.Outcome == receipt.Outcome
	}
	e.settleUp(l, r, l.table == nil || !l.table.ByName(), &receipt)
	return []job.Receipt{receipt}
}

// verdictOn asks again about a job whose stop was interrupted. A scheduler can be
// asked only about processes that it still recognises; otherwise its word stands.
func (e *Engine) verdictOn(l *lane, r job.StopRecord, live []*found) job.Verdict {
	if l.table != nil {
		return l.ask(context.Background(), []job.Subject{{Key: l.table.KeyOf(r.ID)}}, false)[0].Verdict
	}
	if i := slices.IndexFunc(live, func(f *found) bool { return e.blankRecord(f).Job == r.Job }); i >= 0 {
		return live[i].Verdict
	}
	return job.Ended
}
