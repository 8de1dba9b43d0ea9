package host

import (
	"errors"
	"io"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	relayPause = 50 * time.Millisecond
	// relayLimit is how long a reader may take no output before the rest is left unwritten.
	relayLimit = time.Second
)

// Unread reports whether output is a pipe with no reader, or a terminal that has
// hung up. A hook would die of its first word there.
func Unread(output *os.File) bool {
	if output == nil {
		return false
	}
	fds := []unix.PollFd{{Fd: int32(output.Fd())}}
	_, _ = unix.Poll(fds, 0) // A failure reports nothing.
	return fds[0].Revents&(unix.POLLERR|unix.POLLHUP) != 0
}

// IsPipe reports whether a file is a pipe.
func IsPipe(file *os.File) bool {
	info, err := file.Stat()
	return err == nil && info.Mode()&os.ModeNamedPipe != 0
}

// Relay copies what is appended to a file to an output, and closes the file after
// that. stop waits for the rest, for as long as the output keeps taking it.
func Relay(from, to *os.File) (stop func()) {
	stopped, finished := make(chan struct{}), make(chan struct{})
	// end is where the file ended when it was stopped. A daemon may go on writing to it.
	var end, copied atomic.Int64
	go func() {
		defer close(finished)
		defer from.Close()
		for {
			last := isClosed(stopped)
			n, err := io.CopyN(to, from, 4096)
			passed := copied.Add(n) >= end.Load()
			if err != nil && !errors.Is(err, io.EOF) || last && (passed || n == 0) {
				return
			}
			if n == 0 {
				awaitClosed(stopped, relayPause)
			}
		}
	}()
	return func() {
		if info, err := from.Stat(); err == nil {
			end.Store(info.Size())
		}
		close(stopped)
		for before := int64(-1); copied.Load() != before; {
			before = copied.Load()
			awaitClosed(finished, relayLimit)
		}
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func awaitClosed(c <-chan struct{}, limit time.Duration) {
	select {
	case <-c:
	case <-time.After(limit):
	}
}
