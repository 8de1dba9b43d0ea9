package job

import (
	"slices"
	"testing"
)

func TestAnotherNodesAdviceRunsOnThatNode(t *testing.T) {
	r := Receipt{
		Notes: []string{
			"to stop it: quench cancel --pid 9", "See `quench gpu`, and then `sudo quench recover --gpu 0`",
			"cancel it there: ssh n7 quench cancel train", "the quench here is old",
		},
		Survivors: []Survivor{{Diagnosis: &Diagnosis{NextSteps: []string{"echo 0 | sudo tee /f", "quench why 9   # again"}}}},
	}
	r.AdviseOn("n1")
	got := slices.Concat(r.Notes, r.Survivors[0].Diagnosis.NextSteps)
	for i, want := range []string{
		"to stop it: ssh n1 quench cancel --pid 9", "See `ssh n1 quench gpu`, and then `ssh -t n1 sudo quench recover --gpu 0`",
		"cancel it there: ssh n7 quench cancel train", "the quench here is old",
		"ssh -t n1 'echo 0 | sudo tee /f'", "ssh n1 'quench why 9'   # again",
	} {
		if got[i] != want {
			t.Errorf("got %q, want %q", got[i], want)
		}
	}
}
