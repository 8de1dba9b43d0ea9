package launch

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// leaseFD is where a guard inherits the holder of the run's lease.
const leaseFD = socketFD + 1

// lease holds a run's locks: the one by which other containers and machines see that it has a keeper, and its GPUs'.
//
// Each is sent to a socket and never received, so it stays open for as long as any keeper
// has that socket. A guard that was started before a lock was taken thus holds it too.
// And the supervisor can let go without closing a file, which on a dead mount would hang.
type lease struct {
	once           sync.Once
	sender, holder *os.File
	// unsent are the locks that only this process holds.
	unsent []*os.File
}

// newLease returns a lease that holds nothing yet, and never will if no socket can be had.
func newLease() *lease {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return &lease{}
	}
	return &lease{sender: os.NewFile(uintptr(fds[0]), "lease"), holder: os.NewFile(uintptr(fds[1]), "lease")}
}

// take takes the lease, unless that has been done. A run without one is only harder to conclude elsewhere.
func (l *lease) take(open func() (*os.File, error)) {
	l.once.Do(func() {
		file, err := open()
		if err != nil {
			return
		}
		if !l.send(file) {
			_ = os.Remove(file.Name()) // A lease that nobody holds would say that the run is dead.
		}
		_ = file.Close()
	})
}

// keep takes over some locks.
func (l *lease) keep(locks []*os.File) {
	for _, lock := range locks {
		if l.send(lock) {
			_ = lock.Close()
		} else {
			l.unsent = append(l.unsent, lock)
		}
	}
}

func (l *lease) send(file *os.File) (sent bool) {
	rights := unix.UnixRights(int(file.Fd()))
	const flags = unix.MSG_NOSIGNAL | unix.MSG_DONTWAIT
	return l.sender != nil && unix.Sendmsg(int(l.sender.Fd()), []byte{0}, rights, nil, flags) == nil
}

// leaveToGuard closes this process's share.
func (l *lease) leaveToGuard() { _ = l.holder.Close() }
