package plan

import (
	"testing"

	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/stop"
)

func TestAShownProcessOfARequeuedJobIsNotDroppedInSilence(t *testing.T) {
	p := &job.Process{ID: job.ID{PID: 7, Start: 1}}
	var step Step
	step.ID = "slurm:2/earlier"
	step.Members = []job.Member{{Process: p}}
	step.Answer.Earlier = func(*job.Process) bool { return true }
	for gaps, shown := range [][]job.ID{nil, {p.ID}} {
		consent := job.Consent{"slurm:2", job.Shown(job.Place{}, shown)}
		got := Plan{Steps: []Step{step}}.Within(t.Context(), stop.Stopper{Host: &host.Host{}}, consent)
		if len(got.Steps) != 0 || len(got.Gaps) != gaps {
			t.Errorf("with %v shown, got %+v", shown, got)
		}
	}
}
