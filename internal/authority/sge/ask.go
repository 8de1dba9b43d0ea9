package sge

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
)

var errFiltered = errors.New("it runs, but qstat does not list it; remove the filter from ~/.sge_qstat or the cell's")

// Ask implements job.Authority. It asks each cell at most twice.
func (g *GridEngine) Ask(ctx context.Context, subjects []job.Subject) []job.Answer {
	groupOf := func(subject job.Subject) string {
		if strings.HasPrefix(subject.Owner.ID, namelessPrefix) {
			return namelessPrefix
		}
		c, err := g.cellOfJob(subject)
		return fmt.Sprintf("%q %q %v", c, c.port, err)
	}
	return authority.Apart(subjects, groupOf, func(some []job.Subject) []job.Answer { return g.ask(ctx, some) })
}

func (g *GridEngine) ask(ctx context.Context, subjects []job.Subject) (answers []job.Answer) {
	if strings.HasPrefix(subjects[0].Owner.ID, namelessPrefix) {
		for _, subject := range subjects {
			answers = append(answers, g.judgeNameless(subject))
		}
		return answers
	}
	c, err := g.cellOfJob(subjects[0])
	if err != nil {
		return authority.AllFail(subjects, err)
	}
	tasks := make([]task, len(subjects))
	for i, subject := range subjects {
		tasks[i], _, _ = parseID(subject.Owner.ID)
	}
	s, err := g.status(ctx, c, tasks)
	if err != nil {
		return authority.AllFail(subjects, err)
	}
	g.mu.Lock()
	spool := g.node.spool
	g.mu.Unlock()
	running, _ := g.readActive(spool) // Without the spool, fewer processes count as an earlier attempt's.
	for i, subject := range subjects {
		var here active
		if n := slices.IndexFunc(running, func(a active) bool { return a.task == tasks[i] }); n >= 0 {
			here = running[n]
		}
		if subject.Scope != spool { // The same id may be another cell's.
			here = active{}
		}
		answers = append(answers, s.judge(tasks[i], here, subject.Processes, g.machine.Started))
	}
	return answers
}

func (g *GridEngine) judgeNameless(subject job.Subject) job.Answer {
	g.mu.Lock()
	defer g.mu.Unlock()
	mayBeWanted := func(p *job.Process) bool { return !g.over[p.ID] }
	if len(subject.Processes) == 0 || slices.ContainsFunc(subject.Processes, mayBeWanted) {
		const why = "it has a group that Grid Engine gives to jobs, but nothing says which job's it is"
		return job.Answer{Verdict: job.Unknown, Why: why}
	}
	return job.Answer{Verdict: job.Ended, Absent: true, Why: "no job that runs here can have given it its group"}
}

// status is what a cell has said. details covers the jobs of the tasks that the rows lack.
type status struct {
	rows    []row
	details details
}

func (g *GridEngine) status(ctx context.Context, c cell, tasks []task) (s status, err error) {
	s.rows, err = g.list(ctx, c)
	if err != nil {
		return s, err
	}
	var missing []int
	for _, t := range tasks {
		if _, listed := s.find(t); !listed {
			missing = append(missing, t.job)
		}
	}
	if len(missing) > 0 {
		s.details, err = g.details(ctx, c, missing)
	}
	return s, err
}

func (s status) find(t task) (row, bool) {
	i := slices.IndexFunc(s.rows, func(r row) bool { return r.has(t) })
	if i < 0 {
		return row{}, false
	}
	return s.rows[i], true
}

// judge gives the verdict on a task. here is the zero value unless the execd of this machine has it.
func (s status) judge(t task, here active, processes []*job.Process, started func(job.ID) time.Time) job.Answer {
	r, listed := s.find(t)
	running, exists := s.details[t.job]
	why := "state " + r.State
	switch {
	case !listed && slices.Contains(running, t.index):
		return job.Failure(errFiltered)
	case !listed && exists && here.shepherd != nil:
		return job.Answer{Verdict: job.Wanted, Why: "not listed, but its shepherd is still at work"}
	case !listed && exists:
		return job.Answer{Verdict: job.Ended, Absent: true, Why: "Grid Engine no longer runs it"}
	case !listed:
		return job.Answer{Verdict: job.Ended, Absent: true, Why: "Grid Engine no longer knows it"}
	case r.isBeingDeleted():
		// It is listed until its execd reports its end, which -notify and a terminate_method put off.
		hint := "is being deleted; if that is stuck: qdel -f " + t.id(r.Tasks != "")
		return job.Answer{Verdict: job.Wanted, Why: why, Hint: hint}
	case strings.ContainsAny(r.State, "rtsST"):
		return runningAnswer(r, here, processes, started)
	case !strings.Contains(r.State, "q"):
		return job.Failure(fmt.Errorf("its state %q does not say whether it runs", r.State))
	// R is for a job that is to be run again, and E for one that has failed.
	case strings.ContainsAny(r.State, "RE") && here.shepherd == nil:
		return job.Answer{Verdict: job.Ended, Why: "requeued, " + why}
	}
	return job.Answer{Verdict: job.Wanted, Why: why}
}

func runningAnswer(r row, here active, processes []*job.Process, started func(job.ID) time.Time) job.Answer {
	answer := job.Answer{Verdict: job.Wanted, Why: "state " + r.State}
	began := r.started()
	answer.Began = began
	earlier := func(p *job.Process) bool {
		firstAttempt := strings.Contains(r.State, "R") && p.Env.Get("RESTARTED") == "0"
		if here.shepherd != nil { // This needs no clock.
			otherGroup := !here.parallel && here.gid != 0 && !slices.Contains(p.Groups, here.gid)
			return p.Start < here.shepherd.Start || firstAttempt && otherGroup
		}
		if began.IsZero() {
			return false
		}
		at := started(p.ID)
		return at.Before(began.Add(-authority.ClockSkew)) || firstAttempt && at.Before(began)
	}
	if slices.ContainsFunc(processes, earlier) {
		answer.Earlier = earlier
		answer.EndedAt = began
	}
	return answer
}
