package ledger

import (
	"slices"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
)

// A cancel may stop a job between two looks of a watch, and have none of that watch's hooks.

// maxSuspects is how many of them are taken from another ledger, which a user may have written.
const maxSuspects = 256

// OthersStop says what has come of any stop of a job that is no longer to be seen, and was last
// seen so. The outcome is empty if no ledger knows of one. over is false while that stop is unfinished.
func (l *Ledger) OthersStop(blank job.StopRecord, last job.Membership) (outcome job.Outcome, over bool) {
	members := withKeepers(last)
	e := &Entry{ledger: l, shares: l.sharesOf(members)}
	if !e.lock(blank) {
		return "", false
	}
	defer e.release()
	r, _ := l.stopOf(blank, members, Hooks{}, l.otherStores(members, true))
	return r.Outcome, !Unfinished(r)
}

// Inherit makes those hooks owed that such a stop has not run. It reports false if the stop is not over yet.
// A job that no ledger knows has ended by itself, and gets none. last is the job as it was last seen.
// Without believesUsers, only the caller's own ledgers count.
func (l *Ledger) Inherit(blank job.StopRecord, last job.Membership, hooks Hooks, believesUsers bool) (settled bool) {
	members := withKeepers(last)
	e := &Entry{ledger: l, shares: l.sharesOf(members), Leading: true, onlyRuns: last.OnlyRuns()}
	if !e.lock(blank) {
		return false
	}
	defer e.release()
	r, found := l.stopOf(blank, members, hooks, l.otherStores(members, believesUsers))
	if !found || !Cleared(r) {
		return !found
	}
	r = hooks.due(e.withHooks(r, hooks))
	r.Owed = r.TeardownDue || r.ReportDue
	// Whoever resumes the stop tells it from the job's earlier ones by this member's age.
	r.Members = []job.ID{youngest(members)}
	if r.Owed {
		l.Save(r)
	}
	return true
}

func withKeepers(m job.Membership) []job.Member {
	members := slices.Clone(m.Members)
	for _, keeper := range m.Keepers {
		members = append(members, job.Member{Process: keeper})
	}
	return members
}

func youngest(members []job.Member) (id job.ID) {
	for _, m := range members {
		if m.Start >= id.Start {
			id = m.ID
		}
	}
	return id
}

// stopOf returns a stop of these very members, from whichever ledger, as a record of this one.
func (l *Ledger) stopOf(
	blank job.StopRecord, members []job.Member, hooks Hooks, others []*records.Store,
) (r job.StopRecord, found bool) {
	current := func(r job.StopRecord) bool {
		listed := slices.ContainsFunc(members, func(m job.Member) bool { return slices.Contains(r.Members, m.ID) })
		return r.Boot == blank.Boot && (r.Owed && listed || Cleared(r) && r.VerifiedAt >= youngest(members).Start)
	}
	own := l.Load(blank)
	if current(own) {
		return own, true
	}
	for _, store := range others {
		theirs, err := store.LoadStop(blank.Authority, blank.Job)
		if err != nil || !current(theirs) {
			continue
		}
		r = blank
		r.Owed = theirs.Owed
		r.Outcome = theirs.Outcome.Worse(job.Gone)
		r.VerifiedAt = min(theirs.VerifiedAt, l.host.Processes.Now())
		r.Suspects = theirs.Suspects[:min(len(theirs.Suspects), maxSuspects)]
		r.OnlySuspects = theirs.OnlySuspects
		r = l.withSuspects(r, own.Suspects)
		if hooks.Teardown != nil && theirs.Command == hashOf(*hooks.Teardown) {
			r.Teardown = theirs.Teardown
			r.Command = theirs.Command
		}
		return r, true
	}
	return blank, false
}

// otherStores returns the folders in which a cancel of these processes is likely to keep its ledger.
func (l *Ledger) otherStores(members []job.Member, ofUsers bool) []*records.Store {
	stores := []*records.Store{l.host.HomeStore()}
	asked := map[int]bool{}
	for _, m := range members {
		if !asked[m.UID] && (ofUsers || m.UID == l.host.UID) {
			asked[m.UID] = true
			stores = append(stores, l.host.StoreOf(m.UID, records.DefaultRoot(m.Env.Get)))
		}
	}
	return slices.DeleteFunc(stores, func(s *records.Store) bool { return s == nil || s == l.host.Store })
}
