package ledger

import (
	"io/fs"

	"github.com/quench-run/quench/internal/job"
)

// An earlier release may have given several authorities one identity, as it did the like-named tables
// of two schemas. Its record does not say whose it is, and goes to the first of them that asks.

// Admit lets an authority take over the records that earlier releases kept for it.
func (l *Ledger) Admit(traits job.Traits) {
	if traits.FormerIdentity != "" {
		l.former.Store(traits.Identity, traits.FormerIdentity)
	}
}

// formerIdentity returns "" for an authority that has none.
func (l *Ledger) formerIdentity(authority string) string {
	stored, _ := l.former.Load(authority)
	former, _ := stored.(string)
	return former
}

// wasOf reports whether an earlier release may have kept a record for this authority.
func (l *Ledger) wasOf(authority string, r job.StopRecord) bool {
	return !r.ExactAuthority && r.Authority == l.formerIdentity(authority)
}

// loadFormer returns an earlier release's record of a job, or fs.ErrNotExist.
func (l *Ledger) loadFormer(blank job.StopRecord) (job.StopRecord, error) {
	former := l.formerIdentity(blank.Authority)
	if former == "" {
		return blank, fs.ErrNotExist
	}
	r, err := l.host.Store.LoadStop(former, blank.Job)
	if err != nil {
		return blank, err
	}
	if !l.wasOf(blank.Authority, r) {
		return blank, fs.ErrNotExist
	}
	return l.migrate(blank.Authority, r), nil
}

// migrate moves a record to an authority's present identity. The old one stays unless the new one is written.
func (l *Ledger) migrate(authority string, old job.StopRecord) job.StopRecord {
	r := old
	r.Authority = authority
	r.ExactAuthority = true
	err := l.host.Store.SaveStop(r)
	if err == nil {
		err = l.host.Store.ForgetStop(old.Authority, old.Job)
	}
	l.host.Warn(err)
	return r
}
