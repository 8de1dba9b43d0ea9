package stop

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// watchLimit is how many processes one wait watches. More descriptors would
// make the kernel grow this process's table of them, which takes milliseconds.
const watchLimit = 24

// System is the real Kernel.
type System struct {
	// Alive reports whether this very process still has a live thread.
	Alive func(job.ID) bool
}

// Now implements Kernel.
func (System) Now() time.Time { return time.Now() }

// Send implements Kernel. Every signal to a job's process passes through here.
func (s System) Send(id job.ID, signals ...job.Signal) error {
	if id.PID <= 1 && signals[0] != job.Cancelled && signals[0] != job.Cont || id.PID <= 0 || id.PID == os.Getpid() {
		return fmt.Errorf("signal pid %d: %w", id.PID, os.ErrPermission)
	}
	// The handle is taken first and the identity checked second. If the check
	// passes, the handle can only be of that process.
	h := openHandle(id.PID)
	defer h.close()
	if !s.Alive(id) {
		return os.ErrProcessDone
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

// Permitted reports whether this user may signal a process. It sends nothing.
func (System) Permitted(pid int) bool {
	return pid > 0 && !errors.Is(syscall.Kill(pid, 0), syscall.EPERM)
}

// poll waits without the kernel's help.
func (s System) poll(ids []job.ID, limit time.Duration) (exited []job.ID) {
	deadline := time.Now().Add(limit)
	for pause := time.Millisecond; ; pause = min(2*pause, 10*time.Second) {
		alive := 0
		for _, id := range ids {
			if !s.Alive(id) {
				exited = append(exited, id)
			} else if alive++; alive == watchLimit {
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
