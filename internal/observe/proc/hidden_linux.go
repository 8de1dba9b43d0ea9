package proc

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// Under hidepid, /proc hides not only other users' processes but also one's own
// that are not dumpable. System calls still tell a little about those.

// Hidden reports whether a process is alive that /proc does not show.
func (t *Table) Hidden(pid int) bool {
	return unix.Faccessat(t.root, at(pid, "stat"), unix.R_OK, 0) != nil && exists(pid) && !exited(pid)
}

// exited reports whether a process is known to be a zombie.
func exited(pid int) bool {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return errors.Is(err, unix.ESRCH)
	}
	defer unix.Close(fd)
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
	return ready > 0
}

// hiddenStat describes a hidden process of the caller's that has a run's tag.
//
// Its start time cannot be read, so the tag stands in for that: a PID that has
// been reused, and has the same tag, is still of the same run. The leader of its
// session stands in for its parent, which keeps it beneath a shared daemon.
func (t *Table) hiddenStat(pid int) (s stat, ok bool) {
	var limit unix.Rlimit
	if !t.hides || unix.Prlimit(pid, unix.RLIMIT_LOCKS, nil, &limit) != nil || !job.TagOf(limit.Cur).OfRun() {
		return s, false
	}
	// Signal 0 sends nothing, and fails for the id of a thread.
	if unix.Tgkill(pid, pid, 0) != nil || !t.Hidden(pid) {
		return s, false
	}
	s = stat{comm: []byte("hidden"), state: '?', threads: 1, start: limit.Cur, hidden: true}
	s.pgid, _ = unix.Getpgid(pid)
	s.sid, _ = unix.Getsid(pid)
	if s.sid != pid {
		s.ppid = s.sid
	}
	return s, true
}
