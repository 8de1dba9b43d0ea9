package cli

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

	"mvdan.cc/sh/v3/syntax"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/claims"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
)

// This file finds the process that a claim is about.

// claimant returns the process with this PID, or else the caller.
func claimant(h *host.Host, given *int, releases bool) (*job.Process, error) {
	pid := os.Getppid()
	// A shell that execs its last command hands quench its own claim.
	if releases && given == nil {
		self, _ := h.Read(os.Getpid())
		if self != nil && claims.Last(h.Place, self).ID != "" {
			return self, nil
		}
	}
	if given != nil {
		pid = *given
	}
	p, err := h.Read(pid)
	if p != nil && given == nil && hasAdoptedUs(p) {
		return nil, job.Usage(errors.New("its caller has gone on without it, as after & or sh's &>; give --pid"))
	}
	onlyPassesItOn := func(p *job.Process) bool {
		line := shellLineOf(p)
		wraps := line.onlyClaims() || p.Program() == "timeout" || releases && line.beginsWithItsOnlyClaim()
		// A shell that execs its last command hands it its own claim.
		return wraps && claims.Last(h.Place, p).ID == ""
	}
	for p != nil && given == nil && onlyPassesItOn(p) {
		pid = p.PPID
		p, err = h.Read(pid)
	}
	switch {
	case err != nil:
		return nil, err
	case p == nil:
		return nil, job.NotFoundError{Name: job.PIDJob(pid), Hint: "that process is gone"}
	case pid <= 1 || p.Kernel:
		return nil, job.Usage(fmt.Errorf("%s cannot be a row's job; give --pid", p.Describe()))
	case p.UID != h.UID && h.UID != 0:
		return nil, job.Usage(fmt.Errorf("%s is another user's", p.Describe()))
	}
	return p, nil
}

// hasAdoptedUs reports whether the parent is an init, or this quench has had its process group from another.
// A shell gives a pipeline a group of its own.
func hasAdoptedUs(parent *job.Process) bool {
	group := syscall.Getpgrp()
	inAnothersGroup := parent.PGID != group && group != os.Getpid()
	return inAnothersGroup && !parent.IsShell() || attribute.IsInit(parent)
}

// shellLine is the text of `sh -c`, as in a call of os.system. It has the plain words of each command.
type shellLine [][]string

// shellLineOf returns nothing for any other process, or for a text that cannot be parsed.
func shellLineOf(p *job.Process) (line shellLine) {
	file, err := syntax.NewParser().Parse(strings.NewReader(attribute.ShellText(p)), "")
	if err != nil {
		return nil
	}
	syntax.Walk(file, func(n syntax.Node) bool {
		call, isCall := n.(*syntax.CallExpr)
		if !isCall || len(call.Args) == 0 {
			return true
		}
		var words []string
		for _, word := range call.Args {
			words = append(words, word.Lit())
		}
		line = append(line, words)
		return !isClaim(words) // A substitution in a claim only makes its id.
	})
	return line
}

// isClaim does not look at the program, which may be a variable or a wrapper. The shell is known to have run quench.
func isClaim(command []string) bool { return slices.Index(command, "claim") > 0 }

// onlyClaims reports whether the shell does no work beside one claim or release.
func (line shellLine) onlyClaims() bool {
	work := slices.DeleteFunc(slices.Clone(line), func(command []string) bool {
		return slices.Contains([]string{"true", ":", "exit", "echo", "cd", "tee"}, command[0])
	})
	return len(work) == 1 && isClaim(work[0])
}

// beginsWithItsOnlyClaim reports whether the shell can have nothing of its own to release.
func (line shellLine) beginsWithItsOnlyClaim() bool {
	return len(line) > 0 && isClaim(line[0]) && !slices.ContainsFunc(line[1:], isClaim)
}
