package attribute

import (
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// Contained is what a job has in containers.
type Contained struct {
	// Whole holds the ids of the containers that go with the job, whoever their processes' users are.
	Whole map[string]bool
	// Refused holds why some of those must be left running.
	Refused map[string]string
	// Execs are the commands that a run has had executed in other containers, and Run is its id.
	Execs []job.Exec
	Run   job.RunID
}

// ContainedIn begins with the execs in a run's record, if there is one. Only an engine can say which containers count.
func ContainedIn(run *job.Run) Contained {
	c := Contained{Whole: map[string]bool{}, Refused: map[string]string{}}
	if run != nil {
		c.Execs = run.Execs
		c.Run = run.ID
	}
	return c
}

// placeContained files a process that is the job's by its container. It reports false for any other.
func (w *walk) placeContained(p *job.Process, from heritage) (next heritage, placed bool) {
	id := p.Container.ID
	switch {
	case id == "" || w.Caller.Protects(p.ID) != "":
		return next, false
	case w.Contained.Refused[id] != "":
		_, known := w.Known[p.ID]
		if known || from.member || w.rule.Test(p).Standing == Claimed || w.Contained.Whole[id] {
			w.spare(p, job.Separate, w.Contained.Refused[id])
		}
		return heritage{}, true
	case w.Contained.Whole[id]:
		evidence := job.Union(w.rule.Test(p).Evidence, []job.Evidence{job.ByContainer})
		w.found.Members = append(w.found.Members, job.Member{Process: p, Evidence: evidence})
		return heritage{member: true, parent: p}, true
	case w.executed(p) && !SharedDaemon(p, w.Daemons) && from.shelter == nil:
		w.found.Members = append(w.found.Members, job.Member{Process: p, Evidence: []job.Evidence{job.ByExec}})
		return heritage{member: true, parent: p}, true
	case w.executed(p) && from.shelter == nil:
		w.spare(p, job.Shared, "shared daemon")
		return beneathDaemon(p), true
	}
	return next, false
}

// executed reports whether p has come of one of the run's execs: it has the variable, or is in the exec's session.
func (w *walk) executed(p *job.Process) bool {
	return slices.ContainsFunc(w.Contained.Execs, func(e job.Exec) bool {
		if e.ID != p.Container.ID || p.Start < e.From {
			return false
		}
		leader := w.snapshot.Get(e.PID)
		reused := leader != nil && leader.Start > e.To
		return p.Env.Get(job.ExecVar) == string(w.Contained.Run) || e.PID != 0 && p.SID == e.PID && !reused
	})
}

// MayBeFirst reports whether p may be the first process of a container. Only its engine can tell that from an exec.
func MayBeFirst(p *job.Process, snapshot *job.Snapshot) bool {
	if c := p.Container; c.ID == "" || c.Monitor != 0 {
		return p.First
	}
	parent := snapshot.Parent(p)
	sharesOurPIDs := p.InnerPID == 0 && (parent == nil || parent.Container.ID == "")
	return p.InnerPID == 1 || sharesOurPIDs && p.Container.Engine != job.Pod
}

// FirstEndingWith returns the first process of p's container if that ends when p does; or nil. It is p
// itself, or an init that has started p and not adopted it, directly or through other inits.
// The snapshot is as for FirstAbove.
func FirstEndingWith(p *job.Process, snapshot *job.Snapshot) *job.Process {
	first := FirstAbove(p, snapshot)
	for first != nil && p != first {
		parent := snapshot.Parent(p)
		older := func(other *job.Process) bool { return startedBefore(other, p) }
		if !isContainersInit(parent) || slices.ContainsFunc(snapshot.Children(parent), older) {
			return nil
		}
		p = parent
	}
	return first
}

func startedBefore(a, b *job.Process) bool {
	return a.Start < b.Start || a.Start == b.Start && a.PID < b.PID
}

// FirstAbove returns the first process of a container that p is, or descends from; or nil, as for an exec.
// The snapshot must have the whole container, with its cgroups. Each container of a pod has a cgroup of its own.
func FirstAbove(p *job.Process, snapshot *job.Snapshot) *job.Process {
	entry := p
	for above := range p.Ancestors(snapshot.Parent) {
		if above.Container.ID != p.Container.ID {
			break
		}
		entry = above
	}
	older := func(other *job.Process) bool {
		return startedBefore(other, entry) && other.Container.ID == entry.Container.ID && other.Cgroups == entry.Cgroups
	}
	if entry.InnerPID != 1 && slices.ContainsFunc(snapshot.Processes, older) {
		return nil
	}
	return entry
}

// MayHaveOutlivedItsLabels reports whether a container may be of another job than its variables say. Those are fixed
// when it or its image is made, and a later job has a new id from its scheduler. ended is zero if it is not known.
func MayHaveOutlivedItsLabels(rule Rule, ended time.Time, state job.ContainerState) bool {
	owner, _ := rule.(OwnerRule)
	started, _ := time.Parse(time.RFC3339, state.StartedAt) // One that is not known is zero, and so not late.
	late := !ended.IsZero() && started.After(ended.Add(time.Second))
	namesJob := func(entry string) bool {
		key, value, _ := strings.Cut(entry, "=")
		return (strings.HasSuffix(key, "JOB_ID") || strings.HasSuffix(key, "JOBID")) && value == owner.Key.Owner.ID
	}
	committed := slices.ContainsFunc(strings.Split(string(state.ImageEnv), "\x00"), namesJob)
	return OfScheduler(rule) && (state.Reused || late || committed || state.ImageErr != nil)
}

// OfScheduler reports whether a rule selects a scheduler's job.
func OfScheduler(rule Rule) bool {
	owner, byOwner := rule.(OwnerRule)
	return byOwner && owner.Launchers == nil
}

// OfRow reports whether a rule selects the job of a table's row.
func OfRow(rule Rule) bool {
	_, byOwner := rule.(OwnerRule)
	return byOwner && !OfScheduler(rule)
}

// OtherJobIn returns a process of another job that would die with a container, or nil. Such a job has
// come in by an exec, and is a quench run, or a run's exec.
// Unless named is set, so is one that is another's by the rule, holds a GPU, or cannot be read.
// Of the container's own work, only what has been given another id than a row's or a variable's counts.
func OtherJobIn(
	id string, first int, snapshot *job.Snapshot, rule Rule, named bool, taken func(*job.Process) bool,
) *job.Process {
	_, byEnv := rule.(EnvRule)
	for _, p := range snapshot.Processes {
		if p.Container.ID != id || taken(p) {
			continue
		}
		if descends(p, first, snapshot) {
			if !named && (byEnv || OfRow(rule)) && rule.Test(p).Standing == Foreign {
				return p
			}
			continue
		}
		run, isRun := rule.(RunRule)
		ofRun := p.Tag.OfRun() && (!isRun || p.Tag.Run() != run.Tag)
		executedBy := job.RunID(p.Env.Get(job.ExecVar))
		ofRun = ofRun || executedBy != "" && (!isRun || executedBy != run.Run.ID)
		unreadable := p.Env == "" && len(p.Args) > 0
		if ofRun || !named && (rule.Test(p).Standing == Foreign || len(p.Holds) > 0 || unreadable) {
			return p
		}
	}
	return nil
}

// descends reports whether p is the work of a container's first process. That also adopts
// the orphans of an exec, which are in another session and do not lead it.
func descends(p *job.Process, first int, snapshot *job.Snapshot) bool {
	for ; p != nil && p.PID != first; p = snapshot.Parent(p) {
		if parent := snapshot.Parent(p); parent != nil && parent.PID == first {
			return p.SID == parent.SID || p.SID == p.PID && p.Tag.Run() == parent.Tag.Run()
		}
	}
	return p != nil
}

// ServesContainer reports whether p is a helper of Podman's that ends by itself after its container.
// If conmon is killed first, Podman goes on thinking that the container runs.
func ServesContainer(p *job.Process) bool {
	cleansUp := p.Comm == "podman" && slices.Contains(p.Args, "cleanup")
	helpers := []string{"conmon", "slirp4netns", "rootlessport", "pasta"}
	return cleansUp || slices.Contains(helpers, p.Comm) && p.Container.ID == ""
}

// pauses reports whether p is the process that keeps the user namespace of all of a user's Podman.
func pauses(p *job.Process) bool {
	waits := p.Comm == "catatonit" && slices.Equal(p.Args[min(1, len(p.Args)):], []string{"-P"})
	return p.Comm == "podman pause" || waits && p.Container.ID == "" // A pod's infra container runs the same.
}
