package judge

import (
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func TestProve(t *testing.T) {
	cancelled := time.Unix(1000, 0)
	now := cancelled.Add(time.Minute)
	on := func(host string, stage job.Stage, outcome job.Outcome, since time.Duration) job.Holding {
		h := job.Holding{By: job.Post{Key: host, Host: host, Beat: time.Second, LastSeen: now}, Stage: stage, Updated: cancelled.Add(since)}
		if outcome != "" {
			h.Receipt = &job.Receipt{Outcome: outcome}
		}
		return h
	}
	gone, old := on("a", job.StopEnded, job.Gone, time.Second), on("a", job.StopEnded, job.Gone, -time.Hour)
	for name, c := range map[string]struct {
		was      job.Standing
		holdings []job.Holding
		want     job.Outcome
	}{
		"never seen":                 {job.RowLive, nil, job.Unverified},
		"cancelled, and never seen":  {job.RowEnded, nil, job.Unverified},
		"not started":                {job.RowWaiting, nil, job.Gone},
		"not started, yet held":      {job.RowWaiting, []job.Holding{on("a", job.Held, "", -1)}, job.Unverified},
		"verified":                   {job.RowLive, []job.Holding{gone}, job.Gone},
		"verified on one of two":     {job.RowLive, []job.Holding{gone, on("b", job.Held, "", -1)}, job.Unverified},
		"failed on one of two":       {job.RowLive, []job.Holding{gone, on("b", job.StopEnded, job.GPUHeld, 1)}, job.GPUHeld},
		"verified earlier":           {job.RowEnded, []job.Holding{old}, job.Gone},
		"an earlier attempt's proof": {job.RowLive, []job.Holding{old}, job.Unverified},
		"failed, and then requeued":  {job.RowWaiting, []job.Holding{on("a", job.StopEnded, job.GPUHeld, -1)}, job.GPUHeld},
		"failed, and then finished":  {job.RowFinished, []job.Holding{on("a", job.StopEnded, job.GPUHeld, -1)}, job.GPUHeld},
		"ended by itself":            {job.RowLive, []job.Holding{on("a", job.Left, "", 1)}, job.Gone},
		"a newer quench's stage":     {job.RowLive, []job.Holding{on("a", "draining", "", 1)}, job.Unverified},
	} {
		p := Prove(RowCancel{Name: "row:runs/7", Was: c.was, At: cancelled}, job.Notice{Now: now, Holdings: c.holdings})
		if got := Outcome(OfParts(false, p.Parts, p.Gaps...)); got != c.want || p.Final == (got == job.Unverified) {
			t.Errorf("%s: got %s, final %v", name, got, p.Final)
		}
	}
	narrow, wide := on("a", job.Held, "", -time.Hour), gone
	narrow.By = job.Post{Key: job.PostKey("a", job.Users{}), Beat: time.Second, LastSeen: narrow.Updated}
	wide.By.Key = job.PostKey("a", job.Users{All: true})
	restarted := job.Notice{Now: now, Holdings: []job.Holding{narrow, wide}}
	if !Prove(RowCancel{Was: job.RowLive, At: cancelled}, restarted).Final {
		t.Error("a watch of all users speaks for the one that it has replaced")
	}
	restarted.Holdings[0].By.Key, restarted.Holdings[1].By.Key = wide.By.Key, narrow.By.Key
	if Prove(RowCancel{Was: job.RowLive, At: cancelled}, restarted).Final {
		t.Error("a watch of one user does not speak for one of all")
	}
	first, last := on("a", job.Left, "", 1), on("b", job.Left, "", 2)
	both := job.Notice{Holdings: []job.Holding{first, last}}
	held := job.Notice{Holdings: []job.Holding{last, on("c", job.Held, "", 1)}}
	if ReportsLoss("a", both) || !ReportsLoss("b", both) || ReportsLoss("b", held) || !ReportsLoss("a", job.Notice{}) {
		t.Error("a loss is reported by the node that saw it last, once no node holds the job")
	}
}

func TestACancelHearsOfTheStraysOfItsOwnNodesWatch(t *testing.T) {
	cancelled := time.Unix(1000, 0)
	c := RowCancel{Was: job.RowLive, At: cancelled, SeenHere: true, Place: "here", Waited: true}
	for note, want := range map[string]job.Outcome{"pid 4, " + NoLongerMatches: job.Unverified, "its driver failed": job.Gone} {
		h := job.Holding{By: job.Post{Place: "here"}, Stage: job.StopEnded, Updated: cancelled.Add(time.Second)}
		h.Receipt = &job.Receipt{Outcome: job.Unverified, Notes: []string{note}}
		p := Prove(c, job.Notice{Holdings: []job.Holding{h}})
		if got := Outcome(OfParts(false, p.Parts, p.Gaps...)); got != want {
			t.Errorf("%s: got %s", note, got)
		}
	}
}

func TestAFailureFromBeforeALiveRowsCancelIsNoted(t *testing.T) {
	now := time.Unix(100, 0)
	failed := job.Holding{
		By: job.Post{Host: "n1", Beat: time.Second, LastSeen: now}, Stage: job.Left,
		Receipt: &job.Receipt{Outcome: job.GPUHeld}, Updated: now.Add(-time.Minute),
	}
	c := RowCancel{Name: "row:runs/7", Was: job.RowLive, At: now, SeenHere: true, Place: "here"}
	if p := Prove(c, job.Notice{Now: now, Holdings: []job.Holding{failed}}); len(p.Notes) != 1 || len(p.Parts)+len(p.Gaps) > 0 {
		t.Errorf("got %+v", p)
	}
}

func TestAProofKeepsTheNoteThatTheJobHasRunSSH(t *testing.T) {
	held := job.Holding{Stage: job.StopEnded, Receipt: &job.Receipt{Outcome: job.Gone, Notes: []string{OverSSH}}}
	p := Prove(RowCancel{Was: job.RowEnded}, job.Notice{Holdings: []job.Holding{held, held}})
	if len(p.Notes) != 1 || p.Notes[0].Text != OverSSH {
		t.Errorf("got %v", p.Notes)
	}
}
