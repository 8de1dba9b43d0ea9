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

// commentSign is the program of the command that stands for a comment.
const commentSign = "#"

// script gathers the commands of a shell's text.
type script struct {
	text     string
	how      reading
	commands []command
	// written stand for its here-documents that no shell reads.
	written []command
	// variables has what the text has given to each variable so far, and expanded how much of that has been used.
	variables map[string]string
	expanded  int
	// settings counts the places that set each variable, and used has those that the text itself refers to.
	settings map[string]int
	used     map[string]bool
	// gathered means that the first pass is over, so that the variables are complete.
	gathered bool
}

// parse returns the commands of a shell's text, with its own variables filled in. One in $(…) counts by
// itself, and as words of the command around it unless it only looks. Whatever only stores or tests words is a ":".
func (how reading) parse(text string) ([]command, error) {
	file, err := syntax.NewParser(syntax.KeepComments(how == strict)).Parse(strings.NewReader(text), "")
	if err != nil {
		return nil, err
	}
	s := script{
		text: text, how: how, variables: map[string]string{}, settings: map[string]int{}, used: map[string]bool{},
	}
	// A function or a loop may use a variable above the line that sets it, so the first pass only gathers those.
	syntax.Walk(file, s.visit)
	s.commands = nil
	s.written = nil
	s.gathered = true
	syntax.Walk(file, s.visit)
	if s.expanded > maxExpansion {
		return nil, errors.New("its variables are too long")
	}
	return slices.Concat(s.commands, s.written), nil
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
	case *syntax.ParamExp:
		if n.Param != nil && n.Exp != nil && n.Exp.Word != nil && n.Exp.Op == syntax.AssignUnsetOrNull {
			s.store(n.Param.Value, s.word(n.Exp.Word))
		}
	case *syntax.WordIter:
		var items []string
		for _, item := range n.Items {
			items = append(items, s.word(item))
		}
		s.store(n.Name.Value, strings.Join(items, " "))
	case *syntax.DeclClause:
		s.declare(n)
	case *syntax.Comment:
		s.commands = append(s.commands, command{words: []string{commentSign, strings.TrimSpace(n.Text)}})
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
	c.words = s.asChore(c.words)
	if c.program() == "tee" {
		c.copies = c.words[1:]
		c.words = append([]string{"cat"}, c.copies...)
	}
	for _, variable := range call.Assigns {
		c.around = append(c.around, s.word(variable))
	}
	for _, redirection := range redirections {
		c.around = append(c.around, s.word(redirection.Word))
	}
	setsVariable := c.program() == "printf" && slices.Contains(c.words, "-v")
	c.saves = s.saves(redirections) || s.how == generous && (setsVariable || len(c.copies) > 0)
	for _, redirection := range redirections {
		if redirection.Hdoc != nil {
			c = s.reading(c, s.target(redirection))
		}
	}
	s.commands = append(s.commands, c)
}

// reading returns a command that is given a here-document.
func (s *script) reading(c command, document string) command {
	reader := s.how.commandsIn(c, maxDepth)[0]
	w, _ := wrapperOf(reader.program())
	if w.reads || w.takesArguments {
		c.around = slices.Concat(c.around, c.words)
		c.words = []string{"sh", "-c", document}
	} else { // It may be a job, or a note about one.
		s.written = append(s.written, command{words: []string{"cat", document}, saves: s.how == generous})
	}
	return c
}

// target returns the file of a redirection, or the text of a here-document.
func (s *script) target(r *syntax.Redirect) string {
	if r.Hdoc != nil {
		return strings.TrimSuffix(s.word(r.Hdoc), r.Word.Lit())
	}
	return s.word(r.Word)
}

// saves reports whether a command's output goes to a file, and that is taken to be read again.
func (s *script) saves(redirections []*syntax.Redirect) bool {
	return s.how == generous && slices.ContainsFunc(redirections, func(r *syntax.Redirect) bool {
		writes := r.Op == syntax.RdrOut || r.Op == syntax.AppOut
		return writes && r.N == nil && !strings.HasPrefix(s.word(r.Word), "/dev/")
	})
}

// asChore returns the chore that prints much the same as a grep or a head, which may be picking jobs from a list.
func (s *script) asChore(words []string) []string {
	isOption := func(word string) bool { return strings.HasPrefix(word, "-") }
	omitsPattern := func(word string) bool {
		return isOption(word) && !strings.HasPrefix(word, "--") && strings.ContainsAny(word, "clqv")
	}
	switch operands := slices.DeleteFunc(slices.Clone(words), isOption); {
	case s.how == strict || len(operands) < 2:
	case operands[0] == "head":
		return append([]string{"cat"}, operands[1:]...)
	case operands[0] == "grep" && !slices.ContainsFunc(words, omitsPattern):
		return []string{"echo", operands[1]}
	}
	return words
}

// declare adds a command such as export. A variable that the text uses itself may be meant for nothing else.
func (s *script) declare(clause *syntax.DeclClause) {
	c := command{words: []string{clause.Variant.Value}}
	for _, variable := range clause.Args {
		switch {
		case variable.Name == nil:
			c.words = append(c.words, s.word(variable))
		case s.how == strict && s.used[variable.Name.Value]:
		case variable.Naked:
			c.words = append(c.words, variable.Name.Value, s.variables[variable.Name.Value])
		default:
			c.words = append(c.words, s.word(variable))
		}
	}
	s.commands = append(s.commands, c)
}

// redirected hands the redirections of a loop or a block to the commands in it.
func (s *script) redirected(statement *syntax.Stmt) {
	var targets []string
	for _, redirection := range statement.Redirs {
		targets = append(targets, s.target(redirection))
		syntax.Walk(redirection.Word, s.visit)
	}
	inside := len(s.commands)
	syntax.Walk(statement.Cmd, s.visit)
	s.feed(s.commands[inside:], targets)
	saves := s.saves(statement.Redirs)
	for i := inside; i < len(s.commands); i++ {
		s.commands[i].saves = s.commands[i].saves || saves
	}
}

// pipe hands the words of the chores on its left, such as `ls` or `echo`, to the commands on its right.
func (s *script) pipe(pipe *syntax.BinaryCmd) {
	left := len(s.commands)
	syntax.Walk(pipe.X, s.visit)
	right := len(s.commands)
	syntax.Walk(pipe.Y, s.visit)
	// What a job prints is its log, and no list of jobs.
	works := func(c command) bool { return !chore(c) && !looker(c.program()) && c.program() != "cd" }
	isLog := s.how == strict && slices.ContainsFunc(s.commands[left:right], works)
	var fed []string
	for _, c := range s.commands[left:right] {
		if chore(c) && c.program() != ":" && !isLog {
			fed = append(fed, slices.Concat(c.around, c.words)...)
		}
	}
	s.feed(s.commands[right:], fed)
	// A file that tee writes is as much the output of the commands before it as one after ">".
	for _, c := range s.commands[right:] {
		s.feed(s.commands[left:right], c.copies)
	}
}

// feed gives some words to the commands that could make a job of their input.
func (s *script) feed(commands []command, words []string) {
	input := strings.Join(words, " ")
	s.expanded += len(input)
	for i := 0; i < len(commands) && s.expanded <= maxExpansion; i++ {
		if !slices.Contains([]string{"read", "sleep"}, commands[i].program()) {
			commands[i].around = append(commands[i].around, input)
		}
	}
}

// store adds to a variable's values, since a loop or a branch may give it any of them.
func (s *script) store(name, value string) {
	if !s.gathered {
		s.variables[name] = strings.TrimSpace(s.variables[name] + " " + value)
		s.settings[name]++
	}
	s.commands = append(s.commands, command{words: []string{":", name + "=" + value}})
}

// variableName matches the name in a reference such as ${name%.yaml}.
var variableName = pattern.Lazy(`^\w+`)

func (s *script) word(n syntax.Node) string {
	return os.Expand(unquoted(s.withoutLookups(n)), s.valueOf)
}

func (s *script) valueOf(reference string) string {
	name := variableName().FindString(reference)
	value, known := s.variables[name]
	s.used[name] = true
	s.expanded += len(value)
	reused := s.how == strict && s.settings[name] > 1
	if !known || reused || s.expanded > maxExpansion {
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
		c.words = s.asChore(c.words)
		if call.Pos().Offset() < from || !looker(s.how.commandsIn(c, maxDepth)[0].program()) {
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
