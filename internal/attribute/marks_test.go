package attribute

import (
	"strings"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func TestOnlyAnOrphanWithNoLoginIsAdrift(t *testing.T) {
	marks := Marks{
		Traits: job.Traits{Launcher: job.Launcher{Daemon: "batchd", Variable: "JOB"}},
		Parent: func(*job.Process) *job.Process { return &job.Process{Comm: "bash"} },
	}
	for name, c := range map[string]struct {
		p    job.Process
		want bool
	}{
		"an orphan":      {job.Process{PPID: 1}, true},
		"a shell's":      {job.Process{PPID: 9}, false},
		"after nohup":    {job.Process{PPID: 1, Env: "LOGNAME=andy"}, false},
		"on a terminal":  {job.Process{PPID: 1, Terminal: true}, false},
		"of another job": {job.Process{PPID: 1, Env: "JOB=2"}, false},
		"a service":      {job.Process{PPID: 1, Env: "INVOCATION_ID=1"}, false},
	} {
		if got := marks.Adrift(&c.p); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestAnOutputFileNamesOneJobOfItsUserAndTime(t *testing.T) {
	at := func(seconds int64) time.Time { return time.Unix(seconds, 0) }
	p := &job.Process{UID: 5, Stdout: "/w/out (deleted)"}
	stint := func(uid int, from, to int64, file string) job.Stint {
		return job.Stint{UID: uid, From: at(from), To: at(to), Outputs: []string{file}}
	}
	its := stint(5, 50, 150, "/w/out")
	next := job.Stint{UID: 5, From: at(103), Outputs: its.Outputs}
	elsewhere := its
	elsewhere.Nodes = "far"
	for name, c := range map[string]struct {
		stints []job.Stint
		want   bool
	}{
		"its own":             {[]job.Stint{its, stint(5, 10, 40, "/w/out")}, true},
		"two jobs had it":     {[]job.Stint{its, stint(5, 90, 200, "/w/*")}, false},
		"another user's":      {[]job.Stint{stint(6, 50, 150, "/w/out")}, false},
		"it started later":    {[]job.Stint{stint(5, 10, 40, "/w/out")}, false},
		"clocks that differ":  {[]job.Stint{stint(5, 50, 102, "/w/out"), next}, false},
		"just before its job": {[]job.Stint{next}, false},
		"another node's":      {[]job.Stint{elsewhere}, false},
		"another file":        {[]job.Stint{stint(5, 50, 150, "/w/err")}, false},
	} {
		if _, got := ByOutput(p, at(100), c.stints, func(nodes string) bool { return nodes != "far" }); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestWhoseGPUAnUnmarkedHolderIsOn(t *testing.T) {
	launcher := job.Launcher{Kind: "batch", Daemon: "batchd", Variable: "JOB"}
	given := func(env job.Environ) string { return env.Get("GIVEN") }
	m := Marks{Traits: job.Traits{Launcher: launcher, GivenGPUs: given}}
	stintOf := func(entries string) job.Stint {
		env := job.Environ(strings.ReplaceAll("JOB=1 "+entries, " ", "\x00"))
		return m.WithGPUs(job.Stint{}, []*job.Process{{}, {Env: env}})
	}
	holder := &job.Process{ID: job.ID{PID: 9}}
	devices := []job.Occupancy{
		{Device: job.Device{Vendor: "nvidia", UUID: "GPU-a"}},
		{Device: job.Device{Vendor: "nvidia", UUID: "GPU-b", Index: 1}, Holders: []job.Holder{{Process: holder}}},
	}
	const shows = job.GPUsVar + "="
	for name, c := range map[string]struct {
		ended, live string
		suspect     bool
	}{
		"the job was given another":           {"GIVEN=0 " + shows + "0", shows, false},
		"the job has hidden it":               {"GIVEN=0,1 " + shows, shows, true},
		"the job has helped itself to it":     {"GIVEN=0 " + shows + "1", shows, true},
		"a live job has helped itself to it":  {"", "GIVEN=0 " + shows + "1", false},
		"a live job was given no GPU":         {"GIVEN=1", "", true},
		"nobody is given GPUs, so any has it": {shows + "1", "", false},
	} {
		s := Suspicion{Holder: holder, Devices: devices, Live: []job.Stint{stintOf(c.live)}}
		if _, got := s.Of("batch:1", stintOf(c.ended)); got != c.suspect {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestAnOpenFileCountsBesideTheDaemonThatOpenedItForTheJob(t *testing.T) {
	marks := Marks{
		Traits: job.Traits{Launcher: job.Launcher{Daemon: "batchd", Variable: "JOB"}, Labels: []string{"JOB"}},
		Parent: func(*job.Process) *job.Process { return nil },
	}
	daemon, script, orphan := process(10, 1, ""), process(11, 2, "JOB=7\x00"), process(12, 3, "")
	all := []*job.Process{daemon, script, orphan}
	for _, p := range all {
		p.OpenFiles = [2]int{1, 1}
	}
	for _, opensOutput := range []bool{false, true} {
		found := map[int]job.Recognition{
			daemon.PID: {OpensOutput: opensOutput},
			script.PID: {Evidence: []job.Evidence{job.ByMarker}},
		}
		if got := marks.ByOpenFile(job.NewSnapshot(all), found); (len(got) == 1) != opensOutput {
			t.Errorf("OpensOutput is %v: got %v", opensOutput, got)
		}
	}
}

func TestLabelsThatNameAnotherJobAreLentToNobody(t *testing.T) {
	marks := Marks{
		Traits: job.Traits{Launcher: job.Launcher{Daemon: "batchd", Variable: "JOB"}, Labels: []string{"JOB"}},
		Parent: func(*job.Process) *job.Process { return nil },
	}
	byDescent := []job.Evidence{job.ByLineage}
	script, worker := process(11, 2, "JOB=resumed\x00"), process(12, 3, "")
	script.OpenFiles, worker.OpenFiles = [2]int{1, 1}, [2]int{1, 1}
	found := map[int]job.Recognition{script.PID: {Evidence: byDescent}}
	if got := marks.ByOpenFile(job.NewSnapshot([]*job.Process{script, worker}), found); len(got) > 0 {
		t.Errorf("by the open file: got %v", got)
	}
	worker.PPID = script.PID
	if got := marks.Sightings([]job.Member{{Process: script, Evidence: byDescent}, {Process: worker}}); len(got) > 0 {
		t.Errorf("by sighting: got %v", got)
	}
}
