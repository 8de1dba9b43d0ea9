package sim

import (
	"context"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
)

// patience is how long a call waits for a keeper that says nothing, as the real one does.
const patience = 2 * time.Second

// Server answers for one run, from one process.
type Server struct {
	Process  *Process
	Describe func() job.Run
	Cancel   func(control.Request)

	finished chan struct{}
	receipt  job.Receipt
}

// Listener is a run's control socket. It is there for as long as any process has it open.
type Listener struct {
	machine *Machine
	holders []*Process
	server  *Server
}

// Listen opens the socket at an address.
func (m *Machine) Listen(a control.Address, p *Process) *Listener {
	m.mu.Lock()
	defer m.mu.Unlock()
	l := &Listener{machine: m, holders: []*Process{p}}
	m.listeners[a] = l
	return l
}

// Share lets another process inherit the socket.
func (l *Listener) Share(p *Process) {
	l.machine.mu.Lock()
	defer l.machine.mu.Unlock()
	l.holders = append(l.holders, p)
}

// Serve begins to answer requests.
func (l *Listener) Serve(s *Server) {
	l.machine.mu.Lock()
	defer l.machine.mu.Unlock()
	s.finished = make(chan struct{})
	l.server = s
}

// Finish closes the server's copy of the socket, and gives the receipt to all who wait for it.
func (l *Listener) Finish(s *Server, receipt job.Receipt) {
	l.machine.mu.Lock()
	defer l.machine.mu.Unlock()
	if !s.Process.Alive() {
		return
	}
	l.holders = slices.DeleteFunc(l.holders, func(p *Process) bool { return p == s.Process })
	l.server = nil
	s.receipt = receipt
	close(s.finished)
}

// state returns whether the socket is open, and who is answering on it.
func (l *Listener) state() (open bool, server *Server) {
	l.machine.mu.Lock()
	defer l.machine.mu.Unlock()
	if l.server != nil && l.server.Process.Alive() {
		server = l.server
	}
	return slices.ContainsFunc(l.holders, (*Process).Alive), server
}

type sockets struct{ *view }

func (s sockets) listener(a control.Address) *Listener {
	s.mu.Lock()
	l := s.listeners[a]
	s.mu.Unlock()
	if l == nil || !s.self.Alive() {
		return nil
	}
	if open, _ := l.state(); !open {
		return nil
	}
	return l
}

func (s sockets) Listens(a control.Address) bool { return s.listener(a) != nil }

func (s sockets) Send(a control.Address, request control.Request) (host.Call, error) {
	l := s.listener(a)
	if l == nil {
		return nil, control.ErrNobody
	}
	return &call{view: s.view, listener: l, address: a, request: request}, nil
}

type call struct {
	*view
	listener *Listener
	address  control.Address
	request  control.Request
	server   *Server
}

func (*call) Supervisor() int { return 0 }
func (*call) Close()          {}

func (c *call) Run() (job.Run, error) {
	for deadline := time.Now().Add(patience); c.server == nil; time.Sleep(tick / 2) {
		var open bool
		open, c.server = c.listener.state()
		switch {
		case !open:
			return job.Run{}, control.ErrHungUp
		case time.Now().After(deadline):
			return job.Run{}, control.ErrSilent
		}
	}
	if !c.server.Process.Alive() || c.self.UID != 0 && c.self.UID != c.address.UID {
		return job.Run{}, control.ErrHungUp
	}
	run := c.server.Describe()
	if !c.request.Concerns(run.ID) {
		return job.Run{}, control.ErrNobody
	}
	if c.request.Cancel != "" {
		c.Log(c.self.String() + " asks " + c.server.Process.String() + " to cancel its run")
		c.Acted(c.self, c.server.Process, job.Cancelled)
		c.server.Cancel(c.request)
	}
	return run, nil
}

func (c *call) Receipt(ctx context.Context, _ job.Steering) (job.Receipt, error) {
	select {
	case <-c.server.finished:
	case <-c.server.Process.Died():
	case <-ctx.Done():
		return job.Receipt{}, control.ErrSilent
	}
	select {
	case <-c.server.finished:
		return c.server.receipt, nil
	default:
		return job.Receipt{}, control.ErrHungUp
	}
}
