// Package slurm recognises Slurm's jobs, and asks squeue about them.
package slurm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// Kind is how Slurm's jobs are written: slurm:123.
const Kind job.Kind = "slurm"

// The variables that Slurm gives a job.
const (
	idVar      = "SLURM_JOB_ID"
	nodeVar    = "SLURMD_NODENAME"
	clusterVar = "SLURM_CLUSTER_NAME"
	restartVar = "SLURM_RESTART_COUNT"
	userVar    = "SLURM_JOB_UID"
	stepVar    = "SLURM_STEP_ID"
	sluidVar   = "SLURM_JOB_SLUID"
	gpusVar    = job.GPUsVar
	arrayVar   = "SLURM_ARRAY_JOB_ID"
	taskVar    = "SLURM_ARRAY_TASK_ID"
	taskPIDVar = "SLURM_TASK_PID"
	contextVar = "SLURM_SCRIPT_CONTEXT"
)

// taskEpilog is the context of the script that runs after each task.
const taskEpilog = "epilog_task"

// The daemon that starts a step's tasks has a title such as "slurmstepd: [12.batch]".
const (
	stepDaemon = "slurmstepd"
	stepTitle  = stepDaemon + ": ["
)

// Slurm implements job.Authority, job.Historian, job.Clustered and job.NodeNamer.
type Slurm struct {
	runner  *child.Runner
	machine job.Machine
	// installed reports whether this machine has Slurm's commands.
	installed func() bool
	folders   folders
	nodeNames atomic.Pointer[[]string]
}

// New returns the authority.
func New(runner *child.Runner, machine job.Machine) *Slurm {
	installed := func() bool {
		_, err := runner.LookPath("squeue")
		return err == nil
	}
	return &Slurm{runner: runner, machine: machine, installed: sync.OnceValue(installed)}
}

// Traits implements job.Authority.
func (*Slurm) Traits() job.Traits {
	traits := authority.Scheduler(Kind)
	traits.Launcher = job.Launcher{
		Kind: Kind, Daemon: stepDaemon, Variable: idVar, ScriptVariable: contextVar, Epilog: taskEpilog,
	}
	for _, name := range []string{idVar, nodeVar, clusterVar, restartVar, userVar, stepVar, sluidVar, gpusVar} {
		traits.Labels = append(traits.Labels, name+"=")
	}
	traits.GivenGPUs = givenGPUs
	traits.NodeDaemons = []string{"slurmd"}
	traits.ValidID = ValidID
	traits.Via = job.ViaSrun
	traits.SendsTerm = true
	traits.Undoable = true
	return traits
}

// givenGPUs does not go by a step's GPUs in a batch job, which has those of the step that has submitted it.
func givenGPUs(env job.Environ) string {
	gpus := env.Get("SLURM_JOB_GPUS")
	if gpus == "" && env.Get("ENVIRONMENT") != "BATCH" {
		return env.Get("SLURM_STEP_GPUS")
	}
	return gpus
}

// ValidID reports whether Slurm could have given a job this id. Anyone can put
// another in a variable, and squeue would then answer for no job at all.
func ValidID(id string) bool {
	n, err := strconv.ParseInt(id, 10, 32)
	return err == nil && n > 0 && strconv.FormatInt(n, 10) == id
}

// Ask implements job.Authority.
func (s *Slurm) Ask(ctx context.Context, subjects []job.Subject) []job.Answer {
	form := func(subject job.Subject) string { return strconv.FormatBool(isSLUID(subject.Owner.ID)) }
	return authority.Apart(subjects, form, func(some []job.Subject) []job.Answer {
		if isSLUID(some[0].Owner.ID) {
			return s.askBySLUID(ctx, some)
		}
		return s.askByID(ctx, some)
	})
}

func (s *Slurm) askByID(ctx context.Context, subjects []job.Subject) []job.Answer {
	asked := time.Now()
	rows, err := s.queue(ctx, authority.IDs(subjects))
	if err != nil {
		return authority.AllFail(subjects, err)
	}
	c, err := s.cluster(ctx)
	if err != nil {
		return authority.AllFail(subjects, err)
	}
	answers := make([]job.Answer, len(subjects))
	for i, subject := range subjects {
		at := slices.IndexFunc(rows, func(r row) bool { return r.id == subject.Owner.ID })
		if err := c.covers(subject, at >= 0, os.Geteuid()); err != nil {
			answers[i] = job.Failure(err)
		} else if at < 0 {
			answers[i] = job.Answer{Verdict: job.Ended, Absent: true, Why: "Slurm no longer knows it"}
		} else {
			answers[i] = s.judge(rows[at], subject, asked)
		}
	}
	return answers
}

// covers says why this cluster's answer does not hold for a job.
func (c cluster) covers(subject job.Subject, listed bool, caller int) error {
	placed := false
	for _, p := range subject.Processes {
		name := p.Env.Get(clusterVar)
		if name != "" && !strings.EqualFold(name, c.name) {
			return fmt.Errorf("it is of the cluster %s, and squeue answers for %s", name, c.name)
		}
		placed = placed || name != "" || jobFolder(p.Cgroups) != ""
		if !listed && c.private && caller != 0 && p.UID != caller {
			return errors.New("it is not listed, but PrivateData hides other users' jobs")
		}
	}
	if !listed && !placed {
		return errors.New("it is not listed, but does not say which cluster it is of")
	}
	return nil
}

// OfAnotherCluster implements job.Clustered.
func (*Slurm) OfAnotherCluster(p *job.Process) bool {
	ours, theirs := os.Getenv(clusterVar), p.Env.Get(clusterVar)
	return ours != "" && theirs != "" && !strings.EqualFold(ours, theirs)
}

// verdictOf is what a job's state says by itself.
func verdictOf(state string) job.Answer {
	switch state {
	case "CANCELLED", "COMPLETED", "COMPLETING", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL",
		"DEADLINE", "OUT_OF_MEMORY":
		return job.Answer{Verdict: job.Ended, Why: state, Closing: state == "COMPLETING"}
	case "RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "SIGNALING", "STAGE_OUT", "RESIZING",
		"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT", "EXPEDITING":
		return job.Answer{Verdict: job.Wanted, Why: state}
	case "REVOKED":
		return job.Answer{Verdict: job.Unknown, Why: "REVOKED: another cluster of the federation has the job"}
	}
	return job.Failure(fmt.Errorf("its state %s is not one that quench knows", state))
}

func (s *Slurm) judge(r row, subject job.Subject, asked time.Time) job.Answer {
	answer := verdictOf(r.state)
	// A job that is cancelled in the queue is given that moment as its start, and as its end.
	if r.nodes != "" || r.started.Before(r.ended) {
		answer.Began = r.started
	}
	requeuedAt := r.submitted // A requeue resets the time of submission.
	// While a requeued job is cleaned up, its end has not come, and only its start has been reset.
	if answer.Closing && r.restarts > 0 && r.ended.IsZero() {
		answer = job.Answer{Verdict: job.Wanted, Why: "COMPLETING, and requeued"}
		requeuedAt = r.started
	}
	if answer.Verdict == job.Ended {
		answer.EndedAt = r.ended
	}
	if answer.Verdict != job.Wanted {
		return answer
	}
	earlier := func(p *job.Process) bool {
		started := s.machine.Started(p.ID)
		restarts, labelled := s.Attempt(p)
		owner := p.Env.Get(userVar)
		// A step that was started from outside the job has no restart count, so its start time must agree too.
		// A job that was waiting may have started since it was asked about.
		beforeThisRun := started.Before(cmp.Or(r.started, asked))
		// A job inherits the count of the job that has submitted it, so only its waiting may show a requeue.
		outdated := restarts < r.restarts || r.restarts > 0 && r.state == "PENDING"
		requeued := labelled && outdated && beforeThisRun
		beforeSubmission := !r.submitted.IsZero() && started.Before(r.submitted.Add(-authority.ClockSkew))
		reused := owner != "" && owner != r.uid || beforeSubmission
		return requeued || reused && r.state != "RESIZING"
	}
	if slices.ContainsFunc(subject.Processes, earlier) {
		answer.Earlier = earlier
		answer.EndedAt = requeuedAt
	}
	return answer
}

// Attempt implements job.Retrier.
func (*Slurm) Attempt(p *job.Process) (number int, known bool) {
	number, _ = strconv.Atoi(p.Env.Get(restartVar)) // It is absent at first.
	return number, p.Env.Get(idVar) != ""
}

// checkID is strict, since squeue takes 123_ for task 0, and lets a large number wrap around.
func checkID(id string) error {
	number, part, hasPart := strings.Cut(strings.ReplaceAll(id, "+", "_"), "_")
	if !ValidID(number) || hasPart && part != "0" && !ValidID(part) {
		return fmt.Errorf("%w: a Slurm id is like 123, 123_4 or 123+1", job.ErrNoSuchJob)
	}
	return nil
}

// Resolve implements job.Authority.
func (s *Slurm) Resolve(ctx context.Context, id string, here []job.Subject) (r job.Resolution, err error) {
	if isSLUID(id) {
		return r, job.Usage(errors.New("that is a job's SLUID; `squeue -O JobID,Sluid` gives its id"))
	}
	if err := checkID(id); err != nil {
		return r, err
	}
	rows, err := s.queue(ctx, []string{id})
	var parts map[string]string
	if len(rows) > 1 || len(rows) == 1 && strings.Contains(id, "+") {
		parts, err = s.heterogeneousParts(ctx, id)
	}
	if err == nil && len(parts) == 0 {
		if err := arrayOrItsTask(id, rows, here); err != nil {
			return r, err
		}
	}
	rows = namedParts(id, rows, parts)
	r.Allocations = map[string]string{}
	for _, row := range rows {
		r.IDs = append(r.IDs, row.id)
		r.Users = job.Union(r.Users, []string{row.uid})
		r.Growing = r.Growing || row.state == "PENDING"
		if row.nodes != "" {
			r.Nodes = append(r.Nodes, row.nodes)
		}
		if row.nodes != "" && row.state == "RUNNING" {
			r.Allocations[row.nodes] = cmp.Or(parts[row.id], row.id)
		}
	}
	if len(r.Nodes) > 0 {
		r.Local = s.aliases(ctx)
	}
	if err == nil {
		r.Released, err = s.hasReleasedNodes(ctx, id, rows)
	}
	for _, subject := range here {
		for _, p := range subject.Processes {
			r.Local = job.Union(r.Local, []string{p.Env.Get(nodeVar)})
		}
	}
	if err == nil {
		c, clusterErr := s.cluster(ctx)
		for _, subject := range here {
			hasID := subject.Owner.ID == id || slices.Contains(r.IDs, subject.Owner.ID)
			if other := c.covers(subject, true, 0); clusterErr == nil && other != nil && hasID {
				return r, fmt.Errorf("%w: of a process here with it, %w; use --pid", job.ErrAmbiguous, other)
			}
		}
	}
	if err == nil {
		var forgotten []string
		forgotten, err = s.forgottenTasks(ctx, id, rows, here)
		r.IDs = append(r.IDs, forgotten...)
	}
	if err == nil && len(r.IDs) == 0 {
		err = job.ErrNoSuchJob // scancel would not say so
	}
	return r, err
}

// Cancel implements job.Authority.
func (s *Slurm) Cancel(ctx context.Context, id string, _ []job.Subject) (job.Cancellation, error) {
	return job.Cancellation{}, s.scancel(ctx, id)
}

func (s *Slurm) scancel(ctx context.Context, args ...string) error {
	result, err := s.run(ctx, append([]string{"scancel"}, args...)...)
	if err == nil {
		if said := s.ownErrors(ctx, string(result.Stderr)); said != "" {
			err = fmt.Errorf("scancel: %.300s", strings.TrimSpace(said))
		}
	}
	if err != nil && strings.Contains(err.Error(), "already complet") {
		return nil
	}
	return err
}
