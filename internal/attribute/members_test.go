package attribute

import (
	"flag"
	"os"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/quench-run/quench/internal/job"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // a typed flag still wins
	os.Exit(m.Run())
}

const ours, theirs = job.RunID("train@1"), job.RunID("train2@1")

func drawTable(t *rapid.T) *job.Snapshot {
	var all []*job.Process
	for i := range rapid.IntRange(1, 30).Draw(t, "processes") {
		all = append(all, &job.Process{
			ID:   job.ID{PID: i + 1, Start: uint64(i + rapid.IntRange(0, 3).Draw(t, "age"))},
			PPID: rapid.IntRange(0, i).Draw(t, "parent"),
			Comm: rapid.SampledFrom([]string{"python", "python", "python", "sh", "tmux: server"}).Draw(t, "comm"),
			Tag:  rapid.SampledFrom([]job.Tag{0, 0, ours.Tag(), theirs.Tag(), ours.Tag().As(job.RoleHook)}).Draw(t, "tag"),
			Env: job.Environ(rapid.SampledFrom([]string{
				"", "", "QUENCH_RUN=train@1\x00ID=12\x00", "QUENCH_RUN=train@12\x00ID=123\x00", "XQUENCH_RUN=train@1\x00XID=12\x00",
			}).Draw(t, "env")),
			Kernel: rapid.IntRange(0, 20).Draw(t, "kernel") == 20,
		})
	}
	return job.NewSnapshot(all)
}

func TestAttributionProperties(t *testing.T) {
	rules := map[string]struct {
		Rule
		claims, disowns func(*job.Process) bool
	}{
		"run": {
			RunRule{Run: job.Run{ID: ours}, Tag: ours.Tag()},
			func(p *job.Process) bool {
				return p.Tag == ours.Tag() || strings.HasPrefix(string(p.Env), "QUENCH_RUN=train@1\x00")
			},
			func(p *job.Process) bool {
				return p.Tag != ours.Tag() && (p.Tag != 0 || strings.Contains(string(p.Env), "train@12"))
			},
		},
		"env": {
			EnvRule{Key: "ID", Value: "12"},
			func(p *job.Process) bool { return strings.HasSuffix(string(p.Env), "\x00ID=12\x00") },
			func(p *job.Process) bool { return strings.Contains(string(p.Env), "ID=123") },
		},
	}
	for name, rule := range rules {
		t.Run(name, rapid.MakeCheck(func(t *rapid.T) {
			table := drawTable(t)
			caller := rapid.IntRange(0, 30).Draw(t, "caller")
			context := Context{Users: job.Users{All: true}}
			if p := table.Get(caller); p != nil {
				context.Caller.Ancestors = []job.ID{p.ID}
			}
			got := Members(table, rule.Rule, context)
			isMember := func(p *job.Process) bool {
				return slices.ContainsFunc(got.Members, func(m job.Member) bool { return m.Process == p && len(m.Evidence) > 0 })
			}
			isShared := func(p *job.Process) bool {
				return slices.ContainsFunc(got.Spared, func(s job.Exempt) bool { return s.Process == p && s.Why == job.Shared })
			}
			for _, p := range table.Processes {
				sheltered := p.Comm == "tmux: server"
				for above := table.Parent(p); above != nil; above = table.Parent(above) {
					sheltered = sheltered || isShared(above)
				}
				untouchable := p.PID == 1 || p.Kernel || p.PID == caller || rule.disowns(p) || sheltered
				if want := !untouchable && (rule.claims(p) || isMember(table.Parent(p))); isMember(p) != want {
					t.Fatalf("pid %d: member=%v, want %v", p.PID, !want, want)
				}
			}
		}))
	}
}

func TestSharedDaemon(t *testing.T) {
	for command, want := range map[string]bool{
		"ssh: /run/cm [mux]": true, "ssh -fNM host": true, "ssh -o ControlMaster=yes host": true,
		"ssh host python train.py": false, "ssh -o ControlMaster=auto host": false, "ssh -lMary host": false,
		"ssh host -M": true, "ssh -p 22 -oControlMaster=yes host": true, "ssh -l M host": false,
		"ssh host python train.py -M 8": false, "ssh host -- -M": false, "ssh host echo [mux]": false,
	} {
		if got := SharedDaemon(&job.Process{Comm: "ssh", Args: strings.Fields(command)}, nil); got != want {
			t.Errorf("%s: got %v", command, got)
		}
	}
	if !SharedDaemon(&job.Process{Comm: "nvidia-cuda-mps", Args: []string{"/usr/bin/nvidia-cuda-mps-server"}}, nil) {
		t.Error("a name cut to 15 characters was not recognised")
	}
}

func TestATrainerInTheNextWindowIsNamedButAMonitorIsNot(t *testing.T) {
	server, shell, trainer, monitor := process(10, 1, ""), process(11, 2, ""), process(12, 3, ""), process(13, 3, "")
	server.Comm, monitor.Comm = "tmux: server", "nvtop"
	shell.PPID, trainer.PPID, monitor.PPID = server.PID, shell.PID, shell.PID
	trainer.Holds = []job.Hold{{Node: "/dev/nvidia0"}}
	monitor.Holds = trainer.Holds
	key, typed := job.Key{Owner: job.OwnerID{Kind: "batch", ID: "1"}}, job.Recognition{Inherited: true}
	rule := OwnerRule{Key: key}.Given(map[int]job.Recognition{
		server.PID: {Key: key, Evidence: []job.Evidence{job.ByMarker}}, shell.PID: typed, trainer.PID: typed, monitor.PID: typed,
	})
	c := Context{Users: job.Users{All: true}, Caller: job.Caller{Ancestors: []job.ID{server.ID}}}
	got := Members(job.NewSnapshot([]*job.Process{server, shell, trainer, monitor}), rule, c)
	if len(got.Members) > 0 || len(got.Gaps) != 1 || got.Gaps[0].Process != trainer {
		t.Errorf("got members %v and gaps %v", pids(got), got.Gaps)
	}
}

func TestOnlyWhatIsBeneathASparedDaemonIsItsWork(t *testing.T) {
	service := &job.Process{ID: job.ID{PID: 5, Start: 10}, PPID: 1}
	work := &job.Process{ID: job.ID{PID: 6, Start: 30}, PPID: 5}
	orphan := &job.Process{ID: job.ID{PID: 7, Start: 30}, PPID: 1}
	h := job.Handover{SparedAt: 20, Daemons: []job.ID{service.ID}}
	if got := BeneathDaemons([]*job.Process{service, work, orphan}, h); len(got) != 1 || got[0] != work.ID {
		t.Errorf("got %v", got)
	}
}

func TestADaemonIsItsJobsOnlyIfItWasThereBeforeTheEnd(t *testing.T) {
	old := job.Exempt{Process: &job.Process{ID: job.ID{PID: 5, Start: 10}}, Why: job.Shared}
	later := job.Exempt{Process: &job.Process{ID: job.ID{PID: 6, Start: 30}}, Why: job.Shared}
	caller := job.Exempt{Process: &job.Process{ID: job.ID{PID: 7, Start: 10}}, Why: job.OfCaller}
	for sparedAt, want := range map[uint64]int{20: 1, 0: 2} {
		if got := SharedOfJob([]job.Exempt{old, later, caller}, job.Handover{SparedAt: sparedAt}); len(got) != want {
			t.Errorf("spared at %d: got %v", sparedAt, got)
		}
	}
}
