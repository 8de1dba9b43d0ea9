package runs

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/launch"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/records"
	"github.com/quench-run/quench/internal/report"
)

const claimPoll = 50 * time.Millisecond

// conclusion is the work that follows a run's stop: its teardown, then its record.
type conclusion struct {
	launch.Conclusion
	owner *Owner
	host  *host.Host
	store *records.Store
	// keeper means that this process is the run's supervisor or guard, and so
	// knows about the teardown even if the state folder does not.
	keeper bool
	// spared means that the state folder would not take a claim, so that a spare record tells of the teardown.
	spared bool
}

// conclude returns the run's final record, which holds the receipt. A run that
// was not seen to be clear of processes stays open, and its teardown waits.
func (o *Owner) conclude(ctx context.Context, store *records.Store, given launch.Conclusion, keeper bool) job.Run {
	c := &conclusion{Conclusion: given, owner: o, host: o.host, store: store, keeper: keeper}
	run := &c.Run
	if earlier, err := store.Load(run.ID); err == nil && earlier.Closed {
		// Another quench has been through all this.
		run.Teardown = earlier.Teardown
		earlier.Receipt = c.receipt()
		return earlier
	}
	if run.Receipt != nil { // This is not the first try.
		c.Facts.Earlier = run.Receipt.Stopped
		c.Facts.Parts = slices.Concat(judge.ConcludedInside(string(run.ID), *run.Receipt), c.Facts.Parts)
	}
	run.GPU = c.Facts.Unreleased()
	run.Ranks = judge.RanksInDoubt(c.Facts)
	run.OverSSH = run.OverSSH || job.OverSSH.In(c.Facts.Gaps)
	run.Closed = judge.Cleared(c.Facts)
	var claimant job.ID
	if run.Closed {
		run.Cleared = time.Now()
		c.releaseLayers()
		c.releaseContainers()
		claimant = c.teardown(ctx)
	} else if run.Teardown != nil {
		text := "the teardown of " + run.ID.Name() + " will run when its survivors have gone"
		c.Facts = c.Facts.With(job.Remark.Gap(text))
	}
	run.Receipt = c.receipt()
	run.Concluded = time.Now()
	run.Waiting = ""
	c.deliverReceipt()
	if run.Teardown == nil || run.Teardown.State != job.TeardownRunning { // Otherwise its claimant saves the result.
		c.save(claimant)
	}
	return *run
}

func (c *conclusion) receipt() *job.Receipt {
	f := c.Facts.With(judge.TeardownGaps(c.Run.ID.Name(), c.Run.Teardown)...)
	f.Teardown = c.Run.Teardown
	return new(judge.Receipt(string(c.Run.ID), f))
}

// deliverReceipt comes before the record is closed, so that whoever has waited for that finds the file.
func (c *conclusion) deliverReceipt() {
	if c.Run.ReceiptFile == "" {
		return
	}
	var text bytes.Buffer
	code := judge.ExitCode(c.Run)
	err := report.JSON(&text, report.RunReceipt{Receipt: *c.Run.Receipt, Reason: c.Run.Ending.Reason, ExitCode: code})
	if err == nil {
		err = c.store.WriteAside(c.Run.ReceiptFile, text.Bytes())
	}
	if err != nil {
		c.host.Warn(fmt.Errorf("--receipt: %w", err))
	}
}

func (c *conclusion) save(claimant job.ID) {
	saved := c.Run
	saved.Closed = saved.Closed && !c.KeepOpen
	if c.keeper && !saved.Closed {
		saved.Hardware = c.host.Hardware()
	}
	err := c.store.Save(saved)
	switch {
	case err != nil && claimant.PID != 0 && !c.Unrecorded:
		c.host.Warn(c.store.Spare(saved))
	case err == nil && claimant.PID != 0:
		err = c.store.DropClaim(saved.ID, claimant)
		if c.spared || saved.Attempt > 1 {
			c.store.DropSpare(saved.ID)
		}
	}
	c.host.Warn(err)
}

func (c *conclusion) releaseLayers() {
	c.Run.Handover = c.Run.With(c.Facts.Handover)
	if c.Run.Cgroup != "" {
		c.host.Cgroups.Release(c.Run.Cgroup, c.Run.UID, c.Run.UID == c.host.UID && len(c.Facts.Spared) > 0)
	}
}

func (c *conclusion) setTeardown(state job.TeardownState) {
	c.Run.Teardown = new(c.Run.Teardown.Reached(state, nil))
}

// teardown sees to it that the teardown has had its one turn. It returns the
// claim to drop once the result is saved.
func (c *conclusion) teardown(ctx context.Context) job.ID {
	t := c.Run.Teardown
	if t == nil || t.State != job.TeardownPending && t.State != job.TeardownRunning {
		return job.ID{}
	}
	deadline := time.Now().Add(t.Timeout + slack)
	waiting, over := c.await(ctx, deadline.Add(-slack))
	defer over()
	for claimantDied := false; ; {
		claim, err := c.store.ClaimTeardown(c.Run.ID, c.host.Self)
		c.host.Warn(err)
		if claim.Finished != nil && claim.Finished.Attempt < c.Run.Attempt {
			claim.Finished = nil // This attempt never reached the disk.
		}
		switch {
		case claim.Finished != nil:
			c.Run.Teardown = claim.Finished.Teardown
			c.Run.Ending = claim.Finished.Ending
			return job.ID{}
		// It has had its turn while the state folder was away, and so without the ticket.
		case claim.Won && t.State == job.TeardownRunning:
			c.spared = true
			c.setTeardown(job.TeardownInterrupted)
			c.limitOrphanedTeardown(waiting)
			return c.host.Self
		case claim.Won || claim.Lost() && c.keeper && t.State == job.TeardownPending:
			if err != nil {
				c.spareClaim()
			}
			c.runTeardown(waiting)
			return c.host.Self
		case err != nil && !c.keeper:
			c.Run.Closed = false
			text := fmt.Sprintf("the teardown of %s could not be claimed: %v", c.Run.ID.Name(), err)
			c.Facts = c.Facts.With(job.StepFailed.Gap(text))
			return job.ID{}
		case claim.Lost() || claimantDied:
			c.setTeardown(job.TeardownInterrupted)
			c.limitOrphanedTeardown(waiting)
			return cmp.Or(claim.By, c.host.Self)
		case time.Now().After(deadline) || waiting.Err() != nil:
			c.setTeardown(job.TeardownRunning)
			return job.ID{}
		}
		// A claimant that has died may have saved its result just before, so the claim is read once more.
		claimantDied = c.host.Await(claim.By, claimPoll)
	}
}

func (c *conclusion) await(ctx context.Context, until time.Time) (context.Context, func()) {
	return c.Steering.Await(ctx, job.Progress{Job: string(c.Run.ID), Waiting: job.TheTeardown, Until: until})
}

// spareClaim leaves word that the teardown is having its turn, should this keeper die of it.
func (c *conclusion) spareClaim() {
	if c.Unrecorded {
		return
	}
	run := c.Run
	run.Closed = false
	run.Teardown = new(run.Teardown.Reached(job.TeardownRunning, nil))
	c.spared = true
	c.host.Warn(c.store.Spare(run))
}

// limitOrphanedTeardown gives a teardown that has outlived its quench the rest
// of its time, and no more. How it ends can no longer be known.
func (c *conclusion) limitOrphanedTeardown(ctx context.Context) {
	tag := c.Run.ID.Tag()
	now := c.host.Processes.Now()
	snapshot, err := c.host.Processes.Scan(ctx, job.Interest{Tags: []job.Tag{tag}, Full: true})
	if err != nil {
		c.host.Warn(err)
		return
	}
	// Only the first is the teardown. A later one is a daemon that it has started.
	i := slices.IndexFunc(snapshot.Processes, func(p *job.Process) bool {
		return p.Tag == tag.As(job.RoleHook) && p.SID == p.PID && p.UID == c.Run.UID && p.Env.Get("QUENCH_REASON") != ""
	})
	if i < 0 {
		return
	}
	p := snapshot.Processes[i]
	deadline := c.host.Processes.Started(p.ID).Add(c.Run.Teardown.Timeout)
	for !c.host.Await(p.ID, claimPoll) && ctx.Err() == nil && time.Now().Before(deadline) {
		continue
	}
	if c.host.IsDead(p.ID) {
		return
	}
	step := plan.Selected(c.host, job.PIDJob(p.PID), attribute.ForPID(p, now), job.Users{UID: p.UID})
	step = step.Under(plan.Order{Override: job.Override{Grace: new(time.Duration)}})
	c.owner.executor(c.Steering).Execute(context.WithoutCancel(ctx), plan.Plan{Steps: []plan.Step{step}})
}

func (c *conclusion) runTeardown(ctx context.Context) {
	c.setTeardown(job.TeardownRunning)
	restore := c.shelterOutput()
	defer restore()
	run := c.Run
	if c.Announce != nil {
		run.Closed = false
		c.Announce(run)
	}
	c.Run.Teardown = new(c.host.RunHook(ctx, host.Hook{
		Teardown: *run.Teardown, Name: run.ID.Name(), Ending: *run.Ending, Dir: run.Dir,
		Of: run.ID, As: c.store.Account(), Output: c.Output, Env: hookEnv(run),
	}))
}

func hookEnv(run job.Run) []string {
	return append([]string{job.AttemptVar + "=" + strconv.Itoa(max(run.Attempt, 1))}, run.GPUEnv...)
}
