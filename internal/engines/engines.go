// Package engines talks to what runs containers: Docker over its socket, Podman
// through its command, and Kubernetes through its API. Every call has a deadline.
package engines

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

const (
	// askLimit is how long an engine gets to answer a question.
	askLimit = 5 * time.Second
	// stopSlack is how long it gets, beyond the grace, to say that it has stopped a container.
	stopSlack = 20 * time.Second
	// atOnce bounds the questions that are in flight together.
	atOnce = 16
)

// Machine is what it takes to act for another user, and to read a container's monitor.
type Machine interface {
	Read(pid int) (*job.Process, error)
	As(uid int, do func() error) error
	Account(uid int) job.Account
	Boot() string
}

// Engines are those of this machine.
type Engines struct {
	runner  *child.Runner
	machine Machine
	// Socket is that of the caller's Docker engine, or "" if there is none that the caller may use.
	Socket    func() string
	hasPodman func() bool
}

// New looks for no engine until one is needed.
func New(runner *child.Runner, machine Machine) *Engines {
	e := &Engines{runner: runner, machine: machine}
	e.Socket = sync.OnceValue(e.findSocket)
	e.hasPodman = sync.OnceValue(func() bool {
		_, err := runner.LookPath("podman")
		return err == nil
	})
	return e
}

// Interest selects the processes of all containers of one engine.
func (e *Engines) Interest(engine job.Kind) job.Interest {
	switch {
	case engine == job.Docker:
		return job.Interest{CgroupText: []string{"docker"}}
	case engine == job.Pod:
		return job.Interest{CgroupText: []string{"pod"}}
	case e.hasPodman():
		return job.Interest{CgroupText: []string{"libpod"}, Text: []string{"conmon"}}
	}
	return job.Interest{}
}

// Usable reports, without opening a socket, whether the caller has Docker or Podman.
func (e *Engines) Usable(engine job.Kind) bool {
	return engine == job.Docker && e.Socket() != "" || engine == job.Podman && e.hasPodman()
}

// Inspect asks about containers. For Docker and Podman, an id may be a name instead.
func (e *Engines) Inspect(ctx context.Context, containers []job.Container) []job.ContainerState {
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	pods := sync.OnceValue(func() podList { return e.listPods(ctx) })
	states := make([]job.ContainerState, len(containers))
	turns := make(chan struct{}, atOnce)
	var all sync.WaitGroup
	for i, c := range containers {
		all.Go(func() {
			turns <- struct{}{}
			defer func() { <-turns }()
			switch c.Engine {
			case job.Pod:
				states[i] = pods().state(c.ID, time.Now())
			case job.Podman:
				states[i] = e.inspectPodman(ctx, c)
			default:
				states[i] = e.docker(c).inspect(ctx, c.ID)
			}
		})
	}
	all.Wait()
	return states
}

// ImageEnv returns the variables that a container's image has of itself.
func (e *Engines) ImageEnv(ctx context.Context, c job.Container, image string) (job.Environ, error) {
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	switch c.Engine {
	case job.Podman:
		output, err := e.podman(ctx, c, "image", "inspect", "--format", "{{json .Config.Env}}", "--", image)
		if err != nil {
			return "", err
		}
		var found inspection
		err = json.Unmarshal(output, &found.Config.Env)
		return found.state().Env, err
	case job.Docker:
		found, err := ask[inspection](ctx, e.docker(c).api, http.MethodGet, "/images/"+url.PathEscape(image)+"/json", "")
		return found.state().Env, err
	default: // Kubernetes does not describe images.
		return "", nil
	}
}

// Stop has a container's engine stop it for good. That the call returns proves nothing.
func (e *Engines) Stop(ctx context.Context, c job.Container, state job.ContainerState, grace time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, grace+stopSlack)
	defer cancel()
	seconds := fmt.Sprint(int64(math.Ceil(grace.Seconds())))
	switch c.Engine {
	case job.Pod:
		return e.deletePod(ctx, c.ID, state.Name, seconds)
	case job.Podman:
		_, err := e.podman(ctx, c, "stop", "--ignore", "--time", seconds, c.ID)
		return err
	default:
		return e.docker(c).stop(ctx, c.ID, state.Always, seconds)
	}
}
