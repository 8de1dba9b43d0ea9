package engine_test

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
)

// fakeBoard is the table of a watch that announces its jobs. A cancel on another node would believe it.
// It answers at once, since the fake clock stands still while a goroutine waits for a mutex.
type fakeBoard struct{ *fakeOwner }

func (b fakeBoard) Announce(_ context.Context, _ job.Post, changes []job.Holding) error {
	if err := b.down(); err != nil {
		return err
	}
	for _, h := range changes {
		b.Log(fmt.Sprintf("%v announces that %s is %s", b.quench, h.ID, h.Stage))
		b.locked(func() { b.holdings[h.ID] = h })
		if h.Holds() {
			continue
		}
		of := itsProcesses
		if h.Receipt != nil && h.Receipt.Outcome != job.Gone {
			of = itsProvenMembers
		}
		for _, j := range b.named(func(j *truth) bool { return j.name == h.ID && j.ended }) {
			if left := b.remains(j, of); left != "" {
				b.fail(fmt.Sprintf("the board says that %s is gone, but %s", j.id, left))
			}
		}
	}
	return nil
}

func (b fakeBoard) Own(context.Context, job.Post) (n job.Notice, err error) {
	err = b.down()
	if err == nil {
		b.locked(func() { n.Holdings = slices.Collect(maps.Values(b.holdings)) })
	}
	return n, err
}

func (b fakeBoard) Holders(context.Context, string) (job.Notice, error) {
	return job.Notice{}, b.down()
}

func (fakeBoard) Prune(context.Context) error                            { return nil }
func (fakeBoard) ReportLost(context.Context, string, string, *int) error { return nil }
func (fakeBoard) Spellings(id string) []string                           { return []string{id} }
func (fakeBoard) Canonical(id string) string                             { return id }

// announcingWatch has the table take announcements, and returns the command that makes them.
func (w *world) announcingWatch() func(*command) {
	w.holdings = map[string]job.Holding{}
	return (*command).watch
}

// aRetryStraightAfterItsStop must be on the board within one interval, since a cancel on another node goes by that.
func aRetryStraightAfterItsStop(w *world) func(*command) {
	w.interruptChance = 0
	w.Faults = sim.Faults{}
	w.ownersFail = sim.Window{}
	j := w.newJob(truth{id: "row:runs/" + rowID, name: rowID, uid: alice, hasTeardown: true})
	j.root = w.member(w.shells[alice], j, habits{}, giveRowID)
	w.after(commandsFrom-1, func() { w.setStatus(rowID, job.Ended) })
	stage := func() (stage job.Stage) {
		w.locked(func() { stage = w.holdings[rowID].Stage })
		return stage
	}
	watch := w.announcingWatch()
	return func(c *command) {
		w.after(1, func() {
			for range 100 {
				if stage() != job.StopEnded && w.sleep(10*time.Millisecond) {
					continue
				}
				w.setStatus(rowID, job.Wanted)
				next := w.newJob(truth{id: j.id, name: rowID, uid: alice, hasTeardown: true})
				next.root = w.member(w.shells[alice], next, habits{}, giveRowID)
				if w.sleep(watchInterval+watchInterval/4) && stage() != job.Held {
					w.fail("a retry is not on the board after one interval")
				}
				return
			}
		})
		watch(c)
	}
}

// aCancelBetweenTwoLooks has a user without hooks cancel a row that a watch with hooks has seen.
func aCancelBetweenTwoLooks(w *world) func(*command) {
	j := w.startAttempt()
	w.interruptChance = 0
	// Like a plan, a watch may have seen a process that loses its parent before the stop, and rightly names it.
	w.locked(func() { w.memoryCounts, w.planShown = false, true })
	fails := w.chance(0.3) // The row is marked as failed, and not as cancelled.
	w.locked(func() { w.rowFinishes = fails })
	watch := w.announcingWatch()
	return func(c *command) {
		dryRun := c.dryRun
		w.after(time.Duration(500+w.intN(500))*time.Millisecond+1, func() {
			w.command(alice, withoutHooks, dryRun, false).cancel(job.Selection{Jobs: []string{j.id}}, j)
		})
		w.sometime(0.5, func() { w.command(alice, withoutHooks, dryRun, false).sweep() })
		watch(c)
		tornDown := len(w.named(func(j *truth) bool { return j.teardowns > 0 })) > 0
		// A slow stop may outlast the watch.
		if !tornDown && !dryRun && w.flawless() && w.Faults.Slow == (sim.Window{}) && w.policy.Grace < time.Second {
			w.fail("the watch has not run the teardown of a job that another quench has stopped")
		}
	}
}
