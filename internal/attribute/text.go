package attribute

import (
	"path"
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
	program := p.Program()
	if program == "quench" {
		return !p.Tag.Keeper()
	}
	// A wrapper is judged by what it wraps, unless its script goes on to more.
	words := strings.Fields(p.Command())
	if slices.Contains([]string{"sh", "bash", "dash", "zsh", "timeout", "sudo", "nice"}, program) && !strings.ContainsAny(p.Command(), ";&\n") {
		if i := slices.IndexFunc(words[1:], func(word string) bool { return !strings.ContainsAny(word[:1], "-0123456789") }); i >= 0 &&
			!slices.ContainsFunc(strings.Split(p.Command(), "|")[1:], func(stage string) bool { return !looker(append(strings.Fields(stage), "")[0]) }) {
			return looker(path.Base(words[1+i]))
		}
	}
	return looker(program)
}

func looker(program string) bool {
	program = strings.TrimSuffix(strings.TrimSuffix(program, ".basic"), ".tiny") // Debian's names for vim
	return strings.HasPrefix(program, "emacs") || slices.Contains([]string{
		"vi", "vim", "view", "vimdiff", "gvim", "nvim", "nano", "pico", "micro", "hx", "helix", "kak", "joe", "mcedit", "ed",
		"code", "codium", "cursor", "gedit", "kate", "subl", "sublime_text",
		"less", "more", "most", "pager", "bat", "batcat", "man", "lnav",
		"tail", "multitail", "head", "watch", "grep", "egrep", "fgrep", "zgrep", "rg", "ag", "ack", "pgrep",
		"tmux: client",
	}, program)
}
