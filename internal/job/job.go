package job

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// Kind is the kind of thing that owns a job.
type Kind string

// The kinds of owner that quench itself knows. Authorities add their own.
const (
	KindRun    Kind = "run"
	KindNobody Kind = "nobody"
)

// OwnerID names what a job's processes run for.
type OwnerID struct {
	Kind Kind
	ID   string
}

func (o OwnerID) String() string {
	if o.ID == "" {
		return string(o.Kind)
	}
	return string(o.Kind) + ":" + o.ID
}

// Verdict is whether a job is still wanted.
type Verdict string

// The verdicts. Only Ended lets quench stop a job of its own accord.
const (
	Wanted  Verdict = "wanted"
	Ended   Verdict = "ended"
	Unknown Verdict = "unknown"
)

// Job is the processes with one owner.
type Job struct {
	// ID is what `cancel` and `show` take.
	ID      string
	Name    string
	Owner   OwnerID
	UID     int
	User    string
	Host    string
	Started time.Time
	Command string

	Verdict Verdict
	// Why is the ground for the verdict, in words.
	Why string

	// EndedAt is when it was first known to have ended, if a stop has been planned for that.
	EndedAt time.Time
	// Subject and Answer are set where an authority has a say in the job.
	Subject Subject
	Answer  Answer

	Membership
	GPUs []Use
	// Orphan means that Why is the evidence that it has been abandoned. Its verdict stays Unknown.
	Orphan bool
	Heirs  []Heir
	// Unkillable has the members that are dying, and do not get any further. Only listings set it.
	Unkillable []Diagnosis
	// Houses means that it is a container, in which unrelated jobs may live. Common means that the
	// caller can stop it whoever's it is, and Background that it is of interest only while it holds a GPU.
	Houses, Common, Background bool
	// Activity is set by the listings that observe jobs.
	Activity Activity
	// Root is set for a job that is one process with its descendants.
	Root ID
	// Run is set for a quench run.
	Run *Run
	// NotBegun means that a run is nothing but a supervisor so far, as while it waits for the run that it replaces.
	NotBegun bool
}

// Leftover reports whether the job has ended and still has processes.
func (j *Job) Leftover() bool { return j.Verdict == Ended && !j.Empty() }

// Heir is a process that keeps the GPU memory which a driver lists under a dead PID.
type Heir struct {
	ID
	Of int
}

// Began is when the job got to work, which for a run is after its wait for GPUs.
func (j *Job) Began() time.Time {
	if j.Run != nil && !j.Run.Launched.IsZero() {
		return j.Run.Launched
	}
	return j.Started
}

// Proven reports whether the job provably uses any device.
func (j *Job) Proven() bool { return slices.ContainsFunc(j.GPUs, func(u Use) bool { return u.Proven }) }

// Suspended reports whether a signal or a debugger has suspended any of its processes.
func (j *Job) Suspended() bool {
	return slices.ContainsFunc(j.Members, func(m Member) bool { return m.Suspended() })
}

// Label names the job in a sentence.
func (j *Job) Label() string {
	if j.Root.PID == 0 || j.Name == "" {
		return j.ID
	}
	return j.ID + " (" + j.Name + ")"
}

// OrphanNote says that the job is an orphan, and why.
func (j *Job) OrphanNote() string { return j.Label() + " is an orphan that holds a GPU: " + j.Why }

// IdleNote says for how long the job has been idle.
func (j *Job) IdleNote() string {
	if j.Activity.Idle == nil {
		return j.Label() + " is not known to be idle"
	}
	return fmt.Sprintf("%s has been idle for %v", j.Label(), j.Activity.Idle.Round(time.Second))
}

// FreeCommand is what the user with this UID does to stop the job, if it is a leftover or an orphan.
func (j *Job) FreeCommand(uid int) string {
	if j.UID == uid {
		return "quench free"
	}
	if uid != 0 {
		return "ask " + j.User + " to run: quench free"
	}
	return "quench free --user " + ShellQuote(j.User)
}

// Called reports whether users may name the job this way. A bare PID names a job that nobody owns.
func (j *Job) Called(name string) bool {
	return j.ID == name || j.ID == "pid:"+name || j.Owner.Kind == KindRun && RunID(j.ID).Called(name)
}

// ShellQuote returns text as one word of a shell command.
func ShellQuote(text string) string {
	plain := func(r rune) bool { return CheckName(string(r)) == nil || strings.ContainsRune("/@:=+,", r) }
	if text != "" && !strings.ContainsFunc(text, func(r rune) bool { return !plain(r) }) {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
