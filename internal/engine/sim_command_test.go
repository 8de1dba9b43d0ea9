package engine_test

import (
	"context"
	"fmt"
	"time"

	"github.com/quench-run/quench/internal/consult"
	"github.com/quench-run/quench/internal/containers"
	"github.com/quench-run/quench/internal/engine"
	"github.com/quench-run/quench/internal/fleet"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/ledger"
	"github.com/quench-run/quench/internal/plan"
	"github.com/quench-run/quench/internal/runs"
)

const (
	// thinkingTime is how long a user takes to answer "Stop them?". It outlasts any verdict.
	thinkingTime = 8 * time.Second
	// commandLimit is far more than all the waits of one command together.
	commandLimit = 45 * time.Second
	// withoutHooks names a command that is given no teardown and no statement.
	withoutHooks = "a cancel without hooks"
)

func (w *world) runsOf(quench *sim.Process) *runs.Owner {
	settings := host.Settings{Policy: w.policy, Keep: forever, DriverTimeout: 5 * time.Second, TeardownLimit: time.Minute}
	h := w.Host(quench, settings)
	noGuard := func(job.Run) error { return nil } // A later sweep does what that guard would.
	return runs.New(h, runs.Options{Fleet: &fleet.Client{Host: h}, Launchers: launchers(), LeaveGuard: noGuard})
}

// command is one invocation of quench.
type command struct {
	*world
	*engine.Engine
	process *sim.Process
	// dryRun shows the plan, and asks shows it and waits for a yes.
	dryRun, asks bool
	// grace, if set, is that of its cancel.
	grace *time.Duration
}

func (w *world) command(uid int, what string, dryRun, asks bool) *command {
	c := &command{world: w, dryRun: dryRun, asks: asks && !dryRun}
	c.process = w.fork(w.shells[uid], "quench "+what, role{}, func(p *sim.Process) {
		p.Comm, p.Args, p.Stdin = "quench", []string{"quench", what}, "pipe:[1]"
	})
	w.Log(fmt.Sprintf("%v begins as user %d; dry run %v, asks %v", c.process, uid, c.dryRun, c.asks))
	w.locked(func() { w.dryRuns[c.process], w.isCommand[c.process] = dryRun, true })
	named := w.runsOf(c.process)
	h := named.Stopper().Host
	shared := consult.Shared{
		Stopper: named.Stopper(), Named: named, Fleet: named.Fleet,
		Machine: consult.NewMachine(h, launchers()), Ledger: ledger.New(h),
	}
	terms := job.Terms{Users: job.Users{UID: alice}, Teardown: &job.Teardown{Command: "teardown", Timeout: time.Second}}
	rows := w.table(c.process)
	if what == withoutHooks {
		terms.Teardown, rows.traits.Reports = nil, false
	}
	var table job.Authority = rows
	if w.holdings != nil {
		table = fakeBoard{rows}
		terms.Announce = true
	}
	owners := []plan.Owner{
		named, consult.New(shared, table, terms), consult.New(shared, w.scheduler(c.process, shared.Machine), terms),
		&containers.Owner{Host: h, Engine: job.Docker},
	}
	c.Engine = engine.New(named.Stopper(), named.Fleet, owners)
	return c
}

// carryOut does with a plan what the command line does. meant are the jobs that "gone" would speak for.
func (c *command) carryOut(p plan.Plan, err error, meant []*truth) job.Outcome {
	defer c.Exit(c.process)
	if err != nil {
		c.Log(fmt.Sprintf("%v fails: %v", c.process, err))
		if c.flawless() && !job.IsNotFound(err) {
			c.fail("a command failed, though nothing is wrong: " + err.Error())
		}
		return ""
	}
	if c.dryRun {
		if r := p.Preview(); !r.DryRun || r.Outcome == job.Gone {
			c.fail("a plan reads as " + string(r.Outcome))
		}
		return job.Planned
	}
	if c.asks {
		c.locked(func() { c.planShown = true })
		time.Sleep(thinkingTime)
	}
	began := time.Now()
	receipt := c.Execute(context.Background(), p, job.Steering{})
	if took := time.Since(began); took > commandLimit {
		c.fail(fmt.Sprintf("%v took %v", c.process, took))
	}
	if c.process.Alive() {
		c.checkReceipt(c.process.String(), receipt, meant)
	}
	return receipt.Outcome
}

// cancel cancels by a selection that names these jobs.
func (c *command) cancel(selection job.Selection, meant ...*truth) job.Outcome {
	if c.process.UID == 0 {
		selection.User = fmt.Sprint(alice)
	}
	c.locked(func() {
		for _, j := range meant {
			j.condemned = j.condemned || !c.dryRun
		}
	})
	request := job.CancelRequest{Selection: selection, DryRun: c.dryRun, Override: job.Override{Grace: c.grace}}
	p, err := c.Select(context.Background(), request, c.asks)
	return c.carryOut(p, err, meant)
}

func (c *command) sweep(meant ...*truth) job.Outcome {
	p, err := c.Leftovers(context.Background(), job.SweepRequest{DryRun: c.dryRun}, c.asks)
	return c.carryOut(p, err, meant)
}

// watch watches until the events are over.
func (c *command) watch() {
	defer c.Exit(c.process)
	ctx, cancel := context.WithTimeout(context.Background(), eventsUntil-commandsFrom)
	defer cancel()
	request := engine.WatchRequest{Interval: watchInterval, SchedulerInterval: watchInterval}
	request.DryRun = c.dryRun
	if err := c.Watch(ctx, request, watcher{c}); err != nil {
		c.fail("a watch failed: " + err.Error())
	}
}

const watchInterval = 300 * time.Millisecond

type watcher struct{ *command }

func (watcher) Ready()                        {}
func (watcher) Following(string, string, int) {}
func (watcher) Passed(string, int, error)     {}
func (watcher) Paused(string, error)          {}
func (watcher) Left(job.Job, string)          {}
func (watcher) Stopping(job.Job)              {}
func (watcher) Idle(job.Job)                  {}

func (watcher) Lost(job.Loss) {}

func (watcher) Measuring(func(context.Context) ([]job.Tally, error)) {}

func (w watcher) Stopped(_ job.Job, r job.Receipt) {
	if w.process.Alive() && !r.DryRun {
		w.checkReceipt(w.process.String(), r, nil)
	}
}
