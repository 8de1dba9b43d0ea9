package consult

import (
	"context"
	"fmt"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// This file writes to the board what a follower knows.

const (
	pruneEvery = time.Hour
	// checkEvery is after how many beats a watch makes sure that the board agrees with it.
	checkEvery = 10
)

// send writes the changes, or a heartbeat if that is due.
func (f *follower) send(ctx context.Context) error {
	f.sending.Lock()
	defer f.sending.Unlock()
	f.reconcile(ctx)
	changes := f.takeUnsent()
	if !f.terms.Announce || len(changes) == 0 && time.Now().Before(f.nextBeat) {
		return nil
	}
	// Passes come once a beat, so one that is a little early must count too.
	f.nextBeat = time.Now().Add(f.post.Beat * 3 / 4)
	err := f.board.Announce(ctx, f.post, changes)
	if err != nil {
		f.resend(changes)
		f.nextCheck = time.Time{} // The board may lose more before it answers again.
		return fmt.Errorf("--announce: %w", err)
	}
	if time.Now().After(f.nextPrune) {
		f.nextPrune = time.Now().Add(pruneEvery)
		f.host.Warn(f.board.Prune(ctx))
	}
	return nil
}

// reconcile mends what the board has lost or regained without an error, as when it was restored from a backup.
func (f *follower) reconcile(ctx context.Context) {
	if !f.terms.Announce || time.Now().Before(f.nextCheck) {
		return
	}
	f.nextCheck = time.Now().Add(checkEvery * f.post.Beat)
	notice, _ := f.board.Own(ctx, f.post) // After a failure, all that is held is sent again.
	isLive := func(stage job.Stage) bool { return stage == job.Held || stage == job.StopBegun }
	listed := map[string]job.Stage{}
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, h := range notice.Holdings {
		listed[h.ID] = h.Stage
		if isLive(h.Stage) {
			f.takeOver(h)
		}
	}
	for id, j := range f.jobs {
		if listed[id] != j.Stage && (isLive(j.Stage) || isLive(listed[id])) {
			j.unsent = true
		}
	}
}

func (f *follower) takeUnsent() (changes []job.Holding) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, j := range f.jobs {
		if j.unsent {
			j.unsent = false
			changes = append(changes, j.Holding)
		}
	}
	return changes
}

// resend has these changes sent again.
func (f *follower) resend(changes []job.Holding) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, h := range changes {
		if f.jobs[h.ID] == nil {
			f.jobs[h.ID] = &followed{Holding: h}
		}
		f.jobs[h.ID].unsent = true
	}
}
