package engines

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// maxExecs is how many execs are remembered by their PID. The rest are still known by their variable.
const maxExecs = 256

// markExec adds the run's variable to an exec that is being made.
func (r *Relay) markExec(w http.ResponseWriter, request *http.Request, _ string) error {
	var config map[string]json.RawMessage
	var env []string
	err := json.NewDecoder(io.LimitReader(request.Body, maxAnswer)).Decode(&config)
	if given := config["Env"]; given != nil {
		err = json.Unmarshal(given, &env)
	}
	if err != nil || config == nil {
		return fmt.Errorf("the exec's settings cannot be read: %w", err)
	}
	// Text always encodes, and so does what has just been decoded.
	config["Env"], _ = json.Marshal(append(env, job.ExecVar+"="+string(r.witness.Current().ID)))
	body, _ := json.Marshal(config)
	request.Body = io.NopCloser(bytes.NewReader(body))
	request.ContentLength = int64(len(body))
	request.TransferEncoding = nil
	r.proxy.ServeHTTP(w, request)
	return nil
}

// execution is an exec as Docker describes it.
type execution struct {
	ContainerID string
	PID         int
	ExitCode    *int
}

// exec records the start of an exec in a container that is not the run's.
func (r *Relay) exec(w http.ResponseWriter, request *http.Request, id string) error {
	inspect := func() (execution, error) {
		ctx, cancel := context.WithTimeout(context.Background(), askLimit)
		defer cancel()
		return ask[execution](ctx, r.docker.api, http.MethodGet, "/exec/"+id+"/json", "")
	}
	about, err := inspect()
	if err != nil && !errors.Is(err, errNotFound) {
		return err
	}
	if err == nil && !r.owns(about.ContainerID) {
		exec := job.Exec{Container: r.container(about.ContainerID), From: r.witness.Now()}
		r.recordExec(exec)
		r.mu.Lock()
		settle := r.track()
		r.mu.Unlock()
		go func() {
			defer settle()
			r.followExec(exec, inspect)
		}()
	}
	r.proxy.ServeHTTP(w, request)
	return nil
}

// followExec waits to learn an exec's PID.
func (r *Relay) followExec(exec job.Exec, inspect func() (execution, error)) {
	for deadline := time.Now().Add(askLimit); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		about, err := inspect()
		if about.PID != 0 {
			exec.PID = about.PID
			exec.To = r.witness.Now()
			r.recordExec(exec)
		}
		if err != nil || about.PID != 0 || about.ExitCode != nil {
			return
		}
	}
}

// recordExec keeps, for each container, one entry with no PID. That says since when to look for the variable there.
func (r *Relay) recordExec(exec job.Exec) {
	r.witness.Note(func(run *job.Run) {
		known := slices.ContainsFunc(run.Execs, func(e job.Exec) bool { return e.ID == exec.ID })
		if exec.PID == 0 && known {
			return
		}
		execs := slices.Concat(run.Execs, []job.Exec{exec})
		if i := slices.IndexFunc(execs, func(e job.Exec) bool { return e.PID != 0 }); len(execs) > maxExecs && i >= 0 {
			execs = slices.Delete(execs, i, i+1)
		}
		run.Execs = execs
	})
}
