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
// own. So for a job that is one user's, root takes that user's lock beside its own, and
// reads and writes in that user's ledger whether the teardown has had its turn.

// share is the user with whom root shares a stop.
type share struct {
	uid   int
	store *records.Store
	// since is when the job's youngest member started. A stop that was verified before that is an earlier one.
	since uint64
}

// shareOf returns nil unless the caller is root, and the job's processes are those of one other user.
func (l *Ledger) shareOf(members []job.Member) *share {
	theirs := slices.DeleteFunc(slices.Clone(members), func(m job.Member) bool { return m.UID <= 0 })
	if l.host.UID != 0 || len(theirs) == 0 {
		return nil
	}
	s, root := &share{uid: theirs[0].UID}, ""
	for _, m := range theirs {
		if m.UID != s.uid {
			return nil
		}
		s.since = max(s.since, m.Start)
		root = cmp.Or(root, records.DefaultRoot(m.Env.Get))
	}
	s.store = l.host.StoreOf(s.uid, root)
	return s
}

// load returns the user's record of this very stop, or else a blank one.
func (s *share) load(ours job.StopRecord) job.StopRecord {
	if s == nil {
		return job.StopRecord{}
	}
	theirs, err := s.store.LoadStop(ours.Authority, ours.Job)
	if err != nil || theirs.Boot != ours.Boot || theirs.VerifiedAt < s.since {
		return job.StopRecord{}
	}
	return theirs
}

// withTeardown returns a record that says how far this very teardown has come under either account.
// Root's teardown and a user's are two, unless they are the same command.
func (s *share) withTeardown(r job.StopRecord, t job.Teardown) job.StopRecord {
	command := fmt.Sprintf("%.8x", sha256.Sum256([]byte(t.Command)))
	if r.Mirror && r.Command != command {
		r.Teardown = ""
		r.Mirror = false
	}
	if r.Teardown != "" {
		return r
	}
	r.Command = command
	if theirs := s.load(r); theirs.Command == command {
		r.Teardown = theirs.Teardown
	}
	return r
}

// tell passes on how far the teardown has come. It leaves the rest of the user's work to the user.
func (s *share) tell(ours job.StopRecord) {
	if s == nil {
		return
	}
	theirs := s.load(ours)
	if theirs.Teardown != "" && !theirs.Mirror {
		return
	}
	ours.Mirror = true
	ours.Owed = theirs.Owed
	ours.Reported = theirs.Reported
	_ = s.store.SaveStop(ours) // A user who has no state folder keeps no ledger.
}
