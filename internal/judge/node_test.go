package judge

import (
	"slices"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestAnotherNodesAdviceRunsOnThatNode(t *testing.T) {
	steps := []string{"echo 0 | sudo tee /f", "quench why 9   # again"}
	r := Answered(job.NodeResult{Host: "n1"}, &job.Receipt{
		Outcome: job.Survivors,
		Notes: []string{
			"to stop it: quench cancel --pid 9", "See `quench gpu`, and then `sudo quench recover --gpu 0`",
			"cancel it there: ssh n7 quench cancel train", "the quench here is old",
			"ssh n2 'quench cancel --pid 3'", "ssh -t n2 sudo quench recover",
		},
		Survivors: []job.Survivor{{Diagnosis: &job.Diagnosis{NextSteps: steps}}},
	}, false)
	got := slices.Concat(r.Notes, r.Survivors[0].Diagnosis.NextSteps)
	want := []string{
		"to stop it: ssh n1 quench cancel --pid 9",
		"See `ssh n1 quench gpu`, and then `ssh -t n1 sudo quench recover --gpu 0`",
		"cancel it there: ssh n7 quench cancel train", "the quench here is old",
		"ssh n2 'quench cancel --pid 3'", "ssh -t n2 sudo quench recover",
		"ssh -t n1 'echo 0 | sudo tee /f'", "ssh n1 'quench why 9'   # again",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func TestANodeIsCountedOnceAndSilenceIsNotGone(t *testing.T) {
	gone := Receipt("train@1", Facts{LastScan: ScanComplete})
	of := func(node job.NodeResult, sent *job.Receipt) job.Receipt {
		return OnNode(node, Answered(node, sent, false))
	}
	n1 := of(job.NodeResult{Host: "n1"}, &gone)
	r := Receipt("", OfParts(false, []job.Receipt{n1, n1}))
	if r.Outcome != job.Gone || len(r.Nodes) != 1 {
		t.Errorf("got %+v", r)
	}
	r = Receipt("", OfParts(false, []job.Receipt{n1, of(job.NodeResult{Host: "n2", Error: "timed out"}, nil)}))
	if r.Outcome != job.Unverified || r.Jobs[0].Outcome != job.Unverified || r.GPUFreed != nil {
		t.Errorf("got %+v", r)
	}
}
