package attribute

import (
	"path"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// TextRule selects by a literal substring of the command line.
type TextRule struct {
	Text string

	snapshot *job.Snapshot
}

// reading is how much is assumed where a shell's text does not show whether a string reaches a command.
type reading bool

const (
	// generous also follows it through a reused variable, a file, grep and head, and counts any export or comment.
	generous reading = true
	strict   reading = false
)

// Interest implements Rule.
func (r TextRule) Interest() job.Interest { return job.Interest{Text: []string{r.Text}} }

// Bind implements Binder.
func (r TextRule) Bind(snapshot *job.Snapshot, _ Context) (Rule, error) {
	r.snapshot = snapshot
	return r, nil
}

// Test implements Rule.
func (r TextRule) Test(p *job.Process) Finding {
	switch {
	case !r.matches(p):
		return Finding{}
	case p.Tag.Keeper() && !strings.Contains(withoutWatchFlags(p.Args), r.Text):
		return bystander("only mentions it in a flag of quench")
	case r.runsIt(p):
		return claimed(job.ByArgument)
	case repeats(p, r.Text):
		return Finding{Standing: Doubtful, Why: job.Suspect, Reason: "may be starting it again and again"}
	case generous.onlyLooks(p, r.Text):
		return bystander("only mentions it")
	}
	const reason = "has it in its script, but may only mention it, and does not run it now"
	return Finding{Standing: Doubtful, Why: job.Suspect, Reason: reason}
}

func (r TextRule) matches(p *job.Process) bool {
	return len(p.Args) > 0 && strings.Contains(p.Command(), r.Text)
}

// runsIt reports whether a process's own command line leaves no doubt, or it is a wrapper whose child's does.
func (r TextRule) runsIt(p *job.Process) bool {
	if !r.matches(p) {
		return false
	}
	_, wraps := wrapperOf(p.Program())
	hasChildren := r.snapshot != nil && (wraps || p.Tag.Keeper())
	return !strict.onlyLooks(p, r.Text) || hasChildren && slices.ContainsFunc(r.snapshot.Children(p), r.runsIt)
}

// repeats reports whether p is a `watch` whose command works on the text. Most are there only to show something.
func repeats(p *job.Process, text string) bool {
	if p.Program() != "watch" {
		return false
	}
	watch := wrapper{valueFlags: "nq", longValueFlags: []string{"--interval", "--equexit"}, reads: true}
	at, _ := watch.split(p.Args)
	return at > 0 && strict.worksOn([]string{"sh", "-c", strings.Join(p.Args[at:], " ")}, text)
}

// onlyLooks recognises the programs that name a job's files without running it.
// A wrapper is judged by each of its commands that has the text.
func (how reading) onlyLooks(p *job.Process, text string) bool {
	if p.Tag.Keeper() {
		return !how.runWorksOn(p.Args, text)
	}
	// Such a server keeps the command line that started it, and has had other sessions since.
	// The client of screen has the same name, and may be its server's parent.
	if slices.Contains([]string{"tmux: server", "screen", "SCREEN"}, p.Program()) || p.Args[0] == "SCREEN" {
		return !strings.Contains(strings.ToLower(text), strings.ToLower(path.Base(p.Args[0])))
	}
	if _, wraps := wrapperOf(p.Program()); !wraps {
		return looker(p.Program())
	}
	return !how.worksOn(p.Args, text)
}

// runWorksOn reports whether a `quench run` has the text in its name, or in a command that works on it.
func (how reading) runWorksOn(args []string, text string) bool {
	if !strings.Contains(withoutWatchFlags(args), text) {
		return false
	}
	own, inner := SplitRun(args)
	onlyInside := !strings.Contains(withoutWatchFlags(own), text) && strings.Contains(strings.Join(inner, " "), text)
	return !onlyInside || how.worksOn(inner, text)
}

// worksOn reports whether a command line that has the text does more with it than look.
func (how reading) worksOn(args []string, text string) bool {
	commands := how.commandsIn(command{words: args}, 0)
	prepares := func(c command) bool { return c.program() == "cd" || c.program() == "export" || c.saves && chore(c) }
	works := func(c command) bool {
		if c.program() == commentSign { // A comment of just this one word is a label, put there to be searched for.
			return c.words[1] == text && !strings.Contains(text, " ")
		}
		if own, _ := SplitRun(c.words); c.program() == "quench" && slices.Contains(own, "run") {
			return !c.mentions(text) || how.runWorksOn(c.words, text)
		}
		return !c.mentions("quench kill ") && !looker(c.program()) && !chore(c) && !prepares(c)
	}
	anyWorks := slices.ContainsFunc(commands, works)
	mentions := slices.DeleteFunc(commands, func(c command) bool { return !c.mentions(text) })
	// A text of several words may span commands. One word is in the syntax, as a function's name or a case is.
	if len(mentions) == 0 {
		return how == generous || strings.Contains(text, " ")
	}
	// A folder, an exported variable or a saved output is for the sake of the other commands.
	return slices.ContainsFunc(mentions, works) || anyWorks && slices.ContainsFunc(mentions, prepares)
}

// chore recognises what a shell does beside its work.
func chore(c command) bool {
	chores := []string{
		":", "true", "[", "test", "echo", "printf", "clear", "exit", "local", "declare", "readonly",
		"kill", "pkill", "killall", "wait", "ps", "date", "ls", "find", "stat", "realpath", "readlink", "dirname", "basename",
		"cat", "wc", "sort", "uniq", "cut", "column", "tr", "sed", "awk", "du", "df", "jq", "tree", "tac", "nvidia-smi",
		"squeue", "sacct", "qstat", "condor_q",
	}
	asksTmux := c.program() == "tmux" && (slices.Contains(c.words, "has-session") || slices.Contains(c.words, "has"))
	if asksTmux {
		return true
	}
	if !slices.Contains(chores, c.program()) {
		return false
	}
	ofSystem := slices.Contains([]string{c.program(), "/bin/" + c.program(), "/usr/bin/" + c.program()}, c.words[0])
	return ofSystem && !slices.Contains(c.words, "-exec")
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
