package control

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/quench-run/quench/internal/job"
)

const (
	maxRequest  = 64 << 10
	maxWarnings = 100
)

// ErrNameTaken means that a live run of the same user has the name.
var ErrNameTaken = errors.New("the name is taken")

// Server answers for one run.
type Server struct {
	listener *net.UnixListener
	answers  sync.WaitGroup
	finished chan struct{}

	mu       sync.Mutex
	waiting  job.Progress
	warnings []job.Progress
	receipt  job.Receipt
}

// Listen claims a run's address.
func Listen(a Address) (*Server, error) {
	// A socket that is bound and does not listen may be a supervisor's that is about to, or a stranger's.
	deadline := time.Now().Add(busyWait)
	for {
		listener, err := net.ListenUnix("unix", a.socket("run"))
		if err == nil {
			return &Server{listener: listener, finished: make(chan struct{})}, nil
		}
		if !errors.Is(err, syscall.EADDRINUSE) {
			return nil, fmt.Errorf("open the control socket: %w", err)
		}
		uid, err := listenerOf(a.socket("run").Name)
		switch {
		case err == nil && uid == a.UID:
			return nil, ErrNameTaken
		// Abstract names have no permissions. A stranger who sits on this one must not keep the run from starting.
		case err == nil || time.Now().After(deadline):
			return nil, errors.New("another user holds this run's control socket, so a cancel will stop the job itself")
		}
		time.Sleep(busyWait / 20)
	}
}

// File returns a copy of the listening socket, for a guard to inherit.
func (s *Server) File() (*os.File, error) {
	// net.Listener.File would put the socket in blocking mode when it is passed on.
	raw, err := s.listener.SyscallConn()
	if err != nil {
		return nil, err
	}
	var copied int
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	controlErr := raw.Control(func(fd uintptr) { copied, err = syscall.Dup(int(fd)) })
	err = errors.Join(err, controlErr)
	if err != nil {
		return nil, fmt.Errorf("copy the control socket: %w", err)
	}
	syscall.CloseOnExec(copied)
	return os.NewFile(uintptr(copied), "control"), nil
}

// Inherit takes over a socket from File.
func Inherit(file *os.File) (*Server, error) {
	defer file.Close()
	listener, err := net.FileListener(file)
	unixListener, ok := listener.(*net.UnixListener)
	if !ok {
		return nil, fmt.Errorf("inherit the control socket: %w", errors.Join(err, syscall.ENOTSOCK))
	}
	return &Server{listener: unixListener, finished: make(chan struct{})}, nil
}

// Serve answers requests in the background, until Finish.
func (s *Server) Serve(current func() job.Run, cancel func(Request)) {
	s.answers.Go(func() {
		for {
			conn, err := s.listener.AcceptUnix()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if err != nil {
				time.Sleep(heartbeat) // out of descriptors, perhaps
				continue
			}
			s.answers.Go(func() {
				defer conn.Close()
				s.answer(conn, current, cancel)
			})
		}
	})
}

func (s *Server) answer(conn *net.UnixConn, current func() job.Run, cancel func(Request)) {
	if uid, err := peerUID(conn); err != nil || uid != 0 && uid != os.Geteuid() {
		return
	}
	encoder := json.NewEncoder(conn)
	send := func(e event) bool {
		return conn.SetWriteDeadline(time.Now().Add(patience)) == nil && encoder.Encode(e) == nil
	}
	if err := conn.SetReadDeadline(time.Now().Add(patience)); err != nil {
		return
	}
	var request Request
	if err := json.NewDecoder(io.LimitReader(conn, maxRequest)).Decode(&request); err != nil {
		return
	}
	run := current()
	stop := request.Cancel != "" && request.Concerns(run.ID)
	if stop {
		cancel(request)
	}
	if !send(event{Run: &run}) || !stop {
		return
	}
	tick := time.NewTicker(heartbeat)
	defer tick.Stop()
	for warned := 0; ; {
		select {
		case <-s.finished:
			send(event{Receipt: &s.receipt})
			return
		case <-tick.C:
		}
		s.mu.Lock()
		news := append(slices.Clone(s.warnings[warned:]), s.waiting)
		warned = len(s.warnings)
		s.mu.Unlock()
		if !send(event{Progress: news}) {
			return
		}
	}
}

// Progress passes news on to those who wait for the run to end.
func (s *Server) Progress(p job.Progress) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p.Warning == "" {
		s.waiting = p
	} else if len(s.warnings) < maxWarnings {
		s.warnings = append(s.warnings, p)
	}
}

// Finish frees the name, and then gives the receipt to all who wait for it.
func (s *Server) Finish(receipt job.Receipt) {
	_ = s.listener.Close()
	s.receipt = receipt
	close(s.finished)
	s.answers.Wait()
}
