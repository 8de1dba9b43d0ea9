package reserve

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// prefix is the same for every user and PID namespace. Only a network namespace has names of its own.
const prefix = "@quench/gpu/"

// Sockets keeps the names as abstract Unix sockets, which need no folder that all users may write to.
// Nobody accepts on them. A waiter connects only because the kernel then tells it when the socket closes.
type Sockets struct {
	// watched has a connection to each name that has been waited for, since a holder's queue never empties.
	watched map[string]*watch
	// closed has a value whenever one of those has been hung up.
	closed chan struct{}
}

type watch struct {
	conn *os.File
	over chan struct{}
}

// NewSockets returns the machine's names. The caller closes it; what it has held stays.
func NewSockets() *Sockets {
	return &Sockets{watched: map[string]*watch{}, closed: make(chan struct{}, 1)}
}

func socket() (int, error) {
	return unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
}

// Hold implements Names.
func (*Sockets) Hold(name string) (*os.File, error) {
	fd, err := socket()
	if err != nil {
		return nil, err
	}
	err = unix.Bind(fd, &unix.SockaddrUnix{Name: prefix + name})
	if errors.Is(err, unix.EADDRINUSE) {
		err = ErrTaken
	}
	if err == nil {
		err = unix.Listen(fd, unix.SOMAXCONN)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), name), nil
}

// List implements Names.
func (*Sockets) List() ([]string, error) { return List() }

// List returns all names that are held.
func List() (names []string, err error) {
	table, err := os.ReadFile("/proc/net/unix")
	for line := range strings.Lines(string(table)) {
		// A connection that waits in a socket's queue is listed under its name too, but has no inode yet.
		if before, name, ours := strings.Cut(line, " "+prefix); ours && !strings.HasSuffix(before, " 0") {
			names = append(names, strings.TrimSpace(name))
		}
	}
	return names, err
}

// Await implements Names.
func (s *Sockets) Await(ctx context.Context, names []string, limit time.Duration) {
	maps.DeleteFunc(s.watched, func(name string, w *watch) bool {
		select {
		case <-w.over:
		default:
			if slices.Contains(names, name) {
				return false
			}
		}
		_ = w.conn.Close()
		return true
	})
	for _, name := range names {
		if s.watched[name] == nil && !s.watch(name) { // It has gone already, or its queue is full.
			limit = min(limit, soon)
		}
	}
	select {
	case <-s.closed:
	case <-ctx.Done():
	case <-time.After(limit):
	}
}

func (s *Sockets) watch(name string) (connected bool) {
	fd, err := socket()
	if err != nil {
		return false
	}
	if unix.Connect(fd, &unix.SockaddrUnix{Name: prefix + name}) != nil {
		_ = unix.Close(fd)
		return false
	}
	w := &watch{conn: os.NewFile(uintptr(fd), name), over: make(chan struct{})}
	s.watched[name] = w
	go func() {
		_, err := w.conn.Read(make([]byte, 1))
		close(w.over)
		if errors.Is(err, os.ErrClosed) {
			return
		}
		select {
		case s.closed <- struct{}{}:
		default:
		}
	}()
	return true
}

// Close ends the watches.
func (s *Sockets) Close() {
	for _, w := range s.watched {
		_ = w.conn.Close()
	}
}
