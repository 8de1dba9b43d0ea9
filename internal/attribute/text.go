package attribute

import (
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// EzpzVar is in the environment of everything that `ezpz launch` starts.
const EzpzVar = "EZPZ_RUN_COMMAND"

// TextRule selects by a literal substring of the command line.
type TextRule string

// Interest implements Rule.
func (r TextRule) Interest() job.Interest { return job.Interest{Text: []string{string(r)}} }

// Test implements Rule.
func (r TextRule) Test(p *job.Process) Finding {
	switch {
	case len(p.Args) == 0 || !strings.Contains(p.Command(), string(r)):
		return Finding{}
	case onlyLooks(p):
		return Finding{Standing: Doubtful, Reason: "only mentions it"}
	}
	return claimed(job.ByArgument)
}

// onlyLooks recognises the programs that name a job's files without running it.
func onlyLooks(p *job.Process) bool {
	program, _, _ := strings.Cut(p.Program(), ".") // vim.basic
	if program == "quench" {
		return !p.Tag.Keeper()
	}
	return strings.HasPrefix(program, "emacs") || slices.Contains([]string{
		"vi", "vim", "view", "vimdiff", "gvim", "nvim", "nano", "pico", "micro", "hx", "helix", "kak", "joe", "mcedit", "ed",
		"code", "codium", "cursor", "gedit", "kate", "subl", "sublime_text",
		"less", "more", "most", "pager", "bat", "batcat", "man", "lnav",
		"tail", "multitail", "head", "watch", "grep", "egrep", "fgrep", "zgrep", "rg", "ag", "ack", "pgrep",
		"tmux: client",
	}, program)
}
