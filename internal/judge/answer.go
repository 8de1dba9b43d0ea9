package judge

import (
	"fmt"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// SecondLook is the least time between the two sightings of a job's absence.
const SecondLook = 500 * time.Millisecond

// Answer holds back a verdict that rests on absence until that has been seen
// twice. absentSince is the first sighting, if there has been one.
func Answer(a job.Answer, absentSince, now time.Time) job.Answer {
	if a.Absent && (absentSince.IsZero() || now.Sub(absentSince) < SecondLook) {
		return job.Answer{Verdict: job.Unknown, Why: a.Why + ", seen once"}
	}
	return a
}

// Leftover is an ended job, as a sweep must see it before it stops it.
type Leftover struct {
	Members []job.Member
	Answer  job.Answer
	// Record is what is remembered of it, in this boot.
	Record job.StopRecord
	Settle time.Duration
	// Suspect, if set, makes the job one whose id may be used again once it has
	// been stopped, as by a plot of its results. It picks out the processes that
	// are the job all the same.
	Suspect func(*job.Process) bool
}

// Due says when a leftover may be stopped. With a zero time it never may, for
// the reason given.
func Due(l Leftover) (at time.Time, reason string) {
	if verified := l.Record.VerifiedAt; verified != 0 && l.Suspect != nil &&
		!slices.ContainsFunc(l.Members, func(m job.Member) bool { return m.Start < verified || l.Suspect(m.Process) }) {
		return time.Time{}, "started after its job was stopped, and neither holds a GPU nor matches --program; `cancel` of its id stops it"
	}
	// The scheduler's clock may be ahead, but the end was no later than first seen.
	ended := l.Record.EndSeen
	if known := l.Answer.EndedAt; !known.IsZero() && known.Before(ended) {
		ended = known
	}
	return ended.Add(l.Settle), fmt.Sprintf("settling until %s", ended.Add(l.Settle).Format(time.TimeOnly))
}
