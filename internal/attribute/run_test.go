package attribute

import (
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestAWindowThatHasKeptAMarkerIsNotTheRunsOnceThatHasGone(t *testing.T) {
	const (
		id     = job.RunID("a@0123456789ab")
		marker = job.Environ(job.MarkerVar + "=" + id + "\x00")
		window = marker + "TMUX=/tmp/tmux,7,0\x00"
	)
	early, late := job.ID{PID: 9, Start: 50}, job.ID{PID: 9, Start: 150}
	for name, c := range map[string]struct {
		p      job.Process
		goneAt uint64
		want   Standing
	}{
		"typed afterwards":           {job.Process{ID: late, Env: window, Terminal: true}, 100, Doubtful},
		"typed during the run":       {job.Process{ID: early, Env: window, Terminal: true}, 100, Claimed},
		"the run was not seen to go": {job.Process{ID: late, Env: window, Terminal: true}, 0, Claimed},
		"a late rank":                {job.Process{ID: late, Env: marker}, 100, Claimed},
		"a late rank of MPI's":       {job.Process{ID: late, Env: window}, 100, Claimed},
		"a descendant":               {job.Process{ID: late, Env: window, Terminal: true, Tag: id.Tag()}, 100, Claimed},
	} {
		rule := RunRule{Run: job.Run{ID: id}, Tag: id.Tag(), GoneAt: c.goneAt}
		if got := rule.Test(&c.p).Standing; got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
	holder := &job.Process{ID: late, Env: window, Terminal: true, Holds: []job.Hold{{}}}
	if got := (RunRule{Run: job.Run{ID: id}, Tag: id.Tag(), GoneAt: 100}).Test(holder); got.Why != job.Suspect {
		t.Errorf("a holder there casts no doubt: %+v", got)
	}
	holder.UID = 1001
	if got := (RunRule{Run: job.Run{ID: id, UID: 1000}, Tag: id.Tag(), GoneAt: 100}).Test(holder); got.Why != job.Bystander {
		t.Errorf("another user's holder casts doubt: %+v", got)
	}
}

func TestAnOlderMemberCastsDoubtOnWhatHasStartedAfterItsRun(t *testing.T) {
	const id = job.RunID("a@0123456789ab")
	const window = job.Environ(job.MarkerVar + "=" + id + "\x00TMUX=/tmp/tmux,7,0\x00")
	rank := &job.Process{ID: job.ID{PID: 8, Start: 50}, Env: window, Terminal: true}
	orphan := &job.Process{ID: job.ID{PID: 9, Start: 150}, Env: window, Terminal: true}
	for name, c := range map[string]struct {
		processes []*job.Process
		known     map[job.ID]job.Member
		want      job.Exemption
	}{
		"no rank":            {[]*job.Process{orphan}, nil, job.Bystander},
		"a live rank":        {[]*job.Process{rank, orphan}, nil, job.Suspect},
		"a rank that it had": {[]*job.Process{orphan}, map[job.ID]job.Member{rank.ID: {Process: rank}}, job.Suspect},
	} {
		rule := RunRule{Run: job.Run{ID: id}, Tag: id.Tag(), GoneAt: 100}
		got := Members(job.NewSnapshot(c.processes), rule, Context{Users: job.Users{All: true}, Known: c.known})
		if len(got.Spared) != 1 || got.Spared[0].Why != c.want {
			t.Errorf("with %s: spared %+v", name, got.Spared)
		}
	}
}
