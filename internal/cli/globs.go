package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/pattern"
)

// maxBraces bounds the globs that one value expands to.
const maxBraces = 4

// alternatives matches a shell's {a,b}.
var alternatives = pattern.Lazy(`\{[^{}]*,[^{}]*\}`)

// globsOf turns the values of --follow, which are written as for a shell, into globs for filepath.Match.
func globsOf(typed []string) (globs []string, err error) {
	for _, glob := range typed {
		if _, err := filepath.Match(glob, glob); err != nil || glob == "" {
			return nil, fmt.Errorf("--follow %q is not a glob", glob)
		}
		if strings.Contains(glob, "**") {
			return nil, fmt.Errorf("--follow %q: ** is not supported; give a --follow for each depth, such as dir/*/*.log", glob)
		}
		if strings.Count(glob, "{") > maxBraces {
			return nil, fmt.Errorf("--follow %q has more than %d braces", glob, maxBraces)
		}
		if rest, ok := strings.CutPrefix(glob, "~/"); ok && os.Getenv("HOME") != "" {
			glob = filepath.Join(os.Getenv("HOME"), rest)
		}
		readings := expandBraces(strings.ReplaceAll(glob, "[!", "[^"))
		// Brackets and braces may as well be a part of a name, as in the folders of a Hydra sweep.
		if !strings.Contains(glob, `\`) {
			readings = append(readings, strings.ReplaceAll(glob, "[", `\[`))
		}
		globs = job.Union(globs, readings)
	}
	return globs, nil
}

// expandBraces returns a glob for each choice of its alternatives.
func expandBraces(glob string) (globs []string) {
	at := alternatives().FindStringIndex(glob)
	if at == nil {
		return []string{glob}
	}
	for choice := range strings.SplitSeq(glob[at[0]+1:at[1]-1], ",") {
		globs = append(globs, expandBraces(glob[:at[0]]+choice+glob[at[1]:])...)
	}
	return globs
}
