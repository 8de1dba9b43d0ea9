package judge

import (
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func TestACancelledJobHasItsSchedulersTime(t *testing.T) {
	began := time.Unix(1000, 0)
	saving := job.Answer{Verdict: job.Ended, ShutdownBy: began.Add(10 * time.Minute)}
	finishing := job.Answer{Verdict: job.Wanted, Finishing: true}
	for name, c := range map[string]struct {
		answer job.Answer
		grace  *time.Duration
		after  time.Duration
		want   Sequel
	}{
		"it has shut down":          {job.Answer{Verdict: job.Ended}, nil, 0, StopTheRest},
		"it is saving":              {saving, nil, 9 * time.Minute, KeepWaiting},
		"its time is up":            {saving, nil, 10 * time.Minute, KillNow},
		"the user gives it less":    {saving, new(time.Second), time.Second, KillNow},
		"its last steps run":        {finishing, new(time.Second), 30 * time.Second, KeepWaiting},
		"nobody says how it stands": {job.Answer{Failed: true}, nil, time.Minute, LeaveRunning},
		"they outlast the cancel":   {finishing, nil, time.Minute, LeaveRunning},
	} {
		wait := Shutdown{Began: began, Policy: job.Policy{Timeout: time.Minute}, Override: job.Override{Grace: c.grace}}
		if got, _ := wait.Next(c.answer, began.Add(c.after)); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestOnlyAYoungHolderThatSSHMayHaveStartedIsASuspect(t *testing.T) {
	began := time.Unix(1000, 0)
	holders := []job.Unmarked{
		{PID: 1, Started: began.Add(-time.Second), FromCaller: true},
		{PID: 2, Started: began.Add(time.Second), FromCaller: true},
		{PID: 3, Started: began.Add(time.Second)},
	}
	for command, want := range map[string]int{"python train.py": 1, "exec /usr/bin/pdsh -w n2 train": 2} {
		launch := LaunchOf(job.Run{Started: began, Command: []string{"sh", "-c", command}}, nil)
		if got := launch.Suspects("n2", holders); len(got) != want {
			t.Errorf("%s: got %v", command, got)
		}
	}
}
