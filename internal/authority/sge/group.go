package sge

import (
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
)

// namelessPrefix starts the id of the processes that have a job's group, and nothing to say which job's.
const namelessPrefix = "group-"

// extraGroup returns the one supplementary group that p has from gid_range, or 0.
func extraGroup(p *job.Process, gids []int) int {
	// The real, effective, saved and file-system groups come first.
	const primary = 4
	if len(p.Groups) <= primary || isDaemon(p) {
		return 0
	}
	var found []int
	for _, gid := range p.Groups[primary:] {
		if slices.Contains(gids, gid) && !slices.Contains(p.Groups[:primary], gid) {
			found = append(found, gid)
		}
	}
	if len(found) != 1 {
		return 0
	}
	return found[0]
}

// holder is a user with a group. A group says nothing about another user's job.
type holder struct{ uid, gid int }

// byGroup marks the processes that have kept a job's group, but not its variables.
func (s sight) byGroup(marks map[int]mark) {
	witnesses := map[holder][]*job.Process{}
	var loose []*job.Process
	for _, p := range s.snapshot.Processes {
		h := holder{p.UID, s.groups[p.PID]}
		_, marked := marks[p.PID]
		switch {
		case h.gid == 0:
		case marked:
			witnesses[h] = append(witnesses[h], p)
		case p.Container == job.Container{}: // An engine gives a container any group that it is asked to.
			loose = append(loose, p)
		}
	}
	slices.SortFunc(loose, oldestFirst)
	for _, p := range loose {
		h := holder{p.UID, s.groups[p.PID]}
		above, hasParent := marks[p.PPID]
		if hasParent && s.snapshot.Parent(p) != nil {
			marks[p.PID] = above.by(job.ByLineage)
			continue
		}
		m, known := s.ownerOf(p, h.gid, witnesses[h], marks)
		if !known {
			m = mark{Recognition: authority.Recognised(Kind, namelessPrefix+strconv.Itoa(h.gid), job.ByGID)}
			m.Scope = "uid-" + strconv.Itoa(p.UID)
			m.Nameless = true
			m.over = s.outlivesItsJob(p, h.gid)
		}
		marks[p.PID] = m
	}
}

// outlivesItsJob reports whether every job that runs here is known, and none of them can have given p its group.
func (s sight) outlivesItsJob(p *job.Process, gid int) bool {
	unlisted := func(other *job.Process) bool {
		isIt := func(a active) bool { return a.shepherd != nil && a.shepherd.ID == other.ID }
		return other.Comm == shepherd && !slices.ContainsFunc(s.active, isIt)
	}
	mayOwnIt := func(a active) bool { return a.precedes(p) && (a.gid == gid || a.hasUnknownGroups(p.UID)) }
	return s.complete && !slices.ContainsFunc(s.active, mayOwnIt) &&
		!slices.ContainsFunc(s.snapshot.Processes, unlisted)
}

// ownerOf returns the job that an orphan has its group from, if only one job can be that. The execd gives
// a group to the next job as soon as it is free. witnesses are the known processes with that user and group.
func (s sight) ownerOf(p *job.Process, gid int, witnesses []*job.Process, marks map[int]mark) (mark, bool) {
	candidates := map[task]mark{}
	// confirmed means that more than the group ties p to its candidate.
	confirmed := false
	for _, w := range witnesses {
		shares := w.SID == p.SID || isOutputOf(p, w)
		confirmed = confirmed || shares
		// What is older than all that is left of a job may have had the group before that job did.
		if shares || w.Start <= p.Start {
			candidates[marks[w.PID].task] = marks[w.PID].by(job.ByGID)
		}
	}
	if m, ok := s.byOutput(p); ok && len(candidates) == 0 {
		candidates[m.task] = m
		confirmed = true
	}
	if len(candidates) != 1 || !s.complete {
		return mark{}, false
	}
	var only mark
	for _, m := range candidates {
		only = m
	}
	hasItNow := func(a active) bool { return a.task == only.task && a.gid == gid && a.precedes(p) }
	confirmed = confirmed || slices.ContainsFunc(s.active, hasItNow)
	isRival := func(a active) bool {
		return a.task != only.task && a.precedes(p) && (a.gid == gid || !confirmed && a.hasUnknownGroups(p.UID))
	}
	return only, !slices.ContainsFunc(s.active, isRival)
}

// outputOf returns the file that p's standard output goes to.
func outputOf(p *job.Process) string { return strings.TrimSuffix(p.Stdout, " (deleted)") }

func isOutputOf(p, member *job.Process) bool {
	file := member.Env.Get("SGE_STDOUT_PATH")
	return file != "" && !strings.HasPrefix(file, "/dev/") && outputOf(p) == file
}

// byOutput reads the default name of a job's output file, which is NAME.oJOB or NAME.oJOB.TASK.
func (s sight) byOutput(p *job.Process) (mark, bool) {
	name := path.Base(outputOf(p))
	i := strings.LastIndex(name, ".o")
	if i < 0 {
		return mark{}, false
	}
	t, indexed, ok := parseID(name[i+len(".o"):])
	found := authority.Recognised(Kind, t.id(indexed), job.ByGID, job.ByLogFile)
	found.Scope = s.spool
	return mark{Recognition: found, task: t}, ok
}
