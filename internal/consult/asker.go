package consult

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

const (
	// answerLimit outlasts the 18 s that squeue takes to give up.
	answerLimit = 30 * time.Second
	// absenceLife is how long the first sighting of a job's absence is remembered.
	absenceLife = 24 * time.Hour
)

// asker puts questions to one authority. It takes a job's absence for its end only when it has seen that twice.
type asker struct {
	authority job.Asker
	machine   *Machine

	mu sync.Mutex
	// absent holds when each job was first seen to be absent.
	absent map[absentee]time.Time
	// next is the batch that is still taking subjects, and turn is held while one is being asked.
	next *batch
	turn chan struct{}
}

type absentee struct {
	job.Key
	share string
}

type batch struct {
	subjects []job.Subject
	answers  []job.Answer
}

func newAsker(authority job.Asker, machine *Machine) *asker {
	return &asker{
		authority: authority, machine: machine, absent: map[absentee]time.Time{}, turn: make(chan struct{}, 1),
	}
}

// Ask implements job.Asker.
func (a *asker) Ask(ctx context.Context, subjects []job.Subject) []job.Answer {
	return a.ask(ctx, subjects, false)
}

// ask with patience takes a second look at the jobs that are absent. Without, the next call is that look.
func (a *asker) ask(ctx context.Context, subjects []job.Subject, patient bool) []job.Answer {
	if len(subjects) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	before := a.machine.failure()
	raw := a.authority.Ask(ctx, subjects)
	if err := a.machine.failedSince(before); err != nil {
		return failAll(len(subjects), err)
	}
	answers, seenOnce := a.weigh(subjects, raw)
	if seenOnce && patient {
		time.Sleep(judge.SecondLook)
		return a.ask(ctx, subjects, false)
	}
	return answers
}

// weigh holds back the answers that rest on an absence seen only once, and reports whether there are any.
func (a *asker) weigh(subjects []job.Subject, raw []job.Answer) (answers []job.Answer, seenOnce bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(a.absent, func(_ absentee, since time.Time) bool { return now.Sub(since) > absenceLife })
	for i, answer := range raw {
		key := absentee{subjects[i].Key, subjects[i].Share}
		answers = append(answers, judge.Answer(answer, a.absent[key], now))
		seenOnce = seenOnce || answer.Absent && !answers[i].Absent
		if !answer.Absent {
			delete(a.absent, key)
		} else if a.absent[key].IsZero() {
			a.absent[key] = now
		}
	}
	return answers, seenOnce
}

// askTogether asks about one job. Those that come while a question is in flight
// share the next, so that fifty jobs that end at once do not cost fifty.
func (a *asker) askTogether(ctx context.Context, subject job.Subject) job.Answer {
	a.mu.Lock()
	if a.next == nil {
		a.next = &batch{}
	}
	b := a.next
	i := len(b.subjects)
	b.subjects = append(b.subjects, subject)
	a.mu.Unlock()

	a.turn <- struct{}{}
	defer func() { <-a.turn }()
	if b.answers == nil {
		a.mu.Lock()
		a.next = nil
		a.mu.Unlock()
		b.answers = a.ask(ctx, b.subjects, false)
	}
	return b.answers[i]
}

// failAll returns n answers that say err, or nil if there is none.
func failAll(n int, err error) []job.Answer {
	if err == nil {
		return nil
	}
	return slices.Repeat([]job.Answer{job.Failure(err)}, n)
}
