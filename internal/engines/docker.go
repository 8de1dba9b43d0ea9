package engines

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// maxAnswer bounds what is read of an engine's answer.
const maxAnswer = 64 << 20

var errNotFound = errors.New("not found")

// api is an HTTP service that speaks JSON.
type api struct {
	name, base, token string
	transport         *http.Transport
}

// call sends body, unless that is empty, and returns the answer.
func (a api) call(ctx context.Context, method, path, body string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, method, a.base+path, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	if a.token != "" {
		request.Header.Set("Authorization", "Bearer "+a.token)
	}
	response, err := a.transport.RoundTrip(request)
	if err != nil {
		return nil, fmt.Errorf("%s did not answer: %w", a.name, err)
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s did not answer: %w", a.name, err)
	case response.StatusCode == http.StatusNotFound:
		return nil, fmt.Errorf("%s: %s: %w", a.name, path, errNotFound)
	case response.StatusCode >= http.StatusBadRequest:
		var failure struct{ Message string }
		_ = json.Unmarshal(answer, &failure) // The status is then all that there is to say.
		return nil, fmt.Errorf("%s answered %s: %.300s", a.name, response.Status, failure.Message)
	}
	return answer, nil
}

// ask is call for an answer of a known form.
func ask[T any](ctx context.Context, a api, method, path, body string) (value T, err error) {
	answer, err := a.call(ctx, method, path, body)
	if err == nil {
		err = json.Unmarshal(bytes.TrimSpace(answer), &value)
	}
	return value, err
}

// docker is one Docker engine. Its paths name no version, so that each engine takes them for its own.
type docker struct{ api }

func (e *Engines) docker(c job.Container) docker {
	socket := c.Socket
	if socket == "" {
		socket = e.Socket()
	}
	dial := func(ctx context.Context, _, _ string) (conn net.Conn, err error) {
		if socket == "" {
			return nil, job.ErrNotMine
		}
		if c.For == 0 {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		}
		dialled := make(chan net.Conn, 1)
		err = e.machine.As(c.For, func() error {
			conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
			dialled <- conn
			return err
		})
		if err != nil {
			return nil, err
		}
		return <-dialled, nil
	}
	transport := &http.Transport{DialContext: dial, DisableKeepAlives: true, DisableCompression: true}
	return docker{api{name: "Docker", base: "http://docker", transport: transport}}
}

// inspection is a container as Docker and Podman describe it.
type inspection struct {
	ID, Name, Image string
	RestartCount    int
	State           struct {
		Running, Restarting, Paused bool
		PID                         int
		StartedAt, FinishedAt       string
	}
	Config struct {
		Env          []string
		AttachStdout bool
	}
	HostConfig struct{ RestartPolicy struct{ Name string } }
}

func (i inspection) state() job.ContainerState {
	policy := i.HostConfig.RestartPolicy.Name
	return job.ContainerState{
		ID: i.ID, Name: strings.TrimPrefix(i.Name, "/"), Image: i.Image,
		Running: i.State.Running || i.State.Restarting || i.State.Paused, PID: i.State.PID,
		StartedAt: i.State.StartedAt, Restarts: i.RestartCount, Always: policy == "always",
		Revives: policy != "" && policy != "no", Attached: i.Config.AttachStdout,
		Env: job.Environ(strings.Join(i.Config.Env, "\x00")),
		// One that has never ended has the year 1 there. A start by hand sets the count back.
		Reused: i.State.FinishedAt > "1" && i.RestartCount == 0,
	}
}

func (d docker) inspect(ctx context.Context, id string) job.ContainerState {
	i, err := ask[inspection](ctx, d.api, http.MethodGet, "/containers/"+url.PathEscape(id)+"/json", "")
	switch {
	case errors.Is(err, errNotFound):
		return job.ContainerState{Missing: true}
	case errors.Is(err, fs.ErrPermission) || errors.Is(err, job.ErrNotMine):
		return job.ContainerState{Err: job.ErrNotMine}
	case err != nil:
		return job.ContainerState{Err: err}
	}
	return i.state()
}

// stop sends the container's own StopSignal, and lets --rm act. A signal sent any other way would have it restarted.
func (d docker) stop(ctx context.Context, id string, always bool, seconds string) error {
	path := "/containers/" + url.PathEscape(id)
	var updateErr error
	if always { // It would come back with the engine.
		_, updateErr = d.call(ctx, http.MethodPost, path+"/update", `{"RestartPolicy": {"Name": "no"}}`)
	}
	_, err := d.call(ctx, http.MethodPost, path+"/stop?t="+seconds, "")
	if err = cmp.Or(err, updateErr); errors.Is(err, errNotFound) {
		return nil
	}
	return err
}

// CancelInside runs `quench cancel` with these arguments among the processes of a Docker container, from a
// second container. No call of Docker's ends an exec, and a user may not signal the container's processes.
func (e *Engines) CancelInside(ctx context.Context, c job.Container, grace time.Duration, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, grace+stopSlack)
	defer cancel()
	d := e.docker(c)
	state := d.inspect(ctx, c.ID)
	self, err := os.Executable()
	if err = cmp.Or(state.Err, err); err != nil || !state.Running {
		return err
	}
	type mount struct {
		Type, Source, Target string
		ReadOnly             bool
	}
	type hostConfig struct {
		PidMode, NetworkMode string
		CapAdd               []string
		Mounts               []mount
	}
	command := []string{
		"/.quench",
		"cancel",
		"--config",
		"/dev/null",
		"--yes",
		"--user",
		"all",
		"--grace",
		grace.String(),
	}
	// It holds only plain values, so it always encodes.
	body, _ := json.Marshal(struct {
		Image, User     string
		Entrypoint, Env []string
		HostConfig      hostConfig
	}{
		Image:      state.Image,
		User:       "0",
		Entrypoint: slices.Concat(command, args),
		Env:        []string{"NVIDIA_VISIBLE_DEVICES=void"},
		HostConfig: hostConfig{
			PidMode: "container:" + c.ID, NetworkMode: "none", CapAdd: []string{"SYS_PTRACE"},
			Mounts: []mount{{Type: "bind", Source: self, Target: "/.quench", ReadOnly: true}},
		},
	})
	return d.runOnce(ctx, string(body))
}

// runOnce runs a container to its end, and removes it.
func (d docker) runOnce(ctx context.Context, config string) error {
	created, err := ask[struct{ ID string }](ctx, d.api, http.MethodPost, "/containers/create", config)
	if err != nil {
		return err
	}
	path := "/containers/" + created.ID
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), askLimit)
		defer cancel()
		_, _ = d.call(ctx, http.MethodDelete, path+"?force=1&v=1", "") // One that stays has exited, and does no harm.
	}()
	if _, err := d.call(ctx, http.MethodPost, path+"/start", ""); err != nil {
		return err
	}
	exit, err := ask[struct{ StatusCode int }](ctx, d.api, http.MethodPost, path+"/wait", "")
	if err == nil && exit.StatusCode != 0 {
		return fmt.Errorf("the quench that was run beside it exited with %d", exit.StatusCode)
	}
	return err
}
