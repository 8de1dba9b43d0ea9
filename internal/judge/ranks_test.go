package judge

import (
	"slices"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func TestAnUnmarkedHolderIsSuspectedOnlyWithASignAndInTime(t *testing.T) {
	at := func(seconds int64) time.Time { return time.Unix(seconds, 0) }
	for name, c := range map[string]struct {
		overSSH bool
		holder  job.Unmarked
		want    bool
	}{
		"no sign":                   {false, job.Unmarked{Started: at(15)}, false},
		"the run used ssh":          {true, job.Unmarked{Started: at(15)}, true},
		"an ssh from its node":      {false, job.Unmarked{Started: at(15), FromCaller: true}, true},
		"before the run":            {true, job.Unmarked{Started: at(5)}, false},
		"after the run":             {true, job.Unmarked{Started: at(25)}, false},
		"its own node and one sign": {false, job.Unmarked{Started: at(15), FromCaller: true, Here: true}, false},
		"its own node and both":     {true, job.Unmarked{Started: at(15), FromCaller: true, Here: true}, true},
	} {
		launch := LaunchOf(job.Run{Started: at(10), Concluded: at(20), Closed: true, OverSSH: c.overSSH}, nil)
		if got := launch.Suspects("n1", []job.Unmarked{c.holder}); len(got) > 0 != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestARunHasStartedNoRankWhileItWaitedForGPUs(t *testing.T) {
	holders := []job.Unmarked{{Started: time.Unix(15, 0), FromCaller: true}}
	for name, c := range map[string]struct {
		run  job.Run
		want bool
	}{
		"it still waits":      {job.Run{Attempt: 1, Waiting: "GPU 0"}, false},
		"it began afterwards": {job.Run{Attempt: 1, Launched: time.Unix(20, 0)}, false},
		"it began before":     {job.Run{Attempt: 1, Launched: time.Unix(12, 0)}, true},
		"it waits to restart": {job.Run{Attempt: 2, Waiting: "GPU 0"}, true},
	} {
		c.run.Started = time.Unix(10, 0)
		if got := LaunchOf(c.run, nil).Suspects("n1", holders); len(got) > 0 != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestWhatATeardownHasStartedIsNoRank(t *testing.T) {
	run := job.Run{Started: time.Unix(10, 0), Closed: true, Cleared: time.Unix(20, 0), Concluded: time.Unix(30, 0)}
	if got := LaunchOf(run, nil).Suspects("n1", []job.Unmarked{{Started: time.Unix(25, 0), FromCaller: true}}); got != nil {
		t.Errorf("got %v", got)
	}
}

func TestARankThatTwoCancelsHaveReachedIsListedOnce(t *testing.T) {
	on := func(host string, signal job.Signal) job.Receipt {
		stopped := []job.Stopped{{Entry: job.Entry{PID: 7}, Signal: signal}}
		return OnNode(job.NodeResult{Host: host}, job.Receipt{Outcome: job.Gone, Stopped: stopped})
	}
	got := Receipt("", OfParts(false, []job.Receipt{on("n1", 0), on("n2", job.Kill), on("n1", job.Term)})).Stopped
	if len(got) != 2 || got[0].Signal != job.Term || got[1].Signal != job.Kill {
		t.Errorf("got %+v", got)
	}
}

func TestADoubtAboutOtherNodesIsToldFromOneAboutThisNode(t *testing.T) {
	f := Facts{LastScan: ScanComplete, Ranks: []job.Receipt{{Outcome: job.Gone}}}
	if got := RanksInDoubt(f); got != nil {
		t.Errorf("with every node verified: got %+v", got)
	}
	f.Suspects = []job.Gap{job.Unproven.Gap("a rank")}
	if got := RanksInDoubt(f); Outcome(f) != job.Unverified || *got != (job.RankDoubt{Suspected: true, Only: true}) {
		t.Errorf("with a suspect: got %s, %+v", Outcome(f), got)
	}
	if got := RanksInDoubt(f.With(job.HandedOff.Gap("a container"))); got.Only {
		t.Error("a doubt about this node would be forgotten with the suspect")
	}
}

func TestWhatIsLeftOfARunThatWasSelectedInPart(t *testing.T) {
	plan := job.Receipt{Stopped: []job.Stopped{{Entry: job.Entry{Job: "a@1", Host: "n1"}}}, Errors: []string{"n2 is away"}}
	if got := RanksLeft(plan); len(got) != 2 {
		t.Errorf("for a rank and a node that has failed, got %v", got)
	}
	for name, c := range map[string]struct {
		run  job.Run
		gaps int
	}{
		"in its last attempt":  {job.Run{}, 0},
		"with attempts left":   {job.Run{MayRestart: true}, 1},
		"waiting for its GPUs": {job.Run{Waiting: "GPU 0"}, 1},
		"that has failed":      {job.Run{MayRestart: true, Ending: &job.Ending{ExitCode: 1}}, 1},
		"that has succeeded":   {job.Run{MayRestart: true, Ending: &job.Ending{}}, 0},
		"that is closed":       {job.Run{MayRestart: true, Closed: true}, 0},
	} {
		if got := GoingOn([]Launch{LaunchOf(c.run, nil)}); len(got) != 0 {
			t.Errorf("for a run %s and without a supervisor, got %v", name, got)
		}
		c.run.Supervisor.PID = 2
		if got := GoingOn([]Launch{LaunchOf(c.run, nil)}); len(got) != c.gaps {
			t.Errorf("for a run %s, got %v", name, got)
		}
	}
}

func TestOnlyTheInnerRunsThatHaveEndedWithARunAreAskedAbout(t *testing.T) {
	before, since := time.Unix(10, 0), time.Unix(30, 0)
	outer := job.Run{ID: "outer@01", Origin: "outer@01", Ending: &job.Ending{At: time.Unix(20, 0)}, Closed: true, Cleared: since}
	outer.Main = job.ID{PID: 7, Start: 1}
	runs := []job.Run{
		{ID: "over@02", Within: outer.ID, Closed: true, Concluded: since},
		{ID: "deeper@03", Within: "over@02", Closed: true, Concluded: since},
		{ID: "ending@04", Within: outer.ID},
		{ID: "wanted@05", Within: outer.ID},
		{ID: "earlier@06", Within: outer.ID, Closed: true, Concluded: before},
		{ID: "window@07", Within: outer.ID, Closed: true, Concluded: since, Origin: "window@07+TMUX:0123abcd"},
		{ID: "awaited@10", Within: outer.ID, Closed: true, Concluded: before, Supervisor: outer.Main},
		{ID: "nodes@12", Within: outer.ID, Closed: true, Concluded: since, Nodes: &job.Nodes{Hosts: []string{"n1"}}},
		{ID: "later@11", Within: outer.ID, Closed: true, Started: time.Unix(40, 0), Concluded: time.Unix(50, 0)},
		{ID: "other@08", Closed: true, Concluded: since},
		{ID: "stranger@09", Within: outer.ID, Closed: true, Concluded: since, UID: 5},
	}
	parts := []job.Receipt{{Jobs: []job.Result{{ID: string(runs[2].ID.Tag().ID())}}}}
	if got := EndedWith(outer, runs, parts); !slices.Equal(got, []string{"over@02", "deeper@03", "ending@04", "awaited@10"}) {
		t.Errorf("got %v", got)
	}
}
