package attribute

import (
	"path"
	"slices"
	"strings"
	"unicode"

	"github.com/quench-run/quench/internal/job"
)

// This file reads the command line of a `quench run`, which may be that of another release.

// SplitRun tells the words of a `quench run` from those of its command.
func SplitRun(args []string) (own, command []string) {
	named := false
	for at := 1; at < len(args); at++ {
		switch word := args[at]; {
		case word == "--":
			return args[:at+1], args[at+1:]
		case word == "run" && !named:
			named = true
		case !strings.HasPrefix(word, "-"):
			return args[:at], args[at:]
		case at+1 < len(args) && takesValue(word, args[at+1]):
			at++
		}
	}
	return args, nil
}

// WaitsForRuns reports whether p is a `quench wait` or a `quench logs`, which lasts only if it follows a run.
func WaitsForRuns(p *job.Process) bool {
	return p.Program() == "quench" && len(p.Args) > 1 && (p.Args[1] == "wait" || p.Args[1] == "logs")
}

// commandEnv returns the variables that a supervisor's job gets if its command is `env KEY=VALUE …`, or else "".
func commandEnv(supervisor *job.Process) job.Environ {
	_, command := SplitRun(supervisor.Args)
	if len(command) < 2 || path.Base(command[0]) != "env" || !strings.Contains(command[1], "=") {
		return ""
	}
	env := supervisor.Env
	for _, word := range command[1:] {
		if !strings.Contains(word, "=") {
			break
		}
		env = job.Environ(word+"\x00") + env // The first entry for a key is the one that is found.
	}
	return env
}

// takesValue reports whether the word after a flag of `quench run` belongs to that flag.
func takesValue(flag, next string) bool {
	switches := []string{
		"--all-nodes", "--detach", "--die-with-parent", "--help", "--include-shared", "--interactive",
		"--no-containers", "--replace", "--transparent", "--verbose",
	}
	switch {
	case flag == "--wait-gpu":
		return strings.IndexFunc(next, unicode.IsDigit) == 0
	case strings.HasPrefix(flag, "--"):
		return !strings.Contains(flag, "=") && !slices.Contains(switches, flag)
	}
	return strings.TrimLeft(flag, "-dv") == "n"
}

// withoutWatchFlags is a supervisor's command line without the flags that may name another job's files.
func withoutWatchFlags(args []string) string {
	watchFlags := []string{
		"--follow", "--teardown", "--before-stop", "--fail-on", "--done-on", "--progress", "--hostfile", "--log",
		"--receipt",
	}
	own, command := SplitRun(args)
	var kept []string
	for i := 0; i < len(own); i++ {
		flag, _, joined := strings.Cut(own[i], "=")
		switch {
		case !slices.Contains(watchFlags, flag):
			kept = append(kept, own[i])
		case !joined:
			i++
		}
	}
	return strings.Join(append(kept, command...), " ")
}
