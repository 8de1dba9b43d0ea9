package engine_test

import (
	"context"
	"fmt"
	"maps"
	"slices"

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
func (fakeBoard) Canonical(id string) string                             { return id }

// announcingWatch has the table take announcements, and returns the command that makes them.
func (w *world) announcingWatch() func(*command) {
	w.holdings = map[string]job.Holding{}
	return (*command).watch
}
