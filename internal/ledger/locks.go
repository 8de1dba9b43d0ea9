package ledger

import (
	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/job"
)

// tryLock takes the right to ask one user's processes of a job to end, and to run the hooks.
func (l *Ledger) tryLock(r job.StopRecord, uid int) (release func(), won bool) {
	return l.host.Locks.TryLock(l.host.Address(uid, job.NameHash(key(r))))
}

// tryWaiting takes the lock which shows that a quench is waiting for the one that leads.
func (l *Ledger) tryWaiting(r job.StopRecord, uid int) (release func(), won bool) {
	return l.host.Locks.TryLock(l.host.Address(uid, job.NameHash(key(r)+"\x00waiting")))
}

// Halfway returns the lock by which the quenches that take part in this stop keep pace.
func (e *Entry) Halfway() control.Address {
	partner, _ := e.partner()
	return e.ledger.host.Address(partner.uid, job.NameHash(key(e.Record)+"\x00halfway"))
}

// Lead takes the right to ask a job to end, for a stop of which nothing is recorded.
func (l *Ledger) Lead(blank job.StopRecord) (release func(), won bool) {
	return l.tryLock(blank, l.host.UID)
}

// lock takes the caller's lock, and those of the job's users. It reports whether this quench
// leads. One of several users cannot keep it from that, and so only goes without its polite signal.
func (e *Entry) lock(r job.StopRecord) bool {
	l := e.ledger
	release, won := l.Lead(r)
	if !won {
		return false
	}
	held := []func(){release}
	e.Asked = nil
	for _, s := range e.shares {
		theirs, free := l.tryLock(r, s.uid)
		held = append(held, theirs)
		if !free {
			e.Asked = append(e.Asked, s.uid)
		}
	}
	e.release = func() {
		for _, release := range held {
			release()
		}
	}
	if len(e.shares) == 1 && len(e.Asked) == 1 {
		e.release()
		return false
	}
	return true
}
