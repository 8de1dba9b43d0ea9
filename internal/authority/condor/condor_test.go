package condor

import (
	"strings"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

const global = "submit#2.0#900"

func TestVerdicts(t *testing.T) {
	named := slot{starter: 61, id: "2.0", globalID: global, began: 1000}
	ofSchedd := slot{id: "2.0", ofSchedd: true}
	atWork := execution{slot: named, starterLives: true, attended: true, firstLives: true}
	listed := func(status int) []ad { return []ad{{Cluster: 2, Status: status, GlobalID: global, Entered: 2000}} }
	for name, c := range map[string]struct {
		execution
		ads  []ad
		want string
	}{
		"running":                        {atWork, listed(running), "wanted"},
		"removed, and still saving":      {atWork, listed(removed), "ended, in its own time"},
		"removed, and its main has gone": {execution{slot: named, starterLives: true, attended: true}, listed(removed), "ended"},
		"removed, after the procd died":  {execution{slot: named, starterLives: true, scratchGone: true, firstLives: true}, listed(removed), "ended"},
		"running, after the procd died":  {execution{slot: named, starterLives: true, scratchGone: true}, listed(running), "wanted"},
		"held, and still saving":         {atWork, listed(held), "wanted"},
		"held, and its starter is dead":  {execution{slot: named}, listed(held), "wanted, but not this attempt"},
		"its id is another job's":        {atWork, []ad{{Cluster: 2, Status: running, GlobalID: "submit#2.0#5"}}, "ended"},
		"a removed DAG":                  {execution{slot: slot{id: "2.0", globalID: global, ofSchedd: true}, firstLives: true, dag: true}, listed(removed), "wanted"},
		"the schedd's own, and absent":   {execution{slot: ofSchedd}, nil, "ended"},
		"absent, but it still runs":      {execution{slot: ofSchedd, firstLives: true}, nil, "unknown"},
		"a status that is new":           {atWork, listed(9), "unknown"},
	} {
		answer := c.judge(c.ads, func() time.Duration { return time.Minute })
		got := string(answer.Verdict)
		if !answer.ShutdownBy.IsZero() {
			got += ", in its own time"
		}
		if answer.Earlier != nil {
			got += ", but not this attempt"
		}
		if got != c.want {
			t.Errorf("%s: got %s", name, got)
		}
	}
}

func TestALiveStarterProvesNothing(t *testing.T) {
	e := execution{
		slot: slot{starter: 61, scratch: "/x/dir_61"}, host: "n1", slotName: "slot1_1",
		starterLives: true, starterBegan: time.Unix(1000, 0), scratchGone: true,
	}
	had := func(id, status, started int, slotName string) ad {
		return ad{Cluster: id, GlobalID: string(rune('a' + id)), Status: status, Started: started, LastHost: slotName}
	}
	its := had(1, removed, 999, "slot1_1@n1.test")
	for name, c := range map[string]struct {
		ads  []ad
		want job.Verdict
	}{
		"removed":                  {[]ad{its, had(2, running, 1000, "slot1_2@n1.test")}, job.Ended},
		"running":                  {[]ad{had(1, running, 999, "slot1_1@n1")}, job.Wanted},
		"nobody knows it":          {nil, job.Unknown},
		"that slot of another":     {[]ad{had(1, removed, 999, "slot1_1@n10.test")}, job.Unknown},
		"an earlier job of it":     {[]ad{had(1, removed, 900, "slot1_1@n1")}, job.Unknown},
		"two at once":              {[]ad{its, had(2, completed, 997, "slot1_1@n1")}, job.Unknown},
		"a live one, by bad clock": {[]ad{its, had(2, running, 1100, "slot1_1@n1")}, job.Unknown},
	} {
		if got := e.judgeNameless(func() ([]ad, error) { return c.ads, nil }); got.Verdict != c.want {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestOnlyAScratchFolderNamesAStarter(t *testing.T) {
	for file, want := range map[string]int{
		"/scratch/exec/dir_149 (deleted)":                149,
		"/scratch/exec/dir_149/_condor_stdout":           149,
		"/exec/dir_149/var/tmp (deleted)":                149,
		"/var/lib/condor/execute/dir_149/tmp (deleted)":  149,
		"/home/andy/dir_149 (deleted)":                   0,
		"/dir_149":                                       0,
		"/var/spool/condor/local_univ_execute/dir_6_0/x": 0,
	} {
		if got := starterByPath(file, "/scratch/exec"); got != want {
			t.Errorf("%s: got %d", file, got)
		}
	}
}

func TestASlotIsKnownByItsCgroup(t *testing.T) {
	for cgroups, want := range map[string]string{
		"0::/system.slice/htcondor/condor_var_lib_condor_execute_slot1_2@n1.test\n":          "slot1_2",
		"0::/htcondor/condor_var_lib_condor_execute_slot1_2@n1.slice/condor_x_slot1.scope\n": "slot1_2",
		"0::/system.slice/condor.service\n":                                                  "",
		"0::/user.slice/condor_my_slot_machine\n":                                            "",
	} {
		if got := slotCgroup(&job.Process{Cgroups: cgroups}); got != want {
			t.Errorf("%s: got %q", cgroups, got)
		}
	}
}

func TestAJobHasAtLeastTenMinutesToShutDown(t *testing.T) {
	for setting, want := range map[string]time.Duration{
		"10 * 60": 10 * time.Minute, "2*60*60": 2 * time.Hour, "30": 10 * time.Minute, "": 10 * time.Minute,
		"ifThenElse(a, 1, 2)": 10 * time.Minute,
	} {
		if got := vacateTime(setting); got != want {
			t.Errorf("%q: got %v", setting, got)
		}
	}
}

func TestNoScheddIsNotAnEmptyQueue(t *testing.T) {
	if ads, err := parseAds("condor_q", []byte("All queues are empty\n")); err == nil {
		t.Errorf("got %v", ads)
	}
	if ads, err := parseAds("condor_q", []byte(`[{"ClusterId":1}] [{"ClusterId":2}]`)); err != nil || len(ads) != 2 {
		t.Errorf("two schedds gave %v, %v", ads, err)
	}
}

func TestAStintEndsWhenTheJobLeavesItsNode(t *testing.T) {
	for name, c := range map[string]struct {
		ad
		want int64
	}{
		"held, and removed much later":    {ad{Status: removed, Started: 100, Vacated: 200, Entered: 900}, 200},
		"failed, held, and removed later": {ad{Status: removed, Started: 100, Ran: 50, Entered: 900}, 150},
		"complete, and left in the queue": {ad{Status: removed, Started: 100, Ran: 8, Completed: 150, Entered: 900}, 150},
		"in a startd's history":           {ad{Status: removed, Started: 100, Entered: 100, Duration: 4.2, RemoteHost: "n1"}, 105},
		"held after a reconnection":       {ad{Status: held, Started: 100, Ran: 8, Reconnects: 1, Entered: 130}, 130},
		"vacated once, and then complete": {ad{Status: completed, Started: 300, Vacated: 200, Entered: 900}, 900},
	} {
		if got := c.stint(1000).To.Unix(); got != c.want {
			t.Errorf("%s: it ends at %d", name, got)
		}
	}
}

func TestAParallelJobIsRemovedWholeAndOnAllOfItsNodes(t *testing.T) {
	parallel := []ad{
		{Cluster: 1, Status: running, Universe: parallelUniverse, RemoteHost: "slot1@a", AllHosts: "slot1@a,slot2@a,slot1@b"},
		{Cluster: 1, Proc: 1, Status: running, Universe: parallelUniverse, AllHosts: "slot1@c"},
	}
	plain := []ad{{Cluster: 1, Status: running, RemoteHost: "slot1@a"}, {Cluster: 1, Proc: 1, Status: running, RemoteHost: "slot1@b"}}
	for name, c := range map[string]struct {
		cluster  []ad
		id, want string
	}{
		"a later part":         {parallel, "1.1", "a b c"},
		"a part that it lacks": {parallel, "1.2", ""},
		"one of a cluster":     {plain, "1.1", "b"},
	} {
		var nodes []string
		for _, a := range removedBy(c.id, c.cluster) {
			nodes = append(nodes, a.nodes()...)
		}
		if got := strings.Join(nodes, " "); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestAParallelJobIsKnownOnItsLaterNodes(t *testing.T) {
	parallel := ad{
		Status: completed, Universe: parallelUniverse, Started: 100, LastHost: "slot1@a", AllHosts: "slot1@a,slot2@b",
		Folder: "/w", Out: "out.#pArAlLeLnOdE#", Err: "err",
	}
	if got := strings.Join(parallel.stint(1000).Outputs, " "); got != "/w/out.0 /w/out.1 /w/err" {
		t.Errorf("its files are %s", got)
	}
	for slot, want := range map[string]bool{"slot1": false, "slot2": true} {
		e := execution{host: "b", slotName: slot, starterBegan: time.Unix(101, 0)}
		if _, got := e.identify([]ad{parallel}); got != want {
			t.Errorf("in %s of its second node: got %v", slot, got)
		}
	}
}

func TestWhichJobsHaveTheirWorkRunAsAnother(t *testing.T) {
	for text, want := range map[string]bool{
		`[{"JobStatus": 2, "RoutedToJobId": "2.0"}]`:               true,
		`[{"JobStatus": 1, "GridJobId": "condor a b 2.0"}]`:        true,
		`[{"JobStatus": 4, "RoutedToJobId": "2.0"}]`:               false,
		`[{"JobStatus": 2, "RemoteHost": "a", "GridJobId": null}]`: false,
	} {
		if ads, err := parseAds("condor_q", []byte(text)); err != nil || ads[0].isProxy() != want {
			t.Errorf("%s: got %+v, %v", text, ads, err)
		}
	}
}

func TestOnlyTheLiveNodeOfARemovedDAGIsItsFinalOne(t *testing.T) {
	live, gone := ad{Cluster: 1, Status: running}, ad{Cluster: 1, Status: removed}
	node, saving := ad{DAG: 1, Status: running}, ad{DAG: 1, Status: removed}
	if !node.isFinalOf(gone) || node.isFinalOf(live) || saving.isFinalOf(gone) {
		t.Errorf("got %v, %v and %v", node.isFinalOf(gone), node.isFinalOf(live), saving.isFinalOf(gone))
	}
}
