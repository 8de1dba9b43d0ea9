package pbs

import (
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// cookieVar has a value that PBS draws anew for each attempt at a job. qstat does not show it.
const cookieVar = "PBS_JOBCOOKIE"

// unknownCookie is given to a process that only qstat has tied to its job. It stands for no attempt.
const unknownCookie = "unknown"

// attempt is what is left here of one run of a job.
type attempt struct {
	cookie string
	// first is when its oldest process started. A survivor that forks and exits makes that later than it was.
	first time.Time
	// launched is when the youngest of its children of pbs_mom started, or zero.
	launched time.Time
	// inSession means that it has the session that qstat names, and remote that an open ssh connection runs it.
	inSession, remote bool
}

func attemptsOf(processes []*job.Process, session int, machine job.Machine) (all []attempt) {
	inJob := map[int]bool{}
	for _, p := range processes {
		inJob[p.PID] = true
	}
	for _, p := range processes {
		cookie := p.Env.Get(cookieVar)
		if cookie == "" || cookie == unknownCookie {
			continue
		}
		started := machine.Started(p.ID)
		i := slices.IndexFunc(all, func(a attempt) bool { return a.cookie == cookie })
		if i < 0 {
			i = len(all)
			all = append(all, attempt{cookie: cookie, first: started})
		}
		a := &all[i]
		if started.Before(a.first) {
			a.first = started
		}
		a.inSession = a.inSession || session > 1 && p.SID == session
		if inJob[p.PPID] {
			continue
		}
		parent := machine.Read(p.PPID)
		if parent != nil && parent.Comm == nodeDaemon && started.After(a.launched) {
			a.launched = started
		}
		a.remote = a.remote || parent != nil && strings.HasPrefix(parent.Comm, "sshd")
	}
	return all
}

// verdicts says, by cookie, which attempts are current and which are over. One that could be either is left out.
type verdicts map[string]job.Verdict

// tellApart judges the attempts at a job whose latest began at this time, by the server's clock.
func tellApart(attempts []attempt, began time.Time) verdicts {
	found := verdicts{}
	for _, a := range attempts {
		over := slices.ContainsFunc(attempts, func(other attempt) bool { return supersedes(other, a, began) })
		switch {
		case over:
			found[a.cookie] = job.Ended
		case a.inSession:
			found[a.cookie] = job.Wanted
		}
	}
	return found
}

// supersedes reports whether next is surely a later attempt than a.
func supersedes(next, a attempt, began time.Time) bool {
	switch {
	case next.cookie == a.cookie:
		return false
	// The session is a number from the job's first node, which something else may have on this one.
	case next.inSession && next.launched.After(a.launched):
		return !a.inSession
	case a.inSession:
		return false
	case !next.launched.IsZero():
		return a.first.Before(next.launched) && a.launched.Before(next.launched)
	}
	// Otherwise the two clocks must agree on the order, and nothing may still hold on to a.
	attached := a.remote || !a.launched.IsZero()
	return !attached && a.first.Before(began) && !next.first.Before(began)
}
