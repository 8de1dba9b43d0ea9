package stop

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
)

// This file has engines stop a job's containers. The ladder waits for their
// processes like any other, and signals them only if the engine fails.

// followTime is how long a container's first process is given to end with the work that it has run.
const followTime = 200 * time.Millisecond

// call is one request to an engine, which goes on beside the ladder.
type call struct {
	done chan struct{}
	err  error
}

func begin(request func() error) *call {
	c := &call{done: make(chan struct{})}
	go func() {
		c.err = request()
		close(c.done)
	}()
	return c
}

func (c *call) over() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

func (c *call) failed() bool { return c != nil && c.over() && c.err != nil }

// Delegation is what the ladder leaves to engines.
type Delegation struct {
	// Members get no polite signal, and KILL only some time after the grace. Clients get none
	// either, since they pass it on to their container, and end with that.
	Members, Clients []job.ID
	// Mute get KILL at once: those in KillFirst, and any that would pass a polite signal on to a stranger's container.
	Mute []job.ID
	// Untouchable are never signalled. Those that are not among Members are not waited for.
	Untouchable []job.ID
	// AtWork means that an engine had not answered when the look began.
	AtWork bool
}

func (p *pursuit) refused(b *box) bool { return p.context.Contained.Refused[b.ID] != "" }

func (p *pursuit) enginesAtWork() bool {
	return slices.ContainsFunc(p.boxes, func(b *box) bool { return b.call != nil && !b.call.over() }) ||
		slices.ContainsFunc(p.inside, func(b *box) bool { return !b.call.over() })
}

// stopBoxes asks for the stop of each container that has not had one, and reports whether there was any.
func (s *session) stopBoxes(p *pursuit, grace time.Duration) (asked bool) {
	for _, b := range p.boxes {
		if b.call == nil && b.judged && b.managed() && !p.refused(b) {
			b.call = begin(func() error { return s.stopBox(b, grace) })
			asked = true
		}
	}
	return asked
}

// runsUnseen reports whether an engine keeps to a first process that no scan has shown.
// A busy engine takes a moment to notice that one has died.
func (s *session) runsUnseen(b *box) bool {
	const lag, poll = 2 * time.Second, 100 * time.Millisecond
	for deadline := time.Now().Add(lag); ; time.Sleep(poll) {
		same := s.Host.Engines.Inspect(s.ctx, []job.Container{b.Container})[0].PID == b.state.PID
		if !same || s.Host.Processes.Hidden(b.state.PID) || time.Now().After(deadline) {
			return same
		}
	}
}

func (s *session) stopBox(b *box, grace time.Duration) error {
	if !b.seen && b.state.PID != 0 {
		b.hidden = s.runsUnseen(b)
	}
	err := s.Host.Engines.Stop(s.ctx, b.Container, b.state, grace)
	if !errors.Is(err, fs.ErrNotExist) || b.Monitor == 0 {
		return err
	}
	return nil // It has ended meanwhile, and its conmon with it.
}

// endGrace has the engines kill what is left. The grace may have been cut short since they were asked.
func (s *session) endGrace(p *pursuit) {
	for _, b := range p.boxes {
		if b.call != nil && !b.call.over() && !p.Policy.Immediate() {
			go func() { _ = s.Host.Engines.Stop(s.ctx, b.Container, b.state, 0) }() // The first call reports a failure.
		}
	}
	p.graceOver = true
	s.stopBoxes(p, 0)
}

// delegate starts the engines' work, and says which of a sighting's members are theirs.
// When a look has failed in its second scan, those are fewer than the pursuit has.
func (s *session) delegate(p *pursuit, members []job.Member) (d Delegation) {
	snapshot := p.snapshot
	if snapshot == nil {
		return d
	}
	grace := p.Policy.Grace
	if p.Policy.Immediate() || p.graceOver {
		grace = 0
	}
	// Without a signal of its own to send, this quench is waiting for another that has asked already.
	asked := (p.Policy.Signal != 0 || grace == 0) && s.stopBoxes(p, grace)
	askedInside := s.stopExecs(p, snapshot, grace)
	d.AtWork = p.wasAtWork || asked || askedInside
	byEngine := map[string]bool{}
	for _, b := range slices.Concat(p.boxes, p.inside) {
		byEngine[b.ID] = b.managed() && !b.call.failed()
	}
	for _, m := range members {
		id := m.Container.ID
		watched, isMonitor := m.Monitored()
		switch {
		case slices.Contains(p.KillFirst, m.ID):
			d.Mute = append(d.Mute, m.ID)
		case byEngine[id] || attribute.ServesContainer(m.Process) && p.context.Contained.Refused[watched.ID] == "":
			d.Members = append(d.Members, m.ID)
		case p.joinsAStranger(p.withArgs(m)):
			d.Mute = append(d.Mute, m.ID)
		case len(p.boxes) > 0 && attribute.Attached(p.withArgs(m)):
			d.Clients = append(d.Clients, m.ID)
		}
		inIt := func(other *job.Process) bool { return other.Container.ID == watched.ID }
		if isMonitor && slices.ContainsFunc(snapshot.Processes, inIt) || p.hasBox(id) && !s.maySignal(p, m) {
			d.Untouchable = append(d.Untouchable, m.ID)
		}
	}
	return d
}

// joinsAStranger reports whether a client may be attached to a container that is not the job's.
func (p *pursuit) joinsAStranger(client *job.Process) bool {
	// Compose names no container. Its up has started them, unless a run's relay has seen it start none.
	if slices.Contains(client.Args, "up") {
		return attribute.Joins(client) && p.Run != nil && len(p.boxes) == 0
	}
	isNamed := func(b *box) bool { return attribute.JoinsContainer(client, b.ID, b.state.Name) }
	return attribute.Joins(client) && !slices.ContainsFunc(p.boxes, isNamed)
}

// withArgs returns a member as it was first seen, if it has lost its command line, as each does while it exits.
func (p *pursuit) withArgs(m job.Member) *job.Process {
	if first, known := p.context.Known[m.ID]; known && len(m.Args) == 0 {
		return first.Process
	}
	return m.Process
}

func (p *pursuit) hasBox(id string) bool {
	isIt := func(e job.Exec) bool { return e.ID == id }
	return p.context.Contained.Whole[id] || slices.ContainsFunc(p.context.Contained.Execs, isIt)
}

// maySignal is false where the kernel would refuse, and where root has only a user's word for a container.
func (s *session) maySignal(p *pursuit, m job.Member) bool {
	return !p.onUsersWord(m) && s.Host.Exits.Permitted(m.PID)
}

func (p *pursuit) onUsersWord(m job.Member) bool {
	return p.Run != nil && p.Run.UID != p.host.UID && m.UID != p.Run.UID && m.Container.ID != ""
}

// stopExecs has Docker run a quench beside the processes that a run's execs may have left, where this
// one may not signal them or read their variables. It reports whether it has begun that anywhere.
func (s *session) stopExecs(p *pursuit, snapshot *job.Snapshot, grace time.Duration) (asked bool) {
	for _, exec := range p.context.Contained.Execs {
		outOfReach := func(process *job.Process) bool {
			young := process.Container.ID == exec.ID && process.Start >= exec.From
			return young && !s.maySignal(p, job.Member{Process: process})
		}
		begun := slices.ContainsFunc(p.inside, func(b *box) bool { return b.ID == exec.ID })
		if begun || p.context.Contained.Whole[exec.ID] || !slices.ContainsFunc(snapshot.Processes, outOfReach) {
			continue
		}
		selections := execSelections(p.members, exec.ID, p.Run.ID)
		p.inside = append(p.inside, &box{Container: exec.Container, call: begin(func() (err error) {
			for _, selection := range selections {
				err = cmp.Or(err, s.Host.Engines.CancelInside(s.ctx, exec.Container, grace, selection...))
			}
			return err
		})})
		asked = true
	}
	return asked
}

// execSelections names a run's processes as they are known inside a container: those seen, and any with its variable.
func execSelections(members []job.Member, container string, run job.RunID) (selections [][]string) {
	var byPID []string
	for _, m := range members {
		if m.Container.ID == container {
			byPID = append(byPID, "--pid", strconv.Itoa(cmp.Or(m.InnerPID, m.PID)))
		}
	}
	if len(byPID) > 0 {
		selections = append(selections, byPID)
	}
	return append(selections, []string{"--env", job.ExecVar + "=" + string(run)})
}

// containerGaps says what became of the engines' work.
func (p *pursuit) containerGaps(ctx context.Context) (gaps []job.Gap) {
	for _, b := range slices.Concat(p.boxes, p.inside) {
		err := b.state.Err
		if b.call != nil && b.call.over() {
			err = b.call.err
		} else if b.call != nil {
			err = cmp.Or(ctx.Err(), context.DeadlineExceeded)
		}
		switch {
		case p.refused(b):
		case err != nil && slices.Contains(p.inside, b):
			const text = "what the job ran with exec in %s could not be stopped: %v"
			gaps = append(gaps, job.EngineFailed.Gap(fmt.Sprintf(text, b.describe(), err)))
		case slices.Contains(p.inside, b):
		case err != nil:
			const text = "%s was not stopped by its engine, and may run on or be restarted: %v"
			gaps = append(gaps, job.EngineFailed.Gap(fmt.Sprintf(text, b.describe(), err)))
		case b.call != nil && b.hidden:
			const text = "%s was stopped through its engine, but its processes cannot be seen from here"
			gaps = append(gaps, job.NotAsked.Gap(fmt.Sprintf(text, b.describe())))
		case b.call != nil && b.state.Always:
			gaps = append(gaps, job.Remark.Gap(b.describe()+` was stopped, and its restart policy set to "no"`))
		case b.call != nil:
			gaps = append(gaps, job.Remark.Gap(b.describe()+" was stopped through its engine"))
		}
	}
	for _, b := range p.houses {
		ends := b.mainWork || b.first.PID != 0 && (b.first == p.endsFirst || p.host.Await(b.first, followTime))
		switch {
		case p.refused(b):
		case ends && b.state.Err != nil:
			const text = "the job is the work of %s, which may be restarted, since its engine could not be asked: %v"
			gaps = append(gaps, job.HandedOff.Gap(fmt.Sprintf(text, b.describe(), b.state.Err)))
		case ends:
			const text = "the job is the work of %s, whose policy starts it again; to stop that: quench cancel %[1]s"
			gaps = append(gaps, job.HandedOff.Gap(fmt.Sprintf(text, b.describe())))
		}
	}
	return gaps
}
