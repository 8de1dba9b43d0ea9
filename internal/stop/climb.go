package stop

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
)

const (
	// slice is the longest wait between two decisions of the ladder.
	slice = 25 * time.Millisecond
	// Looks for new members start this close together, and drift this far apart.
	firstLook, lastLook = 50 * time.Millisecond, time.Second
	// breather keeps a job that is never the same twice from using up a core
	// during its grace.
	breather = 2 * time.Millisecond
	// maxBlind is how long a job with no known member is looked for while every look fails.
	maxBlind = 5 * time.Second
	// watched is about how many processes one wait can watch.
	watched = 24
)

// Kernel is how the ladder reaches processes.
type Kernel interface {
	// All but Now are as in package host.
	Send(id job.ID, signals ...job.Signal) error
	Wait(ids []job.ID, limit time.Duration) []job.ID
	KillCgroup(dir string) error
	KillGroup(pgid int) error
	Now() time.Time
}

// Sighting is what one look found of one job.
type Sighting struct {
	Members []job.Member
	// Unsettled means that finding no member proves nothing this time.
	Unsettled bool
	// Err means the same, because a read has failed.
	Err error
	// Abandon ends the stop, with whatever was found as survivors.
	Abandon bool
	// Cgroup, if set, holds members and nothing else.
	Cgroup string
	// Groups are process groups that hold members and nothing else, and in which those keep replacing themselves.
	Groups []int
	// FileServers are the members that serve the others' files.
	// InnerAtWork means that a run inside the job needs them too.
	FileServers []job.ID
	InnerAtWork bool
	Delegation  Delegation
}

// Job is one job to stop.
type Job struct {
	Name   string
	Policy job.Policy
	Asked  Asked
	First  Sighting
	// Refused, if set, hears at once of each member that cannot be signalled.
	Refused func(job.Member)
	// GraceOver, if set, is called once, when only KILL is left.
	GraceOver func()
	// KeepPace, if set, is told before each decision whether half of the grace is over.
	// It reports whether that is so for another stop of the job.
	KeepPace func(halfway bool) (behind bool)
	// Done is called as soon as this job's ladder has ended, while others go on.
	Done func(Result)
}

// Result is how one job's ladder ended.
type Result struct {
	// Members holds every process that was ever found.
	Members []*Tracked
	// Err is why the job could not be seen to be empty.
	Err error
	// VerifyBy is the end of the time allowed for verification.
	VerifyBy time.Time
	// CutShort means that the user would not wait for its members to die.
	CutShort bool
}

// Look finds the members of the jobs with these indexes, in one scan.
type Look func(jobs []int) ([]Sighting, error)

// errUnsettled means that every look lost the race against new processes.
var errUnsettled = errors.New("processes were being created faster than they could be followed")

type climb struct {
	*ladder
	Job
	index int
	last  Sighting
	// fresh means that nothing has happened since the last look.
	fresh bool
	// lookedToKill means that the end of the grace has had its look.
	lookedToKill bool
	err          error
	// blindSince is when looks began to fail, if the last one has.
	blindSince time.Time
}

// All takes jobs down the ladder together, and returns when each is empty or
// has run out of time.
func All(kernel Kernel, jobs []Job, look Look, steering job.Steering) {
	var climbs []*climb
	for i, j := range jobs {
		c := &climb{ladder: newLadder(j.Policy, j.Asked, steering, kernel.Now()), Job: j, index: i}
		c.see(j.First, kernel.Now())
		c.lookedToKill = j.Policy.Immediate()
		climbs = append(climbs, c)
	}
	sent := map[job.ID]job.Signal{}
	patience := patience{steering: steering}
	defer patience.end()
	pause := firstLook
	nextLook := kernel.Now().Add(pause)
	for {
		now := kernel.Now()
		climbs = slices.DeleteFunc(climbs, func(c *climb) bool { return c.finished(now) })
		if len(climbs) == 0 {
			return
		}
		for _, c := range climbs {
			if steering.KillBy != nil {
				c.hurry(steering.KillBy())
			}
			c.signal(kernel, sent, now)
		}
		patience.check(climbs, now)
		steering.Report(progress(climbs, now))
		// While members are dying, a look would only slow them down.
		dying := wait(kernel, climbs, now)
		now = kernel.Now()
		early := now.Before(nextLook) || dying && now.Before(nextLook.Add(lastLook))
		if early && !slices.ContainsFunc(climbs, func(c *climb) bool { return c.needsLook(now) }) {
			continue
		}
		lookAgain(climbs, look, now)
		pause = min(2*pause, lastLook)
		after := kernel.Now()
		nextLook = after.Add(max(pause, 4*after.Sub(now)))
	}
}

func (c *climb) see(s Sighting, now time.Time) {
	// A job that could not be seen until now gets its whole grace.
	if len(c.all) == 0 && len(s.Members) > 0 && !c.blindSince.IsZero() {
		c.postpone(now.Sub(c.started))
		c.lookedToKill = c.policy.Immediate()
	}
	c.observe(s.Members)
	c.keepLast(s.FileServers, s.InnerAtWork)
	c.delegate(s.Delegation, now)
	c.last = s
	c.looked(s.Err, now)
	if s.Unsettled && s.Err == nil {
		c.err = errUnsettled
	}
}

// looked notes that there has been a look, and whether it failed.
func (c *climb) looked(err error, now time.Time) {
	c.fresh = true
	c.err = err
	if err == nil {
		c.blindSince = time.Time{}
	} else if c.blindSince.IsZero() {
		c.blindSince = now
	}
}

// needsLook reports whether a decision is near that must not rest on old news.
func (c *climb) needsLook(now time.Time) bool {
	if c.killing(now) && !c.lookedToKill {
		c.lookedToKill = true
		return true
	}
	return len(c.awaited()) == 0 || !now.Before(c.giveUpAt())
}

// finished ends the climb if it can. Only a look ends one: a job whose known
// members have all exited may have made new ones.
func (c *climb) finished(now time.Time) bool {
	blind := !c.blindSince.IsZero() && now.Sub(c.blindSince) >= maxBlind
	nothingToDo := len(c.awaited()) == 0 && (c.err == nil || blind) && !c.last.Delegation.AtWork
	if !c.fresh || !nothingToDo && !c.last.Abandon && now.Before(c.giveUpAt()) {
		return false
	}
	// A member that the last look has only just found may fork, and be dead by the time that it is probed.
	unsignalled := func(t *Tracked) bool { return t.Signal == 0 && !t.delegated }
	if c.err == nil && !c.last.Abandon && c.killing(now) && slices.ContainsFunc(c.awaited(), unsignalled) {
		c.err = errUnsettled
	}
	verifyBy := c.giveUpAt()
	if limit := now.Add(max(c.policy.Timeout, minVerify)); limit.Before(verifyBy) {
		verifyBy = limit
	}
	c.Done(Result{Members: c.all, Err: c.err, VerifyBy: verifyBy, CutShort: c.cutShort})
	return true
}

// signal sends what is due. sent spans all jobs, as a process may be in two.
func (c *climb) signal(kernel Kernel, sent map[job.ID]job.Signal, now time.Time) {
	if c.killing(now) && c.GraceOver != nil {
		c.GraceOver()
		c.GraceOver = nil
	}
	if c.KeepPace != nil && c.KeepPace(c.isHalfway(now)) {
		c.overtaken = true
	}
	orders := c.due(now)
	killsAll := slices.ContainsFunc(orders, func(o order) bool { return o.signal == job.Kill }) &&
		!slices.ContainsFunc(c.awaited(), func(t *Tracked) bool { return t.Signal != job.Kill }) &&
		len(c.last.Delegation.Untouchable) == 0
	if killsAll && c.fresh && c.last.Cgroup != "" && kernel.KillCgroup(c.last.Cgroup) == nil {
		orders = slices.DeleteFunc(orders, func(o order) bool { return slices.Contains(o.to.Evidence, job.ByCgroup) })
	}
	// A member that forks and exits faster than a look takes is dead before its KILL. A group's is atomic with forks.
	for _, group := range c.last.Groups {
		if killsAll && c.fresh {
			_ = kernel.KillGroup(group) // The next look shows what has come of it.
		}
	}
	c.fresh = false
	for _, o := range orders {
		signals := []job.Signal{o.signal}
		if o.signal != job.Kill && o.signal != job.Cont {
			if sent[o.to.ID] != 0 {
				continue
			}
			sent[o.to.ID] = o.signal
			signals = append(signals, job.Cont)
		}
		switch err := kernel.Send(o.to.ID, signals...); {
		case errors.Is(err, os.ErrProcessDone):
			if o.signal != job.Cont {
				o.to.Signal = o.before
			}
			c.exited(o.to.ID)
		case errors.Is(err, os.ErrPermission):
			c.refuse(o.to)
		case err != nil && o.signal != job.Cont: // Nothing was sent, so it is due again.
			o.to.Signal = o.before
			o.to.asked = o.before != 0
			delete(sent, o.to.ID)
		}
	}
}

func (c *climb) refuse(t *Tracked) {
	if !t.Refused && c.Refused != nil {
		c.Refused(t.Member)
	}
	t.Refused = true
	t.Signal = 0
}

// wait sleeps until a member exits or it is time to decide again, and reports
// whether any did.
func wait(kernel Kernel, climbs []*climb, now time.Time) bool {
	limit := slice
	var first, rest []job.ID
	for _, c := range climbs {
		members := c.awaited()
		switch {
		case len(members) == 0 && (!c.blindSince.IsZero() || c.last.Delegation.AtWork):
		case len(members) == 0 && (c.err != nil || len(c.all) > 0 && c.churning() && !c.killing(now)):
			limit = min(limit, breather)
		case len(members) == 0:
			limit = 0
		case !c.killing(now):
			limit = min(limit, c.killAt.Sub(now))
		}
		// Those who have been signalled are the ones whom others wait for.
		signalled := 0
		for _, t := range members {
			if t.Signal != 0 && signalled < 1+watched/len(climbs) {
				first = append(first, t.ID)
				signalled++
			} else {
				rest = append(rest, t.ID)
			}
		}
	}
	exited := kernel.Wait(append(first, rest...), limit)
	for _, id := range exited {
		for _, c := range climbs {
			c.exited(id)
		}
	}
	return len(exited) > 0
}

// churning reports whether the last look found a job that had replaced itself.
func (c *climb) churning() bool { return len(c.all) > len(c.First.Members)+1 }

func lookAgain(climbs []*climb, look Look, now time.Time) {
	indexes := make([]int, len(climbs))
	for i, c := range climbs {
		indexes[i] = c.index
	}
	sightings, err := look(indexes)
	for i, c := range climbs {
		if err != nil {
			c.last.Cgroup = ""
			c.last.Groups = nil
			c.looked(err, now)
			continue
		}
		c.see(sightings[i], now)
	}
}

func progress(climbs []*climb, now time.Time) job.Progress {
	c, count := climbs[0], 0
	var example *Tracked
	for _, each := range climbs {
		members := each.awaited()
		count += len(members)
		if example == nil && len(members) > 0 {
			c = each
			example = members[0]
		}
	}
	if example == nil {
		return job.Progress{}
	}
	who := fmt.Sprintf("%s (pid %d)", example.Comm, example.PID)
	if count > 1 {
		who += fmt.Sprintf(" and %d more", count-1)
	}
	switch {
	case example.janitor && example.Signal != job.Kill && !c.janitorsBy.IsZero():
		return job.Progress{Job: c.Name, Waiting: who + " to clean up shared memory", Until: c.janitorsBy}
	case c.killing(now):
		return job.Progress{Job: c.Name, Waiting: who + " to die after KILL", Until: c.giveUpAt()}
	}
	return job.Progress{Job: c.Name, Waiting: who + " to exit before KILL", Until: c.killAt}
}
