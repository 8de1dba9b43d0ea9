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
	// gathered means that the first pass is over, so that the variables are complete.
	gathered bool
}

// parse returns the commands of a shell's text, with its own variables filled in. One in $(…) counts by
// itself, and as words of the command around it unless it only looks. Whatever only stores or tests words is a ":".
func parse(text string) ([]command, error) {
	file, err := syntax.NewParser().Parse(strings.NewReader(text), "")
	if err != nil {
		return nil, err
	}
	s := script{text: text, variables: map[string]string{}}
	// A function or a loop may use a variable above the line that sets it, so the first pass only gathers those.
	syntax.Walk(file, s.visit)
	s.commands = nil
	s.gathered = true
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
		} else if n.Cmd != nil && len(n.Redirs) > 0 {
			s.redirected(n)
			return false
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
		c := command{words: []string{n.Variant.Value, s.word(n)}}
		for _, variable := range n.Args {
			if variable.Naked && variable.Name != nil {
				c.words = append(c.words, s.valueOf(variable.Name.Value))
			}
		}
		s.commands = append(s.commands, c)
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
		target := s.word(redirection.Word)
		c.around = append(c.around, target)
		writes := redirection.Op == syntax.RdrOut || redirection.Op == syntax.AppOut
		c.saves = c.saves || writes && redirection.N == nil && !strings.HasPrefix(target, "/dev/")
	}
	s.commands = append(s.commands, c)
}

// redirected hands the redirections of a loop or a block to the commands in it.
func (s *script) redirected(statement *syntax.Stmt) {
	var targets []string
	for _, redirection := range statement.Redirs {
		targets = append(targets, s.word(redirection.Word))
		syntax.Walk(redirection.Word, s.visit)
	}
	inside := len(s.commands)
	syntax.Walk(statement.Cmd, s.visit)
	s.feed(s.commands[inside:], targets)
}

// pipe hands the words of the chores on its left, such as `ls` or `echo`, to the commands on its right.
// Those of `grep` and `head` count too where the right side takes its input for a list of jobs.
func (s *script) pipe(pipe *syntax.BinaryCmd) {
	left := len(s.commands)
	syntax.Walk(pipe.X, s.visit)
	right := len(s.commands)
	syntax.Walk(pipe.Y, s.visit)
	runsList := slices.ContainsFunc(s.commands[right:], func(c command) bool {
		return slices.Contains([]string{"read", "sh", "bash", "xargs", "parallel"}, c.program())
	})
	var fed []string
	for _, c := range s.commands[left:right] {
		picksJobs := runsList && (c.program() == "grep" || c.program() == "head") && s.commands[left].program() != "ps"
		if chore(c) && c.program() != ":" || picksJobs {
			fed = append(fed, slices.Concat(c.around, c.words)...)
		}
	}
	s.feed(s.commands[right:], fed)
}

func (s *script) feed(commands []command, words []string) {
	input := strings.Join(words, " ")
	s.expanded += len(input)
	for i := 0; i < len(commands) && s.expanded <= maxExpansion; i++ {
		commands[i].around = append(commands[i].around, input)
	}
}

// store adds to a variable's values, since a loop or a branch may give it any of them.
func (s *script) store(name, value string) {
	if !s.gathered {
		s.variables[name] = strings.TrimSpace(s.variables[name] + " " + value)
	}
	s.commands = append(s.commands, command{words: []string{":", name + "=" + value}})
}

// variableName matches the name in a reference such as ${name%.yaml}.
var variableName = pattern.Lazy(`^\w+`)

func (s *script) word(n syntax.Node) string {
	return os.Expand(unquoted(s.withoutLookups(n)), s.valueOf)
}

func (s *script) valueOf(reference string) string {
	value, known := s.variables[variableName().FindString(reference)]
	s.expanded += len(value)
	if !known || s.expanded > maxExpansion {
		return "${" + reference + "}"
	}
	return value
}

func (s *script) source(n syntax.Node) string { return s.text[n.Pos().Offset():n.End().Offset()] }

// withoutLookups returns a node's text without the commands such as pgrep or tail in its substitutions.
// What those print is not their own words.
func (s *script) withoutLookups(n syntax.Node) string {
	var text strings.Builder
	from := n.Pos().Offset()
	syntax.Walk(n, func(part syntax.Node) bool {
		call, isCall := part.(*syntax.CallExpr)
		if !isCall {
			return true
		}
		var c command
		for _, word := range call.Args {
			c.words = append(c.words, s.source(word))
		}
		if call.Pos().Offset() < from || !looker(commandsIn(c, maxDepth)[0].program()) {
			return true
		}
		text.WriteString(s.text[from:call.Pos().Offset()])
		from = call.End().Offset()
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
