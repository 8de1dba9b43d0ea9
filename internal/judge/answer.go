package judge

import (
	"cmp"
	"fmt"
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

// StillOver reports whether a fresh answer bears out an earlier one that a job, or an attempt at it, had ended.
func StillOver(earlier, fresh job.Answer) bool {
	return fresh.Verdict == job.Ended || fresh.Earlier != nil && earlier.Earlier != nil
}

// Requeued reports whether a job that had ended is to be run again. One that its
// worker has marked as finished on the way out is not.
func Requeued(fresh job.Answer) bool { return fresh.Verdict == job.Wanted && !fresh.Finished }

// StopStands reports whether a stop that was interrupted is still to be finished. A job that has
// succeeded may have had its cancel taken back.
func StopStands(fresh job.Answer) bool { return fresh.Verdict == job.Ended || fresh.Unsuccessful }

// Leftover is an ended job, as a sweep must see it before it stops it.
type Leftover struct {
	Answer job.Answer
	// Record is what is remembered of it, in this boot.
	Record job.StopRecord
	Settle time.Duration
	// Suspect, if set, makes the job one whose id may be used again once it has
	// been stopped, as by a plot of its results. It picks out the processes that
	// are the job all the same.
	Suspect func(*job.Process) bool
}

// Later is why a process that a Leftover does not take is left alone.
const Later = "started after its job was stopped, and neither holds a GPU nor matches --program; " +
	"`cancel` of its id stops it"

// Takes reports whether p is the job, and no later user of its id.
func (l Leftover) Takes(p *job.Process) bool {
	// The teardown of a run inside the job is a part of the job's stop, and what it starts is later all the same.
	earlier := p.Start < l.stoppedAt() && p.Env.Get(job.HookPIDVar) == ""
	return l.stoppedAt() == 0 || earlier || l.Suspect(p)
}

// stoppedAt is since when the id may be in other use, or 0.
func (l Leftover) stoppedAt() uint64 {
	if l.Suspect == nil {
		return 0
	}
	return cmp.Or(l.Record.FirstVerifiedAt, l.Record.VerifiedAt)
}

// Due says when a leftover has had its time to settle, and what to say until then.
func Due(l Leftover) (at time.Time, reason string) {
	// The scheduler's clock may be ahead, but the end was no later than first seen.
	ended := l.Record.EndSeen
	if known := l.Answer.EndedAt; !known.IsZero() && known.Before(ended) {
		ended = known
	}
	if by := l.Answer.ShutdownBy; by.After(ended.Add(l.Settle)) {
		return by, "its scheduler lets it shut down until " + by.Format(time.TimeOnly)
	}
	return ended.Add(l.Settle), fmt.Sprintf("settling until %s", ended.Add(l.Settle).Format(time.TimeOnly))
}
