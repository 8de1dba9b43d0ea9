package attribute

import (
	"strings"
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
		command string
		want    string
	}{
		"its job has another id":           {[]string{"2"}, "", "2"},
		"its job has only started another": {[]string{"1", "2"}, "", "1"},
		"it has no job yet":                {nil, "train ID=2", "1"},
		"its command will have another id": {nil, "env A=b ID=2 train ID=3", "2"},
		"its command will keep the id":     {nil, "env A=b train", "1"},
	} {
		args := strings.Fields("quench run -- " + c.command)
		processes := []*job.Process{{ID: job.ID{PID: 10}, Tag: tag.As(job.RoleDetached), Args: args, Env: "ID=1\x00"}}
		found := map[int]job.Recognition{10: row("1")}
		for i, id := range c.members {
			processes = append(processes, &job.Process{ID: job.ID{PID: 11 + i}, PPID: 10, Tag: tag})
			found[11+i] = row(id)
		}
		ReassignKeepers(job.NewSnapshot(processes), found, func(env job.Environ) job.Key { return row(env.Get("ID")).Key })
		if got := found[10]; got.Owner.ID != c.want || (len(got.Evidence) > 0) != (c.want == "1") {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestATeardownShieldsOnlyWhatIsStillBeneathIt(t *testing.T) {
	const env = job.HookPIDVar + "=20\x00"
	teardown, bare, detached := process(20, 2, env), process(21, 3, ""), process(22, 3, env)
	teardown.PPID, detached.PPID = 10, 10
	bare.PPID, bare.Tag = teardown.PID, job.RunID("sweep@teardown").Tag().As(job.RoleHook)
	read := job.NewSnapshot([]*job.Process{process(10, 1, ""), teardown, bare, detached}).Get
	if !InTeardown(teardown, read) || !InTeardown(bare, read) {
		t.Error("a teardown and its child must be left alone")
	}
	contained := process(30, 2, job.HookPIDVar+"=5\x00")
	contained.InnerPID = 5
	if !InTeardown(contained, read) {
		t.Error("so must a teardown in a container")
	}
	if InTeardown(detached, read) {
		t.Error("what the supervisor has adopted is no part of the teardown")
	}
	if InTeardown(bare, job.NewSnapshot(nil).Get) {
		t.Error("a process that is remembered with a dead parent is no part of it either")
	}
}

func TestOnlyAWorkerLeavesByAnotherTablesClaim(t *testing.T) {
	p := &job.Process{ID: job.ID{PID: 7}}
	later := Finding{Elsewhere: job.Tenure{First: 9, Latest: 9}}
	for claimed, want := range map[job.Tenure]bool{{}: false, {First: 5, Latest: 5}: true, later.Elsewhere: false} {
		c := Context{Known: map[job.ID]job.Member{p.ID: {Process: p, Claimed: claimed}}, Begun: true}
		if got := c.MovedOn(p, later); got != want {
			t.Errorf("after the claim %v: got %v", claimed, got)
		}
	}
}
