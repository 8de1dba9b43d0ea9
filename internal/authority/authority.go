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

// Scheduler returns the traits that all schedulers share.
func Scheduler(kind job.Kind) job.Traits {
	name := string(kind)
	return job.Traits{Kind: kind, Label: name, Identity: name, Prefix: name + ":", Scheduler: true}
}

// Recognised returns the recognition of a job with no scope.
func Recognised(kind job.Kind, id string, evidence ...job.Evidence) job.Recognition {
	return job.Recognition{Key: job.Key{Owner: job.OwnerID{Kind: kind, ID: id}}, Evidence: evidence}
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

// Literal returns the pattern for path.Match that matches just this text.
func Literal(text string) string {
	return strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`).Replace(text)
}
