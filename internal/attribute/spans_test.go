package attribute

import (
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestWhichJobsMayHaveAPartElsewhere(t *testing.T) {
	for command, want := range map[string]bool{
		"ssh n1 train": true, "srun train": true, "mpirun --host=n1 train": true, "mpiexec -hostfile hosts train": true,
		"mpirun -n 8 train": false, "ssh -N -L 1:n1:1 n1": false, "python serve.py --host n1": false,
	} {
		args := strings.Fields(command)
		if got := Spans(nil, []*job.Process{{Comm: args[0], Args: args}}, job.Place{}); got != want {
			t.Errorf("%s: got %v", command, got)
		}
	}
	for env, want := range map[job.Environ]bool{
		"SLURM_STEP_NUM_NODES=2": true, "WORLD_SIZE=16\x00LOCAL_WORLD_SIZE=8": true,
		"SLURM_STEP_NUM_NODES=1": false, "WORLD_SIZE=8\x00LOCAL_WORLD_SIZE=8": false, "WORLD_SIZE=8": false,
	} {
		if got := Spans(nil, []*job.Process{{Env: env}}, job.Place{}); got != want {
			t.Errorf("%q: got %v", env, got)
		}
	}
	marked := []*job.Process{{Env: job.MarkerVar + "=train@0123456789ab\x00"}}
	alone := &job.Job{Run: &job.Run{ID: "train@0123456789ab"}}
	withNodes := &job.Job{Run: &job.Run{Nodes: &job.Nodes{Hosts: []string{"n1"}}}}
	if !Spans(nil, marked, job.Place{}) || Spans([]*job.Job{alone}, marked, job.Place{}) ||
		!Spans([]*job.Job{alone, withNodes}, nil, job.Place{}) {
		t.Error("want only a rank, and a run that was given nodes, to span")
	}
}

func TestWhichJobsHaveAContainerThatIsNotObserved(t *testing.T) {
	client := &job.Process{Comm: "docker", Args: []string{"docker", "run", "image"}}
	inside := &job.Process{Container: job.Container{ID: "abc"}}
	runs := []*job.Job{{Run: &job.Run{}, Membership: job.Membership{Members: []job.Member{{Process: inside}}}}}
	for name, c := range map[string]struct {
		runs      []*job.Job
		processes []*job.Process
		want      bool
	}{
		"a client":                 {nil, []*job.Process{client}, true},
		"an inner run's container": {runs, []*job.Process{{}}, true},
		"its own container":        {runs, []*job.Process{inside}, false},
		"none":                     {nil, []*job.Process{{}}, false},
	} {
		if got := HasUnseenContainer(c.runs, c.processes); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestWhichJobsLackSomeOfTheirRanks(t *testing.T) {
	first, second := &job.Process{Env: "RANK=0\x00WORLD_SIZE=2"}, &job.Process{Env: "RANK=1\x00WORLD_SIZE=2"}
	launcher := &job.Process{Env: "WORLD_SIZE=2"}
	if !LacksRanks([]*job.Process{first, first}) {
		t.Error("one rank with its loader is taken for the whole job")
	}
	if !LacksRanks([]*job.Process{{Env: "OMPI_COMM_WORLD_RANK=1\x00OMPI_COMM_WORLD_SIZE=2"}}) {
		t.Error("one rank of Open MPI is taken for the whole job")
	}
	if LacksRanks([]*job.Process{launcher, first, second}) || LacksRanks([]*job.Process{launcher}) {
		t.Error("a whole job is taken for a part")
	}
}
