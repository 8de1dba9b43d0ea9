package slurm

import (
	"context"
	"fmt"
	"maps"
	"os"
	"strings"
	"sync"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
)

// From version 26.05, Slurm names a job's cgroup by its SLUID, from which its id cannot be told.

// scope is the cgroup that has the jobs' folders.
const scope = "slurmstepd.scope/"

// isSLUID reports whether text is an s and 13 digits of base 32.
func isSLUID(text string) bool {
	digits, prefixed := strings.CutPrefix(text, "s")
	return prefixed && len(digits) == 13 && strings.Trim(digits, "0123456789ABCDEFGHJKMNPQRSTVWXYZ") == ""
}

// folders is what is known of the cgroups that are named by a SLUID.
type folders struct {
	mu sync.Mutex
	// ids outlive the processes that have told them, as those may be the first of a job to die.
	ids map[string]string
	// served holds the folders that had a step's daemon in the latest snapshot.
	served map[string]bool
}

// learn returns the job's id for each folder in which the variables agree on one.
func (f *folders) learn(snapshot *job.Snapshot) map[string]string {
	const maxRemembered = 10000
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.ids == nil || len(f.ids) > maxRemembered {
		f.ids = map[string]string{os.Getenv(sluidVar): os.Getenv(idVar)} // An epilog has both.
		delete(f.ids, "")
	}
	f.served = map[string]bool{}
	for _, p := range snapshot.Processes {
		sluid, id := jobFolder(p.Cgroups), p.Env.Get(idVar)
		f.served[sluid] = f.served[sluid] || p.Comm == stepDaemon
		if !isSLUID(sluid) || p.Env.Get(sluidVar) != sluid || !ValidID(id) {
			continue
		}
		if earlier, known := f.ids[sluid]; known && earlier != id {
			id = ""
		}
		f.ids[sluid] = id
	}
	return maps.Clone(f.ids)
}

func (f *folders) isServed(sluid string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.served[sluid]
}

// askBySLUID answers for the jobs of which nothing but the cgroup is known.
func (s *Slurm) askBySLUID(ctx context.Context, subjects []job.Subject) []job.Answer {
	states, err := s.statesBySLUID(ctx)
	if err != nil {
		return authority.AllFail(subjects, err)
	}
	c, err := s.cluster(ctx)
	if err != nil {
		return authority.AllFail(subjects, err)
	}
	answers := make([]job.Answer, len(subjects))
	for i, subject := range subjects {
		state, listed := states[subject.Owner.ID]
		switch err := c.covers(subject, listed, os.Geteuid()); {
		case err != nil:
			answers[i] = job.Failure(err)
		case listed:
			answers[i] = verdictOf(state)
		case s.folders.isServed(subject.Owner.ID):
			answers[i] = job.Answer{Verdict: job.Unknown, Why: "not listed, but its cgroup still has a " + stepDaemon}
		default:
			answers[i] = job.Answer{Verdict: job.Ended, Absent: true, Why: "Slurm no longer knows its SLUID"}
		}
	}
	return answers
}

// statesBySLUID lists the jobs of all users, since a job's process may have changed its account.
func (s *Slurm) statesBySLUID(ctx context.Context) (map[string]string, error) {
	out, err := s.squeue(ctx, "--Format=Sluid:|,State:|")
	if err != nil {
		return nil, err
	}
	states := map[string]string{}
	for line := range strings.Lines(out) {
		cells := strings.Split(strings.Join(strings.Fields(line), ""), "|")
		if len(cells) != 3 {
			return nil, fmt.Errorf("squeue printed %.100q, which is no job", line)
		}
		states[cells[0]] = cells[1]
	}
	return states, nil
}
