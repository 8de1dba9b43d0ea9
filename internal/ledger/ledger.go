// Package ledger remembers the stops of the jobs that quench did not start, so
// that each gets its hooks once, whoever stops it and however often quench dies.
package ledger

import (
	"errors"
	"io/fs"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
)

// Ledger is the caller's stop records.
type Ledger struct {
	host *host.Host
	// unsaved holds the records that the state folder would not take.
	unsaved sync.Map
	// recorded holds the keys of the stops that the state folder has as owed.
	recorded sync.Map
	// former holds the former identity of each authority that has one.
	former sync.Map
}

// New returns the ledger of the caller's state folder.
func New(h *host.Host) *Ledger { return &Ledger{host: h} }

func key(r job.StopRecord) string { return r.Authority + "\x00" + r.Job }

// Load returns what is remembered of a job, or blank itself.
func (l *Ledger) Load(blank job.StopRecord) job.StopRecord {
	kept, _ := l.unsaved.Load(key(blank))
	r, ok := kept.(job.StopRecord)
	if ok {
		return l.withoutDeadSuspects(r)
	}
	r, err := l.host.Store.LoadStop(blank.Authority, blank.Job)
	if errors.Is(err, fs.ErrNotExist) {
		r, err = l.loadFormer(blank)
	}
	if err != nil {
		if !errors.Is(err, fs.ErrNotExist) {
			l.host.Warn(err)
		}
		return blank
	}
	_, ours := l.recorded.Load(key(r))
	l.noteOwed(r)
	if r.Owed && !ours {
		r = l.host.Store.RestoreStop(r)
	}
	return l.withoutDeadSuspects(l.inThisBoot(r))
}

// inThisBoot drops the identities and times of a record from before the machine restarted.
func (l *Ledger) inThisBoot(r job.StopRecord) job.StopRecord {
	if r.Boot != l.host.Place.Boot {
		r.Boot = l.host.Place.Boot
		r.VerifiedAt = min(r.VerifiedAt, 1)
		r.FirstVerifiedAt = min(r.FirstVerifiedAt, 1)
		r.ForgetMembers()
		r.Suspects = nil
		r.GPU = nil
		r.RunsInDoubt = nil
		r.Handover = job.Handover{}
	}
	return r
}

// Save writes a record. If that fails, this process at least remembers it.
func (l *Ledger) Save(r job.StopRecord) {
	r.ExactAuthority = true
	if err := l.host.Store.SaveStop(r); err != nil {
		l.host.Warn(err)
		l.unsaved.Store(key(r), r)
		// The folder may come back with a record that says that the teardown is still due.
		if _, recorded := l.recorded.Load(key(r)); recorded && r.Teardown != "" {
			l.host.Warn(l.host.Store.SpareStop(r))
		}
		return
	}
	l.noteOwed(r)
	if _, wasUnsaved := l.unsaved.LoadAndDelete(key(r)); wasUnsaved {
		l.host.Store.DropSpareStop(r)
	}
}

func (l *Ledger) noteOwed(stored job.StopRecord) {
	if stored.Owed {
		l.recorded.Store(key(stored), true)
	} else {
		l.recorded.Delete(key(stored))
	}
}

// NoteUnstarted lets a second cancel know what the job's owner no longer says: that it had not begun.
func (l *Ledger) NoteUnstarted(blank job.StopRecord) {
	blank.Unstarted = true
	l.Save(blank)
}

// NoteUnproven replaces what is remembered of a job's earlier attempts, unless a stop is unfinished.
func (l *Ledger) NoteUnproven(blank job.StopRecord, since time.Time) {
	if r := l.Load(blank); !r.Owed {
		blank.UnprovenSince = since
		blank.Suspects = r.Suspects
		blank.Handover = r.Only(l.host.MayLive)
		l.Save(blank)
	}
}

// NoteSpared adds to a job's record the services that another stop has spared.
func (l *Ledger) NoteSpared(blank job.StopRecord, h job.Handover) {
	if h.SparedAt == 0 {
		return
	}
	if r := l.Load(blank); r.SparedAt < h.SparedAt {
		r.Handover = r.With(h)
		l.Save(r)
	}
}

// NoteSheltered adds a handover to a job's record, if it shelters a process that the record does not.
func (l *Ledger) NoteSheltered(blank job.StopRecord, h job.Handover) {
	r := l.Load(blank)
	if both := r.With(h); len(both.Sheltered) > len(r.Sheltered) {
		r.Handover = both
		l.Save(r)
	}
}

// Forget drops the record of a job that is wanted again, unless its stop is unfinished.
func (l *Ledger) Forget(blank job.StopRecord) {
	r := l.Load(blank)
	remembersAnEnd := r.Outcome != "" || r.Unstarted || !r.UnprovenSince.IsZero() || !r.EndSeen.IsZero()
	if remembersAnEnd && !r.Owed {
		l.Drop(r)
	}
}

// Drop removes a record, with whatever it owes. Its suspects and survivors stay, as suspects of the job's next stop.
// So does what it has spared as other people's work.
func (l *Ledger) Drop(r job.StopRecord) {
	if r.Outcome == job.Survivors && len(r.Workers) == 0 {
		r.Suspects = job.Union(r.Suspects, r.Members)
	}
	kept := l.withSuspects(blankOf(r), r.Suspects)
	kept.Handover = r.Only(l.host.MayLive)
	if len(kept.Suspects)+len(kept.Sheltered) > 0 {
		l.Save(kept)
		return
	}
	l.unsaved.Delete(key(r))
	l.host.Warn(l.host.Store.ForgetStop(r.Authority, r.Job))
}

// blankOf returns a record of the same job that says nothing about it.
func blankOf(r job.StopRecord) job.StopRecord {
	return job.StopRecord{Authority: r.Authority, Job: r.Job, ID: r.ID, UID: r.UID, Boot: r.Boot}
}

// Abandon drops an unfinished stop, unless another quench is at it.
func (l *Ledger) Abandon(r job.StopRecord) {
	release, won := l.Lead(r)
	defer release()
	if won {
		l.Drop(r)
	}
}

// Owed returns the stops of one authority's jobs that have work left.
func (l *Ledger) Owed(authority string) (owed []job.StopRecord) {
	stored, err := l.host.Store.OwedStops()
	l.host.Warn(err)
	for _, r := range stored {
		if l.wasOf(authority, r) {
			r = l.migrate(authority, r)
		}
		if _, newer := l.unsaved.Load(key(r)); !newer {
			owed = append(owed, l.inThisBoot(r))
		}
	}
	for _, kept := range l.unsaved.Range {
		if r, ok := kept.(job.StopRecord); ok && r.Owed {
			owed = append(owed, r)
		}
	}
	return slices.DeleteFunc(owed, func(r job.StopRecord) bool { return r.Authority != authority })
}

// SparedAmong returns the handover of each stop of an authority's jobs that has spared one of these processes.
func (l *Ledger) SparedAmong(authority string, processes []*job.Process) (h job.Handover) {
	stored, err := l.host.Store.Stops()
	l.host.Warn(err)
	for _, r := range stored {
		wasSpared := func(p *job.Process) bool {
			return slices.Contains(r.Daemons, p.ID) || slices.Contains(r.Sheltered, p.ID)
		}
		if r.Authority == authority && r.Boot == l.host.Place.Boot && slices.ContainsFunc(processes, wasSpared) {
			h = h.With(r.Handover)
		}
	}
	return h
}

// Unfinished reports whether a stop of a job has begun, and has not seen the last of its processes.
func Unfinished(r job.StopRecord) bool { return r.Owed && !Cleared(r) }

// Cleared reports whether a record's job was seen to have no process left.
func Cleared(r job.StopRecord) bool {
	return r.VerifiedAt != 0 && r.Outcome != "" && r.Outcome != job.Survivors
}

// Remembered returns the members that a record lists, and that may still be alive.
func (l *Ledger) Remembered(r job.StopRecord) (members []job.Member) {
	for _, id := range r.Members {
		if l.host.MayLive(id) {
			p := &job.Process{ID: id, UID: r.UID}
			members = append(members, job.Member{Process: p, Evidence: []job.Evidence{job.ByLineage}, Claimed: r.ClaimOf(id)})
		}
	}
	return members
}
