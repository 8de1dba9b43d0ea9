package launch

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/quench-run/quench/internal/job"
)

const gpuPoll = time.Second

// awaitGPUs returns true once the job's devices have no other job on them, and
// false if the run has ended first. waiting is called if there is a wait.
func (k *keeper) awaitGPUs(ctx context.Context, ended <-chan struct{}, limit time.Duration, waiting func()) bool {
	deadline := time.Now().Add(limit)
	for first := true; ; first = false {
		answer := make(chan string, 1)
		go func() { answer <- k.GPUsBusy(ctx, os.LookupEnv) }()
		var busy string
		select {
		case <-ended:
			return false
		case busy = <-answer:
		}
		if busy == "" {
			return true
		}
		if time.Until(deadline) <= 0 {
			k.Console.Warn(fmt.Errorf("the job was not started: gave up waiting for %s; see: quench gpu", busy))
			k.end(cause{reason: job.ReasonTimeLimit, exitCode: job.ExitStopped})
			return false
		}
		if first {
			k.update(func(*job.Run) {})
			k.Console.Warn(fmt.Errorf("waiting up to %v for %s", limit, busy))
			waiting()
		}
		select {
		case <-ended:
			return false
		case <-time.After(min(gpuPoll, time.Until(deadline))):
		}
	}
}
