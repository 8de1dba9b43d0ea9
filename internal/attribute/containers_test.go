package attribute

import (
	"io"
	"strings"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func TestFollowed(t *testing.T) {
	run := &job.Run{Relay: job.Relay{Path: "/relay"}}
	const relayed = "DOCKER_HOST=unix:///relay "
	for command, want := range map[string]bool{
		relayed + "docker run -c 512 box":         true,
		relayed + "docker compose up":             true,
		relayed + "docker -H unix:///own run box": false,
		relayed + "docker --context=far run box":  false,
		relayed + "kubectl run box":               false,
		"HOME=/ docker run box":                   false,
		"HOME=/ podman run --rm box":              true,
		"HOME=/ podman --remote run box":          false,
		"CONTAINER_HOST=unix:///p podman run box": false,
	} {
		words := strings.Fields(command)
		client := &job.Process{State: 'S', Env: job.Environ(words[0]), Comm: words[1], Args: words[1:]}
		if got := Followed(client, run); got != want || Followed(client, nil) {
			t.Errorf("%s: got %v", command, got)
		}
	}
}

func TestEachClientNeedsAContainerThatWasStopped(t *testing.T) {
	for commands, want := range map[string]bool{
		"sh job.sh; docker run -e RUN_ID image train -d cifar": true,
		"docker start -a c":                       true,
		"docker run side; docker run -e ID image": false,
		"docker compose up":                       false,
		"docker exec c train":                     false,
		"kubectl run pod":                         false,
	} {
		var processes []*job.Process
		for command := range strings.SplitSeq(commands, ";") {
			args := strings.Fields(command)
			processes = append(processes, &job.Process{Comm: args[0], Args: args})
		}
		if got := ClientsAccountedFor(processes, nil, 1); got != want {
			t.Errorf("%s: got %v", commands, got)
		}
		if ClientsAccountedFor(nil, processes, 1) {
			t.Errorf("%s: a client that had to be killed is accounted for", commands)
		}
	}
}

func TestTheFirstProcessOfAPodsContainerIsFound(t *testing.T) {
	pod := job.Container{Engine: job.Pod, ID: "uid"}
	process := func(pid, parent, inner int, cgroup string) *job.Process {
		return &job.Process{ID: job.ID{PID: pid, Start: uint64(pid)}, PPID: parent, InnerPID: inner, Container: pod, Cgroups: cgroup}
	}
	const shim = 5
	snapshot := job.NewSnapshot([]*job.Process{
		process(10, shim, 1, "own"), process(11, 10, 2, "own"), process(12, 11, 1, "own"), process(13, shim, 3, "own"),
		process(20, shim, 0, "host"), process(21, 20, 0, "host"), process(22, shim, 0, "host"),
	})
	for pid, want := range map[int]int{10: 10, 11: 10, 12: 10, 13: 0, 20: 20, 21: 20, 22: 0} {
		if got := FirstAbove(snapshot.Get(pid), snapshot); got != snapshot.Get(want) {
			t.Errorf("above %d: got %v, want %d", pid, got, want)
		}
	}
}

func TestALeftoverOfAnInstancesVisitorIsNotTheRuns(t *testing.T) {
	tag := job.RunID("a@0123").Tag()
	process := func(pid, parent, session int, comm string, tag job.Tag) *job.Process {
		return &job.Process{ID: job.ID{PID: pid, Start: 1}, PPID: parent, SID: session, Comm: comm, Tag: tag, UID: job.NoUID}
	}
	snapshot := job.NewSnapshot([]*job.Process{
		process(10, 1, 10, "appinit", tag), process(11, 10, 7, "ours", tag), process(12, 10, 8, "theirs", 0),
	})
	got := Members(snapshot, RunRule{Tag: tag}, Context{Users: job.Users{All: true}}).IDs()
	if len(got) != 2 || got[1].PID != 11 {
		t.Errorf("got %v", got)
	}
}

func TestWhichProcessesEndTheirContainer(t *testing.T) {
	inside := func(pid, parent int, comm string) *job.Process {
		id := job.ID{PID: pid, Start: uint64(pid)}
		return &job.Process{ID: id, PPID: parent, Comm: comm, Container: job.Container{Engine: job.Docker, ID: "c"}}
	}
	const engine, asked = 2, 20
	for name, c := range map[string]struct {
		all   []*job.Process
		first int
	}{
		"the first process":    {[]*job.Process{inside(asked, engine, "quench")}, asked},
		"an exec":              {[]*job.Process{inside(10, engine, "sleep"), inside(asked, engine, "quench")}, 0},
		"the child of an init": {[]*job.Process{inside(10, engine, "podman-init"), inside(asked, 10, "quench")}, 10},
		"a step of a script":   {[]*job.Process{inside(10, engine, "sh"), inside(asked, 10, "quench")}, 0},
		"the child of two": {
			[]*job.Process{inside(10, engine, "docker-init"), inside(11, 10, "tini-static"), inside(asked, 11, "quench")}, 10,
		},
		"one that an init has adopted": {
			[]*job.Process{inside(10, engine, "tini"), inside(11, 10, "sleep"), inside(asked, 10, "quench")}, 0,
		},
	} {
		snapshot, got := job.NewSnapshot(c.all), 0
		if first := FirstEndingWith(snapshot.Get(asked), snapshot); first != nil {
			got = first.PID
		}
		if got != c.first {
			t.Errorf("%s: got %d", name, got)
		}
	}
}

func TestWhichContainersMayBeALaterJobs(t *testing.T) {
	ended := time.Date(2020, 1, 1, 12, 0, 0, 0, time.UTC)
	before := job.ContainerState{StartedAt: "2020-01-01T11:59:00.5Z"}
	after := job.ContainerState{StartedAt: "2020-01-01T12:01:00.5Z"}
	scheduler, table := OwnerRule{}, OwnerRule{Launchers: []job.Launcher{{}}}
	for name, c := range map[string]struct{ got, want bool }{
		"started within the job": {MayHaveOutlivedItsLabels(scheduler, ended, before), false},
		"started after it":       {MayHaveOutlivedItsLabels(scheduler, ended, after), true},
		"its end is not known":   {MayHaveOutlivedItsLabels(scheduler, time.Time{}, after), false},
		"started again by hand":  {MayHaveOutlivedItsLabels(scheduler, time.Time{}, job.ContainerState{Reused: true}), true},
		"its image is not known": {MayHaveOutlivedItsLabels(scheduler, ended, job.ContainerState{ImageErr: io.EOF}), true},
		"a row keeps its own id": {MayHaveOutlivedItsLabels(table, ended, after), false},
	} {
		if c.got != c.want {
			t.Errorf("%s: got %v", name, c.got)
		}
	}
}

func TestAContainersOwnChildIsAnotherJobIfItHasAnotherID(t *testing.T) {
	for env, want := range map[job.Environ]bool{"RUN_ID=2\x00": true, "RUN_ID=1\x00": false, "": false} {
		driver, trial := process(10, 1, "RUN_ID=1\x00"), process(11, 2, env)
		trial.PPID, trial.SID = driver.PID, driver.SID
		driver.Container.ID, trial.Container.ID = "box", "box"
		snapshot := job.NewSnapshot([]*job.Process{driver, trial})
		none := func(*job.Process) bool { return false }
		for _, named := range []bool{false, true} {
			if got := OtherJobIn("box", driver.PID, snapshot, ForEnv("RUN_ID=1"), named, none); (got != nil) != (want && !named) {
				t.Errorf("%q, named %v: got %v", env, named, got)
			}
		}
	}
}

func TestWhichClientsAwaitABatchJob(t *testing.T) {
	for command, want := range map[string]bool{
		"sbatch --wait job.sh": true, "qsub -sync y job.sh": true, "qsub -W block=true job.sh": true, "condor_wait log": true,
		"sbatch job.sh": false, "qsub -W depend=afterok:1 job.sh": false, "docker stop --wait": false,
	} {
		args := strings.Fields(command)
		if got := AwaitsBatchJob(&job.Process{Comm: args[0], Args: args}); got != want {
			t.Errorf("%s: got %v", command, got)
		}
	}
}

func TestTheIDThatAClientGivesToItsContainer(t *testing.T) {
	for options, want := range map[string]string{
		"-e ID=2": "2", "-ite ID=2": "2", "-eID=2": "2", "-e=ID=2": "2", "--env ID=1 --env=ID=2": "2",
		"-e ID": "", "--env-file ID=2": "", "--label ID=2": "",
	} {
		client := &job.Process{Comm: "docker", Args: strings.Fields("docker run " + options + " image")}
		if got := GivenToContainer(client).Get("ID"); got != want {
			t.Errorf("%s: got %q, want %q", options, got, want)
		}
	}
}
