package slurm

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/pattern"
)

// Interest implements job.Authority.
func (s *Slurm) Interest() job.Interest {
	want := job.Interest{Env: []string{nodeVar + "="}, CgroupText: []string{"/job_", scope + "s"}}
	if s.installed() { // Elsewhere, reading every process's output and title would be wasted.
		want.Anonymous = true
		want.Text = []string{stepTitle}
	}
	return want
}

// Recognise implements job.Authority.
func (s *Slurm) Recognise(snapshot *job.Snapshot) map[int]job.Recognition {
	ids := s.folders.learn(snapshot)
	return authority.Each(snapshot, s.machine, func(p *job.Process) (job.Recognition, bool) {
		if inTaskEpilog(p, snapshot) {
			return job.Recognition{}, true
		}
		found, recognised := recognise(p, ids)
		if !recognised {
			return byStepDaemon(snapshot.Parent(p))
		}
		if slices.Equal(found.Evidence, []job.Evidence{job.ByMarker}) {
			found.Owner.ID = cmp.Or(partOnItsNode(p.Env, s.machine.Lists), found.Owner.ID)
			return unlessInAnothersStep(found, p, snapshot), true
		}
		return found, true
	})
}

// unlessInAnothersStep corrects what p's variables say, if it descends from a step of another job.
// A script may set SLURM_JOB_ID to resume an earlier job's work.
func unlessInAnothersStep(byVariables job.Recognition, p *job.Process, snapshot *job.Snapshot) job.Recognition {
	for above := range p.Ancestors(snapshot.Parent) {
		if attribute.SharedDaemon(above, nil) {
			break
		}
		if byStep, inStep := byStepDaemon(above); inStep && byStep.Key != byVariables.Key {
			return byStep
		}
	}
	return byVariables
}

// byStepDaemon recognises a task that has wiped its variables by the title of its parent, which may be nil.
func byStepDaemon(parent *job.Process) (job.Recognition, bool) {
	if parent == nil || parent.Comm != stepDaemon || parent.UID != 0 {
		return job.Recognition{}, false
	}
	id, step := stepOf(parent)
	// The only child of a job's external step is Slurm's own placeholder.
	return authority.Recognised(Kind, id, job.ByLineage), ValidID(id) && step != "extern"
}

// stepOf returns the job and the step in a step daemon's title, or nothing.
func stepOf(daemon *job.Process) (id, step string) {
	if parts := titleForm().FindStringSubmatch(daemon.Command()); parts != nil {
		return parts[1], parts[2]
	}
	return "", ""
}

var titleForm = pattern.Lazy(`^slurmstepd: \[(\d+)\.(\w+)`)

// recognise takes the id of each job whose cgroup is named by its SLUID, as far as those are known.
func recognise(p *job.Process, ids map[string]string) (job.Recognition, bool) {
	if isSlurmsOwn(p) {
		return job.Recognition{OpensOutput: p.Comm == stepDaemon}, true
	}
	// The shell that salloc starts on a login node has the id, but no node name.
	id := p.Env.Get(idVar)
	marked := ValidID(id) && p.Env.Get(nodeVar) != ""
	// A part of a heterogeneous job has its leader's id in that variable, and its own in its cgroup.
	own := jobFolder(p.Cgroups)
	if ids[own] != "" {
		own = ids[own]
	}
	switch {
	case ValidID(own) && marked:
		return authority.Recognised(Kind, own, job.ByCgroup, job.ByMarker), true
	case own != "" && !marked:
		found := authority.Recognised(Kind, own, job.ByCgroup)
		found.Nameless = isSLUID(own)
		return found, true
	}
	return authority.Recognised(Kind, id, job.ByMarker), marked
}

// isSlurmsOwn reports whether p is one of Slurm's daemons, a prolog or epilog, or a step that quench has started.
func isSlurmsOwn(p *job.Process) bool {
	daemons := []string{"slurmd", stepDaemon, "slurmctld", "slurmscriptd", "slurmdbd", "munged"}
	script := p.Env.Get(contextVar)
	daemonScript := strings.HasSuffix(script, "_slurmd") || strings.HasSuffix(script, "_slurmctld")
	// A job that such a script has submitted inherits its variable, and is a task all the same.
	isTask := p.Env.Get(taskPIDVar) != ""
	return slices.Contains(daemons, p.Comm) || daemonScript && !isTask || p.Env.Get(job.StepVar) != ""
}

// inTaskEpilog reports whether p is a part of the script that a step's daemon runs after a task. A job
// that such a script has submitted inherits its variable, but the daemon's child is then the task itself.
func inTaskEpilog(p *job.Process, snapshot *job.Snapshot) bool {
	if p.Env.Get(contextVar) != taskEpilog {
		return false
	}
	top := p
	for above := range p.Ancestors(snapshot.Parent) {
		if above.Comm == stepDaemon {
			return top.Env.Get(taskPIDVar) != strconv.Itoa(top.PID)
		}
		top = above
	}
	return false
}

// jobFolder returns the id or the SLUID after which a process's cgroup is named, or "".
func jobFolder(cgroups string) string {
	for line := range strings.Lines(cgroups) {
		line = strings.TrimSpace(line)
		above, rest, _ := strings.Cut(line, "/job_")
		if id, _, _ := strings.Cut(rest, "/"); strings.Contains(above, "slurm") && ValidID(id) {
			return id
		}
		_, rest, _ = strings.Cut(line, scope)
		if sluid, _, _ := strings.Cut(rest, "/"); isSLUID(sluid) {
			return sluid
		}
	}
	return ""
}
