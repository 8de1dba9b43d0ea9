package attribute

import (
	"slices"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestARayNodeIsSparedWholeOnlyForAnOutsideDriver(t *testing.T) {
	for name, c := range map[string]struct {
		parent  int
		service job.Service
		want    []int
	}{
		"left by ray start":         {1, job.ServesOutsiders, []int{10}},
		"nobody else's":             {1, job.ServesNobody, []int{10, 11, 12, 13}},
		"beneath ray start --block": {10, job.ServesOutsiders, []int{10, 11, 13}},
	} {
		script, gcs, raylet, worker := process(10, 1, ""), process(11, 2, ""), process(12, 3, ""), process(13, 4, RaySubmittedVar+"={}\x00")
		gcs.PPID, raylet.PPID, worker.PPID = c.parent, c.parent, raylet.PID
		gcs.Comm, raylet.Comm = "gcs_server", "raylet"
		worker.Holds = []job.Hold{{Node: "/dev/nvidia0"}}
		all := []*job.Process{script, gcs, raylet, worker}
		for _, p := range all {
			p.Tag, p.SID = ours.Tag(), script.PID
		}
		context := Context{Users: job.Users{All: true}, Services: map[job.ID]job.Service{raylet.ID: c.service}}
		got := Members(job.NewSnapshot(all), RunRule{Tag: ours.Tag()}, context)
		if !slices.Equal(pids(got), c.want) {
			t.Errorf("%s: got %v, want %v", name, pids(got), c.want)
		}
		if job.Unproven.In(got.Gaps) == slices.Contains(c.want, worker.PID) {
			t.Errorf("%s: a submitted job is in doubt only if it is spared, but the gaps are %v", name, got.Gaps)
		}
	}
}

func TestWhichJobsLeaveTheirWorkToRay(t *testing.T) {
	const client = "/env/bin/python3.12 /env/bin/ray job submit "
	row := OwnerRule{Want: job.Interest{Env: []string{"RUN_ID="}}, Launchers: []job.Launcher{{}}}
	for commands, want := range map[string]bool{
		client:                            true,
		client + ";sh -c true||ray start": true,
		client + ";srun ray start --head": false,
		client + `--runtime-env-json {"env_vars":{"RUN_ID":"7"}}`: false,
		client + `--runtime-env-json {"env_vars":{"RUN_ID":"8"}}`: true,
		"/env/bin/python /env/bin/ray job list":                   false,
		"python launch.py job submit":                             false,
	} {
		var processes []*job.Process
		for command := range strings.SplitSeq(commands, ";") {
			// The job runs on a cluster itself.
			processes = append(processes, &job.Process{Args: strings.Fields(command), Env: "RUN_ID=7\x00" + RayletVar + "=5\x00"})
		}
		if got := job.HandedOff.In(LeftToRay(processes, row)); got != want {
			t.Errorf("%s: got %v", commands, got)
		}
	}
}
