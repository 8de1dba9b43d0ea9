package sim

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/engines"
	"github.com/quench-run/quench/internal/job"
)

// engineTime is how long the engine takes to answer, and engineLimit how long a quench waits for one that hangs.
const engineTime, engineLimit = 30 * time.Millisecond, 5 * time.Second

// Container is one that the machine's Docker runs.
type Container struct {
	job.Container
	Name string
	// Start starts its first process. With Always, that is done again whenever that
	// dies, unless the engine has stopped it.
	Start  func() *Process
	Always bool

	first    *Process
	restarts int
	stopped  bool
}

// Run starts a container, and keeps to its policy until the machine halts.
func (m *Machine) Run(c *Container, halted <-chan struct{}) (follow func()) {
	start := func() *Process {
		first := c.Start()
		m.mu.Lock()
		defer m.mu.Unlock()
		c.first = first
		return first
	}
	first := start()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.containers = append(m.containers, c)
	return func() {
		for first != nil {
			<-first.Died()
			select {
			case <-halted:
				return
			case <-time.After(100 * time.Millisecond):
			}
			m.mu.Lock()
			c.stopped = c.stopped || !c.Always
			again := !c.stopped
			c.restarts++
			m.mu.Unlock()
			if !again {
				return
			}
			first = start()
		}
	}
}

// engine implements host.Engines.
type engine struct{ *view }

func (engine) Interest(kind job.Kind) job.Interest {
	return job.Interest{CgroupText: []string{string(kind)}}
}

func (engine) Usable(kind job.Kind) bool { return kind == job.Docker }

// find waits as long as the engine takes to answer.
func (e engine) find(id string) (*Container, error) {
	if e.during(e.Faults.EngineHangs) {
		time.Sleep(engineLimit)
		return nil, context.DeadlineExceeded
	}
	time.Sleep(engineTime)
	e.mu.Lock()
	defer e.mu.Unlock()
	i := slices.IndexFunc(e.containers, func(c *Container) bool { return c.ID == id || c.Name == id })
	if i < 0 || !e.self.Alive() {
		return nil, nil
	}
	return e.containers[i], nil
}

func (e engine) Inspect(_ context.Context, containers []job.Container) (states []job.ContainerState) {
	for _, asked := range containers {
		c, err := e.find(asked.ID)
		state := job.ContainerState{Err: err, Missing: c == nil && err == nil}
		if c != nil {
			e.mu.Lock()
			state = job.ContainerState{
				ID: c.ID, Name: c.Name, Running: !c.stopped, Restarts: c.restarts, Always: c.Always, Revives: c.Always,
			}
			if c.first != nil && c.first.Alive() {
				state.PID = c.first.PID
			}
			e.mu.Unlock()
		}
		states = append(states, state)
	}
	return states
}

// Stop counts as the signals of the quench that has asked for it, whose death does not end it.
func (e engine) Stop(_ context.Context, asked job.Container, _ job.ContainerState, grace time.Duration) error {
	c, err := e.find(asked.ID)
	if c == nil {
		return err
	}
	e.mu.Lock()
	c.stopped = true
	first := c.first
	e.mu.Unlock()
	e.Log(fmt.Sprintf("%v has the engine stop %s within %v", e.self, c.Name, grace))
	if first == nil || !first.Alive() {
		return nil
	}
	if grace > 0 {
		e.Acted(e.self, first, job.Term)
		first.OnSignal(job.Term)
	}
	select {
	case <-first.Died():
	case <-time.After(grace):
		e.Acted(e.self, first, job.Kill)
		e.Exit(first)
	}
	return nil
}

func (engine) ImageEnv(context.Context, job.Container, string) (job.Environ, error) { return "", nil }

func (engine) CancelInside(context.Context, job.Container, time.Duration, ...string) error {
	return nil
}

func (engine) Relay(engines.Witness, *job.Account) (*engines.Relay, error) { return nil, nil }
