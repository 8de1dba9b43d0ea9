package stop

import (
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
)

const (
	// janitorTime is how long a janitor gets to clean /dev/shm once the rest
	// of the job is gone. PyTorch's takes up to 8 s to notice.
	janitorTime = 10 * time.Second
	// drainTime lets the reader of a pipe write out what its feeder left it.
	drainTime = 500 * time.Millisecond
	// claimTime lets a pooled worker's new child, which may be its next `quench claim`, run to its end.
	claimTime = time.Second
	// minVerify is the least time in which KILL is expected to take effect.
	minVerify = time.Second
	// deliveryTime lets a scheduler's TERM reach a script first. Otherwise that would end with its trainer, and not trap.
	deliveryTime = time.Second
	// engineTime is how long after the grace an engine gets before its members have a KILL
	// from quench too, and engineVerify the least time in which it is expected to finish.
	engineTime, engineVerify = 3 * time.Second, 15 * time.Second
)

// Tracked is a member, and what the ladder did to it.
type Tracked struct {
	job.Member
	// Signal is the last one that it was sent, other than CONT.
	Signal job.Signal
	// Refused means that quench is not permitted to signal it.
	Refused bool
	Gone    bool

	asked bool // it has had its one polite signal
	// released means that its parent is a shell that has been asked.
	released bool
	// missedTerm means that its parent is a shell which the scheduler has asked, but perhaps not yet reached.
	missedTerm bool
	janitor    bool
	// serves means that it is asked to end only after the rest, whose files it serves.
	serves  bool
	drainBy time.Time
	// late means that the first look did not find it, and claimBy is the end of its claimTime.
	late    bool
	claimBy time.Time
	feeders []*Tracked
	// delegated, untouchable and mute are as in Delegation. killFrom is the earliest time for its KILL.
	delegated, untouchable, mute bool
	killFrom                     time.Time
}

// order is one signal to send.
type order struct {
	to     *Tracked
	signal job.Signal
	// before is the member's last signal, should this one come too late.
	before job.Signal
}

// ladder decides which member of one job gets which signal when. It has no
// clock and does no I/O.
type ladder struct {
	policy  job.Policy
	forward job.Signal
	asked   Asked
	started time.Time
	killAt  time.Time
	// janitorsBy is set once only janitors are left.
	janitorsBy time.Time
	// innerAtWork is as in Sighting, and cutShort as in Result.
	innerAtWork, cutShort bool
	// overtaken means that another stop of the job is halfway through its grace.
	overtaken bool
	// delegates means that an engine has had a part in the stop.
	delegates bool

	all  []*Tracked // in order of discovery, parents first
	live map[int]*Tracked
	// wake holds the CONTs for members that were found suspended.
	wake []order
}

func newLadder(policy job.Policy, asked Asked, steering job.Steering, now time.Time) *ladder {
	asked.interrupted = steering.Interrupted
	l := &ladder{
		policy: policy, asked: asked, forward: steering.Forward,
		started: now, killAt: now, live: map[int]*Tracked{},
	}
	if !policy.Immediate() {
		l.killAt = now.Add(policy.Grace)
	}
	return l
}

// observe replaces the living members.
func (l *ladder) observe(members []job.Member) {
	before := l.live
	l.live = make(map[int]*Tracked, len(members))
	late := len(l.all) > 0
	for _, m := range members {
		t := before[m.PID]
		if t != nil && t.ID == m.ID {
			delete(before, m.PID)
			if len(m.Args) == 0 {
				m.Args = t.Args // an exiting process has lost its command line
			}
			if m.Env == "" && t.Env != "" {
				exiting := *m.Process
				exiting.Env = t.Env
				m.Process = &exiting
			}
			t.Member = m
		} else {
			t = l.track(m)
			t.late = late
		}
		t.janitor = isJanitor(t.Process)
		l.live[m.PID] = t
	}
	for _, t := range before {
		t.Gone = true
	}
	// Ctrl-C reached only those that were there when it was pressed.
	l.asked.interrupted = 0
	l.linkPipes()
}

// keepLast notes the members that serve the job's files.
func (l *ladder) keepLast(servers []job.ID, innerAtWork bool) {
	l.innerAtWork = innerAtWork
	for _, id := range servers {
		l.live[id.PID].serves = true
	}
}

// delegate notes the members that are left to engines.
func (l *ladder) delegate(d Delegation, now time.Time) {
	l.delegates = l.delegates || d.AtWork || len(d.Members) > 0
	for _, t := range l.live {
		if t.untouchable && t.delegated { // A monitor needs a moment after the death of what it watches.
			t.killFrom = now.Add(engineTime)
		}
		t.delegated = false
		t.untouchable = false
	}
	for _, id := range slices.Concat(d.Members, d.Clients) {
		l.live[id.PID].delegated = true
	}
	for _, id := range d.Mute {
		l.live[id.PID].mute = true
	}
	for _, id := range d.Untouchable {
		l.live[id.PID].untouchable = true
	}
}

// mayKill reports whether t's engine, if it has one, has had its time.
func (l *ladder) mayKill(t *Tracked, now time.Time) bool {
	return !t.untouchable && (!t.delegated || !now.Before(l.killAt.Add(engineTime)) && !now.Before(t.killFrom))
}

func (l *ladder) track(m job.Member) *Tracked {
	t := &Tracked{Member: m, asked: l.asked.covers(m.Process, l.policy.Signal)}
	l.all = append(l.all, t)
	if l.asked.hadCtrlC(m.Process) {
		t.Signal = job.Int
	}
	parent := l.live[m.PPID]
	t.missedTerm = parent != nil && l.asked.missedTerm(m.Process, parent.Process, l.policy.Signal)
	// A suspended data loader would keep its trainer from saving.
	if m.Stopped() {
		l.wake = append(l.wake, order{to: t, signal: job.Cont})
	}
	return t
}

func (l *ladder) linkPipes() {
	writers := map[string][]*Tracked{}
	for _, t := range l.live {
		if job.IsPipe(t.Stdout) {
			writers[t.Stdout] = append(writers[t.Stdout], t)
		}
		if job.IsPipe(t.Stderr) && t.Stderr != t.Stdout {
			writers[t.Stderr] = append(writers[t.Stderr], t)
		}
	}
	for _, t := range l.live {
		if feeders := writers[t.Stdin]; len(feeders) > 0 {
			t.feeders = feeders
		}
	}
}

func (l *ladder) exited(id job.ID) {
	if t := l.live[id.PID]; t != nil && t.ID == id {
		t.Gone = true
		delete(l.live, id.PID)
	}
}

// postpone moves the whole ladder to a later time.
func (l *ladder) postpone(by time.Duration) {
	l.started = l.started.Add(by)
	l.killAt = l.killAt.Add(by)
}

// hurry brings the end of the grace forward to at, if that is sooner.
func (l *ladder) hurry(at time.Time) {
	if !at.IsZero() && at.Before(l.killAt) {
		l.killAt = at
	}
}

func (l *ladder) killing(now time.Time) bool { return !now.Before(l.killAt) }

func (l *ladder) isHalfway(now time.Time) bool {
	return l.overtaken || !now.Before(l.started.Add(l.killAt.Sub(l.started)/2))
}

// giveUpAt is when whatever is still alive becomes a survivor.
func (l *ladder) giveUpAt() time.Time {
	if l.cutShort {
		return l.killAt
	}
	from := l.killAt
	if l.janitorsBy.After(from) {
		from = l.janitorsBy
	}
	if l.delegates {
		return from.Add(max(l.policy.Timeout, engineVerify))
	}
	return from.Add(max(l.policy.Timeout, minVerify))
}

// awaited lists the living members that can be signalled, or that an engine is stopping.
func (l *ladder) awaited() []*Tracked {
	return slices.DeleteFunc(slices.Clone(l.all), func(t *Tracked) bool {
		return t.Gone || t.Refused || t.untouchable && !t.delegated
	})
}

// due returns the signals to send now, and counts them as sent.
func (l *ladder) due(now time.Time) (orders []order) {
	wake := slices.DeleteFunc(l.wake, func(o order) bool { return o.to.untouchable })
	l.wake = nil
	members := l.awaited()
	workers := slices.DeleteFunc(slices.Clone(members), func(t *Tracked) bool { return t.janitor })
	if l.janitorsBy.IsZero() && len(workers) < len(members) && (len(workers) == 0 || l.killing(now)) {
		l.janitorsBy = now.Add(min(janitorTime, max(l.policy.Timeout, minVerify)))
	}
	doomed := []*Tracked(nil)
	if l.killing(now) {
		doomed = workers
	}
	if !l.janitorsBy.IsZero() && !now.Before(l.janitorsBy) && (len(workers) == 0 || l.killing(now)) {
		doomed = members
	}
	for _, t := range doomed {
		if t.Signal != job.Kill && l.mayKill(t, now) {
			orders = append(orders, order{t, job.Kill, t.Signal})
			t.Signal = job.Kill
		}
	}
	if l.killing(now) || l.policy.Signal == 0 {
		return orders
	}
	// Waking comes second, so that a top wakes up to its signal, and not to a
	// read from the terminal that would suspend its whole group again.
	return slices.Concat(orders, l.ask(workers, now), wake)
}

// ask returns the polite signals that are due.
func (l *ladder) ask(workers []*Tracked, now time.Time) (orders []order) {
	// These come first, since a parent such as timeout would pass its own signal on to them.
	for _, t := range workers {
		if t.mute && !t.asked && !t.delegated {
			t.asked = true
			t.Signal = job.Kill
			orders = append(orders, order{t, t.Signal, 0})
		}
	}
	everyone := l.isHalfway(now)
	// A shell passes no signal on, so the children that it has at the moment
	// it is asked are tops too. What its trap starts later is not.
	shells := map[int]bool{}
	filesNeeded := l.innerAtWork || slices.ContainsFunc(workers, func(t *Tracked) bool { return !t.serves })
	for _, t := range workers {
		t.released = t.released || shells[t.PPID] || t.missedTerm && now.Sub(l.started) >= deliveryTime
		if l.mayBeClaiming(t, now) || t.asked || t.delegated || t.serves && filesNeeded || !everyone && !l.top(t, now) {
			continue
		}
		t.asked = true
		t.Signal = l.policy.Signal
		if l.forward != 0 && !t.Ignores(l.forward) {
			t.Signal = l.forward
		}
		orders = append(orders, order{t, t.Signal, 0})
		if t.IsShell() {
			shells[t.PID] = true
		}
	}
	return orders
}

// mayBeClaiming reports whether a pooled worker has only just started t, in order to move on.
func (l *ladder) mayBeClaiming(t *Tracked, now time.Time) bool {
	parent := l.live[t.PPID]
	if parent != nil && parent.late && parent.IsShell() {
		parent = l.live[parent.PPID]
	}
	ofWorker := t.late && parent != nil && !parent.Claimed.IsZero()
	claims := t.Program() == "quench" && len(t.Args) > 1 && t.Args[1] == "claim"
	if t.claimBy.IsZero() && (ofWorker || claims) {
		t.claimBy = now.Add(claimTime)
	}
	return now.Before(t.claimBy)
}

// top reports whether t has nobody left in the job to wait for.
func (l *ladder) top(t *Tracked, now time.Time) bool {
	holds := func(other *Tracked) bool {
		lives := other != nil && other != t && !other.Gone && !other.Refused && !other.delegated && !other.untouchable
		return lives && !other.janitor && (!other.serves || t.serves)
	}
	if !t.released && holds(l.live[t.PPID]) || slices.ContainsFunc(t.feeders, holds) {
		return false
	}
	if len(t.feeders) == 0 && (t.Comm != "tee" || !job.IsPipe(t.Stdin)) {
		return true
	}
	if t.drainBy.IsZero() {
		t.drainBy = now.Add(drainTime)
	}
	return !now.Before(t.drainBy)
}
