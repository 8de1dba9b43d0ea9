package host

import (
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// pausePatience is how long Ctrl-S may hold up a hook.
const pausePatience = time.Second

// keepFlowing undoes Ctrl-S until done is called. A hook would otherwise be stuck at its next
// line, also behind a pipe to `tee`. The hook keeps its real output this way, and none is lost.
func keepFlowing(output *os.File) (done func()) {
	over, fd := make(chan struct{}), int(output.Fd())
	go func() {
		for awaitClosed(over, pausePatience); !isClosed(over); awaitClosed(over, pausePatience) {
			resume(fd)
			if tty, err := unix.Open("/dev/tty", unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
				resume(tty)
				_ = unix.Close(tty)
			}
		}
	}()
	return func() { close(over) }
}

// resume restarts a terminal that takes no output. It does nothing to any other file.
func resume(fd int) {
	if ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, 0); ready != 0 {
		return
	}
	// A process in the background is suspended for this, unless it has blocked TTOU.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var blocked, before unix.Sigset_t
	blocked.Val[0] = 1 << (unix.SIGTTOU - 1)
	if unix.PthreadSigmask(unix.SIG_BLOCK, &blocked, &before) != nil {
		return
	}
	// Linux restarts only what was stopped by this same call.
	_ = unix.IoctlSetInt(fd, unix.TCXONC, unix.TCOOFF)
	_ = unix.IoctlSetInt(fd, unix.TCXONC, unix.TCOON)
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil)
}
