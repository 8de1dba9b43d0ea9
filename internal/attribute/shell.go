package attribute

import (
	"errors"
	"os"
	"path"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"

	"github.com/quench-run/quench/internal/pattern"
)

// This file finds the commands in a command line, beneath its wrappers and inside a shell's text.

// maxScript and maxDepth bound the work that one command line can cause.
const maxScript, maxDepth = 16 << 10, 4

// command is a program with its arguments.
type command struct {
	words []string
	// around is the rest of what is written with it: its wrappers, variables and redirections.
	around []string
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
	// operands is how many other words come before the command.
	operands int
	// reads is set if a shell always reads the command, and readsWithC if one does after -c.
	reads, readsWithC bool
	// needsC means that, without -c, what follows is a file and no command.
	needsC bool
}

func wrapperOf(program string) (wrapper, bool) {
	switch program {
	case "sh", "bash", "dash", "zsh":
		return wrapper{valueFlags: "oO", readsWithC: true, needsC: true}, true
	case "script":
		return wrapper{readsWithC: true, needsC: true}, true
	case "ssh":
		return wrapper{valueFlags: sshValueFlags, operands: 1, reads: true}, true
	case "pdsh":
		return wrapper{valueFlags: "fglRtuwx", reads: true}, true
	case "eval":
		return wrapper{reads: true}, true
	case "flock":
		return wrapper{valueFlags: "Ew", operands: 1, readsWithC: true}, true
	case "timeout":
		return wrapper{valueFlags: "ks", operands: 1}, true
	case "sudo":
		return wrapper{valueFlags: "CDgpRTu"}, true
	case "env":
		return wrapper{valueFlags: "Cu"}, true
	case "nice", "ionice":
		return wrapper{valueFlags: "cn"}, true
	case "stdbuf", "time":
		return wrapper{valueFlags: "efio"}, true
	case "exec", "nohup", "setsid":
		return wrapper{valueFlags: "a"}, true
	}
	return wrapper{}, false
}

// assignment matches a word that sets a variable for the command after it.
var assignment = pattern.Lazy(`^\w+=`)

// split returns where the wrapper's own words end, and whether a shell reads the rest. It returns 0 if no command follows.
func (w wrapper) split(words []string) (at int, scripted bool) {
	scripted = w.reads
	for at = 1; at < len(words); at++ {
		switch word := words[at]; {
		case strings.HasPrefix(word, "--"):
		case strings.HasPrefix(word, "-"):
			scripted = scripted || w.readsWithC && strings.Contains(word, "c")
			if strings.IndexAny(word, w.valueFlags) == len(word)-1 {
				at++
			}
		case w.operands > 0:
			w.operands--
		case w.needsC && !scripted:
			return 0, false
		case scripted || !assignment().MatchString(word):
			return at, scripted
		}
	}
	return 0, false
}

// commandsIn returns what a command comes to once its wrappers are taken off.
func commandsIn(c command, depth int) []command {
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
		c = command{words: c.words[at:], around: append(slices.Clip(c.around), strings.Join(c.words[:at], " "))}
	}
	text := strings.Join(c.words, " ")
	if depth == maxDepth || len(text) > maxScript {
		return []command{c}
	}
	found, err := parse(text)
	if err != nil {
		return []command{{words: strings.Fields(text), around: c.around}}
	}
	var all []command
	for _, each := range found {
		each.around = slices.Concat(c.around, each.around)
		all = append(all, commandsIn(each, depth+1)...)
	}
	return all
}

// script gathers the commands of a shell's text.
type script struct {
	text     string
	commands []command
	// variables has what the text has given to each variable so far, and expanded how much of that has been used.
	variables map[string]string
	expanded  int
}

// parse returns the commands of a shell's text, with its own variables filled in. One in $(…) counts
// by itself, and as words of the command around it. Whatever only stores or tests words is a ":".
func parse(text string) ([]command, error) {
	file, err := syntax.NewParser().Parse(strings.NewReader(text), "")
	if err != nil {
		return nil, err
	}
	s := script{text: text, variables: map[string]string{}}
	syntax.Walk(file, s.visit)
	if s.expanded > maxScript {
		return nil, errors.New("its variables are too long")
	}
	return s.commands, nil
}

func (s *script) visit(n syntax.Node) bool {
	switch n := n.(type) {
	case *syntax.Stmt:
		if call, isCall := n.Cmd.(*syntax.CallExpr); isCall && len(call.Args) > 0 {
			s.call(call, n.Redirs)
		}
	case *syntax.Assign:
		if n.Name != nil && n.Value != nil {
			s.store(n.Name.Value, s.word(n.Value))
		} else if n.Name != nil && n.Array != nil {
			s.store(n.Name.Value, s.word(n.Array))
		}
	case *syntax.WordIter:
		for _, item := range n.Items {
			s.store(n.Name.Value, s.word(item))
		}
	case *syntax.DeclClause:
		s.commands = append(s.commands, command{words: []string{n.Variant.Value, s.word(n)}})
	case *syntax.TestClause:
		s.commands = append(s.commands, command{words: []string{":", s.word(n)}})
	}
	return true
}

func (s *script) call(call *syntax.CallExpr, redirections []*syntax.Redirect) {
	var c command
	for _, word := range call.Args {
		c.words = append(c.words, s.word(word))
	}
	for _, variable := range call.Assigns {
		c.around = append(c.around, s.word(variable))
	}
	for _, redirection := range redirections {
		c.around = append(c.around, s.word(redirection.Word))
	}
	s.commands = append(s.commands, c)
}

// store adds to a variable's values, since a loop or a branch may give it any of them.
func (s *script) store(name, value string) {
	s.variables[name] = strings.TrimSpace(s.variables[name] + " " + value)
	s.commands = append(s.commands, command{words: []string{":", name + "=" + value}})
}

// variableName matches the name in a reference such as ${name%.yaml}.
var variableName = pattern.Lazy(`^\w+`)

func (s *script) word(n syntax.Node) string {
	return os.Expand(unquoted(s.text[n.Pos().Offset():n.End().Offset()]), func(reference string) string {
		value, known := s.variables[variableName().FindString(reference)]
		s.expanded += len(value)
		if !known || s.expanded > maxScript {
			return "${" + reference + "}"
		}
		return value
	})
}

func unquoted(word string) string {
	if last := len(word) - 1; last > 0 && word[0] == word[last] && strings.ContainsAny(word[:1], `"'`) {
		return word[1:last]
	}
	return word
}
