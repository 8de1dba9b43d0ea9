package stop

import (
	"slices"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// judgeNewcomers asks whether the jobs that have gained a process have still
// ended, and reports whether it has admitted any. A row may have been requeued
// since it was read, so a new process may belong to its next attempt.
func (s *session) judgeNewcomers(pursuits []*pursuit, snapshot *job.Snapshot) (admitted bool) {
	byAsker := map[job.Asker][]*pursuit{}
	for _, p := range pursuits {
		if p.Grant == Ended && !p.requeued && p.unanswered == "" && len(p.newcomers()) > 0 {
			byAsker[p.Asker] = append(byAsker[p.Asker], p)
			s.tagNewcomers(p)
		}
	}
	for asker, asked := range byAsker {
		subjects := make([]job.Subject, len(asked))
		for i, p := range asked {
			subjects[i] = p.Subject
		}
		for i, answer := range asker.Ask(s.ctx, subjects) {
			p := asked[i]
			switch {
			case answer.Verdict == job.Ended:
				// The answer is younger than the snapshot, so it covers all that is in that.
				open := p.context
				open.SpareNewcomers = ""
				p.attribute(snapshot, open)
				admitted = true
			case judge.Requeued(answer):
				p.requeued = true
			default:
				p.unanswered = answer.Why
			}
		}
	}
	return admitted
}

// tagNewcomers lets a newcomer's descendants be found even if it dies while its
// owner is asked. The tag names only the newcomer, so it counts once that is admitted.
func (s *session) tagNewcomers(p *pursuit) {
	for _, newcomer := range p.newcomers() {
		if newcomer.Tag == 0 {
			// One that is admitted gets another try.
			_, _ = s.Host.Signals.Adopt(newcomer.ID, job.AdoptedTag("", newcomer.ID))
		}
	}
}

// watchParents notices a parent outside the job that keeps restarting it. A
// process that a member forked has an adopted tag; a restarted one has not.
func (s *session) watchParents(p *pursuit) {
	_, byPID := p.Rule.(attribute.PIDRule)
	_, byRoots := p.Rule.(attribute.RootsRule)
	isMember := map[int]bool{}
	for _, m := range p.last.Members {
		isMember[m.PID] = true
		visited := p.visited[m.ID]
		p.visited[m.ID] = true
		if visited || p.Run != nil || byPID || byRoots || isMember[m.PPID] || m.PPID <= 1 {
			continue
		}
		restarts, known := p.outsiders[m.PPID]
		switch {
		case p.looks == 0:
			p.outsiders[m.PPID] = 0
		case known && !m.Tag.Adopted() && m.Start >= s.Host.Self.Start:
			p.waited = false
			p.outsiders[m.PPID]++
			if restarts+1 >= maxRestarts {
				p.restarter = m.PPID
			}
		}
	}
}

// awaitRestarts gives the outside parents of jobs that have just emptied a moment
// to start them again. It reports whether it has waited.
func (s *session) awaitRestarts(pursuits []*pursuit) bool {
	due := slices.DeleteFunc(slices.Clone(pursuits), func(p *pursuit) bool {
		return len(p.members) > 0 || len(p.outsiders) == 0 || p.waited
	})
	for _, p := range due {
		p.waited = true
	}
	if len(due) > 0 {
		time.Sleep(restartWait)
	}
	return len(due) > 0
}
