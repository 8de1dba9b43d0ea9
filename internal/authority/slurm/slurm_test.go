package slurm

import (
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func TestAJobIsKnownByItsCgroup(t *testing.T) {
	for cgroups, want := range map[string]string{
		"0::/system.slice/slurmstepd.scope/job_4/step_0/user/task_0\n": "4",
		"7:cpu:/\n6:freezer:/slurm_n1/uid_1000/job_4/step_batch\n":     "4",
		"0::/system.slice/slurmstepd.scope/system\n":                   "",
		"0::/ci/job_4\n": "",
	} {
		// A part of a heterogeneous job has its leader's id in its environment.
		if got, ok := recognise(&job.Process{Cgroups: cgroups, Env: "SLURM_JOB_ID=3"}); ok != (want != "") || want != "" && got.Owner.ID != want {
			t.Errorf("%q: got %+v", cgroups, got)
		}
	}
}

func TestPrivateDataMakesAnotherUsersAbsenceUnknown(t *testing.T) {
	theirs := job.Subject{Processes: []*job.Process{{UID: 1001, Env: "SLURM_CLUSTER_NAME=t"}}}
	if err := (cluster{name: "t", private: true}).covers(theirs, false, 1000); err == nil {
		t.Error("a hidden job counted as absent")
	}
	if err := (cluster{name: "t", private: true}).covers(theirs, false, 0); err != nil {
		t.Errorf("root sees every job: %v", err)
	}
}

func TestAnAnswerThatIsNoQueueIsRefused(t *testing.T) {
	for _, text := range []string{`{"jobs":[]}`, "CLUSTER: other\n", "7|RUNNING|"} {
		if rows, err := parseQueue(text, time.Now()); err == nil {
			t.Errorf("%q: got %v", text, rows)
		}
	}
}
