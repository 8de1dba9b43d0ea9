package slurm

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
)

// Each task of an array is a job with an id of its own, which squeue gives only until Slurm has forgotten the task.

// forgottenTasks returns the jobs here that say they are of the array or task with this id, and that Slurm no
// longer knows. One that it does know, and has not listed among rows, has only been submitted by such a task.
func (s *Slurm) forgottenTasks(ctx context.Context, id string, rows []row, here []job.Subject) (ids []string, _ error) {
	unlisted := slices.DeleteFunc(slices.Clone(here), func(subject job.Subject) bool {
		listed := slices.ContainsFunc(rows, func(r row) bool { return r.id == subject.Owner.ID })
		return listed || !isTaskOf(subject, id)
	})
	if len(unlisted) == 0 {
		return nil, nil
	}
	for i, answer := range s.Ask(ctx, unlisted) {
		if answer.Failed {
			return nil, fmt.Errorf("%s may be one of its tasks, but %s", unlisted[i].Owner, answer.Why)
		}
		if answer.Absent {
			ids = append(ids, unlisted[i].Owner.ID)
		}
	}
	return ids, nil
}

// isFolded reports whether a record stands for several waiting tasks. It has the id of only one of them.
func (r record) isFolded() bool { return strings.ContainsAny(r["ArrayTaskID"], ",-%") }

// unfold puts the requeued tasks in place of the folded records. An array may have too many tasks to read each one's record.
func (s *Slurm) unfold(ctx context.Context, records []record) ([]record, error) {
	var arrays, requeued []string
	var kept []record
	for _, r := range records {
		if r.isFolded() {
			arrays = job.Union(arrays, []string{r["ArrayJobID"]})
		} else {
			kept = append(kept, r)
		}
	}
	tasks, err := s.queue(ctx, arrays)
	if err != nil {
		return nil, err
	}
	for _, task := range tasks {
		if task.restarts > 0 && !slices.ContainsFunc(kept, func(r record) bool { return r["JobID"] == task.id }) {
			requeued = job.Union(requeued, []string{task.id})
		}
	}
	if len(requeued) == 0 {
		return kept, nil
	}
	unfolded, err := s.records(ctx, "--array", "--jobs="+strings.Join(requeued, ","))
	if err != nil {
		return nil, err
	}
	// The last task has the array's id, which brings the others too.
	unfolded = slices.DeleteFunc(unfolded, func(r record) bool { return !slices.Contains(requeued, r["JobID"]) })
	return append(kept, unfolded...), nil
}

// isTaskOf reports whether a job's variables name the array 123, or its task 123_4.
func isTaskOf(subject job.Subject, id string) bool {
	return slices.ContainsFunc(subject.Processes, func(p *job.Process) bool {
		array := p.Env.Get(arrayVar)
		return array != "" && (id == array || id == array+"_"+p.Env.Get(taskVar))
	})
}

// arrayOrItsTask refuses an id that stands for a live array, and also for a leftover here. An array's last task has the
// array's own number, so that a user who copies it from a listing would cancel the healthy tasks.
func arrayOrItsTask(id string, rows []row, here []job.Subject) error {
	live := slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return verdictOf(r.state).Verdict == job.Ended })
	i := slices.IndexFunc(here, func(subject job.Subject) bool { return subject.Owner.ID == id })
	if i < 0 || len(live) == 0 || slices.ContainsFunc(live, func(r row) bool { return r.id == id }) {
		return nil
	}
	command := "quench sweep --settle 0"
	for _, p := range here[i].Processes {
		if task := p.Env.Get(taskVar); authority.IsNumber(task) {
			command = "quench cancel slurm:" + id + "_" + task
		}
	}
	const text = "%w: %s is an array that is still running, and also its task that has left processes here. " +
		"Stop those with `%s`; once none is left, this id means the array. `scancel %[2]s` always does"
	return fmt.Errorf(text, job.ErrAmbiguous, id, command)
}
