package attribute

import (
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestAKeeperGoesWithTheRowOfItsJob(t *testing.T) {
	tag := job.RunID("t@0123456789ab").Tag()
	row := func(id string) job.Recognition {
		return job.Recognition{Key: job.Key{Owner: job.OwnerID{ID: id}}, Evidence: []job.Evidence{job.ByMarker}}
	}
	for name, c := range map[string]struct {
		members []string
		want    string
	}{
		"its job has another id":           {[]string{"2"}, "2"},
		"its job has only started another": {[]string{"1", "2"}, "1"},
		"it has no job yet":                {nil, "1"},
	} {
		processes := []*job.Process{{ID: job.ID{PID: 10}, Tag: tag.As(job.RoleDetached)}}
		found := map[int]job.Recognition{10: row("1")}
		for i, id := range c.members {
			processes = append(processes, &job.Process{ID: job.ID{PID: 11 + i}, PPID: 10, Tag: tag})
			found[11+i] = row(id)
		}
		ReassignKeepers(job.NewSnapshot(processes), found)
		if got := found[10]; got.Owner.ID != c.want || (len(got.Evidence) > 0) != (c.want == "1") {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestATeardownShieldsOnlyItsOwnJobsIDWhileItRuns(t *testing.T) {
	teardown := process(20, 2, job.HookParentVar+"=10\x00"+job.JobVar+"=row:runs/7\x00")
	bare := process(21, 3, "")
	teardown.PPID, bare.PPID, bare.Tag = 10, teardown.PID, job.RunID("sweep@teardown").Tag().As(job.RoleHook)
	read := job.NewSnapshot([]*job.Process{teardown, bare}).Get
	if !InTeardown(bare, "row:runs/7", read) || InTeardown(bare, "row:runs/8", read) {
		t.Error("a teardown's child must be left out of its own row alone")
	}
	teardown.PPID = 5
	if InTeardown(bare, "row:runs/7", read) {
		t.Error("what a subreaper has adopted is no part of the teardown any more")
	}
}
