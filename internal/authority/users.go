package authority

import (
	"context"
	"strconv"
	"strings"
	"sync"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// Whatever a job's variables and files say, its user may have made up. These
// helpers keep that from costing root more than the answer about that user's job.

// ReadAs reads a file that p has named, with the rights of p's user and within a deadline.
func ReadAs(machine job.Machine, p *job.Process, read func() ([]byte, error)) ([]byte, error) {
	result := make(chan []byte, 1)
	err := machine.As(p, func() error {
		data, err := read()
		result <- data
		return err
	})
	if err != nil {
		return nil, err
	}
	return <-result, nil
}

// UserOf is whose job a subject is.
func UserOf(subject job.Subject) string {
	if len(subject.Processes) == 0 {
		return ""
	}
	return strconv.Itoa(subject.Processes[0].UID)
}

// Apart asks about each group of subjects at the same time, so that a server which hangs holds up only its own.
func Apart(
	subjects []job.Subject, groupOf func(job.Subject) string, ask func([]job.Subject) []job.Answer,
) []job.Answer {
	groups := map[string][]int{}
	for i, subject := range subjects {
		groups[groupOf(subject)] = append(groups[groupOf(subject)], i)
	}
	answers := make([]job.Answer, len(subjects))
	turns := map[string]chan struct{}{}
	var all sync.WaitGroup
	for _, indexes := range groups {
		var some []job.Subject
		for _, i := range indexes {
			some = append(some, subjects[i])
		}
		turn := turnOf(turns, some)
		all.Go(func() {
			turn <- struct{}{}
			defer func() { <-turn }()
			for n, answer := range ask(some) {
				answers[indexes[n]] = answer
			}
		})
	}
	all.Wait()
	return answers
}

// turnOf limits how many questions one user's jobs can have in flight.
func turnOf(turns map[string]chan struct{}, subjects []job.Subject) chan struct{} {
	const inFlight = 4
	user := UserOf(subjects[0])
	for _, subject := range subjects {
		if UserOf(subject) != user {
			return make(chan struct{}, 1)
		}
	}
	if turns[user] == nil {
		turns[user] = make(chan struct{}, inFlight)
	}
	return turns[user]
}

// UIDOf returns a user's number, or job.NoUID. It asks id, because a static binary cannot ask LDAP.
func UIDOf(ctx context.Context, runner *child.Runner, name string) int {
	out, _ := runner.Output(ctx, child.Command{Args: []string{"id", "-u", "--", name}}) // A failure prints no number.
	uid, err := strconv.Atoi(strings.TrimSpace(string(out)))
	if err != nil {
		return job.NoUID
	}
	return uid
}
