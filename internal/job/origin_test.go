package job

import (
	"slices"
	"testing"
	"time"
)

func TestOrigin(t *testing.T) {
	const began = Environ("SLURM_JOB_ID=1\x00TMUX=/tmp/a,b,70,0\x00")
	origin := NewOrigin("train@1", began.Get, []Launcher{{Variable: "SLURM_JOB_ID"}})
	if origin.Run() != "train@1" || origin.Differs(began, "SLURM_JOB_ID") || origin.InAnotherWindow(began) {
		t.Errorf("%s differs from itself", origin)
	}
	if !origin.Differs("SLURM_JOB_ID=12\x00", "SLURM_JOB_ID") || !origin.InAnotherWindow("STY=80.pts-0.host\x00") {
		t.Errorf("%s covers another job or window", origin)
	}
	if origin.Differs("", "SLURM_JOB_ID") || Origin("").Differs(began, "SLURM_JOB_ID") {
		t.Error("what is unknown counts as different")
	}
	if got := WindowOf(began + "STY=80.pts-0.host\x00"); !slices.Equal(got, []int{70, 80}) {
		t.Errorf("the servers are %v", got)
	}
}

func TestConsentIsForOneNode(t *testing.T) {
	here, there := Place{Host: "a", Boot: "1"}, Place{Host: "a", Boot: "2"}
	shown := []ID{{PID: 7, Start: 100}, {PID: 8, Start: 101}}
	consent := Consent{"env:X", Shown(here, shown)}
	if got, listed := consent.Processes(here); !listed || !slices.Equal(got, shown) || !consent.Covers("env:X") {
		t.Errorf("got %v, %v", got, listed)
	}
	if got, listed := consent.Processes(there); listed {
		t.Errorf("another machine is given %v", got)
	}
}

func TestRunStates(t *testing.T) {
	open := &Receipt{Jobs: []Result{{Open: true}}}
	for want, run := range map[RunState]Run{
		Starting: {}, Running: {Main: ID{PID: 9}}, Stopping: {Ending: &Ending{}}, Lingering: {Receipt: open},
		Concluding: {Teardown: &Teardown{State: TeardownRunning}}, Resting: {Receipt: &Receipt{}}, Closed: {Closed: true},
	} {
		if got := run.State(); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	if Running.Check(Stopping) != nil || Running.Check(Closed) == nil || Closed.Check(Starting) == nil {
		t.Error("a run may close only by way of its stop, and for good")
	}
}

// The next release must find what a stop by this one has tagged.
func TestAdoptedTags(t *testing.T) {
	top := ID{PID: 1<<22 - 1, Start: 0x1234}
	tag := AdoptedTag("env:X", top)
	if !tag.Adopted() || tag.OfRun() || TagOf(uint64(tag)) != tag || tag.Lineage() != top.Lineage() {
		t.Errorf("%#x does not read back", uint64(tag))
	}
	if tag.Lineage().PID() != top.PID || !tag.GivenBy("env:X") || tag.GivenBy("env:Y") || tag.GivenBy("") {
		t.Errorf("%#x is another's", uint64(tag))
	}
}

func TestRootLimitsAUsersWaits(t *testing.T) {
	const year = 365 * 24 * time.Hour
	for _, asked := range []time.Duration{year, 0, -1} {
		run := Run{Policy: Policy{Grace: year, Timeout: year}, Teardown: &Teardown{Timeout: asked}}
		got := run.Limited(time.Minute, time.Second)
		if got.Policy.Grace != maxOthersGrace || got.Policy.Timeout != time.Minute || got.Teardown.Timeout != time.Second {
			t.Errorf("got %+v and %+v", got.Policy, got.Teardown)
		}
	}
}
