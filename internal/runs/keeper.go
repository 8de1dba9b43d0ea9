package runs

import (
	"context"
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/diagnose"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/launch"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/stop"
)

// Keeping makes this process a run's keeper, and returns what it works with.
func (o *Owner) Keeping() launch.Services {
	o.host.Keeper = true
	return services{o}
}

// services implements launch.Services.
type services struct{ *Owner }

func (s services) Place() job.Place                      { return s.host.Place }
func (s services) Self() job.ID                          { return s.host.Self }
func (s services) UserName(uid int) string               { return s.host.Accounts.Name(uid) }
func (s services) IssueTicket(id job.RunID) error        { return s.host.Store.IssueTicket(id) }
func (s services) OpenLog(run job.Run) (*os.File, error) { return s.host.Store.OpenLog(run) }
func (s services) HasGPUs() bool                         { return s.host.Devices.Present() }
func (s services) GPUNodes() []string                    { return s.host.Devices.Nodes() }
func (s services) Suspended(id job.ID) bool              { return s.host.Processes.Suspended(id) }

func (s services) Save(run job.Run) error {
	if !run.Closed {
		run.Hardware = s.host.Hardware()
	}
	return s.host.Store.On(run.Host).Save(run)
}

func (s services) TakeLease(id job.RunID) (*os.File, error) {
	_ = s.host.Store.NoteHost(s.host.Key()) // The save that follows will warn of a failure.
	return s.host.Store.TakeLease(id)
}

func (s services) Identify(pid int) (job.ID, job.Liveness) { return s.host.Processes.Identify(pid) }

func (s services) Origin(id job.RunID) job.Origin {
	return job.NewOrigin(id, s.host.Getenv, s.Launchers)
}

func (s services) IsShell(pid int) bool {
	p, _ := s.host.Read(pid)
	return p != nil && p.IsShell()
}

func (s services) Stuck(id job.ID, patience time.Duration) (job.Diagnosis, bool) {
	found, _ := s.host.Processes.ReadAll([]int{id.PID}, job.Interest{}) // The next look may work.
	if p := found[id.PID]; p != nil && p.ID == id {
		stuck := diagnose.Unkillable(s.host, []*job.Process{p}, patience)
		if i := slices.IndexFunc(stuck, judge.EndsRun); i >= 0 {
			return stuck[i], true
		}
	}
	return job.Diagnosis{}, false
}

func (s services) AwaitExit(id job.ID) {
	const forever = 100 * 365 * 24 * time.Hour
	s.host.Await(id, forever)
}

// Conclude keeps to the folder in which the run began, since the machine may have been renamed since.
func (s services) Conclude(ctx context.Context, c launch.Conclusion) job.Run {
	return s.conclude(ctx, s.host.Store.On(c.Run.Host), c, true)
}

func (s services) Stop(ctx context.Context, run job.Run, policy job.Policy, steering job.Steering) (f judge.Facts) {
	run.Place = s.host.Place
	if run.Supervisor != s.host.Self { // The guard is at work, so the supervisor is dead.
		run.Supervisor = job.ID{}
	}
	target := s.target(&run, run.ID.Tag(), policy)
	if run.Main.PID != 0 && run.Supervisor == s.host.Self {
		main := &job.Process{ID: run.Main, Comm: path.Base(run.Command[0]), UID: job.NoUID}
		target.Seen = append(target.Seen, job.Member{Process: main, Evidence: []job.Evidence{job.ByPID}})
	}
	ranks := s.clearNodes(run, policy, steering)
	for _, facts := range s.Stopper().Run(ctx, []stop.Target{target}, steering) {
		f = facts.With(s.ladderGaps(ctx, target, facts)...)
	}
	f.Host = s.host.Place.Host
	return s.withRanks(ctx, f, run, ranks)
}

// members looks once for a run's processes.
func (s services) members(ctx context.Context, run job.Run, want job.Interest) ([]job.Member, error) {
	target := s.target(&run, run.ID.Tag(), run.Policy)
	snapshot, err := s.host.Processes.Scan(ctx, target.Rule.Interest().Union(want).Union(containerInterest(run)))
	if err != nil {
		return nil, err
	}
	c := s.listing(target)
	c.Contained = s.contained(&run, snapshot)
	return attribute.Members(snapshot, target.Rule, c).Members, snapshot.Failure()
}

func (s services) Sleepers(ctx context.Context, run job.Run) (sleepers []job.Sleeper) {
	members, err := s.members(ctx, run, job.Interest{})
	s.host.Warn(err)
	for _, m := range members {
		if i, ok := s.host.Processes.Inspect(m.PID); ok && len(i.Threads) > 0 {
			first := i.Threads[0]
			sleepers = append(sleepers, job.Sleeper{
				Entry: job.EntryOf(m.Process, ""), State: string(rune(first.State)), Wait: first.Wait,
			})
		}
	}
	return sleepers
}

// BeforeStop only warns of a failure, since the stop must go ahead.
func (s services) BeforeStop(ctx context.Context, run job.Run, output *os.File, steering job.Steering) {
	members, err := s.members(ctx, run, job.Interest{})
	s.host.Warn(err)
	if len(members) == 0 {
		return
	}
	pids := make([]string, len(members))
	for i, m := range members {
		pids[i] = strconv.Itoa(m.PID)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() { // A second Ctrl-C, or cancel --now, does not wait for the hook.
		for deadline := time.Now().Add(run.BeforeStop.Timeout); ctx.Err() == nil; time.Sleep(25 * time.Millisecond) {
			if by := steering.KillBy(); !by.IsZero() && time.Now().After(by) {
				cancel()
			}
			steering.Report(job.Progress{Job: string(run.ID), Waiting: "--before-stop", Until: deadline})
		}
	}()
	done := s.host.RunHook(ctx, host.Hook{
		Teardown: *run.BeforeStop, Name: run.ID.Name(), Ending: *run.Ending, Dir: run.Dir, Of: run.ID, Output: output,
		Env: append(hookEnv(run), "QUENCH_PIDS="+strings.Join(pids, " ")),
	})
	if done.State != job.TeardownDone {
		s.host.Warn(fmt.Errorf("--before-stop %s", done.State))
	}
}

func (s services) Replace(ctx context.Context, name string, steering job.Steering) (doubt string, err error) {
	p, err := s.Select(ctx, name, plan.Order{Users: job.Users{UID: s.host.UID}, Reason: job.ReasonReplaced})
	if job.IsNotFound(err) {
		return "", nil
	}
	if err != nil {
		return "", fmt.Errorf("not starting, since %s could not be replaced: %w", name, err)
	}
	old := make([]*job.Run, len(p.Steps))
	for i, step := range p.Steps {
		old[i] = step.Run
	}
	return judge.Replacement(name, old, s.executor(steering).Execute(ctx, p))
}
