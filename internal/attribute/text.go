package attribute

import (
	"path"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// TextRule selects by a literal substring of the command line.
type TextRule string

// Interest implements Rule.
func (r TextRule) Interest() job.Interest { return job.Interest{Text: []string{string(r)}} }

// Test implements Rule.
func (r TextRule) Test(p *job.Process) Finding {
	switch {
	case len(p.Args) == 0 || !strings.Contains(p.Command(), string(r)):
		return Finding{}
	case p.Tag.Keeper() && !strings.Contains(withoutWatchFlags(p.Args), string(r)):
		return bystander("only mentions it in a flag of quench")
	case onlyLooks(p, string(r)):
		return bystander("only mentions it")
	}
	return claimed(job.ByArgument)
}

// withoutWatchFlags is a supervisor's command line without the flags that may
// name another job's files.
func withoutWatchFlags(args []string) string {
	watchFlags := []string{
		"--follow", "--teardown", "--before-stop", "--fail-on", "--done-on", "--progress", "--hostfile", "--log",
		"--receipt",
	}
	var kept []string
	for i := 0; i < len(args); i++ {
		flag, _, joined := strings.Cut(args[i], "=")
		switch {
		case flag == "--":
			return strings.Join(append(kept, args[i:]...), " ")
		case !slices.Contains(watchFlags, flag):
			kept = append(kept, args[i])
		case !joined:
			i++
		}
	}
	return strings.Join(kept, " ")
}

// onlyLooks recognises the programs that name a job's files without running it.
// A wrapper is judged by each of its commands that has the text.
func onlyLooks(p *job.Process, text string) bool {
	if p.Tag.Keeper() {
		return !runWorksOn(p.Args, text)
	}
	// Such a server keeps the command line that started it, and has had other sessions since.
	if slices.Contains([]string{"tmux: server", "SCREEN"}, p.Program()) || p.Args[0] == "SCREEN" {
		return !strings.Contains(strings.ToLower(text), strings.ToLower(path.Base(p.Args[0])))
	}
	if _, wraps := wrapperOf(p.Program()); !wraps {
		return looker(p.Program())
	}
	return !worksOn(p.Args, text)
}

// runWorksOn reports whether a `quench run` has the text in its name, or in a command that works on it.
func runWorksOn(args []string, text string) bool {
	if !strings.Contains(withoutWatchFlags(args), text) {
		return false
	}
	own, inner := splitRun(args)
	onlyInside := !strings.Contains(withoutWatchFlags(own), text) && strings.Contains(strings.Join(inner, " "), text)
	return !onlyInside || worksOn(inner, text)
}

// splitRun tells the words of a `quench run` from those of its command. Without "--",
// the command is known to begin only where it is a wrapper.
func splitRun(args []string) (own, inner []string) {
	at := slices.Index(args, "--") + 1
	if at == 0 {
		at = slices.IndexFunc(args, func(arg string) bool {
			_, wraps := wrapperOf(path.Base(arg))
			return wraps
		})
	}
	if at <= 0 {
		return args, nil
	}
	return args[:at], args[at:]
}

// worksOn reports whether a command line that has the text does more with it than look.
func worksOn(args []string, text string) bool {
	commands := commandsIn(command{words: args}, 0)
	prepares := func(c command) bool { return c.program() == "cd" || c.program() == "export" }
	works := func(c command) bool {
		if c.program() == "quench" && len(c.words) > 1 && c.words[1] == "run" {
			return !c.mentions(text) || runWorksOn(c.words, text)
		}
		return !c.mentions("quench kill ") && !looker(c.program()) && !chore(c) && !prepares(c)
	}
	anyWorks := slices.ContainsFunc(commands, works)
	mentions := slices.DeleteFunc(commands, func(c command) bool { return !c.mentions(text) })
	// A folder or an exported variable is for the sake of the other commands.
	return len(mentions) == 0 || slices.ContainsFunc(mentions, works) ||
		anyWorks && slices.ContainsFunc(mentions, prepares)
}

// chore recognises what a shell does beside its work.
func chore(c command) bool {
	chores := []string{
		":", "true", "[", "test", "echo", "printf", "clear", "exit", "local", "declare", "readonly",
		"kill", "wait", "ps", "date", "ls", "find", "stat", "realpath", "readlink", "dirname", "basename",
		"cat", "wc", "sort", "uniq", "cut", "tr", "sed", "awk",
	}
	if !slices.Contains(chores, c.program()) {
		return false
	}
	ofSystem := slices.Contains([]string{c.program(), "/bin/" + c.program(), "/usr/bin/" + c.program()}, c.words[0])
	return ofSystem && !c.saves && !slices.Contains(c.words, "-exec")
}

func looker(program string) bool {
	lookers := []string{
		"vim.basic", "vim.tiny", "vim.nox", "vim.gtk3", "vim.motif",
		"vi", "vim", "view", "vimdiff", "gvim", "nvim",
		"nano", "pico", "micro", "hx", "helix", "kak", "joe", "mcedit", "ed",
		"code", "codium", "cursor", "gedit", "kate", "subl", "sublime_text",
		"less", "more", "most", "pager", "bat", "batcat", "man", "lnav",
		"tail", "multitail", "head", "watch", "grep", "egrep", "fgrep", "zgrep", "rg", "ag", "ack", "pgrep",
		"tmux: client", "git", "quench",
	}
	return strings.HasPrefix(program, "emacs") || slices.Contains(lookers, program)
}
