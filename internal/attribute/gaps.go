package attribute

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// gaps returns what may hide a member from this walk, and the spared processes
// that keep the job from being called gone.
func (w *walk) gaps() (gaps []job.Gap) {
	for _, gap := range w.snapshot.Gaps {
		if gap.Process == nil || w.couldMatch(gap) {
			gaps = append(gaps, gap)
		}
	}
	for _, p := range w.found.Spared {
		advice := fmt.Sprintf("; to stop it: quench cancel --pid %d", p.PID)
		switch {
		case p.Why == job.OfCaller && w.ownWork(p.Process):
			text := "is a part of the job, but is also " + p.Reason + "; cancel it again from outside"
			gaps = append(gaps, job.OwnWorkSpared.About(p.Process, text))
		case p.Why == job.Suspect:
			gaps = append(gaps, job.Unproven.About(p.Process, p.Reason+advice))
		case p.Reason == inUse && w.mayBeTheJob(p.Process):
			text := "has a client outside the job, but may be the job itself"
			gaps = append(gaps, job.Unproven.About(p.Process, text+advice))
		case p.Reason == HiddenLeader:
			gaps = append(gaps, job.Hidden.About(p.Process, p.Reason+"; to stop it all the same, add --include-shared"))
		}
	}
	return slices.Concat(gaps, w.workInAWindow(), w.hangUps(), w.submissionOnSparedNode())
}

// couldMatch reports whether a process whose memory was not read might have been a member otherwise.
func (w *walk) couldMatch(gap job.Gap) bool {
	p := gap.Process
	placed := slices.ContainsFunc(w.found.Members, func(m job.Member) bool { return m.ID == p.ID }) ||
		slices.ContainsFunc(w.found.Spared, func(e job.Exempt) bool { return e.ID == p.ID })
	if placed || !ReadsMemory(w.rule) || !w.Users.Covers(p.UID) || w.Caller.Protects(p.ID) != "" {
		return false
	}
	if run, isRun := w.rule.(RunRule); isRun && p.UID != run.Run.UID || w.rule.Test(p).Standing == Foreign {
		return false
	}
	if gap.Kind != job.ReadRefused {
		return true
	}
	// Every login has a few processes that hide their environment. They are worth a word only
	// if they are younger than the job, or to a user who has just typed a variable.
	_, typed := w.rule.(EnvRule)
	younger := w.oldest != nil && p.Start >= w.oldest.Start
	ofLogin := p.Comm == "(sd-pam)" || strings.HasPrefix(p.Comm, "sshd")
	return !ofLogin && (younger || typed && !SharedDaemon(p, nil))
}

// ReadsMemory reports whether a rule may find a process by its environment or command line alone.
func ReadsMemory(rule Rule) bool {
	if run, ok := rule.(RunRule); ok {
		return run.MarkerOnly
	}
	want := rule.Interest()
	return len(want.Env)+len(want.Text) > 0
}

// ownWork reports whether a part of the caller that the rule claims is the job
// at work, rather than a means by which this quench was started or is read.
func (w *walk) ownWork(p *job.Process) bool {
	if _, isRun := w.rule.(RunRule); isRun {
		return true
	}
	switch {
	case slices.Contains(w.Caller.Ancestors, p.ID):
		if rule, byText := w.rule.(TextRule); byText && passesOn(p, rule.Text) {
			return false
		}
		return !p.IsShell() && !p.Tag.Keeper() && !SharedDaemon(p, w.Daemons) && !runsQuench(p)
	case slices.Contains(w.Caller.Feeders, p.ID):
		typist := slices.Contains([]string{"yes", "echo", "printf", "cat"}, p.Program())
		return !typist && !looker(p.Program()) && !SharedDaemon(p, w.Daemons)
	}
	return false
}

// passesOn reports whether p has the text only as a plain argument, as `make clean P=train.py`
// has. The job itself would have it in its program, its script or an option.
func passesOn(p *job.Process, text string) bool {
	first := 1
	if p.Script() != "" {
		first = slices.Index(p.Args, p.Script()) + 1
	}
	for i, arg := range p.Args {
		option := strings.HasPrefix(arg, "-") ||
			i > 0 && strings.HasPrefix(p.Args[i-1], "-") && !strings.Contains(arg, "=")
		if strings.Contains(arg, text) && (i < first || option) {
			return false
		}
	}
	return slices.ContainsFunc(p.Args, func(arg string) bool { return strings.Contains(arg, text) })
}

// runsQuench reports whether p is a wrapper around a quench command, as sudo, timeout or xargs may be.
func runsQuench(p *job.Process) bool {
	words := strings.Fields(p.Command())
	for i, word := range words[:max(len(words)-1, 0)] {
		stops := slices.Contains([]string{"cancel", "kill", "free", "sweep", "watch", "recover", "top"}, words[i+1])
		if stops && strings.Contains(word, "quench") {
			return true
		}
	}
	return false
}
