package job

import (
	"strings"
	"time"
)

// Traits are how one owner of jobs differs from the others. The engine goes by
// these, and never by who the owner is.
type Traits struct {
	Kind Kind
	// Label names it to people, and Identity in records. Identity holds no password.
	Label, Identity string
	// FormerIdentity, if set, is what earlier releases called it. They called other owners so too.
	FormerIdentity string
	// Prefix starts the id of each of its jobs, as "slurm:" does.
	Prefix string
	// Supervises means that quench itself has started its jobs. Each is just what a
	// user ran, and not a whole allocation; and any name may be one of them.
	Supervises bool
	// BareIDs means that a name with no prefix may be one of its jobs.
	BareIDs bool
	// Configured means that it is there because the user has described it, as a table is.
	Configured bool
	// Match is how the user has said that its processes are recognised.
	Match string
	// Unjudged means that it never says whether a job is wanted, so that no sweep concerns it.
	Unjudged bool
	// Absent means that it stands in for an owner that cannot be used, only to say why.
	Absent bool
	// Broken is why, if that is a fault in its settings.
	Broken string

	// Scheduler means that it runs its jobs too. It is shared by a whole cluster,
	// so it is asked sparingly; and it is asked only about processes that it recognises.
	Scheduler bool
	// Launcher, if set, is the daemon that starts its jobs. OtherLaunchers start some kinds of them.
	Launcher       Launcher
	OtherLaunchers []Launcher
	// Labels are how the variables start that say which job and attempt a process is of.
	// A process that has shed them is given them back, if another mark ties it to the job.
	Labels []string
	// GivenGPUs, if set, lists a job's GPUs by a process's variables, whichever of them that shows itself.
	GivenGPUs func(Environ) string
	// NodeDaemons name the processes that each show a machine to be one of a Historian's nodes.
	NodeDaemons []string
	// Lingers means that a job which it has cancelled may be given time to shut down.
	Lingers bool
	// SendsTerm means that its own cancel sends TERM to the process groups that it has started.
	SendsTerm bool
	// Undoable means that a job can take its cancel back on its way out, by requeueing itself.
	Undoable bool
	// ValidID, if set, reports whether one of its jobs could have this id.
	ValidID func(id string) bool
	// Via, if set, is a way to reach the nodes of one of its jobs.
	Via Transport
	// ByName means that its jobs are another owner's, which are named after its ids.
	ByName bool
	// ReusesIDs means that an id may be put to new use at any time, with nothing to tell the uses apart.
	ReusesIDs bool
	// Residents means that some of a job's processes may outlive it by design.
	Residents bool
	// Reports and Notifies mean that it has been set up as a Reporter and as a Notifier.
	Reports, Notifies bool
}

// Launchers returns all daemons that start its jobs.
func (t Traits) Launchers() []Launcher {
	if t.Launcher.Daemon == "" {
		return nil
	}
	return append([]Launcher{t.Launcher}, t.OtherLaunchers...)
}

// KeyOf returns the key of the job with this id, as users type it after the prefix.
func (t Traits) KeyOf(id string) Key {
	return Key{Owner: OwnerID{Kind: t.Kind, ID: strings.TrimPrefix(t.Prefix, string(t.Kind)+":") + id}}
}

// IDOf is the inverse of KeyOf.
func (t Traits) IDOf(key Key) string { return strings.TrimPrefix(key.Owner.String(), t.Prefix) }

// Terms are how the user wants an authority's jobs treated.
type Terms struct {
	Users Users
	// Settle is how long an ended job is left to shut down by itself.
	Settle   time.Duration
	Teardown *Teardown
	// These are as in Table.
	Announce                bool
	ReapFinished, LostAfter time.Duration
}
