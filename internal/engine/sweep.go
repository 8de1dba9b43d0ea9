package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/authority/slurm"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// shortSettle is the longest that a sweep waits for a job to settle. Beyond it,
// the job is left to the next sweep.
const shortSettle = 10 * time.Second

// SweepRequest is a sweep, as typed or as sent to another node.
type SweepRequest struct {
	// User is as in ListRequest.
	User     string       `json:"user,omitempty"`
	Override job.Override `json:"override"`
	DryRun   bool         `json:"dry_run,omitempty"`
	// Only is as in Request.
	Only []string `json:"only"`
	// Declared, if set, is the one job to sweep, on the caller's word that it has ended.
	Declared string `json:"declared,omitempty"`
	// MaxStops, unless zero, is how many jobs are too many to be a coincidence.
	MaxStops int `json:"max_stops,omitempty"`
}

// triage sorts jobs by what a sweep does with them.
type triage struct {
	// due may be stopped by at, the latest of their times.
	due []*found
	at  time.Time
	// left are ended jobs that are not stopped, each with the reason as its Why.
	left []*found
	// settling are the ids of those among them that a later sweep will stop.
	settling []string
	failures []error
}

// triage looks at judged jobs. Those that settle within wait count as due.
func (e *Engine) triage(jobs []*found, wait time.Duration, dryRun bool) (t triage) {
	for _, f := range jobs {
		switch {
		case f.answer.Failed:
			t.failures = append(t.failures, f.failure(f.answer))
		case f.lane == nil && e.authorities.Covers(job.KindRun) && f.Verdict == job.Ended && (!f.Empty() || !f.run.run.Closed):
			t.due = append(t.due, f)
		case f.lane != nil && f.Verdict == job.Wanted && !dryRun:
			e.ledger.forget(e.blankRecord(f))
		case f.lane != nil && f.Verdict == job.Ended:
			leftover := e.leftover(f)
			at, reason := judge.Due(leftover)
			if at.IsZero() || time.Until(at) > wait {
				left := *f
				left.Why = reason
				if t.left = append(t.left, &left); !at.IsZero() {
					t.settling = append(t.settling, f.ID)
				}
				continue
			}
			taken, later := f.narrowed(leftover)
			if t.due = append(t.due, taken); at.After(t.at) {
				t.at = at
			}
			if len(later.Members) > 0 {
				t.left = append(t.left, later)
			}
		}
	}
	return t
}

// narrowed splits a job into what a sweep takes, and the later users of its id.
func (f *found) narrowed(l judge.Leftover) (taken, later *found) {
	taken, later = new(*f), new(*f)
	later.Members, later.Why = nil, judge.Later
	rule, ok := f.rule.(*attribute.OwnerRule)
	if !ok || l.Suspect == nil {
		return taken, later
	}
	narrow, parents := *rule, map[int]bool{}
	narrow.Only, taken.rule, taken.Members = l.Takes, &narrow, nil
	for _, m := range f.Members {
		if parents[m.PID] = parents[m.PPID] || l.Takes(m.Process); parents[m.PID] {
			taken.Members = append(taken.Members, m)
		} else {
			later.Members = append(later.Members, m)
		}
	}
	return taken, later
}

func (e *Engine) leftover(f *found) judge.Leftover {
	l := judge.Leftover{Members: f.Members, Answer: f.answer, Settle: f.lane.settle, Record: e.ledger.load(e.blankRecord(f))}
	// An id may be used again, and what was seen of its last job does not count.
	if seen := l.Record.EndSeen; seen.IsZero() || f.Started.After(seen) && f.answer.EndedAt.IsZero() {
		if l.Record.EndSeen = time.Now(); l.Settle > 0 {
			e.ledger.save(l.Record)
		}
	}
	if table := f.lane.table; table != nil {
		l.Suspect = func(p *job.Process) bool { return table.Runs(p) || len(e.holds(p)) > 0 }
	}
	return l
}

// confirmed asks the authorities again, just before the jobs are signalled.
func (e *Engine) confirmed(jobs []*found) (still []*found, failures []error) {
	byLane := map[*lane][]*found{}
	for _, f := range jobs {
		byLane[f.lane] = append(byLane[f.lane], f)
	}
	still = byLane[nil]
	for _, l := range e.lanes {
		ended, failed := l.stillEnded(byLane[l])
		still, failures = append(still, ended...), append(failures, failed...)
	}
	return still, failures
}

// Sweep asks every authority about the jobs on this machine, and stops the leftovers.
func (e *Engine) Sweep(request SweepRequest, steering job.Steering) (job.Receipt, error) {
	c := cancelling{override: request.Override, steering: steering, dryRun: request.DryRun, only: request.Only, swept: true}
	if request.Declared != "" {
		return e.sweepDeclared(request.Declared, c)
	}
	users, err := e.viewers(request.User)
	if err != nil {
		return job.Receipt{}, err
	}
	down, err := e.CheckTables(!c.dryRun)
	if err != nil {
		return job.Receipt{}, err
	}
	v, err := e.survey(surveying{sweep: true, noDevices: true})
	if err != nil {
		return job.Receipt{}, err
	}
	jobs := slices.DeleteFunc(slices.Clone(v.jobs), func(f *found) bool { return f.lane == nil && (f.run == nil || !users.Covers(f.UID)) })
	t := e.triage(jobs, shortSettle, c.dryRun)
	t.due = slices.DeleteFunc(t.due, func(f *found) bool { return !c.agreed(f.ID) })
	if request.MaxStops > 0 && len(t.due) > request.MaxStops {
		t.failures, t.due = append(t.failures, tooMany(len(t.due), request.MaxStops)), nil
	}
	if !c.dryRun && len(t.due) > 0 {
		for time.Now().Before(t.at) {
			steering.Report(job.Progress{Waiting: "the jobs to settle", Until: t.at})
			time.Sleep(min(time.Until(t.at), 100*time.Millisecond))
		}
		var failed []error
		t.due, failed = e.confirmed(t.due)
		t.failures = append(t.failures, failed...)
	}
	receipt := e.stopFound(t.due, c)
	for _, l := range e.lanes {
		receipt.Merge(merged(e.settleOwed(l, v.of(l), c), false))
	}
	if !c.dryRun {
		e.prune()
		e.tidy(v.jobs)
	}
	noteUnswept(&receipt, jobs, t.left, slices.Concat(down, t.failures, v.failures))
	if len(t.settling) > 0 && !c.dryRun {
		receipt.Settling, receipt.Outcome = t.settling, receipt.Outcome.Worse(job.Planned)
	}
	return receipt, nil
}

func tooMany(due, limit int) error {
	return fmt.Errorf("%d jobs have ended at once, more than --max-stops %d, so none was stopped; check them with `quench sweep --dry-run`", due, limit)
}

func noteUnswept(r *job.Receipt, jobs, left []*found, failures []error) {
	for _, f := range left {
		for _, m := range f.Members {
			r.Spared = append(r.Spared, job.Spared{Entry: job.EntryOf(m.Process, f.ID), Reason: f.ID + ": " + f.Why})
		}
	}
	for _, f := range jobs {
		if f.Verdict == job.Unknown && !f.answer.Failed && !f.Empty() {
			r.Notes = append(r.Notes, fmt.Sprintf("%s is unknown, and was left alone: %s", f.ID, f.Why))
		}
	}
	for _, err := range failures {
		r.Fail(err)
		if r.Outcome != job.Planned {
			r.Outcome = r.Outcome.Worse(job.Unverified)
		}
	}
}

// schedulerOf splits an id such as slurm:123.
func (e *Engine) schedulerOf(name string) (l *lane, id string) {
	kind, id, _ := strings.Cut(name, ":")
	i := slices.IndexFunc(e.lanes, func(l *lane) bool { return l.scheduler != nil && l.label == kind })
	if i < 0 || id == "" || strings.HasSuffix(id, earlierSuffix) {
		return nil, ""
	}
	return e.lanes[i], id
}

// jobsOf returns all of a lane's jobs here, without asking about them.
func (e *Engine) jobsOf(l *lane) (jobs []*found, err error) {
	snapshot, err := e.scanFor(func() job.Interest { return l.Interest().Union(job.Interest{Full: true}) }, []*lane{l})
	if err != nil {
		return nil, err
	}
	for _, subject := range l.subjects(snapshot) {
		jobs = append(jobs, e.owned(l, subject, snapshot, e.context(l.users, e.Policy)))
	}
	return jobs, nil
}

func (e *Engine) sweepDeclared(name string, c cancelling) (job.Receipt, error) {
	l, id := e.schedulerOf(name)
	if l == nil || l.scheduler.Kind() == slurm.Kind && !slurm.ValidID(id) {
		return job.Receipt{}, Usage(fmt.Errorf("--declare-ended takes a scheduler's job, such as slurm:123, and not %q", name))
	}
	jobs, err := e.jobsOf(l)
	c.swept = false // there is nobody to ask again
	return e.stopFound(slices.DeleteFunc(jobs, func(f *found) bool { return f.Owner.ID != id && !strings.HasPrefix(f.Owner.ID, id+".") }), c), err
}

// stopFound stops jobs of a survey together.
func (e *Engine) stopFound(jobs []*found, c cancelling) job.Receipt {
	receipts := make([]job.Receipt, len(jobs))
	var orphans []*sighted
	var targets []target
	var ofRows []func()
	for i, f := range jobs {
		leading, after := true, func(*job.Receipt) {}
		if f.lane != nil && !c.dryRun {
			leading, after = e.beginStop(f)
		}
		done := func(r *job.Receipt) {
			after(r)
			c.finished(*r)
		}
		switch receipts[i] = merged(nil, c.dryRun); {
		case f.run != nil && f.lane == nil:
			orphans = append(orphans, f.run)
		case f.run != nil:
			ofRows = append(ofRows, func() {
				receipts[i] = merged(e.cancelRuns([]*sighted{f.run}, c), c.dryRun)
				done(&receipts[i])
			})
		default:
			t := e.ownedTarget(f, c)
			if t.after = done; !leading {
				t.plan.Signal = 0
			}
			targets = append(targets, t)
		}
	}
	awaitIntents(jobs)
	var all sync.WaitGroup
	for _, cancel := range ofRows {
		all.Go(cancel)
	}
	var ofOrphans []job.Receipt
	all.Go(func() {
		lost := c
		if c.swept {
			lost.reason = job.ReasonSupervisorLost
		}
		ofOrphans = e.cancelRuns(orphans, lost)
		for _, r := range ofOrphans {
			c.finished(r)
		}
	})
	others := e.stopAll(targets, c.steering, c.dryRun)
	all.Wait()
	return merged(slices.Concat(receipts, ofOrphans, others), c.dryRun)
}

func (e *Engine) ownedTarget(f *found, c cancelling) target {
	t := e.target(f.ID, f.rule, f.users, c.override)
	t.lane, t.known, t.adopted = f.lane, f.Members, f.adopted
	if c.swept && f.lane != nil {
		t.renew = func() (bool, error) {
			if f.answer.Earlier != nil { // its rule tells the attempts apart
				return true, nil
			}
			a := f.lane.ask(context.Background(), []job.Subject{f.subject}, false)[0]
			if a.Failed {
				return false, errors.New(a.Why)
			}
			return a.Verdict == job.Ended, nil
		}
	}
	return t
}
