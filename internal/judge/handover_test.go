package judge

import (
	"slices"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func TestWhatStartsAfterAStopIsSparedUnlessTheJobHasRunAgain(t *testing.T) {
	service := []job.ID{{PID: 7, Start: 10}}
	spared := job.Handover{SparedAt: 100, Daemons: service, Sheltered: service}
	ofFirst, ofSecond := spared, spared
	ofFirst.Reached = 1
	ofSecond.Reached = 2
	tmux := job.Handover{SparedAt: 100, Daemons: service}
	work := job.ID{PID: 8, Start: 150}
	attempts := func(ofService, ofWork int) map[job.ID]int { return map[job.ID]int{service[0]: ofService, work: ofWork} }
	before, after := time.Unix(5, 0), time.Unix(200, 0)
	for name, c := range map[string]struct {
		past  PastStops
		dead  bool
		began time.Time
		want  uint64
	}{
		"the job has not run since":           {past: PastStops{Own: spared}, began: before, want: 100},
		"it was cancelled in the queue":       {past: PastStops{Own: spared}, want: 100},
		"it has run since":                    {past: PastStops{Own: spared}, began: after},
		"its service has gone":                {past: PastStops{Own: spared}, began: before, dead: true},
		"an earlier attempt, after an epilog": {past: PastStops{Other: spared, OfEarlier: true}, began: after, want: 100},
		"an earlier attempt, swept before":    {past: PastStops{Own: spared, OfEarlier: true}, began: after, want: 100},
		"requeued, swept and cancelled":       {past: PastStops{Other: spared}, want: 100},
		"swept beside its next attempt":       {past: PastStops{Other: spared}, began: before},
		"another attempt's service has gone":  {past: PastStops{Other: spared}, dead: true},
		"a newer attempt has left something":  {past: PastStops{Own: ofFirst, Attempts: attempts(0, 1)}},
		"the service has started something":   {past: PastStops{Own: ofSecond, Attempts: attempts(1, 1)}, want: 100},
		"it has borrowed a newer one's count": {past: PastStops{Own: ofFirst, Attempts: attempts(1, 1)}},
		"the stop has seen no attempt":        {past: PastStops{Own: spared, Attempts: map[job.ID]int{work: 1}}, want: 100},
		"another attempt has left a tmux":     {past: PastStops{Other: tmux}},
	} {
		c.past.Lives = func(job.ID) bool { return !c.dead }
		c.past.Started = func(id job.ID) time.Time { return time.Unix(int64(id.Start), 0) }
		if got := c.past.Handover(c.began).SparedAt; got != c.want {
			t.Errorf("%s: spared at %d, want %d", name, got, c.want)
		}
	}
}

func TestAServicesWorkStaysSparedWhenItsJobHasRunAgain(t *testing.T) {
	service, old := job.ID{PID: 7, Start: 10}, job.ID{PID: 8, Start: 20}
	work, leftover := job.ID{PID: 9, Start: 150}, job.ID{PID: 10, Start: 250}
	past := PastStops{
		Own:      job.Handover{SparedAt: 100, Daemons: []job.ID{service}, Sheltered: []job.ID{service}},
		Attempts: map[job.ID]int{service: 0, old: 0, work: 0, leftover: 1},
		Lives:    func(job.ID) bool { return true },
		Started:  func(id job.ID) time.Time { return time.Unix(int64(id.Start), 0) },
	}
	if got := past.Handover(time.Unix(200, 0)).Sheltered; !slices.Equal(got, []job.ID{service, work}) {
		t.Errorf("sheltered %v", got)
	}
	past.Own.Sheltered = nil
	if got := past.Handover(time.Unix(200, 0)).Sheltered; len(got) > 0 {
		t.Errorf("a daemon that is no service has sheltered %v", got)
	}
}
