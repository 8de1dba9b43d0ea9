package attribute

import (
	"path"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// This file ties a process that has shed a scheduler's labels to its job.

// maxLabels bounds what one process can make quench remember.
const maxLabels = 4096

// clockMargin is how far a scheduler's clock may be ahead of this node's before a running job's
// first processes are taken for those of the job before it.
const clockMargin = 10 * time.Second

// Marks is how one scheduler's labels are told, and given back.
type Marks struct {
	Traits job.Traits
	// Parent returns a process's parent, or nil.
	Parent func(*job.Process) *job.Process
}

// Labelled reports whether p has labels of its own.
func (m Marks) Labelled(p *job.Process) bool {
	return slices.ContainsFunc(m.Traits.Launchers(), func(l job.Launcher) bool { return p.Env.Get(l.Variable) != "" })
}

// labelsOf returns the labels that p can lend to another process. If nothing but its descent ties it to its job,
// they name some other job, as when a script sets the id of the one that it resumes.
func (m Marks) labelsOf(p *job.Process, evidence []job.Evidence) job.Environ {
	byDescent := slices.Equal(evidence, []job.Evidence{job.ByLineage})
	if labels := p.Env.Only(m.Traits.Labels); m.Labelled(p) && !byDescent && len(labels) <= maxLabels {
		return labels
	}
	return ""
}

// WithGPUs returns a stint with the GPUs that its processes could see, and those that they say it was given.
// Neither is enough: a process may hide some of its job's GPUs, or show itself others.
func (m Marks) WithGPUs(s job.Stint, processes []*job.Process) job.Stint {
	for _, p := range processes {
		narrows := func(key string) bool { _, set := p.Env.Lookup(key); return set && key != "CUDA_DEVICE_ORDER" }
		if !m.Labelled(p) {
			continue
		}
		if slices.ContainsFunc(VisibilityVars(), narrows) {
			s.Views = job.Union(s.Views, []job.Environ{p.Env})
		}
		if m.Traits.GivenGPUs != nil {
			s = s.Handed(m.Traits.GivenGPUs(p.Env))
		}
	}
	return s
}

// Adrift reports whether p has no label, no login and no parent to say whose it is. Only then does
// a file or a folder count as a mark: a user's shell, pager or nohup may have those too.
func (m Marks) Adrift(p *job.Process) bool {
	if !p.Anonymous() || m.Labelled(p) || p.Tag.OfRun() || startedBySystemd(p) {
		return false
	}
	// A program that retitles itself wipes the signs of its login too, but it stays in that session's cgroup.
	if job.ScopeOf(p.Cgroups).OfLoginBy(p.UID) {
		return false
	}
	return Reparented(p, m.Parent(p))
}

// Reparented reports whether p's parent is one that adopts orphans. parent is nil if it cannot be seen.
func Reparented(p, parent *job.Process) bool { return p.PPID == 1 || parent != nil && IsInit(parent) }

// Sightings returns a sighting of each member. One that has no labels gets those of the nearest member above it.
func (m Marks) Sightings(members []job.Member) (all []job.Sighting) {
	byPID := map[int]job.Environ{}
	for _, member := range members {
		labels := m.labelsOf(member.Process, member.Evidence)
		if labels == "" {
			labels = byPID[member.PPID]
		}
		if labels != "" {
			byPID[member.PID] = labels
			all = append(all, job.Sighting{ID: member.ID, Labels: labels, By: job.BySighting})
		}
	}
	return all
}

// ByOpenFile ties each process that is adrift to the one job from which it has inherited its output.
func (m Marks) ByOpenFile(snapshot *job.Snapshot, found map[int]job.Recognition) (all []job.Sighting) {
	witnesses := map[int][]*job.Process{}
	for _, p := range snapshot.Processes {
		for _, file := range p.OpenFiles {
			if r, recognised := found[p.PID]; recognised && !r.OpensOutput && file != 0 {
				witnesses[file] = append(witnesses[file], p)
			}
		}
	}
	for _, p := range snapshot.Processes {
		sharers := slices.Concat(witnesses[p.OpenFiles[0]], witnesses[p.OpenFiles[1]])
		if _, recognised := found[p.PID]; recognised || len(sharers) == 0 || !m.Adrift(p) {
			continue
		}
		// A file that a daemon or a second job has too was opened outside the job.
		apart := func(other *job.Process) bool {
			r := found[other.PID]
			return len(r.Evidence) == 0 || r.Key != found[sharers[0].PID].Key
		}
		labelsOf := func(other *job.Process) job.Environ { return m.labelsOf(other, found[other.PID].Evidence) }
		speaks := func(other *job.Process) bool { return other.UID == p.UID && labelsOf(other) != "" }
		if i := slices.IndexFunc(sharers, speaks); i >= 0 && !slices.ContainsFunc(sharers, apart) {
			all = append(all, job.Sighting{ID: p.ID, Labels: labelsOf(sharers[i]), By: job.ByLogFile})
		}
	}
	return all
}

// ByOutput ties a process that is adrift to the one job that had its output file at the time of its start.
// A job on other nodes may have the same file, but cannot have started a process here.
func ByOutput(
	p *job.Process, started time.Time, stints []job.Stint, hasThisNode func(nodes string) bool,
) (job.Sighting, bool) {
	writesTo := func(pattern string) bool {
		return slices.ContainsFunc([]string{p.Stdout, p.Stderr}, func(target string) bool {
			// A bad pattern matches nothing.
			matches, _ := path.Match(pattern, strings.TrimSuffix(target, " (deleted)"))
			return matches && job.IsFile(target)
		})
	}
	candidates := slices.DeleteFunc(slices.Clone(stints), func(s job.Stint) bool {
		mayBeRival := s.Running() && s.Covers(p.UID, started.Add(clockMargin))
		return s.From.IsZero() || !s.Covers(p.UID, started) && !mayBeRival || !slices.ContainsFunc(s.Outputs, writesTo)
	})
	// Where a requeued job's attempts overlap, the process may be of the latest.
	if len(candidates) == 2 && candidates[0].ID == candidates[1].ID {
		candidates = slices.DeleteFunc(candidates, func(s job.Stint) bool { return s.Earlier })
	}
	if len(candidates) != 1 {
		return job.Sighting{}, false
	}
	only := candidates[0]
	if !only.Covers(p.UID, started) || only.Nodes != "" && !hasThisNode(only.Nodes) {
		return job.Sighting{}, false
	}
	return job.Sighting{ID: p.ID, Labels: only.Env, By: job.ByLogFile}, true
}

// Relabelled returns p with a sighting's labels, unless it has its own.
func (m Marks) Relabelled(p *job.Process, s job.Sighting) *job.Process {
	if s.ID != p.ID || m.Labelled(p) {
		return p
	}
	again := *p
	again.Env = s.Labels + p.Env
	return &again
}
