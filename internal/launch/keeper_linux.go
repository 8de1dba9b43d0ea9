package launch

import (
	"context"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/engines"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// simultaneous is how close together an exit and a signal are taken to be one
// event. Ctrl-C reaches the job and quench at once, and either may be seen first.
const simultaneous = 100 * time.Millisecond

// keeper is what the supervisor and the guard have in common: the run's
// state, and seeing it through the stop and the teardown.
type keeper struct {
	Env
	// server is nil if the control socket could not be had.
	server *control.Server
	saver  *saver
	waits  waits
	// relay is nil unless this is a supervisor whose job can reach Docker.
	relay *engines.Relay
	// over is closed when the run has been told to end, and must not restart.
	over chan struct{}
	// stopped, if set, is called when the job's processes have been dealt with.
	stopped func()
	// settle, if set, may correct the ending by what the stop has found.
	settle func(judge.Facts)
	// unguard, if set, is called when only the record is left to write, so that
	// the guard can be exiting meanwhile.
	unguard func()
	// changed hears of every new state.
	changed func(job.Run)

	mu    sync.Mutex
	run   job.Run
	state job.RunState
	// ended is closed when the attempt has been given a reason to stop.
	ended    chan struct{}
	final    *cause
	alarm    *job.Alarm
	policy   job.Policy
	steering job.Steering
	killBy   time.Time
	// provisional is as in the cause that has ended the attempt.
	provisional bool
}

func newKeeper(env Env, run job.Run) *keeper {
	return &keeper{
		Env: env, run: run, state: run.State(), policy: run.Policy,
		ended: make(chan struct{}), over: make(chan struct{}),
		saver: newSaver(env), changed: func(job.Run) {},
	}
}

func (k *keeper) current() job.Run {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.run
}

// enter is the one way in which the run's state changes. The caller holds the lock.
func (k *keeper) enter(next job.RunState) {
	if err := k.state.Check(next); err != nil {
		k.Console.Warn(err)
	}
	k.state = next
}

// settled reports whether the reason for the ending can no longer change. The caller holds the lock.
func (k *keeper) settled() bool {
	return k.state != job.Starting && k.state != job.Running && k.state != job.Stopping
}

// update changes the run's state, and has it recorded without waiting on the disk.
func (k *keeper) update(change func(*job.Run)) {
	k.mu.Lock()
	defer k.mu.Unlock()
	change(&k.run)
	k.publish()
}

func (k *keeper) publish() {
	k.changed(k.run)
	k.saver.put(k.run)
}

// cause is one thing that asks for the run to stop.
type cause struct {
	reason   job.Reason
	exitCode int
	override job.Override
	// interrupted and forward are as in job.Steering.
	interrupted int
	forward     job.Signal
	alarm       *job.Alarm
	// provisional means that the exit code only stands in for the main process's own.
	provisional bool
}

// end gives the run a reason to stop. The first one stands; a later one can
// only shorten the grace.
func (k *keeper) end(c cause) {
	k.mu.Lock()
	defer k.mu.Unlock()
	now, first := time.Now(), k.run.Ending
	if k.final == nil && !c.reason.Restartable() {
		k.final = &c
		close(k.over)
	}
	if first != nil {
		if policy := (job.Policy{Grace: time.Hour}).With(c.override); policy.Immediate() {
			k.hurry(now)
		} else if c.override.Grace != nil {
			k.hurry(now.Add(policy.Grace))
		}
		justExited := first.Reason == job.ReasonExited && now.Sub(first.At) <= simultaneous
		causedIt := c.reason == job.ReasonSignalled && justExited
		if k.settled() || !causedIt {
			return
		}
	}
	k.run.Ending = &job.Ending{Reason: c.reason, ExitCode: c.exitCode, At: now}
	k.publish()
	if first == nil {
		k.enter(job.Stopping)
		k.policy = k.run.Policy.With(c.override)
		k.alarm = c.alarm
		k.provisional = c.provisional
		k.steering = job.Steering{Interrupted: c.interrupted, Forward: c.forward}
		close(k.ended)
	}
}

func (k *keeper) finalCause() *cause {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.final
}

func (k *keeper) hurry(at time.Time) {
	if k.killBy.IsZero() || at.Before(k.killBy) {
		k.killBy = at
	}
}

// serve answers requests. describe returns the run as they are to see it.
func (k *keeper) serve(describe func() job.Run) {
	if k.server != nil {
		k.server.Serve(describe, func(r control.Request) {
			// A job woken in the background may touch the terminal, which
			// would suspend its whole group, and the stop with it.
			signal.Notify(make(chan os.Signal, 1), syscall.SIGTTIN, syscall.SIGTTOU)
			k.end(cause{reason: r.Cancel, exitCode: job.ExitCancelled, override: r.Override})
		})
	}
}

// takenOver is the cause that job.Cancelled stands for: another quench sends
// the polite signal, so this one only waits and kills.
func takenOver() cause {
	noSignal := job.Override{Signal: new(job.Signal)}
	return cause{reason: job.ReasonCancelled, exitCode: job.ExitCancelled, override: noSignal}
}

func (k *keeper) progress(p job.Progress) {
	k.Console.Progress(p)
	if k.server != nil {
		k.server.Progress(p)
	}
}

// finish stops the job and concludes the run. It follows end. With again,
// the record stays open for another attempt.
func (k *keeper) finish(ctx context.Context, output *os.File, again bool) job.Run {
	k.mu.Lock()
	run, policy, steering, alarm := k.run, k.policy, k.steering, k.alarm
	k.mu.Unlock()
	steering.Progress = k.progress
	steering.OnInterrupt = k.waits.begin
	steering.KillBy = func() time.Time {
		k.mu.Lock()
		defer k.mu.Unlock()
		return k.killBy
	}
	if run.Ending.Reason == job.ReasonStalled && alarm != nil {
		alarm.Processes = k.Sleepers(ctx, run)
	}
	hurried := policy.Immediate() && !run.Policy.Immediate()
	if run.BeforeStop != nil && run.Receipt == nil && policy.Signal != 0 && !hurried {
		k.BeforeStop(ctx, run, output, steering)
	}
	if k.relay != nil {
		k.relay.Refuse()
		now := k.current()
		run.Containers = now.Containers
		run.Execs = now.Execs
	}
	facts := k.Stop(ctx, run, policy, steering)
	facts.Alarm = alarm
	if k.settle != nil {
		k.settle(facts)
	}
	if k.unguard != nil && run.Teardown == nil && !again && judge.Cleared(facts) {
		k.unguard()
	}
	if k.stopped != nil {
		k.stopped()
	}
	run = k.conclude(ctx, Conclusion{
		Facts: facts, Output: output, Announce: k.announce, Steering: steering, KeepOpen: again,
	})
	k.progress(job.Progress{})
	return run
}

// conclude gives the teardown its turn if the job is gone, and saves the record.
func (k *keeper) conclude(ctx context.Context, c Conclusion) job.Run {
	k.mu.Lock()
	if k.state != job.Concluding { // A guard may have taken over in the middle of a teardown.
		k.enter(job.Concluding)
	}
	c.Run = k.run
	k.mu.Unlock()
	k.saver.discard()
	c.Unrecorded = k.saver.unrecorded() && c.Run.Supervisor == k.Self()
	run := k.Conclude(ctx, c)

	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case !run.Closed:
		k.enter(job.Lingering)
	case c.KeepOpen:
		k.enter(job.Resting)
	default:
		k.enter(job.Closed)
	}
	k.run = run
	k.run.Closed = k.state == job.Closed
	k.changed(k.run)
	return run
}

// announce replaces the state with one that Conclude has saved or will save.
func (k *keeper) announce(run job.Run) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.run = run
	k.changed(run)
}

// release frees the run's name and answers those who wait for it.
func (k *keeper) release(receipt job.Receipt) {
	if k.server != nil {
		k.server.Finish(receipt)
	}
}
