package ledger

import (
	"slices"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// A suspect may be a job's, but is left alone for want of evidence. While one
// lives, the job's outcome is unverified and its teardown waits.

// NoteSuspects tells a later stop of the suspects of a job. It reports false if a stop is under way.
func (l *Ledger) NoteSuspects(blank job.StopRecord, suspects []job.ID) (noted bool) {
	release, won := l.Lead(blank)
	defer release()
	if won {
		l.Save(l.withSuspects(l.Load(blank), suspects))
	}
	return won
}

func (l *Ledger) withSuspects(r job.StopRecord, more []job.ID) job.StopRecord {
	r.Suspects = job.Union(r.Suspects, more)
	r = l.withoutDeadSuspects(r)
	if len(r.Suspects) > 0 && r.Outcome == job.Gone {
		r.Outcome = job.Unverified
		r.OnlySuspects = true
		r.Reported = false
	}
	return r
}

func (l *Ledger) withoutDeadSuspects(r job.StopRecord) job.StopRecord {
	r.Suspects = slices.DeleteFunc(slices.Clone(r.Suspects), l.host.IsDead)
	if len(r.Suspects) == 0 && r.OnlySuspects {
		r.Outcome = job.Gone
		r.OnlySuspects = false
		r.Reported = false
	}
	return r
}

// Facts returns what a record says of a stop that is over, apart from its suspects.
func Facts(r job.StopRecord) judge.Facts {
	if r.OnlySuspects {
		return judge.Recorded(job.Gone)
	}
	return judge.Recorded(r.Outcome)
}
