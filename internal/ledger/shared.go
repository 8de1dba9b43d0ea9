package ledger

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// Root's watch and a user's cancel may take one job together, and each has a ledger of its
// own. So root takes the lock of each of the job's users beside its own, and reads and writes
// in their ledgers whether the teardown has had its turn. Root may not find a user's ledger,
// so a quench that is kept waiting says so with another lock, and is then left a spare record.

// share is one user's part in a stop.
type share struct {
	uid   int
	store *records.Store
	// since is when the user's youngest member started. A stop that was verified before that is an earlier one.
	since uint64
}

// sharesOf returns nothing unless the caller is root.
func (l *Ledger) sharesOf(members []job.Member) (shares []share) {
	roots := map[int]string{}
	for _, m := range members {
		if l.host.UID != 0 || m.UID <= 0 {
			continue
		}
		i := slices.IndexFunc(shares, func(s share) bool { return s.uid == m.UID })
		if i < 0 {
			i = len(shares)
			shares = append(shares, share{uid: m.UID})
		}
		shares[i].since = max(shares[i].since, m.Start)
		roots[m.UID] = cmp.Or(roots[m.UID], records.DefaultRoot(m.Env.Get))
	}
	for i, s := range shares {
		shares[i].store = l.host.StoreOf(s.uid, roots[s.uid])
	}
	return shares
}

// sharesOfOwed is for an unfinished stop. Its processes may all have gone, so only its user's usual folder is known.
func (l *Ledger) sharesOfOwed(blank job.StopRecord) []share {
	r := l.Load(blank)
	var youngest job.ID
	for _, member := range r.Members {
		youngest.Start = max(youngest.Start, member.Start)
	}
	return l.sharesOf([]job.Member{{Process: &job.Process{ID: youngest, UID: r.UID}}})
}

// partner returns the share whose word on the teardown counts: for root, that of the job's only user.
func (e *Entry) partner() (share, bool) {
	if len(e.shares) == 1 {
		return e.shares[0], true
	}
	h := e.ledger.host
	return share{uid: h.UID, store: h.Store, since: e.superseded + 1}, h.UID != 0
}

// current reports whether a user's record is of this very stop.
func (s share) current(theirs, ours job.StopRecord) bool {
	return theirs.Boot == ours.Boot && theirs.VerifiedAt >= s.since
}

// load returns the user's record of this very stop, or else a blank one.
func (s share) load(ours job.StopRecord) job.StopRecord {
	theirs, err := s.store.LoadStop(ours.Authority, ours.Job)
	if err != nil || !s.current(theirs, ours) {
		return job.StopRecord{}
	}
	return theirs
}

func hashOf(t job.Teardown) string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(t.Command))) }

// withTeardown returns a record that says how far this very teardown has come under either account.
// Root's teardown and a user's are two, unless they are the same command.
func (e *Entry) withTeardown(r job.StopRecord, t job.Teardown) job.StopRecord {
	command := hashOf(t)
	if r.Mirror && r.Command != command {
		r.Teardown = ""
		r.Mirror = false
	}
	partner, believed := e.partner()
	var told []job.StopRecord
	if believed && !e.Leading {
		told = append(told, partner.store.TakeNote(r))
	}
	if r.Teardown != "" {
		return r
	}
	if believed && len(e.shares) == 1 {
		told = append(told, partner.load(r))
	}
	r.Command = command
	for _, theirs := range told {
		if partner.current(theirs, r) && theirs.Command == command {
			r.Teardown = cmp.Or(r.Teardown, theirs.Teardown)
		}
	}
	return r
}

// tell passes on how far the teardown has come. It leaves the rest of a user's work to that user.
func (e *Entry) tell(ours job.StopRecord) {
	shares := e.shares
	if self, isUser := e.partner(); isUser && len(shares) == 0 {
		shares = []share{self}
	}
	for _, s := range shares {
		release, alone := e.ledger.tryWaiting(ours, s.uid)
		release()
		if !alone {
			e.ledger.host.Warn(s.store.LeaveNote(ours))
		}
	}
	for _, s := range e.shares {
		s.mirror(ours)
	}
}

func (s share) mirror(ours job.StopRecord) {
	theirs := s.load(ours)
	if theirs.Teardown != "" && !theirs.Mirror {
		return
	}
	ours.Mirror = true
	ours.Owed = theirs.Owed
	ours.Reported = theirs.Reported
	_ = s.store.SaveStop(ours) // A user who has no state folder keeps no ledger.
}
