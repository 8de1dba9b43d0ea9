package stop

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// gaps returns those that a plan and a stop have in common.
func (t *tracker) gaps(members []judge.Member) (gaps []job.Gap) {
	for _, gap := range t.last.Gaps {
		if gap.Process == nil || aboutThisLook(gap) {
			gaps = append(gaps, gap)
		}
	}
	gaps = append(gaps, t.engineGaps...)
	byPID := func(a, b job.Gap) int { return a.Process.PID - b.Process.PID }
	for _, gap := range slices.SortedFunc(maps.Values(t.doubts), byPID) {
		if t.host.MayLive(gap.Process.ID) {
			gaps = append(gaps, gap)
		}
	}
	enclosing := job.RunID(t.host.Getenv(job.MarkerVar))
	processes := make([]*job.Process, 0, len(members))
	for _, m := range members {
		processes = append(processes, m.Process)
		gaps = append(gaps, HandOffs(m.Process, t.Run)...)
		if id := m.Marker(); t.Run == nil && m.Tag.OfRun() && id.Tag() == m.Tag && id != enclosing {
			const text = "a part of the run %s was taken, which may restart it; to end the run: quench cancel %[1]s"
			gaps = append(gaps, job.Remark.Gap(fmt.Sprintf(text, id.Name())))
		}
	}
	if t.clientsAccountedFor(members) {
		gaps = slices.DeleteFunc(gaps, func(gap job.Gap) bool { return gap.Kind == job.HandedOff })
	}
	gaps = append(gaps, attribute.LeftToRay(processes, t.Rule)...)
	others := slices.DeleteFunc(slices.Clone(t.last.Others), func(p *job.Process) bool {
		_, member := t.context.Known[p.ID]
		return member || slices.Contains(t.context.Caller.All(), p.ID)
	})
	if len(others) > 0 {
		const text = "%d matching process(es) of other users left alone; --user NAME or --user all takes them"
		gaps = append(gaps, job.Remark.Gap(fmt.Sprintf(text, len(others))))
	}
	return gaps
}

// clientsAccountedFor reports whether the containers of a job's clients go with it, though no relay has shown that.
func (t *tracker) clientsAccountedFor(members []judge.Member) bool {
	attached := 0
	for _, b := range t.boxes {
		joins := func(m judge.Member) bool { return attribute.JoinsContainer(m.Process, b.ID, b.state.Name) }
		// Podman does not say whether a client is attached.
		if b.state.Attached || b.Engine == job.Podman || slices.ContainsFunc(members, joins) {
			attached++
		}
	}
	if attached == 0 {
		return false
	}
	var ended, others []*job.Process
	for _, m := range members {
		if m.Liveness == job.Dead && m.Signal == 0 {
			ended = append(ended, m.Process)
		} else {
			others = append(others, m.Process)
		}
	}
	return attribute.ClientsAccountedFor(ended, others, attached)
}

// HandOffs returns the gaps that a member leaves if its work runs somewhere else. run is its job, or nil.
func HandOffs(p *job.Process, run *job.Run) (gaps []job.Gap) {
	if attribute.LogsIn(p) {
		gaps = append(gaps, job.OverSSH.Gap(judge.OverSSH))
	}
	if attribute.AwaitsBatchJob(p) {
		const text = "%s was waiting for a scheduler's job, which may still be queued or running; cancel that by its own id"
		gaps = append(gaps, job.Remark.Gap(fmt.Sprintf(text, p.Program())))
	}
	if advice, ok := attribute.HandedOff(p); ok && !attribute.Followed(p, run) {
		const text = "%s is only a client: its container runs under a daemon, out of reach. Stop it with: %s"
		gaps = append(gaps, job.HandedOff.Gap(fmt.Sprintf(text, p.Comm, advice)))
	}
	return gaps
}

func (s *session) hiddenChildren(p *pursuit, members []judge.Member) (gaps []job.Gap) {
	const text = "pid %d, a child of %s, is hidden by /proc (hidepid) and was not stopped; " +
		"root can see it: quench cancel --pid %[1]d"
	for _, m := range members {
		for _, pid := range m.HiddenChildren {
			id, _ := s.Host.Processes.Identify(pid)
			if _, spared := p.spared[id]; !spared && s.Host.Processes.Hidden(pid) {
				gaps = append(gaps, job.Hidden.Gap(fmt.Sprintf(text, pid, m.Describe())))
			}
		}
	}
	return gaps
}

// blindKills returns the gaps that members leave which were stopped before any look had shown them.
func (s *session) blindKills(members []judge.Member) (gaps []job.Gap) {
	for _, m := range members {
		if s.killedBlind(m) {
			text := m.Describe() + " was stopped unseen, so its GPU memory was not verified"
			gaps = append(gaps, job.NotAsked.Gap(text))
		}
	}
	return gaps
}

func (s *session) killedBlind(m judge.Member) bool {
	return s.hasDevices && m.Unread() && m.Signal != 0 && m.Liveness == job.Dead
}

// untaggedBystanders returns the gaps about processes that a member without a tag may have forked on its way out.
// One with a run's tag is left to that run.
func (s *session) untaggedBystanders(p *pursuit, spared []job.Exempt) (gaps []job.Gap) {
	if p.Run != nil || p.tagsTell() || p.onlyOfRuns() {
		return nil
	}
	for _, process := range spared {
		// Start times are in ticks, so the shell that has started quench may seem as young as the stop.
		isNew := process.Start >= s.began && !slices.Contains(p.context.Caller.Ancestors, process.ID)
		mayBeFork := process.Why == job.Bystander && isNew && !process.Tag.OfRun()
		if mayBeFork && s.Host.MayLive(process.ID) {
			text := "started during the stop, and may be the job's; to stop it: quench cancel " +
				job.PIDJob(process.PID)
			gaps = append(gaps, job.NewcomerSpared.About(process.Process, text))
		}
	}
	return gaps
}

// onlyOfRuns reports whether all members have been parts of runs. What those leave has a run's tag.
func (p *pursuit) onlyOfRuns() bool {
	for _, m := range p.context.Known {
		if !m.Tag.OfRun() {
			return false
		}
	}
	return len(p.context.Known) > 0 && !p.wasBlind
}

// tagsTell reports whether all that the job's members have forked is known by its tag.
func (p *pursuit) tagsTell() bool { return p.context.AllTagged || len(p.visited) == 0 && !p.wasBlind }

// sparedHolders returns a gap for each daemon's or caller's process that keeps a GPU of the job.
func (s *session) sparedHolders(p *pursuit, spared []job.Exempt) (gaps []job.Gap) {
	// The gauge reads only the devices that members have held.
	reading := sync.OnceValue(func() job.Reading {
		ctx, cancel := context.WithTimeout(s.ctx, s.Host.DriverTimeout)
		defer cancel()
		return s.Host.ReadDevices(ctx, false)
	})
	for _, process := range spared {
		gap, holds := attribute.SparedHolder(process)
		if s.hasDevices && attribute.MayHideGPU(process) {
			gap, holds = attribute.ListedHolder(process, reading())
		}
		holds = holds && (p.Run == nil || !attribute.BegunAfterwards(process.Process, p.snapshot, p.Handover))
		if holds && s.Host.MayLive(process.ID) {
			gaps = append(gaps, gap)
		}
	}
	return gaps
}

// stopGaps returns what only a stop can come up against.
func (s *session) stopGaps(p *pursuit, spared []job.Exempt) []job.Gap {
	gaps, newcomers := s.sparedHolders(p, spared), 0
	for _, process := range spared {
		if process.Why == job.Newcomer && s.Host.MayLive(process.ID) {
			newcomers++
		}
	}
	switch {
	// Without a tag, what the old attempt forked on its way out looks like the new one.
	case p.requeued && newcomers > 0 && !p.tagsTell():
		const text = "%s is wanted again, so its new processes were spared; some may be of the cancelled attempt"
		gaps = append(gaps, job.Requeued.Gap(fmt.Sprintf(text, p.ID)), job.NewcomerSpared.Gap(fmt.Sprintf(text, p.ID)))
	case p.requeued:
		gaps = append(gaps, job.Requeued.Gap(p.ID+" is wanted again, so its new processes were spared"))
	case newcomers > 0 && p.Grant == Ended:
		const text = "%s has new processes, which were spared since it may have been requeued: %s"
		gaps = append(gaps, job.NewcomerSpared.Gap(fmt.Sprintf(text, p.ID, p.unanswered)))
	case newcomers > 0:
		const text = "%s has %d process(es) that the plan did not show, which were spared; to stop them, run this again"
		gaps = append(gaps, job.NewcomerSpared.Gap(fmt.Sprintf(text, p.ID, newcomers)))
	}
	if p.restarter != 0 {
		who := fmt.Sprintf("pid %d", p.restarter)
		if parent, _ := s.Host.Read(p.restarter); parent != nil {
			who = fmt.Sprintf("%s (%.120s)", who, parent.Command())
		}
		const text = "%s keeps restarting the job, and is no part of it. Stop it first: quench cancel --pid %d"
		gaps = append(gaps, job.Restarted.Gap(fmt.Sprintf(text, who, p.restarter)))
	}
	return gaps
}
