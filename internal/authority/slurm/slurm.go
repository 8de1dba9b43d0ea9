// Package slurm recognises Slurm's jobs, and asks squeue about them.
package slurm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// Kind is how Slurm's jobs are written: slurm:123.
const Kind job.Kind = "slurm"

// Slurm implements job.Authority.
type Slurm struct {
	runner  *child.Runner
	machine job.Machine
}

// New returns the authority.
func New(runner *child.Runner, machine job.Machine) *Slurm { return &Slurm{runner, machine} }

// Traits implements job.Authority.
func (*Slurm) Traits() job.Traits {
	traits := authority.Scheduler(Kind)
	traits.Launcher = job.Launcher{Kind: Kind, Daemon: "slurmstepd", Variable: "SLURM_JOB_ID"}
	traits.ValidID = ValidID
	traits.Via = job.ViaSrun
	return traits
}

// Interest implements job.Authority.
func (*Slurm) Interest() job.Interest {
	return job.Interest{Env: []string{"SLURMD_NODENAME="}, CgroupText: []string{"/job_"}}
}

// Recognise implements job.Authority.
func (s *Slurm) Recognise(snapshot *job.Snapshot) map[int]job.Recognition {
	return authority.Each(snapshot, s.machine, recognise)
}

func recognise(p *job.Process) (job.Recognition, bool) {
	script := p.Env.Get("SLURM_SCRIPT_CONTEXT")
	daemons := []string{"slurmd", "slurmstepd", "slurmctld", "slurmscriptd", "slurmdbd", "munged"}
	daemonScript := strings.HasSuffix(script, "_slurmd") || strings.HasSuffix(script, "_slurmctld")
	if slices.Contains(daemons, p.Comm) || daemonScript || p.Env.Get(job.StepVar) != "" {
		return job.Recognition{}, true
	}
	// The shell that salloc starts on a login node has the id, but no node name.
	id := p.Env.Get("SLURM_JOB_ID")
	marked := ValidID(id) && p.Env.Get("SLURMD_NODENAME") != ""
	// A part of a heterogeneous job has its own id in its cgroup only.
	switch own := cgroupJob(p.Cgroups); {
	case own != "" && marked:
		return authority.Recognised(Kind, own, job.ByCgroup, job.ByMarker), true
	case own != "":
		return authority.Recognised(Kind, own, job.ByCgroup), true
	}
	return authority.Recognised(Kind, id, job.ByMarker), marked
}

// ValidID reports whether Slurm could have given a job this id. Anyone can put
// another in a variable, and squeue would then answer for no job at all.
func ValidID(id string) bool {
	n, err := strconv.ParseInt(id, 10, 32)
	return err == nil && n > 0 && strconv.FormatInt(n, 10) == id
}

func cgroupJob(cgroups string) string {
	for line := range strings.Lines(cgroups) {
		above, rest, _ := strings.Cut(strings.TrimSpace(line), "/job_")
		if id, _, _ := strings.Cut(rest, "/"); strings.Contains(above, "slurm") && ValidID(id) {
			return id
		}
	}
	return ""
}

// Ask implements job.Authority.
func (s *Slurm) Ask(ctx context.Context, subjects []job.Subject) []job.Answer {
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
			answers[i] = s.judge(rows[at], subject)
		}
	}
	return answers
}

// covers says why this cluster's answer does not hold for a job.
func (c cluster) covers(subject job.Subject, listed bool, caller int) error {
	placed := false
	for _, p := range subject.Processes {
		name := p.Env.Get("SLURM_CLUSTER_NAME")
		if name != "" && !strings.EqualFold(name, c.name) {
			return fmt.Errorf("it is of the cluster %s, and squeue answers for %s", name, c.name)
		}
		placed = placed || name != "" || cgroupJob(p.Cgroups) != ""
		if !listed && c.private && caller != 0 && p.UID != caller {
			return errors.New("it is not listed, but PrivateData hides other users' jobs")
		}
	}
	if !listed && !placed {
		return errors.New("it is not listed, but does not say which cluster it is of")
	}
	return nil
}

func (s *Slurm) judge(r row, subject job.Subject) job.Answer {
	switch r.state {
	case "CANCELLED", "COMPLETED", "COMPLETING", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL",
		"DEADLINE", "OUT_OF_MEMORY":
		return job.Answer{Verdict: job.Ended, Why: r.state, EndedAt: r.ended, Closing: r.state == "COMPLETING"}
	case "RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "SIGNALING", "STAGE_OUT", "RESIZING",
		"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT":
	default:
		return job.Failure(fmt.Errorf("its state %s is not one that quench knows", r.state))
	}
	answer := job.Answer{Verdict: job.Wanted, Why: r.state}
	earlier := func(p *job.Process) bool {
		started := s.machine.Started(p.ID)
		restarts, _ := strconv.Atoi(p.Env.Get("SLURM_RESTART_COUNT")) // absent at first
		owner := p.Env.Get("SLURM_JOB_UID")
		// A step that was started from outside the job has no restart count, so its start time must agree too.
		beforeThisRun := r.started.IsZero() || started.Before(r.started)
		requeued := p.Env.Get("SLURM_JOB_ID") != "" && restarts < r.restarts && beforeThisRun
		beforeSubmission := !r.submitted.IsZero() && started.Before(r.submitted.Add(-authority.ClockSkew))
		reused := owner != "" && owner != r.uid || beforeSubmission
		return requeued || reused && r.state != "RESIZING"
	}
	if slices.ContainsFunc(subject.Processes, earlier) {
		answer.Earlier = earlier
		// A requeue resets the time of submission.
		answer.EndedAt = r.submitted
	}
	return answer
}

func checkID(id string) error {
	if !authority.IsNumber(strings.NewReplacer("_", "", "+", "").Replace(id)) || !authority.IsNumber(id[:1]) {
		return fmt.Errorf("%w: a Slurm id is like 123, 123_4 or 123+1", job.ErrNoSuchJob)
	}
	return nil
}

// Resolve implements job.Authority.
func (s *Slurm) Resolve(ctx context.Context, id string, here []job.Subject) (r job.Resolution, err error) {
	if err := checkID(id); err != nil {
		return r, err
	}
	rows, err := s.queue(ctx, []string{id})
	for _, row := range rows {
		r.IDs = append(r.IDs, row.id)
		if row.nodes != "" {
			r.Nodes = append(r.Nodes, row.nodes)
		}
	}
	for _, subject := range here {
		r.Local = job.Union(r.Local, []string{subject.Processes[0].Env.Get("SLURMD_NODENAME")})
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
	if err == nil && len(rows) == 0 {
		err = job.ErrNoSuchJob // scancel would not say so
	}
	return r, err
}

// Cancel implements job.Authority.
func (s *Slurm) Cancel(ctx context.Context, id string, _ []job.Subject) (job.Cancellation, error) {
	result, err := s.run(ctx, "scancel", id)
	said := string(result.Stderr)
	if err == nil && strings.Contains(said, "error") && !strings.Contains(said, "already complet") {
		result.Code = 1
		err = result.Err("scancel")
	}
	if err != nil && strings.Contains(err.Error(), "already complet") {
		err = nil
	}
	return job.Cancellation{}, err
}
