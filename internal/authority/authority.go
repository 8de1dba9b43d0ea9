// Package authority has what the schedulers' packages share. Each of those, and
// package rows, implements job.Authority.
package authority

import (
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// ClockSkew is how far a node's clock may be from its scheduler's. It is what
// MUNGE tolerates before the cluster stops working.
const ClockSkew = 5 * time.Minute

// Each recognises a snapshot's processes one by one. A login shell that has
// merely inherited a job's variables is left out, with all that is typed into it.
func Each(snapshot *job.Snapshot, recognise func(*job.Process) (job.Recognition, bool)) map[int]job.Recognition {
	found := map[int]job.Recognition{}
	var visit func(p *job.Process, sheltered bool)
	visit = func(p *job.Process, sheltered bool) {
		r, ok := recognise(p)
		if sheltered = sheltered || ok && loginShell(p); sheltered {
			found[p.PID] = job.Recognition{}
		} else if ok {
			found[p.PID] = r
		}
		for _, child := range snapshot.Children(p) {
			visit(child, sheltered)
		}
	}
	for _, p := range snapshot.Processes {
		if snapshot.Parent(p) == nil {
			visit(p, false)
		}
	}
	return found
}

// loginShell asks for a terminal too, as PBS starts batch scripts in one without.
func loginShell(p *job.Process) bool {
	if len(p.Args) == 0 || !strings.HasPrefix(p.Stdin, "/dev/pts/") && !strings.HasPrefix(p.Stdin, "/dev/tty") {
		return false
	}
	flagged := len(p.Args) == 2 && (p.Args[1] == "-l" || p.Args[1] == "--login")
	return strings.HasSuffix(p.Comm, "sh") && (strings.HasPrefix(p.Args[0], "-") || flagged)
}

// Recognised returns the recognition of a job with no scope.
func Recognised(kind job.Kind, id string, evidence ...job.Evidence) job.Recognition {
	return job.Recognition{Key: job.Key{Owner: job.Owner{Kind: kind, ID: id}}, Evidence: evidence}
}

// AllFail answers for every subject that the authority could not be asked.
func AllFail(subjects []job.Subject, err error) []job.Answer {
	answers := make([]job.Answer, len(subjects))
	for i := range answers {
		answers[i] = job.Failure(err)
	}
	return answers
}

// IDs returns the subjects' ids.
func IDs(subjects []job.Subject) []string {
	ids := make([]string, len(subjects))
	for i, s := range subjects {
		ids[i] = s.Owner.ID
	}
	return ids
}

// IsNumber reports whether text is a plain decimal number of a sane length.
func IsNumber(text string) bool {
	return text != "" && len(text) < 19 && strings.Trim(text, "0123456789") == ""
}
