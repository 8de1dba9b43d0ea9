package engine_test

import (
	"context"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/host/sim"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/launch"
)

// fakeRun plays a run's supervisor and guard. They start up in the same order as
// the real ones, and end the run with the real code.
type fakeRun struct {
	*world
	truth             *truth
	supervisor, guard *sim.Process
	listener          *sim.Listener
	// wedged means that the supervisor does nothing once its job has started.
	wedged bool
	// detached means that it outlives the job that has started it.
	detached bool
	// lingers is for how long a keeper lives on after its answer.
	lingers time.Duration
	// env are the variables that only its job is given.
	env []string
	// started is closed when the job has.
	started chan struct{}

	state  sync.Mutex
	run    job.Run
	policy job.Policy
	ending chan struct{}
}

// startRun forks the process that will become a run's supervisor after a delay.
func (w *world) startRun(parent *sim.Process, name string, outer *truth, delay time.Duration) *fakeRun {
	r := w.newRun(parent, name, outer)
	w.after(delay, r.supervise)
	return r
}

func (w *world) newRun(parent *sim.Process, name string, outer *truth) *fakeRun {
	id := job.RunID(name + "@0123")
	r := &fakeRun{world: w, policy: w.policy, ending: make(chan struct{}), started: make(chan struct{})}
	r.truth = w.newJob(truth{id: string(id), name: name, uid: parent.UID, outer: outer, hasTeardown: w.chance(0.7)})
	r.wedged = outer == nil && w.lively && w.flaw(0.05)
	w.locked(func() { w.memoryCounts = w.memoryCounts && !r.wedged })
	unreadable := w.chance(0.3)
	r.supervisor = w.fork(parent, "the supervisor of "+name, role{job: outer}, func(p *sim.Process) {
		p.Comm, p.Args = "quench", []string{"quench", "run"}
		p.OnSignal = func(job.Signal) { w.Exit(p) }
		p.Unreadable = unreadable
	})
	r.run = job.Run{ID: id, UID: parent.UID, Command: []string{"python"}, Policy: w.policy, Attempt: 1}
	if outer != nil {
		r.run.Within = job.RunID(outer.id)
	}
	if r.truth.hasTeardown {
		r.run.Teardown = &job.Teardown{Command: "teardown", Timeout: time.Second, State: job.TeardownPending}
	}
	return r
}

func (r *fakeRun) current() job.Run {
	r.state.Lock()
	defer r.state.Unlock()
	return r.run
}

// update changes the run, unless the keeper that would has died.
func (r *fakeRun) update(by *sim.Process, change func(*job.Run)) {
	r.state.Lock()
	defer r.state.Unlock()
	if by.Alive() {
		change(&r.run)
	}
}

func (r *fakeRun) end(by *sim.Process, reason job.Reason, override job.Override) {
	r.update(by, func(run *job.Run) {
		if run.Ending == nil {
			r.locked(func() { r.truth.condemned = true })
			run.Ending = &job.Ending{Reason: reason, At: time.Now()}
			r.policy = run.Policy.With(override)
			close(r.ending)
		}
	})
}

func (r *fakeRun) serve(keeper *sim.Process) *sim.Server {
	cancel := func(request control.Request) { r.end(keeper, request.Cancel, request.Override) }
	server := &sim.Server{Process: keeper, Describe: r.current, Cancel: cancel}
	r.listener.Serve(server)
	return server
}

// tag is what a process of the run can be given on this machine.
func (r *fakeRun) tag(role job.Role) job.Tag {
	if r.Faults.NoTags {
		return 0
	}
	return r.run.ID.Tag().As(role)
}

func (r *fakeRun) supervise() {
	self := r.supervisor
	if !self.Alive() {
		return
	}
	services := r.runsOf(self).Keeping()
	id := r.run.ID
	r.update(self, func(run *job.Run) {
		run.Place, run.Started, run.Supervisor, run.Origin = services.Place(), time.Now(), self.ID, services.Origin(id)
		run.Layers = []job.Layer{job.LayerSubreaper, job.LayerMarker}
		if !r.Faults.NoTags {
			run.Layers = append(run.Layers, job.LayerTag)
		}
	})
	r.listener = r.Listen(control.Address{UID: self.UID, PIDNamespace: 1, NameHash: job.NameHash(id.Name())}, self)
	own := job.RoleSupervisor
	if r.detached {
		own = job.RoleDetached
	}
	r.Change(self, "takes its tag", func(p *sim.Process) {
		p.Tag, p.Subreaper, p.OnSignal = r.tag(own), true, r.onSignal
		r.locked(func() { *r.roles[p] = role{job: r.truth, keeper: true} })
	})
	r.startGuard()
	var server *sim.Server
	if !r.wedged {
		server = r.serve(self)
	}
	if r.startJob(services) && !r.wedged {
		r.awaitEnd()
		r.finish(services, self, server)
	}
}

func (r *fakeRun) onSignal(signal job.Signal) {
	switch {
	case r.wedged:
	case signal == job.Cancelled:
		r.end(r.supervisor, job.ReasonCancelled, job.Override{Signal: new(job.Signal)})
	default:
		r.end(r.supervisor, job.ReasonSignalled, job.Override{})
	}
}

func (r *fakeRun) startGuard() {
	guard := r.fork(r.supervisor, "the guard of "+r.truth.name, role{job: r.truth, keeper: true}, func(p *sim.Process) {
		p.Comm, p.Args, p.Tag = "quench", []string{"quench", job.GuardCommand}, r.tag(job.RoleGuard)
		p.Env = sim.Environ(p.Env, job.MarkerVar+"=", job.HookVar+"="+string(r.run.ID))
		leadSession(p)
	})
	if guard == nil {
		return
	}
	r.listener.Share(guard)
	r.update(r.supervisor, func(run *job.Run) {
		run.Guard = guard.ID
		r.guard = guard
	})
	r.events.Go(func() {
		<-r.supervisor.Died()
		if r.sleep(5*time.Millisecond) && guard.Alive() && !r.current().Closed {
			r.end(guard, job.ReasonSupervisorLost, job.Override{})
			r.finish(r.runsOf(guard).Keeping(), guard, r.serve(guard))
		}
		r.Exit(guard)
	})
}

// startJob reports whether the supervisor has lived to see its job recorded.
func (r *fakeRun) startJob(services launch.Services) bool {
	time.Sleep(3 * time.Millisecond)
	// Only a run with a teardown is recorded before its job starts.
	if r.truth.hasTeardown && services.IssueTicket(r.run.ID) == nil {
		_ = services.Save(r.current())
	}
	r.tree(r.supervisor, r.truth, func(p *sim.Process) {
		p.Tag = r.tag(job.RoleMember)
		p.Env = sim.Environ(p.Env, r.env...)
		p.Env = sim.Environ(p.Env, job.MarkerVar+"="+string(r.run.ID), job.OriginVar+"="+string(r.run.Origin))
	})
	if r.truth.root == nil {
		return false
	}
	r.update(r.supervisor, func(run *job.Run) { run.Main = r.truth.root.ID })
	close(r.started)
	time.Sleep(10 * time.Millisecond)
	_ = services.Save(r.current())
	return r.supervisor.Alive()
}

func (r *fakeRun) awaitEnd() {
	select {
	case <-r.ending:
	case <-r.truth.root.Died():
		r.end(r.supervisor, job.ReasonExited, job.Override{})
	case <-r.supervisor.Died():
	}
}

// finish ends the run from one of its keepers, which then leaves.
func (r *fakeRun) finish(services launch.Services, keeper *sim.Process, server *sim.Server) {
	if !keeper.Alive() {
		return
	}
	r.state.Lock()
	run, policy := r.run, r.policy
	r.state.Unlock()
	if run.Receipt != nil { // What is left has had its grace.
		policy.Grace = 0
	}
	_ = services.Save(run)
	ctx := context.Background()
	announce := func(told job.Run) { r.update(keeper, func(run *job.Run) { *run = told }) }
	facts := services.Stop(ctx, run, policy, job.Steering{})
	run = services.Conclude(ctx, launch.Conclusion{Run: run, Facts: facts, Announce: announce})
	if !keeper.Alive() {
		return
	}
	announce(run)
	r.checkReceipt(keeper.String(), *run.Receipt, []*truth{r.truth})
	if run.Closed && r.guard != nil && keeper != r.guard {
		r.Exit(r.guard)
	}
	r.listener.Finish(server, *run.Receipt)
	// A supervisor that leaves without having seen its job takes along the only tie to what has no tag.
	if r.Faults.NoTags && run.Receipt.Outcome == job.Unverified {
		r.loseChildren(keeper, forever)
	}
	// A real guard would stay with survivors that it could not record.
	if r.Faults.DiskFails != (sim.Window{}) && keeper == r.guard {
		r.loseOrphans()
	}
	if r.lingers > 0 {
		r.sleep(r.lingers)
	}
	r.Exit(keeper)
}

// mayLoseKeepers has the supervisor, and perhaps the guard too, die at some time after the job has started.
func (r *fakeRun) mayLoseKeepers(chance float64) {
	both := r.chance(0.6)
	if !r.flaw(chance) {
		return
	}
	r.sometime(1, func() {
		select {
		case <-r.started:
			r.killKeepers(both)
		case <-r.halted:
		}
	})
}

// killKeepers kills the supervisor, and with both, the guard first. The run has ended then.
func (r *fakeRun) killKeepers(both bool) {
	r.locked(func() { r.truth.condemned, r.memoryCounts, r.mayAskTwice = true, false, true })
	r.state.Lock()
	guard := r.guard
	r.state.Unlock()
	if both && guard != nil {
		r.Exit(guard)
	}
	r.exit(r.supervisor, false)
}
