package launch

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// leaseFD is where a guard inherits the holder of the run's lease.
const leaseFD = socketFD + 1

// lease holds the lock by which other containers and machines see that a run has a keeper.
//
// The locked file is sent to a socket and never received, so it stays open for as long as
// any keeper has that socket. A guard that was started before the file was made thus holds it
// too. And the supervisor can let go without closing a file, which on a dead mount would hang.
type lease struct {
	mu             sync.Mutex
	sender, holder *os.File
}

// newLease returns a lease that holds nothing yet, and never will if no socket can be had.
func newLease() *lease {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return &lease{}
	}
	return &lease{sender: os.NewFile(uintptr(fds[0]), "lease"), holder: os.NewFile(uintptr(fds[1]), "lease")}
}

// take takes the lease, unless that has been done. A run without one is only harder to conclude elsewhere.
func (l *lease) take(open func() (*os.File, error)) {
	l.mu.Lock()
	sender := l.sender
	l.sender = nil
	l.mu.Unlock()
	if sender == nil {
		return
	}
	defer sender.Close()
	file, err := open()
	if err != nil {
		return
	}
	if unix.Sendmsg(int(sender.Fd()), []byte{0}, unix.UnixRights(int(file.Fd())), nil, unix.MSG_NOSIGNAL) != nil {
		_ = os.Remove(file.Name()) // A lease that nobody holds would say that the run is dead.
	}
	_ = file.Close()
}

// leaveToGuard closes this process's share.
func (l *lease) leaveToGuard() { _ = l.holder.Close() }
