package stop

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
)

// This file finds out what a job's members are to the containers that they are in. It only reads.

// entrants returns the members, and the supervisors of the runs that are a container's first process.
func (t *tracker) entrants() []job.Member {
	entrants := slices.Clip(t.last.Members)
	for _, keeper := range t.last.Keepers {
		if keeper.InnerPID == 1 {
			entrants = append(entrants, job.Member{Process: keeper})
		}
	}
	return entrants
}

func (t *tracker) isUnasked(m job.Member) bool {
	return m.Container.ID != "" && !t.asked[m.Container.ID]
}

func (t *tracker) entersContainer() bool { return slices.ContainsFunc(t.entrants(), t.isUnasked) }

// askEntered asks about the containers that members are in. Those whose first processes are members go with the job.
func (t *tracker) askEntered(ctx context.Context, snapshot *job.Snapshot) {
	var containers []job.Container
	firsts := map[string][]*job.Process{}
	for _, m := range t.entrants() {
		if !t.isUnasked(m) {
			continue
		}
		isIt := func(c job.Container) bool { return c.ID == m.Container.ID }
		if attribute.MayBeFirst(m.Process, snapshot) {
			firsts[m.Container.ID] = append(firsts[m.Container.ID], m.Process)
			containers = append(slices.DeleteFunc(containers, isIt), t.asUser(m.Container))
		} else if !slices.ContainsFunc(containers, isIt) {
			containers = append(containers, t.asUser(m.Container))
		}
	}
	for i, state := range t.host.Engines.Inspect(ctx, containers) {
		t.asked[containers[i].ID] = true
		t.enter(ctx, &box{Container: containers[i], state: state}, firsts[containers[i].ID])
	}
}

// enter files a container that has members. The candidates are those of them that may be its first process.
func (t *tracker) enter(ctx context.Context, b *box, candidates []*job.Process) {
	// Kubernetes names no first process, and neither does an engine that has failed.
	var above []*job.Process
	if b.Engine == job.Pod || b.state.Err != nil {
		above = t.firstsAbove(ctx, b)
	}
	isFirst := func(p *job.Process) bool { return p.PID == b.state.PID || p.First }
	if b.Engine == job.Pod {
		candidates = slices.DeleteFunc(slices.Clone(above), func(p *job.Process) bool {
			return !slices.ContainsFunc(candidates, func(c *job.Process) bool { return c.ID == p.ID })
		})
		isFirst = func(*job.Process) bool { return true }
	}
	leadsNamespace := len(candidates) > 0 && (candidates[0].InnerPID == 1 || candidates[0].First)
	unmanaged := b.state.Err != nil || b.state.Parts > 1 || b.state.Missing && b.Engine != job.Pod
	switch first := slices.IndexFunc(candidates, isFirst); {
	case unmanaged && leadsNamespace:
		t.unmanaged(b, candidates) // The name of a cgroup is no proof, so only the members are stopped.
	case b.state.Missing:
	case first >= 0 && !unmanaged:
		b.state.PID = candidates[first].PID
		if attribute.OfScheduler(t.Rule) {
			b.state.ImageEnv, b.state.ImageErr = t.host.Engines.ImageEnv(ctx, b.Container, b.state.Image)
		}
		t.add(b)
	case b.state.Revives || b.state.Err != nil:
		t.house(b, above)
	}
}

// firstsAbove returns the first processes that the members in a container are, or descend from.
func (t *tracker) firstsAbove(ctx context.Context, b *box) (firsts []*job.Process) {
	whole, err := t.host.Processes.Scan(ctx, b.Interest())
	if err == nil {
		err = whole.Failure()
	}
	if err != nil {
		const text = "%s may be restarted, and its processes could not be read: %v"
		t.engineGaps = append(t.engineGaps, job.HandedOff.Gap(fmt.Sprintf(text, b.describe(), err)))
		return nil
	}
	for _, m := range t.entrants() {
		if m.Container.ID != b.ID || !whole.Has(m.ID) {
			continue
		}
		if first := attribute.FirstAbove(whole.Get(m.PID), whole); first != nil && !first.InAny(b.state.Debuggers) {
			firsts = job.Union(firsts, []*job.Process{first})
		}
	}
	return firsts
}

// house notes a container that is no part of the job, but that may end with it and then be started again.
// A pod may have several.
func (t *tracker) house(b *box, above []*job.Process) {
	var firsts []job.ID
	for _, p := range above {
		firsts = append(firsts, p.ID)
	}
	if b.state.PID != 0 {
		first, _ := t.host.Processes.Identify(b.state.PID)
		firsts = []job.ID{first}
	}
	for _, first := range firsts {
		house := *b
		house.first = first
		house.mainWork = slices.ContainsFunc(t.last.Members, func(m job.Member) bool { return t.isMainWork(m, &house) })
		t.houses = append(t.houses, &house)
	}
}

// isMainWork reports whether a member is in the session of a container's first process, or is a worker of a launcher there.
func (t *tracker) isMainWork(m job.Member, b *box) bool {
	if m.Container.ID != b.ID || m.Forked {
		return false
	}
	if m.SID != m.PID || m.PID == b.first.PID {
		return m.SID == b.first.PID
	}
	parent, _ := t.host.Read(m.PPID)
	return parent != nil && parent.SID == b.first.PID && attribute.DetachesWorkers(parent)
}

// unmanaged notes that some first processes of a container will be signalled behind its engine's back.
func (t *tracker) unmanaged(b *box, firsts []*job.Process) {
	why, first := b.state.Err, firsts[0]
	mayRevive := func(p *job.Process) bool { return !p.InAny(b.state.Final) }
	switch {
	case first.First && b.state.Missing || errors.Is(why, fs.ErrNotExist): // It has ended meanwhile.
		return
	case !slices.ContainsFunc(firsts, mayRevive):
		return
	case b.state.Parts > 1:
		why = fmt.Errorf("the pod has other containers; to stop them all: quench cancel %s", b.describe())
	case why == nil:
		why = errors.New("the engine that this user reaches does not have it")
	}
	const text = "%s is the first process of %s, which may be restarted, since it was " +
		"not stopped through its engine: %v"
	t.engineGaps = append(t.engineGaps, job.HandedOff.Gap(fmt.Sprintf(text, first.Describe(), b.describe(), why)))
}
