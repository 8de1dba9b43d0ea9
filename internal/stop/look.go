package stop

import (
	"context"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// Preview is what a stop of one target would take.
type Preview struct {
	Facts judge.Facts
	// Seen are its members, and the keepers of the runs inside it.
	Seen []job.Member
	// Err is why the look may have missed some.
	Err error
}

// Look finds the members of targets, in one scan. It acts on no process.
func (s Stopper) Look(ctx context.Context, targets []Target) []Preview {
	trackers := make([]*tracker, len(targets))
	for i, target := range targets {
		trackers[i] = newTracker(s, target)
	}
	previews := make([]Preview, len(targets))
	if len(targets) == 0 {
		return previews
	}
	ctx = withMet(ctx)
	snapshot, err := scan(ctx, s.Host, trackers, job.Interest{Holds: s.Host.Devices.Present()})
	for i, t := range trackers {
		if err != nil {
			previews[i].Facts = judge.Facts{Preview: true, LastScan: judge.ScanFailed, ScanError: err}
			previews[i].Err = err
		} else {
			previews[i] = s.preview(ctx, t, snapshot)
		}
	}
	return previews
}

func (s Stopper) preview(ctx context.Context, t *tracker, snapshot *job.Snapshot) Preview {
	// A plan on a machine that never stands still is a plan all the same.
	f := judge.Facts{Preview: true, LastScan: judge.ScanComplete}
	for _, p := range t.innerRuns(snapshot) {
		f.Supervisors = append(f.Supervisors, p.PID)
		if firstMet(ctx, p) {
			f.Parts = append(f.Parts, s.Nested.PreviewInner(ctx, p, t.innerOverride()))
		}
	}
	t.remember(snapshot)
	for _, m := range t.last.Members {
		f.Members = append(f.Members, judge.Member{Member: m, Liveness: job.Alive})
	}
	f.Spared = t.sparedInOrder()
	f.Gaps = t.gaps(f.Members)
	return Preview{Facts: f, Seen: Seen(t.last), Err: t.failure}
}
