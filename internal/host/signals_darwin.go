package host

import (
	"errors"
	"syscall"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// handle is only a PID: macOS has nothing better, so the microseconds after
// the check of identity are open to PID reuse.
type handle int

func openHandle(pid int) handle { return handle(pid) }

func (h handle) send(sig syscall.Signal) error { return syscall.Kill(int(h), sig) }

func (handle) close() {}

// Wait implements Exits.
func (s kernel) Wait(ids []job.ID, limit time.Duration) []job.ID { return s.poll(ids, limit) }

// KillCgroup implements Signals.
func (kernel) KillCgroup(string) error { return errors.ErrUnsupported }

// Adopt needs Linux.
func (kernel) Adopt(job.ID, job.Tag) (bool, error) { return false, nil }
