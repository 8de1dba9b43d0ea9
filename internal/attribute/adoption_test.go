package attribute

import (
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestTheTagOfAWorkersLaterRowIsNotFollowed(t *testing.T) {
	worker, trainer := process(10, 1, ""), process(11, 50, "")
	trainer.Tag = job.AdoptedTag("row 8", worker.ID)
	member := job.Member{Process: worker, Claimed: job.Tenure{First: 5, Latest: 5}}
	snapshot := job.NewSnapshot([]*job.Process{worker, trainer})
	c := Context{Known: map[job.ID]job.Member{worker.ID: member}}
	seven := Adoption{Selection: "row 7"}
	if got := seven.bearers(snapshot, c, nil); len(got) > 0 {
		t.Errorf("after the worker has moved on: got %v", got)
	}
	if got := seven.bearers(snapshot, c, []job.Member{member}); len(got) != 1 {
		t.Errorf("while the worker is a member, any stop's tag counts: got %v", got)
	}
}
