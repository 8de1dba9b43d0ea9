package engine

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/launch"
	"github.com/quench-run/quench/internal/records"
)

// conclusion is the work that follows a run's stop: teardown, then record.
type conclusion struct {
	e *Engine
	launch.Conclusion
	store *records.Store
	// keeper means that this process is the run's supervisor or guard, and so
	// knows about the teardown even if the state folder does not.
	keeper bool
}

// conclude returns the run's final record, which holds the receipt. A run
// with survivors stays open, and its teardown waits for them.
func (e *Engine) conclude(store *records.Store, given launch.Conclusion, keeper bool) job.Run {
	c := &conclusion{e: e, Conclusion: given, store: store, keeper: keeper}
	run, receipt := &c.Run, &c.Receipt
	if earlier, err := store.Load(run.ID); err == nil && earlier.Closed {
		// Another quench has been through all this.
		earlier.Receipt, run.Teardown = receipt, earlier.Teardown
		c.reportTeardown()
		return earlier
	}
	if run.Receipt != nil { // from before the survivors went
		receipt.Stopped = append(run.Receipt.Stopped, receipt.Stopped...)
	}
	run.GPU = receipt.Unreleased
	var claimant job.ID
	if run.Closed = !slices.ContainsFunc(receipt.Survivors, func(s job.Survivor) bool { return s.Host == "" }); run.Closed {
		c.releaseLayers()
		claimant = c.teardown()
	} else if run.Teardown != nil {
		receipt.Notes = append(receipt.Notes, "the teardown of "+run.ID.Name()+" will run when its survivors have gone")
	}
	c.reportTeardown()
	run.Receipt = receipt
	if run.Teardown != nil && run.Teardown.State == job.TeardownRunning {
		return *run // its claimant will save the result
	}
	saved := *run
	saved.Closed = run.Closed && !c.KeepOpen
	err := store.Save(saved)
	if err == nil && claimant.PID != 0 {
		err = store.DropClaim(run.ID, claimant)
	}
	e.warn(err)
	return *run
}

func (c *conclusion) releaseLayers() {
	if c.Receipt.SharedLeft {
		c.Run.SparedAt, c.Run.Sheltered = c.e.table.Now(), job.Union(c.Run.Sheltered, c.Receipt.Sheltered)
	}
	if dir := c.Run.Cgroup; dir != "" {
		if c.Run.UID == c.e.uid && len(c.Receipt.Spared) > 0 {
			cgroup.Vacate(dir)
		}
		cgroup.Remove(dir)
	}
}

func (c *conclusion) setTeardown(state job.TeardownState, code *int) {
	t := *c.Run.Teardown
	t.State, t.ExitCode = state, code
	c.Run.Teardown = &t
}

// teardown sees to it that the teardown has had its one turn. It returns the
// claim to drop once the result is saved.
func (c *conclusion) teardown() job.ID {
	t := c.Run.Teardown
	if t == nil || t.State != job.TeardownPending && t.State != job.TeardownRunning {
		return job.ID{}
	}
	deadline := time.Now().Add(t.Timeout + slack)
	for settled := false; ; {
		claim, err := c.store.ClaimTeardown(c.Run.ID, c.e.self)
		if c.e.warn(err); claim.Finished != nil && claim.Finished.Attempt < c.Run.Attempt {
			claim.Finished = nil // this attempt never reached the disk
		}
		switch {
		case claim.Finished != nil:
			c.Run.Teardown, c.Run.Ending = claim.Finished.Teardown, claim.Finished.Ending
			return job.ID{}
		case claim.Won || claim.Lost() && c.keeper && t.State == job.TeardownPending:
			c.runTeardown()
			return c.e.self
		case err != nil && !c.keeper:
			c.Run.Closed = false
			c.Receipt.Fail(fmt.Errorf("the teardown of %s could not be claimed: %w", c.Run.ID.Name(), err))
			return job.ID{}
		case claim.Lost() || settled:
			c.setTeardown(job.TeardownInterrupted, nil)
			c.limitOrphanedTeardown()
			return claim.By
		case time.Now().After(deadline):
			c.setTeardown(job.TeardownRunning, nil)
			return job.ID{}
		}
		c.Steering.Report(job.Progress{Job: string(c.Run.ID), Waiting: "the teardown", Until: deadline.Add(-slack)})
		// A claimant that has exited may have saved its result just before.
		settled = c.e.await(claim.By, 50*time.Millisecond)
	}
}

// limitOrphanedTeardown gives a teardown that has outlived its quench the rest
// of its time, and no more. How it ends can no longer be known.
func (c *conclusion) limitOrphanedTeardown() {
	tag := c.Run.ID.Tag()
	snapshot, err := c.e.table.Scan(job.Interest{Tags: []job.Tag{tag}, Full: true})
	if err != nil {
		c.e.warn(err)
		return
	}
	for _, p := range snapshot.Processes {
		if p.Tag != tag.As(job.RoleHook) || p.SID != p.PID || p.UID != c.Run.UID || p.Env.Get("QUENCH_REASON") == "" {
			continue
		}
		deadline := c.e.table.Started(p.ID).Add(c.Run.Teardown.Timeout)
		c.Steering.Report(job.Progress{Job: string(c.Run.ID), Waiting: "the teardown", Until: deadline})
		if !c.e.await(p.ID, time.Until(deadline)) {
			t := c.e.target(pidJob(p.PID), attribute.ForPID(p), job.Users{UID: p.UID}, job.Override{Grace: new(time.Duration)})
			c.e.stopAll([]target{t}, c.Steering, false)
		}
		return // a later one is a daemon that it started
	}
}

func (c *conclusion) runTeardown() {
	c.setTeardown(job.TeardownRunning, nil)
	defer c.shelterOutput()()
	run := c.Run
	if c.Announce != nil {
		run.Closed = false
		c.Announce(run)
	}
	c.Steering.Report(job.Progress{Job: string(run.ID), Waiting: "the teardown", Until: time.Now().Add(run.Teardown.Timeout)})
	done := c.e.runHook(context.Background(), hook{
		Teardown: *run.Teardown, name: run.ID.Name(), ending: *run.Ending, dir: run.Dir,
		of: run.ID, as: c.store.Account(), output: c.Output, env: []string{attemptVar(run)},
	})
	c.Run.Teardown = &done
}

// shelterOutput gives the teardown the run's log if its output has no reader, or
// may be about to lose it: Ctrl-C on `quench run … | tee log` ends tee too.
func (c *conclusion) shelterOutput() (done func()) {
	output, ending := c.Output, c.Run.Ending
	signalled := ending.Reason == job.ReasonSignalled || ending.Reason == job.ReasonExited && ending.ExitCode > 128
	doomed := c.keeper && signalled && isPipe(output)
	if !doomed && !unread(output) {
		return func() {}
	}
	log, err := c.store.OpenLog(c.Run.ID)
	if err != nil {
		return func() {}
	}
	c.Output, c.Run.Log = log, log.Name()
	stopRelay := func() {}
	if doomed {
		stopRelay = relay(log, output)
	}
	return func() {
		stopRelay()
		_ = log.Close()
	}
}

func (c *conclusion) reportTeardown() {
	c.Receipt.Jobs[0].Teardown = c.Run.Teardown
	if err := teardownError(c.Run.ID.Name(), c.Run.Teardown); err != nil {
		c.Receipt.Fail(err)
	}
}

func teardownError(name string, t *job.Teardown) error {
	if t == nil {
		return nil
	}
	switch t.State {
	case job.TeardownFailed:
		return fmt.Errorf("the teardown of %s failed with exit %d", name, *t.ExitCode)
	case job.TeardownTimedOut:
		return fmt.Errorf("the teardown of %s was killed after %v; --teardown-timeout allows it more", name, t.Timeout)
	case job.TeardownInterrupted:
		return fmt.Errorf("the teardown of %s was interrupted: its quench died, so it may not have finished. It is not repeated; if need be, run it by hand: %s", name, t.Command)
	case job.TeardownRunning:
		return fmt.Errorf("the teardown of %s is past its time limit, under another quench", name)
	case job.TeardownPending, job.TeardownDone:
	}
	return nil
}
