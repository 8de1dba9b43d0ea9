package host

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// watchLimit is how many processes one wait watches. More descriptors would
// make the kernel grow this process's table of them, which takes milliseconds.
const watchLimit = 24

// kernel is the real Signals and Exits.
type kernel struct {
	probe  func(job.ID) job.Liveness
	runner *child.Runner
}

// Send implements Signals. Every signal to a job's process passes through here.
func (s kernel) Send(id job.ID, signals ...job.Signal) error {
	// PID 1 of a container may be a supervisor, which can be woken and told of a cancel.
	harmless := signals[0] == job.Cancelled || signals[0] == job.Cont
	if id.PID <= 0 || id.PID == 1 && !harmless || id.PID == os.Getpid() {
		return fmt.Errorf("signal pid %d: %w", id.PID, os.ErrPermission)
	}
	// The handle is taken first and the identity checked second. If the check
	// passes, the handle can only be of that process.
	h := openHandle(id.PID)
	defer h.close()
	switch s.probe(id) {
	case job.Dead:
		return os.ErrProcessDone
	case job.Uncertain:
		return s.sendToChild(id, signals)
	case job.Alive:
	}
	for i, sig := range signals {
		switch err := h.send(syscall.Signal(sig)); {
		case errors.Is(err, syscall.ESRCH) && i > 0:
			return nil
		case errors.Is(err, syscall.ESRCH):
			return os.ErrProcessDone
		case err != nil:
			return fmt.Errorf("send %v to pid %d: %w", sig, id.PID, err)
		}
	}
	return nil
}

// KillGroup implements Signals. To kill, the groups 0 and 1 would mean this process's own, and everything.
func (kernel) KillGroup(pgid int) error {
	if pgid <= 1 || pgid == syscall.Getpgrp() {
		return fmt.Errorf("kill the group %d: %w", pgid, os.ErrPermission)
	}
	return syscall.Kill(-pgid, syscall.SIGKILL)
}

// sendToChild needs no /proc: the PID of a child cannot be reused until its parent has reaped it.
func (s kernel) sendToChild(id job.ID, signals []job.Signal) error {
	own := s.runner.Child(id.PID)
	if own == nil {
		return fmt.Errorf("pid %d was not signalled, since it could not be identified", id.PID)
	}
	for _, sig := range signals {
		own.Signal(syscall.Signal(sig))
	}
	return nil
}

// Permitted implements Exits. It sends nothing.
func (kernel) Permitted(pid int) bool {
	return pid > 0 && !errors.Is(syscall.Kill(pid, 0), syscall.EPERM)
}

// poll waits without the kernel's help.
func (s kernel) poll(ids []job.ID, limit time.Duration) (exited []job.ID) {
	deadline := time.Now().Add(limit)
	for pause := time.Millisecond; ; pause = min(2*pause, 10*time.Second) {
		alive := 0
		for _, id := range ids {
			if s.probe(id) == job.Dead {
				exited = append(exited, id)
				continue
			}
			alive++
			if alive == watchLimit {
				break
			}
		}
		left := time.Until(deadline)
		if len(exited) > 0 || left <= 0 {
			return exited
		}
		time.Sleep(min(pause, left))
	}
}
