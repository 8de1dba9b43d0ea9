package attribute

import (
	"slices"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func process(pid int, start uint64, env job.Environ) *job.Process {
	return &job.Process{ID: job.ID{PID: pid, Start: start}, PPID: 1, PGID: pid, SID: pid, Comm: "python", Env: env}
}

func pids(m job.Membership) (all []int) {
	for _, id := range m.IDs() {
		all = append(all, id.PID)
	}
	return all
}

func TestAGroupIsEvidenceOnlyWhileItsNumberIsHeld(t *testing.T) {
	root := process(100, 10, "")
	inGroup := func(pid int, start uint64) *job.Process {
		p := process(pid, start, "")
		p.PGID = root.PID
		return p
	}
	for name, c := range map[string]struct {
		later    []*job.Process
		counters job.Counters
		want     []int
		doubted  bool
	}{
		"an old member holds it":   {[]*job.Process{inGroup(101, 11), inGroup(90, 60)}, job.Counters{PID: 90}, []int{90, 101}, false},
		"the counter has not come": {[]*job.Process{inGroup(201, 60)}, job.Counters{PID: 201, Forks: 1}, []int{201}, false},
		"the PID has a new owner":  {[]*job.Process{process(100, 60, ""), inGroup(101, 60)}, job.Counters{PID: 101}, nil, false},
		"the counter has wrapped":  {[]*job.Process{inGroup(101, 60)}, job.Counters{PID: 101}, nil, true},
		"it has gone a whole lap":  {[]*job.Process{inGroup(201, 60)}, job.Counters{PID: 201, Forks: 40000}, nil, true},
	} {
		first := job.NewSnapshot([]*job.Process{root})
		first.Began, first.First = 50, job.Counters{PID: 200}
		later := job.NewSnapshot(c.later)
		later.Began, later.Last = 70, c.counters
		rule, _ := Bind(ForPID(root, 50), first, Context{})
		rule, _ = Bind(rule, later, Context{})
		got := Members(later, rule, Context{})
		if !slices.Equal(pids(got), c.want) || job.Unproven.In(got.Gaps) != c.doubted {
			t.Errorf("%s: got %v, with gaps %v", name, pids(got), got.Gaps)
		}
	}
}

func TestAnInheritedLabelLosesToANearerOwner(t *testing.T) {
	const marker = "QUENCH_RUN=train@1\x00"
	launchers := []job.Launcher{{Kind: "slurm", Variable: "SLURM_JOB_ID"}}
	origin := job.NewOrigin(ours, job.Environ("SLURM_JOB_ID=1\x00").Get, launchers)
	rule := RunRule{Run: job.Run{ID: ours, Origin: origin}, Tag: ours.Tag(), Launchers: launchers}
	tmux := process(50, 5, marker)
	tmux.Comm = "tmux: server"
	copied := process(14, 9, marker)
	copied.UID = 1001
	got := Members(job.NewSnapshot([]*job.Process{
		process(10, 9, marker), process(11, 9, marker+"SLURM_JOB_ID=1\x00"),
		process(12, 9, marker+"SLURM_JOB_ID=2\x00"), tmux, process(13, 9, marker+"TMUX=/tmp/s,50,0\x00"), copied,
	}), rule, Context{Users: job.Users{All: true}})
	if !slices.Equal(pids(got), []int{10, 11}) || len(got.Spared) != 4 {
		t.Errorf("got %v, and spared %v", pids(got), got.Spared)
	}
}

func TestARowsLabelLosesToWhatTheRowHasStarted(t *testing.T) {
	key := job.Key{Owner: job.OwnerID{Kind: "row", ID: "7"}}
	found := map[int]job.Recognition{}
	for pid := 10; pid < 15; pid++ {
		found[pid] = job.Recognition{Key: key, Evidence: []job.Evidence{job.ByMarker}}
	}
	rule := OwnerRule{Key: key, Launchers: []job.Launcher{{Variable: "SLURM_JOB_ID"}}}.Given(found)
	submitted := process(11, 2, "SLURM_JOB_ID=2\x00")
	snapshot := job.NewSnapshot([]*job.Process{
		process(10, 1, ""), submitted, process(12, 2, "TMUX=/s,50,0\x00"), process(13, 2, "TMUX=/s,60,0\x00"),
	})
	snapshot.DeadServers = []int{50}
	got := Members(snapshot, rule, Context{})
	if !slices.Equal(pids(got), []int{10, 13}) || !job.Unproven.In(got.Gaps) {
		t.Errorf("got %v, with gaps %v", pids(got), got.Gaps)
	}
	alone := job.NewSnapshot([]*job.Process{submitted})
	if Members(alone, rule, Context{}).Empty() {
		t.Error("a row whose job is a scheduler's job was spared")
	}
	if !Members(alone, rule, Context{Handover: HandoverOf(got.Spared, nil, 9)}).Empty() {
		t.Error("the next stop takes what this one has spared")
	}
}

func TestAJobThatIsOnlyInAWindowIsNotGone(t *testing.T) {
	server := process(50, 1000, "ID=7\x00")
	server.Comm = "tmux: server"
	for start, want := range map[uint64]bool{1001: true, 9000: false} {
		work := process(51, start, "ID=7\x00TMUX=/s,50,0\x00")
		work.PPID = server.PID
		got := Members(job.NewSnapshot([]*job.Process{server, work}), EnvRule{Key: "ID", Value: "7"}, Context{})
		if !got.Empty() || job.OwnWorkSpared.In(got.Gaps) != want {
			t.Errorf("started at %d: got %v, with gaps %v", start, pids(got), got.Gaps)
		}
	}
}

func TestOnlyTheJobsOwnTrainerInItsServerKeepsItOpen(t *testing.T) {
	const ours, theirs = "ID=7\x00", "ID=8\x00"
	for envs, want := range map[[2]job.Environ]bool{{ours, ""}: true, {theirs, ""}: false, {theirs, ours}: true} {
		server, launcher, trainer := process(50, 1000, ours), process(51, 1001, envs[0]), process(52, 1002, envs[1])
		agent := process(53, 1002, "")
		server.Comm, launcher.Comm, agent.Comm = "tmux: server", "sh", "ssh-agent"
		launcher.PPID, trainer.PPID, agent.PPID = server.PID, launcher.PID, server.PID
		trainer.Holds = []job.Hold{{Node: "/dev/nvidia0"}}
		got := Members(job.NewSnapshot([]*job.Process{server, launcher, trainer, agent}), EnvRule{Key: "ID", Value: "7"}, Context{})
		if job.OwnWorkSpared.In(got.Gaps) != want {
			t.Errorf("for a shell and its trainer with %q, the gaps are %v", envs, got.Gaps)
		}
	}
}

func TestAnotherJobInAServerThatIsStoppedIsWarnedOf(t *testing.T) {
	server, other := process(50, 1000, "ID=7\x00"), process(51, 9000, "ID=8\x00TMUX=/s,50,0\x00")
	server.Comm = "tmux: server"
	other.PPID = server.PID
	for _, shared := range []bool{false, true} {
		got := Members(job.NewSnapshot([]*job.Process{server, other}), EnvRule{Key: "ID", Value: "7"}, Context{IncludeShared: shared})
		if job.Remark.In(got.Gaps) != shared {
			t.Errorf("with the server taken: %v, the gaps are %v", shared, got.Gaps)
		}
	}
}

func TestAnAncestorThatPassesThePatternOnIsNoWork(t *testing.T) {
	for command, want := range map[string]bool{
		"make -s P=exp7": false, "python3 clean.py exp7": false, "python3 exp7.py": true, "python3 t.py --name exp7": true,
	} {
		p := process(10, 1, "")
		p.Args = strings.Fields(command)
		got := Members(job.NewSnapshot([]*job.Process{p}), TextRule{Text: "exp7"}, Context{Caller: job.Caller{Ancestors: []job.ID{p.ID}}})
		if job.OwnWorkSpared.In(got.Gaps) != want {
			t.Errorf("%s: got %v", command, got.Gaps)
		}
	}
}

func TestQuenchsInheritedChildrenAreFoundButNotItsHelpers(t *testing.T) {
	self, inherited, helper := process(10, 1, "ID=7\x00"), process(11, 2, "ID=7\x00"), process(12, 5, "ID=7\x00")
	inherited.PPID, helper.PPID = self.PID, self.PID
	c := Context{Caller: job.Caller{Self: self.ID, Began: 5}}
	got := Members(job.NewSnapshot([]*job.Process{self, inherited, helper}), EnvRule{Key: "ID", Value: "7"}, c)
	if !slices.Equal(pids(got), []int{11}) {
		t.Errorf("got %v", pids(got))
	}
}

func TestConsentCoversWhatWasShownAndItsDescendants(t *testing.T) {
	shown, child, newcomer := process(10, 1, "ID=7\x00"), process(11, 2, ""), process(12, 2, "ID=7\x00")
	child.PPID = shown.PID
	c := Context{Known: map[job.ID]job.Member{shown.ID: {Process: shown}}, SpareNewcomers: "not shown"}
	got := Members(job.NewSnapshot([]*job.Process{shown, child, newcomer}), EnvRule{Key: "ID", Value: "7"}, c)
	if !slices.Equal(pids(got), []int{10, 11}) || len(got.Spared) != 1 || got.Spared[0].Why != job.Newcomer {
		t.Errorf("got %v, and spared %v", pids(got), got.Spared)
	}
}

func TestOnlyTheJobsOwnWorkInThePipelineIsAGap(t *testing.T) {
	for comm, want := range map[string]bool{"python": true, "grep": false, "yes": false} {
		p := process(10, 1, "ID=7\x00")
		p.Comm = comm
		c := Context{Caller: job.Caller{Feeders: []job.ID{p.ID}}}
		got := Members(job.NewSnapshot([]*job.Process{p}), EnvRule{Key: "ID", Value: "7"}, c)
		if !got.Empty() || job.OwnWorkSpared.In(got.Gaps) != want {
			t.Errorf("%s: got %v, with gaps %v", comm, pids(got), got.Gaps)
		}
	}
}

func TestARunLeavesAnEpilogThatHasItsMarker(t *testing.T) {
	launchers := []job.Launcher{{Kind: "batch", Variable: "JOB", ScriptVariable: "CONTEXT", Epilog: "epilog"}}
	const inEpilog job.Environ = "CONTEXT=epilog\x00"
	for name, c := range map[string]struct {
		began, has job.Environ
		want       Standing
	}{
		"the epilog": {"", inEpilog, Doubtful},
		"a task":     {"", "", Claimed},
		"a task of a job that an epilog has submitted": {inEpilog, inEpilog, Claimed},
	} {
		run := job.Run{ID: ours, Origin: job.NewOrigin(ours, c.began.Get, launchers)}
		p := process(10, 1, c.has+job.Environ(job.MarkerVar+"="+string(ours)))
		if got := (RunRule{Run: run, Tag: ours.Tag(), Launchers: launchers}).Test(p).Standing; got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
