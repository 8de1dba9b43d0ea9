package nvidia

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/child"
)

// MPSPipeVar names the folder through which a client reaches its MPS daemon.
const MPSPipeVar = "CUDA_MPS_PIPE_DIRECTORY"

const (
	mpsAskLimit = time.Second
	// mpsDetachLimit is longer: the server first waits for work in flight.
	mpsDetachLimit = 10 * time.Second
)

// DetachMPS has the MPS daemon at pipeDir drop those of pids that are its
// clients. Ending a client with work in flight can hang or corrupt the others.
// exists reports whether a PID is one of this namespace.
func (b *Backend) DetachMPS(pipeDir string, pids []int, exists func(pid int) bool) (err error) {
	tell := func(limit time.Duration, command string) ([]int, error) {
		c := child.Command{
			Args:    []string{"nvidia-cuda-mps-control"},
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
		for _, client := range clients {
			if !slices.Contains(pids, client) {
				continue
			}
			status, detachErr := tell(mpsDetachLimit, fmt.Sprintf("terminate_client %d %d", server, client))
			if detachErr == nil && len(status) > 0 && status[0] != 0 {
				detachErr = fmt.Errorf("CUDA error %d", status[0])
			}
			if detachErr != nil {
				return errors.Join(err, fmt.Errorf("detach pid %d from MPS: %w", client, detachErr))
			}
		}
	}
	return err
}
