package engine

import (
	"cmp"
	"fmt"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
)

// doubt is how much a process that may be the job's weighs: it makes a cancel
// unverified only if nothing else of the job was found.
func doubt(found bool) job.Outcome {
	if found {
		return job.Gone
	}
	return job.Unverified
}

// noteNameless points out the jobs that have lost their id, as HTCondor's do
// with their scratch folder: any of them may be the one that was meant.
func (e *Engine) noteNameless(l *lane, found bool, r *job.Receipt) {
	jobs, err := e.jobsOf(l)
	e.warn(err)
	for _, f := range jobs {
		first := f.subject.Processes[0]
		if rule, ok := f.rule.(*attribute.OwnerRule); ok && rule.Found[first.PID].Nameless && r.Outcome != job.Planned {
			r.Lower(doubt(found), fmt.Sprintf("%s, with %s, has lost its job's id and may be of this one; see: quench show %[1]s", f.ID, describe(first)))
		}
	}
}

// noteExcluded points out the processes that have a row's id, but are not its job.
func (e *Engine) noteExcluded(l *lane, id string, found bool, r *job.Receipt) {
	if !found {
		r.Notes = append(r.Notes, fmt.Sprintf("no process here matches %s by --match %s; a watch on its node, or --all-nodes, stops it there", id, cmp.Or(l.table.Match, "name")))
	}
	if !found && l.table.Match == "" {
		r.Notes = append(r.Notes, "if the job was not started with `quench run --name "+id+"`, cancel it again with --match env:KEY or --match arg:FLAG")
	}
	if r.Outcome != job.Gone || l.table.ByName() {
		return
	}
	snapshot, err := e.table.Scan(l.Interest())
	if e.warn(err); err != nil {
		return
	}
	for pid, recognised := range l.recognise(snapshot) {
		p := snapshot.Get(pid)
		if recognised.Key == l.table.KeyOf(id) && p.ID != e.self && e.protected(p) == "" && (len(recognised.Evidence) == 0 || !l.users.Covers(p.UID)) {
			r.Lower(doubt(found), describe(p)+" has that id, but was left out by --program or as another user's; see --user, or use --pid")
		}
	}
}

// noteEndedByScheduler lists the members that went before the stop's first look.
func (e *Engine) noteEndedByScheduler(jobs []*found, r *job.Receipt) {
	listed := map[int]bool{}
	for _, p := range r.Stopped {
		listed[p.PID] = true
	}
	for _, f := range jobs {
		for _, m := range f.Members {
			if !listed[m.PID] && len(m.Args) > 0 && !e.table.Alive(m.ID) {
				r.Stopped = append(r.Stopped, job.Stopped{Entry: job.EntryOf(m.Process, f.ID), Evidence: m.Evidence})
			}
		}
	}
}
