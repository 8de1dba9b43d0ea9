package attribute

import (
	"errors"
	"os"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"

	"github.com/quench-run/quench/internal/pattern"
)

// maxExpansion bounds the text that variables and pipes may add.
const maxExpansion = 4 * maxScript

// script gathers the commands of a shell's text.
type script struct {
	text     string
	commands []command
	// variables has what the text has given to each variable so far, and expanded how much of that has been used.
	variables map[string]string
	expanded  int
}

// parse returns the commands of a shell's text, with its own variables filled in. One in $(…) counts by
// itself, and as words of the command around it unless it only looks. Whatever only stores or tests words is a ":".
func parse(text string) ([]command, error) {
	file, err := syntax.NewParser().Parse(strings.NewReader(text), "")
	if err != nil {
		return nil, err
	}
	s := script{text: text, variables: map[string]string{}}
	syntax.Walk(file, s.visit)
	if s.expanded > maxExpansion {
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
	case *syntax.BinaryCmd:
		if n.Op == syntax.Pipe || n.Op == syntax.PipeAll {
			s.pipe(n)
			return false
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

// pipe hands the words of the chores on its left, such as `ls` or `echo`, to the commands on its right.
func (s *script) pipe(pipe *syntax.BinaryCmd) {
	left := len(s.commands)
	syntax.Walk(pipe.X, s.visit)
	var fed []string
	for _, c := range s.commands[left:] {
		if chore(c) && c.program() != ":" {
			fed = append(fed, slices.Concat(c.around, c.words)...)
		}
	}
	input := strings.Join(fed, " ")
	right := len(s.commands)
	syntax.Walk(pipe.Y, s.visit)
	s.expanded += len(input)
	for i := right; i < len(s.commands) && s.expanded <= maxExpansion; i++ {
		s.commands[i].around = append(s.commands[i].around, input)
	}
}

// store adds to a variable's values, since a loop or a branch may give it any of them.
func (s *script) store(name, value string) {
	s.variables[name] = strings.TrimSpace(s.variables[name] + " " + value)
	s.commands = append(s.commands, command{words: []string{":", name + "=" + value}})
}

// variableName matches the name in a reference such as ${name%.yaml}.
var variableName = pattern.Lazy(`^\w+`)

func (s *script) word(n syntax.Node) string {
	return os.Expand(unquoted(s.withoutLookups(n)), func(reference string) string {
		value, known := s.variables[variableName().FindString(reference)]
		s.expanded += len(value)
		if !known || s.expanded > maxExpansion {
			return "${" + reference + "}"
		}
		return value
	})
}

// withoutLookups returns a node's text without any $(…) that starts with a program such as pgrep or tail.
// What that prints is not its own words.
func (s *script) withoutLookups(n syntax.Node) string {
	var text strings.Builder
	from := n.Pos().Offset()
	syntax.Walk(n, func(part syntax.Node) bool {
		substitution, is := part.(*syntax.CmdSubst)
		if !is {
			return true
		}
		start, end := substitution.Pos().Offset(), substitution.End().Offset()
		inside := strings.TrimLeft(s.text[start:end], "$(` ")
		if program, _, _ := strings.Cut(inside, " "); looker(program) && start >= from {
			text.WriteString(s.text[from:start])
			from = end
		}
		return false
	})
	text.WriteString(s.text[from:max(from, n.End().Offset())])
	return text.String()
}

func unquoted(word string) string {
	if last := len(word) - 1; last > 0 && word[0] == word[last] && strings.ContainsAny(word[:1], `"'`) {
		return word[1:last]
	}
	return word
}
