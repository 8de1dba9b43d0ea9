package engine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
)

// Suspended implements launch.Services.
func (s services) Suspended(id job.ID) bool { return s.e.table.Suspended(id) }

// membersOf looks once for a run's processes.
func (e *Engine) membersOf(run job.Run, want job.Interest) ([]job.Member, error) {
	t := e.runTarget(string(run.ID), run, run.ID.Tag(), run.Policy)
	snapshot, err := e.table.Scan(t.rule.Interest().Union(want))
	if err != nil {
		return nil, err
	}
	return attribute.Members(snapshot, t.rule, e.listing(t.users)).Members, nil
}

// Sleepers implements launch.Services.
func (s services) Sleepers(run job.Run) (sleepers []job.Sleeper) {
	members, err := s.e.membersOf(run, job.Interest{})
	s.e.warn(err)
	for _, m := range members {
		if i, ok := s.e.table.Inspect(m.PID); ok && len(i.Threads) > 0 {
			sleepers = append(sleepers, job.Sleeper{Entry: job.EntryOf(m.Process, ""), State: string(rune(i.Threads[0].State)), Wait: i.Threads[0].Wait})
		}
	}
	return sleepers
}

// BeforeStop implements launch.Services. A failure is only a warning: the stop
// must go ahead.
func (s services) BeforeStop(run job.Run, output *os.File, steering job.Steering) {
	members, err := s.e.membersOf(run, job.Interest{})
	if s.e.warn(err); len(members) == 0 {
		return
	}
	pids := make([]string, len(members))
	for i, m := range members {
		pids[i] = strconv.Itoa(m.PID)
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() { // a second Ctrl-C, or cancel --now, does not wait for it
		for deadline := time.Now().Add(run.BeforeStop.Timeout); ctx.Err() == nil; time.Sleep(25 * time.Millisecond) {
			if by := steering.KillBy(); !by.IsZero() && time.Now().After(by) {
				cancel()
			}
			steering.Report(job.Progress{Job: string(run.ID), Waiting: "--before-stop", Until: deadline})
		}
	}()
	done := s.e.runHook(ctx, hook{
		Teardown: *run.BeforeStop, name: run.ID.Name(), ending: *run.Ending, dir: run.Dir, of: run.ID, output: output,
		env: []string{"QUENCH_PIDS=" + strings.Join(pids, " "), attemptVar(run)},
	})
	if done.State != job.TeardownDone {
		s.e.warn(fmt.Errorf("--before-stop %s", done.State))
	}
}

func attemptVar(run job.Run) string { return job.AttemptVar + "=" + strconv.Itoa(max(run.Attempt, 1)) }

// Replace implements launch.Services.
func (s services) Replace(name string, steering job.Steering) error {
	r, err := s.e.cancelNamed(name, job.Users{UID: s.e.uid}, cancelling{reason: job.ReasonReplaced, steering: steering})
	if _, notFound := errors.AsType[NotFoundError](err); notFound {
		return nil
	}
	// What could not be verified when an old run ended must not bar the name for ever.
	stale := r.Outcome == job.Unverified && len(r.Stopped)+len(r.Errors) == 0
	if err == nil && r.Outcome != job.Gone && !stale {
		err = fmt.Errorf("its outcome is %s. %s", r.Outcome, strings.Join(append(r.Errors, r.Notes...), "; "))
	}
	if err != nil {
		return fmt.Errorf("not starting, since %s could not be replaced: %w", name, err)
	}
	for _, failure := range r.Errors {
		s.e.warn(errors.New(failure))
	}
	return nil
}
