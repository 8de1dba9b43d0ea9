package engines

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// podman runs a command of the Podman that has a container. Its conmon has the command
// line that finds the same storage. That is the word of conmon's user, so it runs as that user.
func (e *Engines) podman(ctx context.Context, c job.Container, args ...string) ([]byte, error) {
	command := child.Command{Args: []string{"podman"}, Unset: []string{"CONTAINER_HOST=", "CONTAINER_CONNECTION="}}
	if c.Monitor != 0 {
		monitor, err := e.machine.Read(c.Monitor)
		if err != nil {
			return nil, err
		}
		if err := e.likeMonitor(&command, monitor, c.ID); err != nil {
			return nil, err
		}
	}
	command.Args = append(command.Args, args...)
	return e.runner.Output(ctx, command)
}

func (e *Engines) likeMonitor(command *child.Command, monitor *job.Process, id string) error {
	if monitor == nil {
		return errMonitorGone
	}
	if watched, _ := monitor.Monitored(); watched.ID != id {
		return errMonitorGone
	}
	if self := os.Geteuid(); monitor.UID != self && self != 0 {
		return job.ErrNotMine
	} else if monitor.UID != self {
		command.As = new(e.machine.Account(monitor.UID))
		command.Unset = append(command.Unset, "XDG_")
	}
	for _, key := range []string{"HOME", "XDG_RUNTIME_DIR"} {
		if value := monitor.Env.Get(key); value != "" {
			command.Env = append(command.Env, key+"="+value)
		}
	}
	if own := podmanOf(monitor.Args); len(own) > 0 {
		command.Args = own
	}
	return nil
}

var errMonitorGone = fmt.Errorf("its conmon: %w", os.ErrNotExist)

// podmanOf returns the program and the options with which a conmon will have its container cleaned up.
func podmanOf(args []string) (command []string) {
	for i, arg := range args[:len(args)-1] {
		if arg == "--exit-command" || arg == "--exit-command-arg" {
			command = append(command, args[i+1])
		}
	}
	return command[:max(slices.Index(command, "container"), 0)]
}

func (e *Engines) inspectPodman(ctx context.Context, c job.Container) job.ContainerState {
	output, err := e.podman(ctx, c, "container", "inspect", "--", c.ID)
	var found []inspection
	if err == nil {
		err = json.Unmarshal(output, &found)
	}
	switch {
	case err != nil && strings.Contains(err.Error(), "no such container") || err == nil && len(found) == 0:
		return job.ContainerState{Missing: true}
	case err != nil:
		return job.ContainerState{Err: err}
	}
	state := found[0].state()
	state.Running = state.Running || state.PID != 0 // It has a state of its own for a container that is stopping.
	state.Always = false                            // It has no daemon that could start it again.
	return state
}
