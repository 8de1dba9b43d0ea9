package attribute

import (
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// Rule is one way of selecting a job's processes.
type Rule interface {
	// Interest covers every process that Test could claim.
	Interest() job.Interest
	Test(p *job.Process) Finding
}

// Binder is a Rule that has to see a whole snapshot before it can test one process.
type Binder interface {
	// Bind returns the rule for this snapshot, which is also the one to bind to the next.
	Bind(*job.Snapshot, Context) (Rule, error)
}

// Bind readies any rule for a snapshot.
func Bind(rule Rule, snapshot *job.Snapshot, c Context) (Rule, error) {
	if binder, ok := rule.(Binder); ok {
		return binder.Bind(snapshot, c)
	}
	return rule, nil
}

// Inescapable reports whether a rule goes by a group or an account, which no job can change.
func Inescapable(rule Rule) bool {
	switch r := rule.(type) {
	case GIDRule, AccountRule:
		return true
	case RunRule:
		return r.Run.TrackGID != nil || r.Run.AccountUID != nil
	}
	return false
}

// Standing is how a process relates to a rule, before descent is considered.
type Standing int

// The standings.
const (
	// Unrelated is a member only if its parent is.
	Unrelated Standing = iota
	// Claimed is a member on evidence of its own.
	Claimed
	// Doubtful matches in a way that proves nothing. It is a member only if
	// its parent is, and is otherwise listed as spared.
	Doubtful
	// Foreign belongs to something else, whoever its parent is.
	Foreign
	// Kept is the job's, but is meant to outlive it.
	Kept
	// Reaper is the job's supervisor: no member, but its children are.
	Reaper
	// Overseer is a supervisor that has other children too, so that being one
	// proves nothing.
	Overseer
)

// Finding is a rule's answer about one process.
type Finding struct {
	Standing Standing
	Evidence []job.Evidence
	// Reason explains a Doubtful, Foreign or Kept standing, and Why says what kind of doubt it is.
	Reason string
	Why    job.Exemption
	// Main marks the command that was asked for, which is never spared as a
	// shared daemon.
	Main bool
	// Windowed means that the process came from a tmux or screen server that the job started.
	Windowed bool
	// LeftOut means that the rule is about one attempt at a job, and the process is not known to be of that.
	LeftOut bool
	// Inherited is as in job.Recognition.
	Inherited bool
	// Claimed and Elsewhere are as in job.Recognition.
	Claimed, Elsewhere job.Tenure
}

func claimed(evidence ...job.Evidence) Finding {
	if len(evidence) == 0 {
		return Finding{}
	}
	return Finding{Standing: Claimed, Evidence: evidence}
}

func bystander(reason string) Finding {
	return Finding{Standing: Doubtful, Why: job.Bystander, Reason: reason}
}

// onlyLabels reports whether all of the evidence is of the kind that anyone can copy.
func onlyLabels(evidence []job.Evidence) bool {
	return !slices.ContainsFunc(evidence, func(e job.Evidence) bool { return e != job.ByTag && e != job.ByMarker })
}
