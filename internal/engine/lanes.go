package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/authority/condor"
	"github.com/quench-run/quench/internal/authority/pbs"
	"github.com/quench-run/quench/internal/authority/ray"
	"github.com/quench-run/quench/internal/authority/rows"
	"github.com/quench-run/quench/internal/authority/slurm"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

const (
	// schedulerLimit outlasts the 18 s that squeue takes to give up.
	schedulerLimit = 30 * time.Second
	// earlierSuffix ends the id of what an earlier attempt at a live job has left.
	earlierSuffix = "/earlier"
)

// lane is one authority, and how its jobs are treated.
type lane struct {
	job.Authority
	// label names it to people, and identity in records.
	label, identity string
	// Exactly one of table and scheduler is set.
	table     *rows.Table
	scheduler job.Scheduler
	users     job.Users
	settle    time.Duration
	teardown  *job.Teardown

	mu sync.Mutex
	// absent holds when each job was first seen to be absent.
	absent map[job.Key]time.Time
	// recognised is what it made of snapshot.
	snapshot   *job.Snapshot
	recognised map[int]job.Recognition
}

// Consult sets the authorities that the engine asks. user is as in ListRequest;
// a table still covers only the caller's processes unless it or user says more.
func (e *Engine) Consult(a job.Authorities, user string) error {
	a.Tables = slices.Clone(a.Tables)
	e.authorities, e.lanes = a, nil
	for i, spec := range a.Tables {
		table, err := rows.Open(spec, e.runner)
		if err != nil && a.Optional {
			e.warn(fmt.Errorf("going on without the configured table %s: %w", spec.Table, err))
			continue
		} else if err != nil {
			return Usage(err)
		}
		a.Tables[i].DB = table.DB
		users, err := e.users(cmp.Or(user, spec.User))
		if err != nil {
			return err
		}
		e.lanes = append(e.lanes, &lane{
			Authority: table, table: table, label: table.Label(), identity: table.Identity(), users: users, settle: spec.Settle, teardown: spec.Teardown,
		})
	}
	users, err := e.viewers(user)
	m := e.machine
	kinds := []job.Kind{job.KindRun, rows.Kind}
	for _, s := range []job.Scheduler{ray.New(a.Ray, m), condor.New(e.runner, m), pbs.New(e.runner, m), slurm.New(e.runner, m)} {
		kinds = append(kinds, s.Kind())
		if name := string(s.Kind()); a.Covers(s.Kind()) {
			e.lanes = append(e.lanes, &lane{Authority: s, scheduler: s, label: name, identity: name, users: users, settle: a.Settle, teardown: a.Teardown})
		}
	}
	if !a.Covers(rows.Kind) {
		e.lanes = slices.DeleteFunc(e.lanes, func(l *lane) bool { return l.table != nil })
	}
	if unknown := job.Union(kinds, a.Only)[len(kinds):]; len(unknown) > 0 {
		return Usage(fmt.Errorf("--only %q is none of %v", unknown[0], kinds))
	}
	return err
}

// CheckTables fails on a table that is wrong, and returns those that are down.
// With hooks, it tries the statements that follow a stop too, without running them.
func (e *Engine) CheckTables(hooks bool) (down []error, err error) {
	for _, l := range e.lanes {
		if l.table == nil {
			continue
		}
		err := l.table.Check(context.Background())
		if err == nil && hooks {
			err = l.table.CheckOnStopped(context.Background())
		}
		if _, wrong := errors.AsType[rows.MisconfiguredError](err); wrong {
			return nil, Usage(err)
		} else if err != nil {
			down = append(down, err)
		}
	}
	return down, nil
}

func (e *Engine) lanesInterest() (want job.Interest) {
	for _, l := range e.lanes {
		want = want.Union(l.Interest())
	}
	return want
}

// recognise is Recognise, once for each snapshot however many jobs ask.
func (l *lane) recognise(snapshot *job.Snapshot) map[int]job.Recognition {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.snapshot != snapshot {
		l.snapshot, l.recognised = snapshot, l.Recognise(snapshot)
	}
	return l.recognised
}

// subjects groups the processes that a lane recognises, oldest PID first.
func (l *lane) subjects(snapshot *job.Snapshot) (all []job.Subject) {
	recognised, index := l.recognise(snapshot), map[job.Key]int{}
	for _, p := range snapshot.Processes {
		r := recognised[p.PID]
		if len(r.Evidence) == 0 || !l.users.Covers(p.UID) {
			continue
		}
		if _, seen := index[r.Key]; !seen {
			index[r.Key], all = len(all), append(all, job.Subject{Key: r.Key})
		}
		all[index[r.Key]].Processes = append(all[index[r.Key]].Processes, p)
	}
	return all
}

// owned returns a subject's job, before its authority has been asked.
func (e *Engine) owned(l *lane, subject job.Subject, snapshot *job.Snapshot, c attribute.Context) *found {
	rule := &attribute.OwnerRule{Key: subject.Key, Want: l.Interest(), Found: l.recognise(snapshot)}
	oldest := slices.MinFunc(subject.Processes, func(a, b *job.Process) int { return cmp.Compare(a.Start, b.Start) })
	f := &found{rule: rule, users: l.users, lane: l, subject: subject, Job: job.Job{
		ID: subject.Owner.String(), Name: subject.Owner.ID, Owner: subject.Owner, UID: oldest.UID,
		Started: e.table.Started(oldest.ID), Command: oldest.Command(), Verdict: job.Unknown,
	}}
	c.Users = l.users
	f.Membership = attribute.Members(snapshot.Beneath(subject.Processes), rule, c)
	return f
}

// ask puts subjects to the authority. With patience it takes a second look at
// those that are absent; without, the next call is that look.
func (l *lane) ask(ctx context.Context, subjects []job.Subject, patient bool) []job.Answer {
	if len(subjects) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, schedulerLimit)
	defer cancel()
	answers, now, doubt := l.Ask(ctx, subjects), time.Now(), false
	l.mu.Lock()
	if l.absent == nil {
		l.absent = map[job.Key]time.Time{}
	}
	maps.DeleteFunc(l.absent, func(_ job.Key, since time.Time) bool { return now.Sub(since) > 24*time.Hour })
	for i, raw := range answers {
		key := subjects[i].Key
		answers[i] = judge.Answer(raw, l.absent[key], now)
		if doubt = doubt || raw.Absent && !answers[i].Absent; !raw.Absent {
			delete(l.absent, key)
		} else if l.absent[key].IsZero() {
			l.absent[key] = now
		}
	}
	l.mu.Unlock()
	if doubt && patient {
		time.Sleep(judge.SecondLook)
		return l.ask(ctx, subjects, false)
	}
	return answers
}

// asking is how a lane's jobs are judged.
type asking struct {
	ctx     context.Context
	patient bool
	// attribution is the listing's or the stop's.
	attribution attribute.Context
}

// judgeLane finds a lane's jobs and asks about them. For a table that matches
// by name those are copies of runs, with the row's verdict.
func (e *Engine) judgeLane(l *lane, snapshot *job.Snapshot, runs []*found, how asking) (jobs []*found) {
	if l.table != nil && l.table.ByName() {
		for _, run := range runs {
			if l.users.Covers(run.UID) && (!run.Empty() || len(run.run.keepers()) > 0) {
				f := *run
				f.lane, f.subject = l, job.Subject{Key: l.table.KeyOf(f.Name)}
				jobs = append(jobs, &f)
			}
		}
	}
	for _, subject := range l.subjects(snapshot) {
		if f := e.owned(l, subject, snapshot, how.attribution); !f.Empty() {
			jobs = append(jobs, f)
		}
	}
	var judged []*found
	for i, answer := range l.ask(how.ctx, subjectsOf(jobs), how.patient) {
		judged = append(judged, jobs[i].answered(answer, snapshot, how.attribution)...)
	}
	return judged
}

func subjectsOf(jobs []*found) []job.Subject {
	subjects := make([]job.Subject, len(jobs))
	for i, f := range jobs {
		subjects[i] = f.subject
	}
	return subjects
}

// answered returns the job with its verdict: two jobs, if an earlier attempt
// has left processes beside the current one's.
func (f *found) answered(a job.Answer, snapshot *job.Snapshot, c attribute.Context) (jobs []*found) {
	f.answer, f.Verdict, f.Why = a, a.Verdict, a.Why
	rule, ok := f.rule.(*attribute.OwnerRule)
	if !ok || a.Earlier == nil && (a.Stays == nil || a.Verdict != job.Ended) {
		return []*found{f}
	}
	c.Users = f.users
	part := func(only func(*job.Process) bool) *found {
		narrowed, g := *rule, *f
		narrowed.Only, narrowed.Stays, g.rule = only, a.Stays, &narrowed
		g.Membership = attribute.Members(snapshot.Beneath(f.subject.Processes), &narrowed, c)
		return &g
	}
	if a.Earlier == nil {
		jobs = []*found{part(nil)}
	} else {
		earlier := part(a.Earlier)
		earlier.ID, earlier.Verdict, earlier.Why = f.ID+earlierSuffix, job.Ended, "an earlier attempt; the job is "+a.Why
		jobs = []*found{part(func(p *job.Process) bool { return !a.Earlier(p) }), earlier}
	}
	return slices.DeleteFunc(jobs, func(g *found) bool { return g.Empty() })
}

// stillEnded asks again about jobs that were found to have ended, and returns
// those that still have, with the failures among the rest.
func (l *lane) stillEnded(jobs []*found) (ended []*found, failures []error) {
	for i, a := range l.ask(context.Background(), subjectsOf(jobs), false) {
		switch f := jobs[i]; {
		case a.Failed:
			failures = append(failures, f.failure(a))
		case a.Verdict == job.Ended || a.Earlier != nil && f.answer.Earlier != nil:
			ended = append(ended, f)
		}
	}
	return ended, failures
}

func (f *found) failure(a job.Answer) error {
	if f.lane.table != nil { // it names the table, and is the same for every row
		return errors.New(a.Why)
	}
	return fmt.Errorf("%s is unknown, and was left alone: %s. If you know that it has ended: quench sweep --declare-ended %[1]s", f.ID, strings.TrimSuffix(a.Why, "."))
}
