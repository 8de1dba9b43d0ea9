package job

import (
	"cmp"
	"path"
	"slices"
	"strings"
)

// interpreter describes the options that may come before a script. Short ones may share a dash.
type interpreter struct {
	// code are the options after which it runs no script.
	code string
	// module is the option whose value stands for the script.
	module string
	// valued are the options that take the rest of their word, or else the next word.
	valued string
	// attached are those that take only the rest of their word.
	attached string
	// longCode and longValued are as code and valued, in their long forms.
	longCode, longValued []string
	// shell means that an option may begin with a plus, and that its value is always the next word.
	shell bool
}

func interpreterOf(program string) (interpreter, bool) {
	name := strings.TrimSuffix(path.Base(program), ".sh")
	// A version may end in the letters of a build, as in python3.13t.
	if version := strings.IndexAny(name, "0123456789"); version > 0 && strings.Trim(name[version:], "0123456789.dmt") == "" {
		name = name[:version]
	}
	switch strings.ToLower(name) {
	case "python", "pypy", "ipython":
		return interpreter{code: "c", module: "m", valued: "WX", longValued: []string{"--check-hash-based-pycs"}}, true
	case "sh", "bash", "dash", "zsh":
		return interpreter{code: "cs", valued: "oO", longValued: []string{"--rcfile", "--init-file"}, shell: true}, true
	case "node":
		return interpreter{code: "ep", valued: "r", longCode: []string{"--eval", "--print"}, longValued: []string{"--require", "--import"}}, true
	case "perl":
		return interpreter{code: "eE", valued: "I", attached: "CdDFimMx"}, true
	case "ruby":
		return interpreter{code: "e", valued: "CEIr", attached: "FiWx"}, true
	case "julia":
		long := []string{"--procs", "--threads", "--load", "--sysimage"}
		return interpreter{code: "eE", valued: "CJLpt", longCode: []string{"--eval", "--print"}, longValued: long}, true
	case "rscript":
		return interpreter{code: "e"}, true
	case "lua":
		return interpreter{valued: "el"}, true
	}
	return interpreter{}, false
}

// Script returns the file or module that an interpreter runs, or "". An editor or a
// plotter may have a script as an argument too, but does not run it.
func (p *Process) Script() string {
	if len(p.Args) == 0 {
		return ""
	}
	if path.Base(p.Args[0]) == "R" { // Rscript becomes this.
		return scriptOfR(p.Args)
	}
	if in, known := interpreterOf(p.Args[0]); known {
		return in.scriptIn(p.Args)
	}
	return ""
}

func scriptOfR(args []string) string {
	if forScript := slices.Index(args, "--args"); forScript > 0 {
		args = args[:forScript]
	}
	long, _ := FlagValue(args, "--file")
	short, _ := FlagValue(args, "-f")
	return cmp.Or(long, short)
}

// ipythonsScript returns what IPython runs, if that is the process's own script. Any of its long
// options may take the next word, so the file is known by its ending.
func (p *Process) ipythonsScript(script string) string {
	if !slices.Contains([]string{"ipython", "ipython3", "IPython"}, path.Base(script)) {
		return ""
	}
	args := p.Args[slices.Index(p.Args, script)+1:]
	for i, arg := range args {
		switch {
		case arg == "--" || arg == "-c":
			return ""
		case arg == "-m" && i+1 < len(args):
			return args[i+1]
		case !strings.HasPrefix(arg, "-") && slices.Contains([]string{".py", ".ipy", ".ipynb"}, path.Ext(arg)):
			return arg
		}
	}
	return ""
}

func (in interpreter) scriptIn(args []string) string {
	for i := 1; i < len(args); i++ {
		arg := args[i]
		isOption := strings.HasPrefix(arg, "-") || in.shell && strings.HasPrefix(arg, "+")
		switch {
		case !isOption:
			return arg
		case slices.Contains(in.longCode, arg):
			return ""
		case slices.Contains(in.longValued, arg):
			i++
			continue
		case strings.HasPrefix(arg, "--"):
			continue
		}
		switch option, rest := in.decisive(arg[1:]); {
		case option == "":
		case strings.Contains(in.code, option):
			return ""
		case option == in.module && rest != "":
			return rest
		case strings.Contains(in.valued, option) && (rest == "" || in.shell):
			i++
		}
	}
	return ""
}

// decisive returns the option among these letters that says what the following words are, and the letters after it.
func (in interpreter) decisive(letters string) (option, rest string) {
	at := strings.IndexAny(letters, in.code+in.module+in.valued+in.attached)
	if in.shell && strings.ContainsAny(letters, in.code) {
		at = strings.IndexAny(letters, in.code)
	}
	if at < 0 {
		return "", ""
	}
	return letters[at : at+1], letters[at+1:]
}
