package slurm

import (
	"context"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Once a job's batch script exits or the job is cancelled, Slurm kills every step
// and every adopted ssh session, the ones in which quench is at work included.
// So a cancel on all nodes holds the script, and tells Slurm last.

// CancelWaiting implements job.Anchored.
func (s *Slurm) CancelWaiting(ctx context.Context, id string) error {
	// Given a state, Slurm 22.05 takes one pending task for all that are pending in its array.
	if strings.Contains(id, "_") {
		return s.scancel(ctx, id)
	}
	return s.scancel(ctx, "--state=PENDING", id)
}

// Anchor implements job.Anchored.
func (s *Slurm) Anchor(subject job.Subject) *job.Process {
	tree := job.NewSnapshot(subject.Processes)
	for _, p := range subject.Processes {
		if tree.Parent(p) != nil {
			continue
		}
		parent := s.machine.Read(p.PPID)
		if parent == nil || parent.Comm != stepDaemon {
			continue
		}
		// A job that was submitted from inside a step inherits that step's variable.
		_, inStep := p.Env.Lookup(stepVar)
		if _, step := stepOf(parent); step == "batch" || p.Env.Get(idVar) != "" && !inStep {
			return p
		}
	}
	return nil
}

// Scheduler implements job.Anchored.
func (*Slurm) Scheduler() string { return "Slurm" }

// AnchorName implements job.Anchored.
func (*Slurm) AnchorName() string { return "the batch script" }

// HoldReason implements job.Anchored.
func (*Slurm) HoldReason() string {
	return "the batch script: suspended, for Slurm's own cancel to end"
}

// Inquiry implements job.Anchored.
func (*Slurm) Inquiry(id string) string { return "squeue -j " + job.ShellQuote(id) }

// Clients implements job.Anchored. An srun forks a helper once it has its step, so one without is still
// waiting, and must not start. A timeout around it would pass its own signal on.
func (*Slurm) Clients(subject job.Subject) (ids []job.ID) {
	tree := job.NewSnapshot(subject.Processes)
	for _, helper := range subject.Processes {
		parent := tree.Parent(helper)
		if helper.Comm != "srun" || parent == nil || parent.Comm != "srun" {
			continue
		}
		for p := helper; p != nil && slices.Contains([]string{"srun", "timeout"}, p.Comm); p = tree.Parent(p) {
			ids = append(ids, p.ID)
		}
	}
	return ids
}
