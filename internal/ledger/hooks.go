package ledger

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// Hooks are what follows the stop of one job.
type Hooks struct {
	// Teardown runs once, after the job is gone. Reporter hears of each new outcome. Either may be nil.
	Teardown *job.Teardown
	Reporter job.Reporter
	// AwaitsSuspects means that the teardown waits for the processes that only may be the job's, too.
	AwaitsSuspects bool
	// Recheck, if set, asks the job's owner about it once more. The job may have
	// been requeued during its grace, and the hooks would act on its next attempt.
	Recheck func(context.Context) job.Answer
	// Steering hears of the wait for a teardown.
	Steering job.Steering
}

func (h Hooks) any() bool { return h.Teardown != nil || h.Reporter != nil }

// due notes in a record which of these hooks are still to run. What another quench has noted stays for that one.
func (h Hooks) due(r job.StopRecord) job.StopRecord {
	r.TeardownDue = (r.TeardownDue || h.Teardown != nil) && (r.Teardown == "" || r.Teardown == job.TeardownRunning)
	// The outcome changes when the last suspect has gone.
	r.ReportDue = (r.ReportDue || h.Reporter != nil) && (!r.Reported || r.OnlySuspects)
	return r
}

// Advances reports whether a quench with these hooks has anything to do about an unfinished stop now.
// Earlier releases did not note which hooks were due.
func (l *Ledger) Advances(r job.StopRecord, h Hooks) bool {
	r = l.withoutDeadSuspects(r)
	tearsDown := r.TeardownDue && h.Teardown != nil && len(r.Suspects) == 0
	reports := r.ReportDue && h.Reporter != nil && !r.Reported
	return !Cleared(r) || !r.TeardownDue && !r.ReportDue || tearsDown || reports
}

func (h Hooks) skipped(id string) []job.Gap {
	if !h.any() {
		return nil
	}
	return []job.Gap{job.Remark.Gap(id + " is wanted again, so its hooks were not run")}
}

// runHooks runs what a record owes, and saves it. The caller holds the stop's lock.
func (e *Entry) runHooks(ctx context.Context, id string, r job.StopRecord, f judge.Facts, hooks Hooks) judge.Facts {
	l := e.ledger
	r = e.withHooks(r, hooks)
	r = hooks.due(r)
	due := hooks.Teardown != nil && r.TeardownDue
	waits := due && r.Teardown == "" && len(r.Suspects) > 0
	report := hooks.Reporter != nil && !r.Reported
	r.Owed = true
	f = f.With(judge.SuspectGaps(id, r.Suspects, waits, f.Gaps)...)
	if due && !waits && Cleared(r) && judge.Cleared(f) {
		if gaps, stands := l.recheck(ctx, id, r, hooks); !stands {
			return f.With(gaps...)
		}
		f.Teardown = e.tearDown(ctx, id, &r, hooks)
		f = f.With(judge.TeardownGaps(id, f.Teardown)...)
	}
	if report {
		// A teardown takes time, so the verdict has aged again.
		if gaps, stands := l.recheck(ctx, id, r, hooks); !stands {
			return f.With(gaps...)
		}
		err := hooks.Reporter.Report(ctx, r.ID, l.host.Place.Host, r.Outcome)
		r.Reported = err == nil
		if err != nil {
			text := fmt.Sprintf("--on-stopped for %s failed, and will be tried again: %v", r.ID, err)
			f = f.With(job.StepFailed.Gap(text))
		}
	}
	r = hooks.due(r)
	r.Owed = !Cleared(r) || r.TeardownDue || r.ReportDue
	l.Save(r)
	return f
}

// withHooks returns a record that says how far the teardown of these hooks has come.
func (e *Entry) withHooks(r job.StopRecord, hooks Hooks) job.StopRecord {
	if e.onlyRuns {
		r.Teardown = cmp.Or(r.Teardown, job.TeardownDone)
	}
	if hooks.Teardown != nil {
		r = e.withTeardown(r, *hooks.Teardown)
	}
	return r
}

// recheck reports whether a hook may run now. If not, it has dropped or saved the record.
func (l *Ledger) recheck(ctx context.Context, id string, r job.StopRecord, hooks Hooks) (gaps []job.Gap, stands bool) {
	if hooks.Recheck == nil {
		return nil, true
	}
	switch answer := hooks.Recheck(ctx); {
	case judge.Requeued(answer):
		l.Drop(r)
		return hooks.skipped(id), false
	case answer.Failed:
		l.Save(r)
		const text = "the hooks of %s must wait until it is known not to be requeued, and will be tried again: %s"
		return []job.Gap{job.StepFailed.Gap(fmt.Sprintf(text, id, answer.Why))}, false
	}
	return nil, true
}

// tearDown gives a teardown its one turn. One that was running when its quench died has had it.
func (e *Entry) tearDown(ctx context.Context, id string, r *job.StopRecord, hooks Hooks) *job.Teardown {
	l, t := e.ledger, *hooks.Teardown
	done := t.Reached(job.TeardownInterrupted, nil)
	if r.Teardown == "" {
		r.Teardown = job.TeardownRunning
		l.Save(*r)
		e.tell(*r)
		wait := job.Progress{Job: id, Waiting: job.TheTeardown, Until: time.Now().Add(t.Timeout)}
		ctx, over := hooks.Steering.Await(ctx, wait)
		defer over()
		done = l.host.RunHook(ctx, host.Hook{
			Teardown: t, Name: r.ID, Ending: job.Ending{Reason: job.ReasonCancelled, ExitCode: job.ExitCancelled},
			Env: []string{"QUENCH_JOB=" + id, "QUENCH_OUTCOME=" + string(r.Outcome)},
			Of:  job.RunID("sweep@teardown"), Output: os.Stderr,
		})
	}
	r.Teardown = done.State
	l.Save(*r)
	e.tell(*r)
	return &done
}
