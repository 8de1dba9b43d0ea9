package slurm

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func TestAJobIsKnownByItsCgroup(t *testing.T) {
	for cgroups, want := range map[string]string{
		"0::/system.slice/slurmstepd.scope/job_4/step_0/user/task_0\n":   "4",
		"7:cpu:/\n6:freezer:/slurm_n1/uid_1000/job_4/step_batch\n":       "4",
		"0::/system.slice/slurmstepd.scope/system\n":                     "",
		"0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user\n": "sEKNKTV3WPV500",
		"0::/ci/job_4\n": "",
	} {
		// A part of a heterogeneous job has its leader's id in its environment.
		if got, ok := recognise(&job.Process{Cgroups: cgroups, Env: "SLURM_JOB_ID=3"}, nil); ok != (want != "") || want != "" && got.Owner.ID != want {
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

func TestASLUIDIsNamedOnlyByVariablesThatAgree(t *testing.T) {
	const sluid = "sEKNKTV3WPV500"
	inside := func(pid int, env job.Environ) *job.Process {
		return &job.Process{ID: job.ID{PID: pid}, Cgroups: "0::/" + scope + sluid + "/step_0\n", Env: env}
	}
	bare := inside(1, "")
	own := inside(2, "SLURM_JOB_ID=8\x00SLURM_JOB_SLUID="+sluid+"\x00")
	inherited := inside(3, "SLURM_JOB_ID=5\x00SLURM_JOB_SLUID=sEKNKTV3WPV400\x00")
	forged := inside(4, "SLURM_JOB_ID=9\x00SLURM_JOB_SLUID="+sluid+"\x00")
	var known folders
	for _, step := range []struct {
		beside []*job.Process
		want   string
	}{{[]*job.Process{inherited}, sluid}, {[]*job.Process{own}, "8"}, {nil, "8"}, {[]*job.Process{forged, own}, sluid}} {
		got, _ := recognise(bare, known.learn(job.NewSnapshot(append(step.beside, bare))))
		if got.Owner.ID != step.want || got.Nameless != (step.want == sluid) {
			t.Errorf("want %s, got %+v", step.want, got)
		}
	}
}

func TestOutputNamesAreExpandedAsSlurmDoes(t *testing.T) {
	plain := record{"JobID": "12", "ArrayTaskID": "N/A", "WorkDir": "/w[1]", "Name": "a*", "UserName": "andy", hostKey: "n1.example.org"}
	task := record{"JobID": "14", "ArrayJobID": "12", "ArrayTaskID": "0", "WorkDir": "/w"}
	for want, got := range map[string]string{
		`/w\[1]/slurm-12.out`:  plain.pattern("(null)"),
		`/w\[1]/a\*-andy.%.12`: plain.pattern("./%x-%u.%%.%j"),
		"/logs/n1/00012.%q":    plain.pattern("/logs/%N/%5j.%q"),
		"/w/slurm-12_0.out":    task.pattern(""),
		"/w/slurm-12_1.out":    record{"JobID": "15", "ArrayJobID": "12", "ArrayTaskID": "1", "WorkDir": "/w"}.pattern("/w/slurm-15.out"),
		"/w/14-0000":           task.pattern("%j-%4a"),
	} {
		if got != want {
			t.Errorf("want %s, got %s", want, got)
		}
	}
}

func stintsIn(text string) ([]job.Stint, error) {
	records, err := parseRecords(text, "|", "n1")
	return stintsOf(records, time.Unix(300, 0)), err
}

func TestAJobsNameCannotAddAJobToTheList(t *testing.T) {
	row := "7|FAILED|100|200|1000|0|n1|t|7|N/A|1|andy|/w|/w/out|(null)|x\n8;FAILED|90|\n"
	stints, err := stintsIn(row)
	if err != nil || len(stints) != 1 || stints[0].To.Unix() != 200 || stints[0].Env.Get(clusterVar) != "t" {
		t.Errorf("got %+v, %v", stints, err)
	}
	if stints, err := stintsIn("1|RUNNING|\n"); err == nil {
		t.Errorf("a short row gave %+v", stints)
	}
}

func TestAJobThatWasCancelledInTheQueueHasHadNoStint(t *testing.T) {
	row := "7|CANCELLED|200|200|1000|0||t|7|N/A|1|andy|/w|/w/out|(null)|x|90|\n"
	if stints, err := stintsIn(row); err != nil || len(stints) > 0 {
		t.Errorf("got %+v, %v", stints, err)
	}
}

func TestARequeuedJobKeepsOnlyTheOutputThatHasItsNumber(t *testing.T) {
	row := "77|PENDING|N/A|N/A|1000|2||t|77|N/A|1|andy|/w|/w/%j.out|/w/all.err|x|200|\n"
	stints, err := stintsIn(row)
	if err != nil || len(stints) != 1 {
		t.Fatalf("got %+v, %v", stints, err)
	}
	s := stints[0]
	if got := fmt.Sprint(s.Earlier, s.To.Unix(), s.Outputs, s.Env.Get(restartVar)); got != "true 200 [/w/77.out]1" {
		t.Errorf("got %s", got)
	}
}

func TestAnArraysNumberIsRefusedOnlyBesideItsTasksLeftover(t *testing.T) {
	here := []job.Subject{{Key: job.Key{Owner: job.OwnerID{Kind: Kind, ID: "2"}}}}
	for name, c := range map[string]struct {
		rows    []row
		here    []job.Subject
		refused bool
	}{
		"a leftover":        {[]row{{id: "2", state: "COMPLETED"}, {id: "3", state: "RUNNING"}}, here, true},
		"a forgotten one":   {[]row{{id: "3", state: "RUNNING"}}, here, true},
		"no leftover":       {[]row{{id: "2", state: "COMPLETED"}, {id: "3", state: "RUNNING"}}, nil, false},
		"all are running":   {[]row{{id: "2", state: "RUNNING"}, {id: "3", state: "RUNNING"}}, here, false},
		"all of them ended": {[]row{{id: "2", state: "COMPLETED"}, {id: "3", state: "FAILED"}}, here, false},
	} {
		if err := arrayOrItsTask("2", c.rows, c.here); errors.Is(err, job.ErrAmbiguous) != c.refused {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestOnlyANameThatSlurmHasNumberedIsAJobsOwn(t *testing.T) {
	plain := record{"JobID": "1", "ArrayTaskID": "N/A", "WorkDir": "/w"}
	task := record{"JobID": "2", "ArrayJobID": "1", "ArrayTaskID": "0", "WorkDir": "/w"}
	got := fmt.Sprint(plain.isNumbered("/w/slurm-1.out"), plain.isNumbered("%x-%8j"), task.isNumbered("%A_%a"),
		plain.isNumbered("exp1/run1.log"), plain.isNumbered("100%%j"), task.isNumbered("%A.log"))
	if got != "true true true false false false" {
		t.Errorf("got %s", got)
	}
}

func TestARequeuedJobIsWantedWhileItIsCleanedUp(t *testing.T) {
	for end, want := range map[string]job.Verdict{"NONE": job.Wanted, "9000": job.Wanted, "200": job.Ended} {
		rows, err := parseQueue("1|COMPLETING|100|200|"+end+"|1|1000|n1|\n", time.Unix(300, 0))
		if err != nil {
			t.Fatal(err)
		}
		if got := new(Slurm).judge(rows[0], job.Subject{}, time.Now()); got.Verdict != want {
			t.Errorf("ending at %s: got %+v", end, got)
		}
	}
}

func TestATaskWithoutVariablesIsKnownByItsStepDaemon(t *testing.T) {
	for title, want := range map[string]bool{
		"slurmstepd: [12.0]": true, "slurmstepd: [12.batch stepmgr]": true,
		"slurmstepd: [12.extern]": false, "/usr/sbin/slurmstepd infinity": false,
	} {
		daemon := &job.Process{Comm: stepDaemon, Args: []string{title}}
		if got, isTask := byStepDaemon(daemon); isTask != want || want && got.Owner.ID != "12" {
			t.Errorf("%s: got %+v, %v", title, got, isTask)
		}
		daemon.UID = 1000
		if _, isTask := byStepDaemon(daemon); isTask {
			t.Errorf("%s: a user's process passed for Slurm's", title)
		}
	}
}

// clock is a machine whose start times are in seconds since 1970.
type clock struct{ job.Machine }

func (clock) Started(id job.ID) time.Time { return time.Unix(int64(id.Start), 0) }

func TestAWaitingJobsEarlierAttemptIsWhatHadStartedBeforeTheQuestion(t *testing.T) {
	const env = idVar + "=1\x00" + restartVar + "=1\x00"
	seen, later := &job.Process{ID: job.ID{Start: 90}, Env: env}, &job.Process{ID: job.ID{Start: 110}, Env: idVar + "=1"}
	asked := time.Unix(100, 0)
	slurm, subject := &Slurm{machine: clock{}}, job.Subject{Processes: []*job.Process{seen}}
	if got := slurm.judge(row{state: "PENDING", restarts: 1}, subject, asked); got.Earlier == nil || got.Earlier(later) {
		t.Errorf("while it waits: got %+v", got)
	}
	if got := slurm.judge(row{state: "RUNNING", restarts: 1}, subject, asked); got.Earlier != nil {
		t.Error("a process of the current attempt was taken for an earlier one's")
	}
}

func TestABatchJobDoesNotHaveTheGPUsOfTheStepThatSubmittedIt(t *testing.T) {
	const step, batch = "SLURM_STEP_GPUS=0\x00", "ENVIRONMENT=BATCH\x00"
	for env, want := range map[job.Environ]string{step: "0", step + batch: "", step + "SLURM_JOB_GPUS=1\x00": "1"} {
		if got := givenGPUs(env); got != want {
			t.Errorf("%q: got %q", env, got)
		}
	}
}

func TestThePartOfAHeterogeneousJobIsKnownByItsNode(t *testing.T) {
	const parts = "SLURM_JOB_ID_HET_GROUP_0=7\x00SLURM_JOB_NODELIST_HET_GROUP_0=a,both\x00" +
		"SLURM_JOB_ID_HET_GROUP_1=8\x00SLURM_JOB_NODELIST_HET_GROUP_1=b,both\x00"
	lists := func(nodes, node string) bool { return slices.Contains(strings.Split(nodes, ","), node) }
	for env, want := range map[job.Environ]string{
		"SLURM_JOB_ID=7\x00SLURMD_NODENAME=a":    "7",
		"SLURM_JOB_ID=7\x00SLURMD_NODENAME=b":    "8",
		"SLURM_JOB_ID=7\x00SLURMD_NODENAME=both": "",
		"SLURM_JOB_ID=9\x00SLURMD_NODENAME=b":    "",
	} {
		if got := partOnItsNode(parts+env, lists); got != want {
			t.Errorf("%q: got %q, want %q", env, got, want)
		}
	}
}

func TestACompletingJobMayHaveHadMoreNodes(t *testing.T) {
	for out, want := range map[string]bool{
		"COMPLETING|1|cpu=2,node=2,billing=2|\n":                       true,
		"COMPLETING|2|cpu=2,node=2,billing=2|\n":                       false,
		"RUNNING|1|cpu=2,node=2|\nCOMPLETING|1|cpu=1,mem=1M,node=1|\n": false,
	} {
		if got := showsReleasedNodes(out); got != want {
			t.Errorf("%q: got %v", out, got)
		}
	}
}

func TestATaskEpilogIsNoPartOfItsJob(t *testing.T) {
	for taskPID, want := range map[string]bool{"7": true, "11": false} {
		env := job.Environ(contextVar + "=epilog_task\x00" + taskPIDVar + "=" + taskPID + "\x00")
		daemon := &job.Process{ID: job.ID{PID: 10}, PPID: 1, Comm: stepDaemon}
		script := &job.Process{ID: job.ID{PID: 11}, PPID: 10, Env: env}
		child := &job.Process{ID: job.ID{PID: 12}, PPID: 11, Env: env}
		if got := inTaskEpilog(child, job.NewSnapshot([]*job.Process{daemon, script, child})); got != want {
			t.Errorf("with the task %s: got %v", taskPID, got)
		}
	}
}

// oneDaemon is a machine on which every process is the child of this one.
type oneDaemon struct {
	job.Machine
	daemon *job.Process
}

func (m oneDaemon) Read(int) *job.Process { return m.daemon }

func TestABatchScriptIsHeldThoughItHasInheritedAStep(t *testing.T) {
	script := &job.Process{Env: idVar + "=7\x00" + stepVar + "=0\x00"}
	for step, want := range map[string]*job.Process{"batch": script, "0": nil} {
		daemon := &job.Process{Comm: stepDaemon, Args: []string{"slurmstepd: [7." + step + "]"}}
		slurm := &Slurm{machine: oneDaemon{daemon: daemon}}
		if got := slurm.Anchor(job.Subject{Processes: []*job.Process{script}}); got != want {
			t.Errorf("in the step %s: got %v", step, got)
		}
	}
}

func TestOnlyAWellFormedIDIsPassedOn(t *testing.T) {
	for id, want := range map[string]bool{
		"4": true, "4_0": true, "4_12": true, "4+1": true,
		"": false, "4_": false, "4+": false, "_4": false, "4_1_2": false, "4_1+2": false, "4294967297": false, "4_4294967297": false,
	} {
		if err := checkID(id); (err == nil) != want {
			t.Errorf("%q: got %v", id, err)
		}
	}
}

func TestOnlyAnErrorThatEveryClientPrintsIsNone(t *testing.T) {
	const ofConfig, own = "error: Ignoring ControlMachine\n", "squeue: error: Socket timed out\n"
	for said, want := range map[string]string{
		"squeue: " + ofConfig: "", "squeue: " + ofConfig + own: own, "slurm_load_jobs error\n": "slurm_load_jobs error\n",
	} {
		if got := errorsBeyond(said, "scontrol: "+ofConfig); got != want {
			t.Errorf("%q: got %q", said, got)
		}
	}
}
