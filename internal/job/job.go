package job

import (
	"strings"
	"time"
)

// Kind is the kind of thing that owns a job.
type Kind string

// The kinds of owner that quench itself knows. Authorities add their own.
const (
	KindRun    Kind = "run"
	KindEzpz   Kind = "ezpz"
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

	Membership
	GPUs []Use
	// Run is set for a quench run.
	Run *Run
}

// Leftover reports whether the job has ended and still has processes.
func (j *Job) Leftover() bool { return j.Verdict == Ended && !j.Empty() }

// ShellQuote returns text as one word of a shell command.
func ShellQuote(text string) string {
	plain := func(r rune) bool { return CheckName(string(r)) == nil || strings.ContainsRune("/@:=+,", r) }
	if text != "" && !strings.ContainsFunc(text, func(r rune) bool { return !plain(r) }) {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
