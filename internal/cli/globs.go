package cli

import (
	"cmp"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/pattern"
)

// maxChoices bounds the braces and brackets of one value, each of which multiplies its globs.
const maxChoices = 6

// resolveLimit keeps a dead mount from holding up the start of a run.
const resolveLimit = 2 * time.Second

// choice matches a shell's {a,b}, or brackets that are not escaped.
var choice = pattern.Lazy(`\\.|\{[^{}]*,[^{}]*\}|\[[^][]*\]`)

// globsOf turns the values of --follow into globs for filepath.Match.
func globsOf(typed []string) (globs []string, err error) {
	for _, glob := range typed {
		if strings.Contains(glob, "**") {
			return nil, fmt.Errorf("--follow %q: ** is not supported; give a --follow for each depth, such as dir/*/*.log", glob)
		}
		if strings.Count(glob, "{")+strings.Count(glob, "[") > maxChoices {
			return nil, fmt.Errorf("--follow %q has more than %d braces and brackets", glob, maxChoices)
		}
		whole := cmp.Or(strings.TrimRight(glob, "/"), glob)
		if rest, ok := strings.CutPrefix(glob, "~/"); ok && os.Getenv("HOME") != "" {
			whole = strings.TrimRight(os.Getenv("HOME")+"/"+rest, "/")
		}
		whole = resolveParents(whole)
		valid := slices.DeleteFunc(readings(whole), malformed)
		if len(valid) == 0 || glob == "" {
			return nil, fmt.Errorf("--follow %q is not a glob", glob)
		}
		if literal := strings.ReplaceAll(whole, "[", `\[`); !strings.Contains(whole, `\`) {
			valid = append(valid, literal)
		}
		globs = job.Union(globs, valid)
	}
	return globs, nil
}

// resolveParents follows the links before a glob's last "..". filepath.Glob would cancel
// that against a link's name. A start that cannot be resolved is left as it was typed.
func resolveParents(glob string) string {
	at := strings.LastIndex(glob+"/", "/../")
	if at < 0 {
		return glob
	}
	start, rest := glob[:at+len("/..")], glob[at+len("/.."):]
	resolved, err := bounded.Call(new(bounded.Gate), resolveLimit, func() (string, error) { return filepath.EvalSymlinks(start) })
	if err != nil {
		return glob
	}
	return resolved + rest
}

// malformed uses path.Match, which unlike filepath.Match checks all of a pattern.
func malformed(glob string) bool {
	_, err := path.Match(glob, "")
	return err != nil
}

// readings returns the globs that a value may mean. Brackets and braces
// may also be a part of a name, as in the folders of a Hydra sweep.
func readings(value string) (globs []string) {
	at := choice().FindStringIndex(value)
	if at == nil {
		return []string{value}
	}
	before, typed, after := value[:at[0]], value[at[0]:at[1]], value[at[1]:]
	meanings := []string{typed}
	switch {
	case typed[0] == '{':
		for alternative := range strings.SplitSeq(typed[1:len(typed)-1], ",") {
			meanings = append(meanings, readings(alternative)...)
		}
	case typed[0] == '[' && strings.HasSuffix(before, "=") && strings.Contains(typed, ","):
		meanings = []string{`\` + typed}
	case typed[0] == '[':
		class := strings.NewReplacer("[!", "[^", "[-", `[\-`, "-]", `\-]`).Replace(typed)
		meanings = []string{class, `\` + typed}
	}
	for _, rest := range readings(after) {
		for _, meaning := range meanings {
			globs = append(globs, before+meaning+rest)
		}
	}
	return globs
}
