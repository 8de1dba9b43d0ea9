package attribute

import (
	"path"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/pattern"
)

// This file finds the commands in a command line, beneath its wrappers.

// maxScript and maxDepth bound the work that one command line can cause.
const maxScript, maxDepth = 16 << 10, 4

// command is a program with its arguments.
type command struct {
	words []string
	// around is the rest of what is written with it: its wrappers, variables and redirections.
	around []string
	// saves means that its output goes to a file, which the other commands may read.
	saves bool
	// copies are the arguments of a tee, which is otherwise taken for a cat.
	copies []string
}

func (c command) program() string {
	if len(c.words) == 0 {
		return ""
	}
	return path.Base(c.words[0])
}

func (c command) mentions(text string) bool {
	return strings.Contains(strings.Join(slices.Concat(c.around, c.words), " "), text)
}

// wrapper describes a program that runs another.
type wrapper struct {
	// valueFlags are the letters of its options that take a value.
	valueFlags string
	// longValueFlags are the long forms of those.
	longValueFlags []string
	// operands is how many other words come before the command.
	operands int
	// reads is set if a shell always reads the command, and readsWithC if one does after -c.
	reads, readsWithC bool
	// takesArguments means that only one word follows -c, and the rest are its arguments.
	takesArguments bool
}

func wrapperOf(program string) (wrapper, bool) {
	switch program {
	case "sh", "bash", "dash", "zsh":
		return wrapper{valueFlags: "oO", readsWithC: true, takesArguments: true}, true
	case "script":
		return wrapper{readsWithC: true}, true
	case "ssh":
		return wrapper{valueFlags: sshValueFlags, operands: 1, reads: true}, true
	case "pdsh":
		return wrapper{valueFlags: "fglRtuwx", reads: true}, true
	case "eval":
		return wrapper{reads: true}, true
	case "flock":
		long := []string{"--timeout", "--wait", "--conflict-exit-code"}
		return wrapper{valueFlags: "Ew", longValueFlags: long, operands: 1, readsWithC: true}, true
	case "timeout":
		return wrapper{valueFlags: "ks", longValueFlags: []string{"--kill-after", "--signal"}, operands: 1}, true
	case "sudo":
		return wrapper{valueFlags: "CDgpRTu", longValueFlags: []string{"--user", "--group", "--chdir"}}, true
	case "env":
		return wrapper{valueFlags: "Cu", longValueFlags: []string{"--chdir", "--unset"}}, true
	case "nice", "ionice":
		return wrapper{valueFlags: "cn", longValueFlags: []string{"--adjustment", "--class", "--classdata"}}, true
	case "xargs":
		return wrapper{valueFlags: "adEILnPs"}, true
	case "stdbuf", "time":
		return wrapper{valueFlags: "efio"}, true
	case "exec", "nohup", "setsid":
		return wrapper{valueFlags: "a"}, true
	}
	return wrapper{}, false
}

// assignment matches a word that sets a variable for the command after it.
var assignment = pattern.Lazy(`^\w+=`)

// split returns where the wrapper's own words end, and whether a shell reads the rest.
// It returns 0 if no command follows.
func (w wrapper) split(words []string) (at int, scripted bool) {
	scripted = w.reads
	for at = 1; at < len(words); at++ {
		switch word := words[at]; {
		case slices.Contains(w.longValueFlags, word):
			at++
		case strings.HasPrefix(word, "--"):
		case strings.HasPrefix(word, "-") || strings.HasPrefix(word, "+"):
			scripted = scripted || w.readsWithC && strings.Contains(word, "c")
			if strings.IndexAny(word, w.valueFlags) == len(word)-1 {
				at++
			}
		case w.operands > 0:
			w.operands--
		case scripted || !assignment().MatchString(word):
			return at, scripted
		}
	}
	return 0, false
}

// ShellText returns the text that a shell has been given with -c, or "".
func ShellText(p *job.Process) string {
	shell, _ := wrapperOf("sh")
	at, scripted := shell.split(p.Args)
	if !scripted || !p.IsShell() {
		return ""
	}
	return p.Args[at]
}

// commandsIn returns what a command comes to once its wrappers are taken off.
func (how reading) commandsIn(c command, depth int) []command {
	scripted := false
	for !scripted {
		w, wraps := wrapperOf(c.program())
		at := 0
		if wraps {
			at, scripted = w.split(c.words)
		}
		if at == 0 {
			return []command{c}
		}
		c.around = append(slices.Clip(c.around), strings.Join(c.words[:at], " "))
		c.words = c.words[at:]
		if scripted && w.takesArguments {
			c.around = append(c.around, strings.Join(c.words[1:], " "))
			c.words = c.words[:1]
		}
	}
	text := strings.Join(c.words, " ")
	if depth == maxDepth || len(text) > maxScript {
		return []command{c}
	}
	found, err := how.parse(text)
	if err != nil {
		// Its first program has to speak for it, and a chore says nothing of the rest.
		if first := (command{words: strings.Fields(text), around: c.around}); !chore(first) {
			return []command{first}
		}
		return []command{c}
	}
	var all []command
	for _, each := range found {
		each.around = slices.Concat(c.around, each.around)
		all = append(all, how.commandsIn(each, depth+1)...)
	}
	return all
}
