package launch

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/engines"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
	"github.com/quench-run/quench/internal/launch/watchdog"
)

const (
	// maxBackoff caps the doubling, and an attempt that has lasted healthy resets it.
	maxBackoff = 5 * time.Minute
	healthy    = 10 * time.Minute
	// outputWait is how long the teardown waits for the job's last output.
	outputWait = time.Second
)

// attempts runs the job until it is not to be restarted.
func (s *supervisor) attempts(ctx context.Context) job.Run {
	// A query of the driver that is still in flight must not outlive the run.
	ctx, cancel := context.WithCancel(ctx)
	defer s.samplers.Wait()
	defer cancel()
	var timeLimit *time.Timer
	for number, backoff := 1, s.spec.Backoff; ; number++ {
		ended, began := s.begin(number), time.Now()
		launched := false
		if s.awaitGPUs(ctx, ended) {
			if s.spec.TimeLimit > 0 && timeLimit == nil {
				timeLimit = time.AfterFunc(s.spec.TimeLimit, func() {
					s.end(s.unlessFinished(cause{reason: job.ReasonTimeLimit, exitCode: job.ExitStopped}))
				})
			}
			launched = s.attempt(ctx, ended)
		}
		s.launcher.answer(started{Log: s.current().Log})
		again := launched && s.current().MayRestart && !s.interrupted.Load() && !s.finished.Load() && !readerGone()
		run := s.finish(ctx, os.Stderr, again)
		if !again {
			return run
		}
		if time.Since(began) >= healthy {
			backoff = s.spec.Backoff
		}
		run, again = s.pause(run, backoff)
		if !again {
			return run
		}
		backoff = max(min(2*backoff, maxBackoff), s.spec.Backoff)
	}
}

// readerGone reports whether stdout is a pipe that nobody reads any more, as after `| head`.
func readerGone() bool {
	stdout := []unix.PollFd{{Fd: 1}}
	_, err := unix.Poll(stdout, 0)
	return err == nil && stdout[0].Revents&unix.POLLERR != 0
}

// begin opens an attempt, and returns what is closed when it is to stop.
func (s *supervisor) begin(number int) <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.run.Attempt = number
	s.run.MayRestart = s.spec.Restarts == Always || number <= s.spec.Restarts
	if number == 1 {
		return s.ended
	}
	s.enter(job.Starting)
	if s.relay != nil {
		s.relay.Allow()
	}
	run := &s.run
	run.Ending = nil
	run.Receipt = nil
	run.GPU = nil
	run.Main = job.ID{}
	run.SparedAt = 0
	run.Teardown = s.spec.Teardown
	s.ended = make(chan struct{})
	s.killBy = time.Time{}
	s.alarm = nil
	return s.ended
}

// pause waits before a restart. If there is to be none, it closes the run.
func (s *supervisor) pause(run job.Run, backoff time.Duration) (_ job.Run, again bool) {
	switch final := s.finalCause(); {
	case !run.Closed || run.Receipt.Outcome != job.Gone:
		s.Console.Warn(fmt.Errorf("not restarting, since the outcome is %s", run.Receipt.Outcome))
	case final == nil && run.Ending.ExitCode != 0:
		s.Console.Ended(run)
		ended := fmt.Sprintf("attempt %d ended (%s, exit %d)", run.Attempt, run.Ending.Reason, run.Ending.ExitCode)
		s.Console.Progress(job.Progress{Warning: fmt.Sprintf("%s; restarting in %v", ended, backoff)})
		select {
		case <-time.After(backoff):
			if s.finalCause() == nil {
				return run, true
			}
		case <-s.over:
		}
		// What the last attempt's stop did has been reported already.
		rested := judge.Recorded(run.Receipt.Outcome)
		rested.Teardown = run.Teardown
		run.Receipt = new(judge.Receipt(string(run.ID), rested))
	}
	if final := s.finalCause(); final != nil && final.reason != run.Ending.Reason {
		run.Ending = &job.Ending{Reason: final.reason, ExitCode: final.exitCode, At: time.Now()}
	}
	s.saver.discard()
	if err := s.Save(run); err != nil {
		s.Console.Warn(err)
	}
	s.announce(run)
	if run.Closed {
		engines.Retire(run.Relay, len(run.Daemons) > 0)
		s.mu.Lock()
		s.enter(job.Closed)
		s.mu.Unlock()
	}
	return run, false
}

// attempt starts the job, and returns when there is a reason to stop it. It
// reports whether the job did start.
func (s *supervisor) attempt(ctx context.Context, ended <-chan struct{}) bool {
	if final := s.finalCause(); final != nil { // it came as the pause ended
		s.end(*final)
		return false
	}
	streams, dog, err := s.watch()
	code := job.ExitFailed
	if err == nil {
		code = job.ExitCannotExecute
		err = s.start(streams)
	}
	if dog != nil {
		dog.Start()
	}
	if err != nil {
		if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
			code = job.ExitNotFound
		}
		s.Console.Warn(err)
		s.end(cause{reason: job.ReasonExited, exitCode: code})
		s.launcher.answer(started{Code: code, Error: err.Error()})
		return false
	}
	s.tellLauncher("")
	s.samplers.Go(func() { s.sampleGPU(ctx, ended) })
	go s.watchForStuckMain(ended)
	select {
	case <-s.main.Load().Done():
		if dog != nil { // an error line counts, however soon after it the job exits
			dog.CatchUp()
		}
		code := s.main.Load().ExitCode()
		// A signal that has ended the job may have been sent to quench too, and be on its way.
		if code == job.Int.ExitCode() || code == job.Term.ExitCode() || code == job.Signal(unix.SIGHUP).ExitCode() {
			select {
			case <-ended:
			case <-time.After(2 * simultaneous):
			}
		}
		exited := cause{reason: job.ReasonExited, exitCode: code}
		if code == 0 {
			exited = s.unlessFinished(exited)
		}
		s.end(exited)
	case <-ended:
	}
	return true
}

// unlessFinished replaces a cause if the job has said that its work is done.
func (s *supervisor) unlessFinished(c cause) cause {
	if s.finished.Load() {
		return cause{reason: job.ReasonDone}
	}
	return c
}

// noteFinished gives a job that has said that its work is done the grace to exit by itself.
func (s *supervisor) noteFinished(match job.Alarm) {
	if s.current().Ending == nil && !s.finished.Swap(true) {
		time.AfterFunc(s.spec.Policy.Grace, func() { s.end(cause{reason: job.ReasonDone, alarm: &match}) })
	}
}

// watch returns the job's output streams: the real ones, unless there is
// something to watch for.
func (s *supervisor) watch() (streams [2]*os.File, dog *watchdog.Watchdog, err error) {
	stdout, stderr := s.streams()
	if !s.spec.Watch.Wanted() {
		return [2]*os.File{stdout, stderr}, nil, nil
	}
	number := s.current().Attempt
	raise := func(reason job.Reason, alarm job.Alarm) {
		// An earlier attempt's output may still be draining, and a job's shutdown is often silent or noisy.
		if s.current().Attempt == number && !s.finished.Load() {
			s.end(cause{reason: reason, exitCode: job.ExitStopped, alarm: &alarm})
		}
	}
	spec := s.spec.Watch
	spec.Reachable = s.Runner.Reachable
	dog, streams, err = watchdog.New(spec, watchdog.Alarms{
		Matched: func(source, line string) { raise(job.ReasonMatched, job.Alarm{Source: source, Line: line}) },
		Done: func(source, line string) {
			if s.current().Attempt == number {
				s.noteFinished(job.Alarm{Source: source, Line: line})
			}
		},
		Stalled: func(quiet time.Duration) {
			raise(job.ReasonStalled, job.Alarm{Quiet: quiet, LastLines: s.dog.Load().LastLines()})
		},
		Quiet: func(quiet, limit time.Duration) {
			if s.current().Ending == nil && !s.finished.Load() {
				const text = watchdog.Warning + "%v; the run is stopped at %v"
				s.progress(job.Progress{Warning: fmt.Sprintf(text, quiet.Round(100*time.Millisecond), limit)})
			}
		},
		Warn:      s.Console.Warn,
		Suspended: func() bool { return s.Suspended(s.current().Main) },
	}, stdout, stderr)
	if err != nil {
		return streams, nil, err
	}
	for _, stream := range streams {
		if account := s.spec.As; account != nil {
			_ = stream.Chown(account.UID, account.GID) // only so that the job can open /dev/stderr
		}
	}
	s.dog.Store(dog)
	s.stopped = func() {
		s.stopped = nil
		s.passed = dog.Close()
		select {
		case <-s.passed:
		case <-time.After(outputWait):
		}
	}
	return streams, dog, nil
}
