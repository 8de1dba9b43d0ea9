package stop

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// This file finds the containers that go with a job. It only reads.

// lateStart is how long a start that Docker never answered is given to take effect.
const lateStart = 3 * time.Second

// box is a container that goes with a job.
type box struct {
	job.Container
	state job.ContainerState
	// named means that the job is the container, and not just its first process.
	named bool
	// scanned means that a scan has looked for all of its processes, and judged
	// that it has been held against other jobs.
	scanned, judged bool
	// seen means that that scan has shown any, and hidden that it has shown none of a container that ran on.
	seen, hidden bool
	// first is the first process of one that only houses members.
	first job.ID
	// mainWork means that one of those members is what its first process runs.
	mainWork bool
	call     *call
}

func (b *box) describe() string {
	if b.state.Name == "" {
		return b.String()
	}
	return string(b.Engine) + ":" + b.state.Name
}

// managed reports whether the box's engine can stop it. A pod that Kubernetes has given up has none.
func (b *box) managed() bool { return b.state.Err == nil && !b.state.Missing }

func (t *tracker) add(b *box) {
	t.boxes = append(t.boxes, b)
	t.context.Contained.Whole[b.ID] = true
}

// inParallel has those trackers that need to ask their engines, all at once.
func inParallel(trackers []*tracker, needs func(*tracker) bool, ask func(*tracker)) {
	var all sync.WaitGroup
	for _, t := range trackers {
		if needs(t) {
			all.Go(func() { ask(t) })
		}
	}
	all.Wait()
}

func (t *tracker) hasUnscannedBox() bool {
	return slices.ContainsFunc(t.boxes, func(b *box) bool { return !b.scanned })
}

// askStarted finds out which of the containers that the job has started still run by that start.
func (t *tracker) askStarted(ctx context.Context) {
	starts := t.Containers
	t.Containers = nil
	for deadline := time.Now().Add(lateStart); len(starts) > 0; {
		containers := make([]job.Container, len(starts))
		for i, start := range starts {
			containers[i] = start.Container
		}
		var unanswered []job.Started
		for i, state := range t.host.Engines.Inspect(ctx, containers) {
			start := starts[i]
			t.asked[start.ID] = true
			switch {
			case judge.Unanswered(start, state) && time.Now().Before(deadline):
				unanswered = append(unanswered, start)
			// Whatever still runs in a container that its engine has lost is the job's too.
			case state.Err != nil || state.Missing || judge.StillStarted(start, state):
				t.add(&box{Container: start.Container, state: state, named: true})
			// One that has ended may be anyone's next, so only what it has now counts.
			default:
				delete(t.asked, start.ID)
			}
		}
		if starts = unanswered; len(starts) > 0 {
			time.Sleep(4 * slice)
		}
	}
}

// asUser has root ask about a container in another user's run with that user's rights.
func (t *tracker) asUser(c job.Container) job.Container {
	if t.Run != nil && t.Run.UID != t.host.UID {
		c.For = t.Run.UID
	}
	return c
}

// spareShared refuses the containers that another job would die with. taken says which processes any target has.
func (t *tracker) spareShared(snapshot *job.Snapshot, taken func(*job.Process) bool) {
	for _, b := range t.boxes {
		if b.judged || !b.scanned {
			continue
		}
		b.judged = true
		b.seen = slices.ContainsFunc(snapshot.Processes, func(p *job.Process) bool { return p.Container.ID == b.ID })
		if !b.named && !t.Policy.IncludeShared && attribute.MayHaveOutlivedItsLabels(t.Rule, t.EndedAt, b.state) {
			t.context.Contained.Refused[b.ID] = "is in " + b.describe() + ", which may be another job's"
			const text = "%s was left running, since it may have the job's id from an earlier start or from its image, " +
				"and be another job's; to stop it: quench cancel %[1]s"
			t.engineGaps = append(t.engineGaps, job.ContainerSpared.Gap(fmt.Sprintf(text, b.describe())))
			continue
		}
		other := attribute.OtherJobIn(b.ID, b.state.PID, snapshot, t.Rule, b.named, taken)
		if other == nil || t.Policy.IncludeShared || b.Engine == job.Pod && b.named {
			continue
		}
		t.refuseFor(b, snapshot.Get(b.state.PID), other)
	}
}

// refuseFor leaves a container running for the sake of another job's process. first is its first process, or nil.
func (t *tracker) refuseFor(b *box, first, other *job.Process) {
	t.context.Contained.Refused[b.ID] = "is in " + b.describe() + ", with another job"
	const text = "%s was left running, since %s in it is another job's; stop that first, or add --include-shared"
	gap := job.ContainerSpared.Gap(fmt.Sprintf(text, b.describe(), other.Describe()))
	if !b.state.Revives {
		gap.Process = first
	}
	t.engineGaps = append(t.engineGaps, gap)
}

// hasEndedAnyway reports whether a gap is about a refused container that has gone, as with a run that had started it.
func (t *tracker) hasEndedAnyway(gap job.Gap) bool {
	return gap.Kind == job.ContainerSpared && gap.Process != nil && !t.host.MayLive(gap.Process.ID)
}

func (t *tracker) hasUnjudgedEnclosure() bool {
	return t.Enclosed != nil && t.Enclosed.Container.ID != "" && !t.enclosureJudged
}

// spareEnclosure refuses a run whose container would end with it, and so would another job there.
// No engine is asked to stop such a container, since it would cut the run's teardown short.
func (t *tracker) spareEnclosure(ctx context.Context, s *job.Snapshot, taken func(*job.Process) bool) {
	if !t.hasUnjudgedEnclosure() || !s.Has(t.Enclosed.ID) {
		return
	}
	t.enclosureJudged = true
	first := attribute.FirstEndingWith(s.Get(t.Enclosed.PID), s)
	if first == nil {
		return
	}
	t.endsFirst = first.ID
	// Each container of a pod has a cgroup of its own, and ends by itself.
	unharmed := func(p *job.Process) bool {
		return taken(p) || p.Container.Engine == job.Pod && p.Cgroups != first.Cgroups
	}
	other := attribute.OtherJobIn(first.Container.ID, first.PID, s, t.Rule, false, unharmed)
	if other == nil || t.Policy.IncludeShared {
		return
	}
	state := t.host.Engines.Inspect(ctx, []job.Container{t.asUser(first.Container)})[0]
	t.refuseFor(&box{Container: first.Container, state: state}, first, other)
}

// unjudged returns the ids of the containers that have yet to be held against other jobs.
func (t *tracker) unjudged() (ids []string) {
	for _, b := range t.boxes {
		if !b.judged {
			ids = append(ids, b.ID)
		}
	}
	if t.hasUnjudgedEnclosure() {
		ids = append(ids, t.Enclosed.Container.ID)
	}
	return ids
}

// judgeShared is spareShared for all targets of one stop.
func judgeShared(ctx context.Context, trackers []*tracker, snapshot *job.Snapshot) {
	if !slices.ContainsFunc(trackers, func(t *tracker) bool { return len(t.unjudged()) > 0 }) {
		return
	}
	// What a target has only by its container says nothing of whose it is.
	own := map[job.ID]bool{}
	for _, t := range trackers {
		c := t.context
		c.Contained = attribute.Contained{}
		c.Known = nil
		c.SpareNewcomers = ""
		found := attribute.Members(snapshot, t.Rule, c)
		for _, id := range found.IDs() {
			own[id] = true
		}
		for _, p := range snapshot.Beneath(found.Keepers).Processes {
			own[p.ID] = true
		}
	}
	keepsOne := func(p *job.Process) bool {
		return slices.ContainsFunc(trackers, func(t *tracker) bool {
			rule, isRun := t.Rule.(attribute.RunRule)
			return isRun && p.Tag.Keeper() && p.Tag.Run() == rule.Tag
		})
	}
	taken := func(p *job.Process) bool { return own[p.ID] || keepsOne(p) }
	for _, t := range trackers {
		t.judgeContainers(ctx, snapshot, taken)
	}
}

// judgeContainers refuses those that another job would die with. A failed read may hide
// such a job, so until a scan has none, they are all left alone.
func (t *tracker) judgeContainers(ctx context.Context, snapshot *job.Snapshot, taken func(*job.Process) bool) {
	unjudged := t.unjudged()
	if len(unjudged) == 0 {
		return
	}
	for _, id := range unjudged {
		t.context.Contained.Refused[id] = "is in a container that may have another job, which could not be read"
	}
	if snapshot.Failure() == nil || t.Policy.IncludeShared {
		for _, id := range unjudged {
			delete(t.context.Contained.Refused, id)
		}
		t.spareShared(snapshot, taken)
		t.spareEnclosure(ctx, snapshot, taken)
	}
	t.attribute(snapshot, t.context)
}

func (t *tracker) containerInterest() (want job.Interest) {
	for _, b := range t.boxes {
		want = want.Union(b.Interest())
		b.scanned = true
	}
	if t.hasUnjudgedEnclosure() {
		want = want.Union(t.Enclosed.Container.Interest())
	}
	for _, exec := range t.context.Contained.Execs {
		want = want.Union(exec.Interest())
	}
	return want
}
