package host

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// handle refers to one process, whatever later becomes of its PID.
type handle struct{ pid, fd int }

// openHandle takes a pidfd (Linux 5.3), or else an open /proc folder, through
// which 5.1 can signal. Each is probed by use: vendors backport, and seccomp
// forbids.
func openHandle(pid int) handle {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		fd, err = unix.Open("/proc/"+strconv.Itoa(pid), unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	}
	if err != nil {
		fd = -1
	}
	return handle{pid, fd}
}

func (h handle) send(sig syscall.Signal) error {
	if h.fd >= 0 {
		if err := unix.PidfdSendSignal(h.fd, sig, nil, 0); err == nil || errors.Is(err, unix.ESRCH) {
			return err
		}
	}
	// Only the microseconds since the check of identity are open to PID reuse.
	return unix.Kill(h.pid, sig)
}

func (h handle) close() {
	if h.fd >= 0 {
		_ = unix.Close(h.fd)
	}
}

// Wait implements Exits. It does not check identities: waiting on a stranger
// costs no more than the time until the next look.
func (s kernel) Wait(ids []job.ID, limit time.Duration) (exited []job.ID) {
	var watched []job.ID
	var fds []unix.PollFd
	defer func() {
		for _, fd := range fds {
			_ = unix.Close(int(fd.Fd))
		}
	}()
	for _, id := range ids {
		fd, err := unix.PidfdOpen(id.PID, 0)
		if errors.Is(err, unix.ESRCH) {
			exited = append(exited, id)
			continue
		}
		if err != nil {
			return append(exited, s.poll(ids, limit)...)
		}
		one := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
		if n, _ := unix.Poll(one, 0); n > 0 {
			_ = unix.Close(fd)
			exited = append(exited, id)
			continue
		}
		watched = append(watched, id)
		fds = append(fds, one[0])
		if len(fds) == watchLimit {
			break
		}
	}
	if len(exited) > 0 {
		return exited
	}
	timeout := unix.NsecToTimespec(int64(max(limit, 0)))
	_, _ = unix.Ppoll(fds, &timeout, nil) // an interruption is an early return
	for i, fd := range fds {
		if fd.Revents != 0 {
			exited = append(exited, watched[i])
		}
	}
	return exited
}

// KillCgroup implements Signals. The file exists since Linux 5.14.
func (kernel) KillCgroup(dir string) error {
	file, err := os.OpenFile(filepath.Join(dir, "cgroup.kill"), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString("1")
	return errors.Join(err, file.Close())
}

// Adopt implements Signals. Where no tag can be set, the stop goes by lineage alone.
func (s kernel) Adopt(id job.ID, tag job.Tag) (bool, error) {
	var old unix.Rlimit
	permitted := unix.Prlimit(id.PID, unix.RLIMIT_LOCKS, nil, &old) == nil
	// A process that has just become a supervisor must keep its run's tag.
	if !permitted || job.TagOf(old.Cur).OfRun() {
		return false, nil
	}
	switch s.probe(id) {
	case job.Alive:
		return unix.Prlimit(id.PID, unix.RLIMIT_LOCKS, &unix.Rlimit{Cur: uint64(tag), Max: old.Max}, nil) == nil, nil
	case job.Dead:
		return false, nil
	default:
		return false, fmt.Errorf("pid %d could not be identified", id.PID)
	}
}
