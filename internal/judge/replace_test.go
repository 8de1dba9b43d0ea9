package judge

import (
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestWhenAReplacementMayStart(t *testing.T) {
	live, over := &job.Run{}, &job.Run{Closed: true}
	overButForNodes := &job.Run{Closed: true, Ranks: &job.RankDoubt{Only: true}}
	receipt := func(outcome job.Outcome, stopped int, open bool) job.Receipt {
		result := job.Result{ID: "train@1", Outcome: outcome, Open: open}
		return job.Receipt{Outcome: outcome, Stopped: make([]job.Stopped, stopped), Jobs: []job.Result{result}}
	}
	overSSH := receipt(job.Gone, 1, false)
	overSSH.Notes = []string{OverSSH}
	const starts, warns, refuses = "starts", "warns", "refuses"
	for _, c := range []struct {
		name    string
		old     *job.Run
		receipt job.Receipt
		want    string
	}{
		{"a live run is gone", live, receipt(job.Gone, 1, false), starts},
		{"a live run is gone from here, and had used ssh", live, overSSH, warns},
		{"a live run has survivors", live, receipt(job.Survivors, 0, true), refuses},
		{"a live run was stopped, and not verified", live, receipt(job.Unverified, 1, false), refuses},
		{"a run without a record was stopped, and not verified", nil, receipt(job.Unverified, 1, false), refuses},
		{"a run without a record keeps its GPU", nil, receipt(job.GPUHeld, 1, false), refuses},
		{"an old run is still not verified", over, receipt(job.Unverified, 0, false), warns},
		{"an old run may still have a process here", over, receipt(job.Unverified, 0, true), refuses},
		{"an old run keeps a GPU here", over, receipt(job.GPUHeld, 0, false), refuses},
		{"an old run may keep a GPU on another node", overButForNodes, receipt(job.GPUHeld, 0, false), warns},
	} {
		doubt, refusal := Replacement("train", []*job.Run{c.old}, c.receipt)
		got := starts
		if refusal != nil {
			got = refuses
		} else if doubt != "" {
			got = warns
		}
		if got != c.want {
			t.Errorf("%s: the new run %s, want that it %s", c.name, got, c.want)
		}
	}
}
