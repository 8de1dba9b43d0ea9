package nvidia

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/child"
)

// MPSPipeVar names the folder through which a client reaches its MPS daemon.
const MPSPipeVar = "CUDA_MPS_PIPE_DIRECTORY"

const (
	mpsControl  = "nvidia-cuda-mps-control"
	mpsAskLimit = time.Second
	// mpsDetachLimit is longer: the server first waits for work in flight.
	mpsDetachLimit = 10 * time.Second
)

// DetachMPS has the MPS daemon at pipeDir drop those of pids that are its
// clients. Ending a client with work in flight can hang or corrupt the others.
// exists reports whether a PID is one of this namespace.
func (b *Backend) DetachMPS(pipeDir string, pids []int, exists func(pid int) bool) (err error) {
	control := cmp.Or(b.offPath(mpsControl), mpsControl)
	tell := func(limit time.Duration, command string) ([]int, error) {
		c := child.Command{
			Args:    []string{control},
			Stdin:   strings.NewReader(command + "\n"),
			Timeout: limit,
			Unset:   []string{MPSPipeVar + "="},
		}
		if pipeDir != "" {
			c.Env = []string{MPSPipeVar + "=" + pipeDir}
		}
		out, err := b.runner.Output(context.Background(), c)
		var numbers []int
		for line := range strings.Lines(string(out)) {
			if n, err := strconv.Atoi(strings.TrimSpace(line)); err == nil {
				numbers = append(numbers, n)
			}
		}
		return numbers, err
	}
	detach := func(server, client int) error {
		status, err := tell(mpsDetachLimit, fmt.Sprintf("terminate_client %d %d", server, client))
		if err == nil && len(status) > 0 && status[0] != 0 {
			err = fmt.Errorf("CUDA error %d", status[0])
		}
		if err != nil {
			return fmt.Errorf("detach pid %d from MPS: %w", client, err)
		}
		return nil
	}
	servers, _ := tell(mpsAskLimit, "get_server_list") // most machines run no MPS
	for _, server := range servers {
		clients, listErr := tell(mpsAskLimit, fmt.Sprintf("get_client_list %d", server))
		err = errors.Join(err, listErr)
		if !exists(server) && slices.ContainsFunc(clients, func(pid int) bool { return !exists(pid) }) {
			foreign := fmt.Errorf("MPS server %d is in another PID namespace, so its clients cannot be told apart",
				server)
			err = errors.Join(err, foreign)
			continue
		}
		// The clients are detached at the same time, so that one which hangs does not hold up the rest.
		failures := make([]error, len(clients))
		var all sync.WaitGroup
		for i, client := range clients {
			if slices.Contains(pids, client) {
				all.Go(func() { failures[i] = detach(server, client) })
			}
		}
		all.Wait()
		err = errors.Join(err, errors.Join(failures...))
	}
	return err
}
