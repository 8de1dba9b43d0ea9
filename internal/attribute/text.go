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
	case !p.Tag.Keeper() && onlyLooks(p, string(r)):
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
	// Such a server keeps the command line that started it, and has had other sessions since.
	if slices.Contains([]string{"tmux: server", "SCREEN"}, p.Program()) || p.Args[0] == "SCREEN" {
		return !strings.Contains(strings.ToLower(text), strings.ToLower(path.Base(p.Args[0])))
	}
	if !wrapper(p.Program()) {
		return looker(p.Program())
	}
	commands := splitCommands(p.Command())
	program := func(command string) string { return wrapped(strings.Fields(command)) }
	runs := func(command string) bool {
		if program(command) == "quench" && strings.Contains(command, "quench run ") {
			return !strings.Contains(command, text) || strings.Contains(withoutWatchFlags(strings.Fields(command)), text)
		}
		return !strings.Contains(command, "quench kill ") && !looker(program(command))
	}
	// A change of folder is for the sake of the other commands, if any does work.
	works := slices.ContainsFunc(commands, func(command string) bool {
		return runs(command) && !slices.Contains([]string{"cd", "true", ":", "echo", "clear", "exit"}, program(command))
	})
	mentions := slices.DeleteFunc(commands, func(command string) bool { return !strings.Contains(command, text) })
	return len(mentions) > 0 && (!works || !slices.ContainsFunc(mentions, runs))
}

// splitCommands splits a shell's text. A bar in quotes is taken for a part of a pattern.
func splitCommands(text string) (commands []string) {
	text = strings.ReplaceAll(text, "$(", ";")
	var quote rune
	start := 0
	for i, r := range text {
		switch {
		case r == quote:
			quote = 0
		case quote == 0 && (r == '"' || r == '\''):
			quote = r
		case strings.ContainsRune(";&\n", r) || r == '|' && quote == 0:
			commands = append(commands, text[start:i])
			start = i + 1
		}
	}
	commands = append(commands, text[start:])
	return slices.DeleteFunc(commands, func(command string) bool { return strings.TrimSpace(command) == "" })
}

// keyword reports whether a word of a shell's may come before a command.
func keyword(word string) bool {
	return slices.Contains([]string{"if", "then", "elif", "else", "while", "until", "do", "!", "{", "", "time"}, word)
}

func wrapper(program string) bool {
	wrappers := []string{
		"sh", "bash", "dash", "zsh", "timeout", "sudo", "nice", "env", "exec", "script", "stdbuf", "ssh", "pdsh",
	}
	return slices.Contains(wrappers, program)
}

// wrapped returns the program that follows the wrappers and their options.
func wrapped(words []string) string {
	for i := 0; i < len(words); i++ {
		switch word := strings.TrimLeft(words[i], "("); {
		case path.Base(word) == "ssh":
			for i++; i < len(words) && strings.HasPrefix(words[i], "-"); i++ {
				// These options take a value. The host follows the last.
				if strings.IndexAny(words[i], sshValueFlags) == len(words[i])-1 {
					i++
				}
			}
		case keyword(word):
		case word == "-s" || word == "-u" || word == "-w": // a signal, a user or hosts follow
			i++
		case !wrapper(path.Base(word)) && !strings.ContainsAny(word[:1], "-0123456789") && !strings.Contains(word, "="):
			return path.Base(word)
		}
	}
	return ""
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
