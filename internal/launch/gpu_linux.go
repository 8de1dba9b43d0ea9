package launch

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/reserve"
)

const (
	gpuPoll = time.Second
	// reservedVar lists the tokens of the runs whose reservations a job lies within.
	reservedVar = "QUENCH_RESERVED"
	// gpusVar lists the job's GPUs as `quench gpu` numbers them.
	gpusVar = "QUENCH_GPUS"
)

// awaitGPUs returns true once the run has its GPUs and they are clean, and false if it has ended first.
func (s *supervisor) awaitGPUs(ctx context.Context, ended <-chan struct{}) bool {
	if s.spec.GPUs == 0 && s.spec.WaitGPU == nil {
		return true
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		select {
		case <-ended:
			cancel()
		case <-ctx.Done():
		}
	}()
	var deadline time.Time
	if s.spec.WaitGPU != nil {
		deadline = time.Now().Add(*s.spec.WaitGPU)
	}
	wait := s.reserveGPUs
	if s.gpus != nil {
		wait = s.awaitClean
	}
	err := wait(ctx, deadline)
	s.noteEndOfWait()
	_, timedOut := errors.AsType[reserve.TimeoutError](err)
	switch {
	case ctx.Err() != nil:
	case timedOut:
		s.Console.Warn(fmt.Errorf("the job was not started: %w; see: quench gpu", err))
		s.launcher.answer(started{Code: job.ExitStopped, Error: err.Error()})
		s.end(cause{reason: job.ReasonTimeLimit, exitCode: job.ExitStopped})
	case err != nil:
		s.Console.Warn(err)
		s.launcher.answer(started{Code: job.ExitFailed, Error: err.Error()})
		s.end(cause{reason: job.ReasonExited, exitCode: job.ExitFailed})
	}
	return err == nil && ctx.Err() == nil
}

func (s *supervisor) look(ctx context.Context) ([]job.Candidate, error) {
	return s.Candidates(ctx, os.LookupEnv, s.spec.GPUs > 0)
}

// reserveGPUs waits for the run's turn, and leaves the locks with the lease, which the guard has too.
func (s *supervisor) reserveGPUs(ctx context.Context, deadline time.Time) error {
	names := reserve.NewSockets()
	defer names.Close()
	run := s.current()
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // It is present since Linux 2.6.39.
	machine := reserve.Machine{Look: s.look, Suspended: s.isSuspended, UserName: s.UserName, Waiting: s.noteWait}
	taken, err := reserve.Take(ctx, names, machine, reserve.Request{
		Run: reserve.Run{UID: run.UID, Name: run.ID.Name()}, Token: tokenOf(run.ID), Enclosing: enclosingTokens(),
		PID: os.Getpid(), Arrival: uint64(now.Nano()), View: view(), Count: s.spec.GPUs, Deadline: deadline,
	})
	if err != nil {
		return err
	}
	s.saver.lease.keep(taken.Held)
	s.gpus = taken.GPUs
	env := s.gpuEnv()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.run.GPUEnv = env
	for _, gpu := range taken.GPUs {
		s.run.Reserved = append(s.run.Reserved, gpu.Index)
	}
	return nil
}

// awaitClean is for a restart. A reservation does not keep out a program that was started without quench.
func (s *supervisor) awaitClean(ctx context.Context, deadline time.Time) error {
	for ctx.Err() == nil {
		why := s.whyNotClean(ctx)
		if why == "" {
			return nil
		}
		if !deadline.IsZero() && time.Now().After(deadline) {
			return reserve.TimeoutError(why)
		}
		s.noteWait(why)
		select {
		case <-ctx.Done():
		case <-time.After(gpuPoll):
		}
	}
	return ctx.Err()
}

func (s *supervisor) whyNotClean(ctx context.Context) string {
	candidates, err := s.look(ctx)
	if err != nil {
		return "the GPUs: " + err.Error()
	}
	for _, mine := range s.gpus {
		i := slices.IndexFunc(candidates, func(c job.Candidate) bool { return c.Key == mine.Key })
		if i < 0 {
			return fmt.Sprintf("GPU %d (the driver no longer lists it)", mine.Index)
		}
		if busy := candidates[i].Busy; busy != "" {
			return fmt.Sprintf("GPU %d (%s)", mine.Index, busy)
		}
	}
	return ""
}

func (s *supervisor) isSuspended(pid int) bool {
	id, liveness := s.Identify(pid)
	return liveness == job.Alive && s.Suspended(id)
}

// noteWait records what is in the way. Only the first of those is worth a line in the job's output.
func (s *supervisor) noteWait(why string) {
	before := s.current().Waiting
	if before != why {
		s.update(func(run *job.Run) { run.Waiting = why })
	}
	if before == "" {
		s.Console.Warn(errors.New("waiting for " + why))
		s.tellLauncher(why)
	}
}

func (s *supervisor) noteEndOfWait() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.run.Waiting != "" && s.run.Attempt == 1 {
		s.run.Launched = time.Now()
	}
	s.run.Waiting = ""
}

// gpuEnv returns the variables that tell the job of its reservation.
func (s *supervisor) gpuEnv() []string {
	if len(s.gpus) == 0 {
		return nil
	}
	var entries, indexes []string
	for _, gpu := range s.gpus {
		entries = append(entries, gpu.Entry)
		indexes = append(indexes, strconv.Itoa(gpu.Index))
	}
	tokens := append(enclosingTokens(), tokenOf(s.current().ID))
	env := []string{reservedVar + "=" + strings.Join(tokens, " "), gpusVar + "=" + strings.Join(indexes, ",")}
	if s.spec.GPUs > 0 {
		env = append(env, s.gpus[0].Variable+"="+strings.Join(entries, ","))
	}
	return env
}

func tokenOf(id job.RunID) string { return strings.TrimPrefix(string(id), id.Name()+"@") }

func enclosingTokens() []string { return strings.Fields(os.Getenv(reservedVar)) }

// view returns all that decides which GPUs this process can see.
func view() string {
	mounts, _ := os.Readlink("/proc/self/ns/mnt") // Without it, the cgroup tells containers apart.
	parts := []string{strconv.Itoa(os.Geteuid()), mounts, string(cgroup.Scope())}
	for _, key := range append(attribute.VisibilityVars(), reservedVar) {
		if value, set := os.LookupEnv(key); set {
			parts = append(parts, key+"="+value)
		}
	}
	return strings.Join(parts, "\x00")
}
