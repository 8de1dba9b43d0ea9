package attribute

import (
	"path"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"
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

func wrapper(program string) bool {
	return takesScript(program) || slices.Contains([]string{"timeout", "sudo", "nice", "env", "exec", "stdbuf"}, program)
}

func takesScript(program string) bool {
	return slices.Contains([]string{"sh", "bash", "dash", "zsh", "script", "ssh", "pdsh"}, program)
}

// commandsIn returns what a command comes to once its wrappers are taken off.
func commandsIn(c command, depth int) []command {
	at, scripted := unwrap(c.words)
	inner := command{words: c.words[at:], around: slices.Concat(c.around, c.words[:at])}
	script := strings.Join(inner.words, " ")
	if !scripted || depth == maxDepth || len(script) > maxScript {
		return []command{inner}
	}
	found, err := parse(script)
	if err != nil {
		return []command{{words: strings.Fields(script), around: inner.around}}
	}
	var all []command
	for _, each := range found {
		each.around = slices.Concat(inner.around, each.around)
		all = append(all, commandsIn(each, depth+1)...)
	}
	return all
}

// unwrap returns where the wrappers and their options end, and whether a shell reads what follows.
func unwrap(words []string) (at int, scripted bool) {
	for ; at < len(words); at++ {
		word := words[at]
		blank := strings.ContainsAny(word, " \t\n;")
		isOption := word != "" && strings.ContainsAny(word[:1], "-0123456789") || strings.Contains(word, "=")
		switch {
		case scripted && blank:
			return at, true
		case path.Base(word) == "ssh":
			for at++; at < len(words) && strings.HasPrefix(words[at], "-"); at++ {
				// These options take a value. The host follows the last.
				if strings.IndexAny(words[at], sshValueFlags) == len(words[at])-1 {
					at++
				}
			}
		case word == "-s" || word == "-u" || word == "-w": // a signal, a user or hosts follow
			at++
		case !wrapper(path.Base(word)) && !isOption:
			return at, scripted
		}
		scripted = scripted || takesScript(path.Base(word))
	}
	return len(words), false
}

// parse returns the commands of a shell's text. One in $(…) counts as a part of the words of the
// command around it, unless that only tests or stores its output.
func parse(script string) (commands []command, err error) {
	file, err := syntax.NewParser().Parse(strings.NewReader(script), "")
	if err != nil {
		return nil, err
	}
	source := func(n syntax.Node) string { return unquoted(script[n.Pos().Offset():n.End().Offset()]) }
	syntax.Walk(file, func(n syntax.Node) bool {
		statement, isStatement := n.(*syntax.Stmt)
		if !isStatement {
			return true
		}
		call, isCall := statement.Cmd.(*syntax.CallExpr)
		if !isCall || len(call.Args) == 0 || slices.Contains([]string{"[", "test"}, source(call.Args[0])) {
			return true
		}
		var c command
		for _, word := range call.Args {
			c.words = append(c.words, source(word))
		}
		for _, variable := range call.Assigns {
			c.around = append(c.around, source(variable))
		}
		for _, redirection := range statement.Redirs {
			c.around = append(c.around, source(redirection.Word))
		}
		commands = append(commands, c)
		return false
	})
	return commands, nil
}

func unquoted(word string) string {
	if last := len(word) - 1; last > 0 && word[0] == word[last] && strings.ContainsAny(word[:1], `"'`) {
		return word[1:last]
	}
	return word
}
