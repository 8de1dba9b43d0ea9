package job

import (
	"fmt"
	"path"
	"slices"
	"strings"
)

// Patterns select runs by name, as a shell's patterns select files. A plain name selects itself.
type Patterns []string

// IsPattern reports whether an argument is a pattern. The ids of other owners have a colon, and may have brackets.
func IsPattern(arg string) bool {
	return strings.ContainsAny(arg, "*?[") && !strings.Contains(arg, ":")
}

// Check refuses what no run's name could match.
func (ps Patterns) Check() error {
	for _, p := range ps {
		if _, err := path.Match(p, ""); err != nil {
			return Usage(fmt.Errorf("%q is no pattern: %w", p, err))
		}
		if p == "" || strings.Contains(p, ":") {
			return Usage(fmt.Errorf("%q is neither a run's name nor a pattern, such as 'sweep-*'", p))
		}
	}
	return nil
}

// Match reports whether any of them selects the run with this id.
func (ps Patterns) Match(id RunID) bool {
	return slices.ContainsFunc(ps, func(p string) bool {
		matches, _ := path.Match(strings.ReplaceAll(p, "[!", "[^"), id.Name()) // Check has passed it.
		return matches || id.Called(p)
	})
}

// Select reports whether a job is a run that any of them selects.
func (ps Patterns) Select(j *Job) bool { return j.Owner.Kind == KindRun && ps.Match(RunID(j.ID)) }
