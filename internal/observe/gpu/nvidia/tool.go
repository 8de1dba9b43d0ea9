package nvidia

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

const smi = "nvidia-smi"

// These exit codes of nvidia-smi mean that it never reached the driver.
const (
	exitNoPermission = 4
	exitNoLibrary    = 12
	exitBlocked      = 17
)

// errLost is how nvidia-smi answers for all GPUs when one of them is lost.
var errLost = errors.New("GPU is lost")

// usualPlaces are where the driver's programs are put by distributions, WSL2,
// container images, GKE, NVIDIA's GPU Operator and NixOS.
func usualPlaces() []string {
	return []string{
		"/usr/bin", "/usr/local/bin", "/usr/sbin", "/opt/bin", "/usr/lib/wsl/lib", "/usr/local/nvidia/bin",
		"/home/kubernetes/bin/nvidia/bin", "/run/nvidia/driver/usr/bin", "/run/current-system/sw/bin",
	}
}

// offPath returns the path of one of the driver's programs if PATH does not lead to it, as
// under cron or Slurm's health check, but one of the usual places does. Otherwise it returns "".
func (b *Backend) offPath(program string) string {
	if _, err := b.runner.LookPath(program); err == nil {
		return ""
	}
	for _, dir := range usualPlaces() {
		path := filepath.Join(b.root, dir, program)
		if b.runner.Reachable(path) != nil {
			continue
		}
		if _, err := exec.LookPath(path); err == nil {
			return path
		}
	}
	return ""
}

// Query runs one CSV query.
func (b *Backend) Query(ctx context.Context, query string, only ...string) ([]byte, error) {
	return b.run(ctx, append([]string{query, "--format=csv,noheader,nounits"}, only...)...)
}

// run runs nvidia-smi. While an earlier one is stuck in the driver it
// starts no more: each would be another unkillable process.
func (b *Backend) run(ctx context.Context, args ...string) ([]byte, error) {
	b.mu.Lock()
	stuck := b.stuck
	b.mu.Unlock()
	if stuck != nil {
		select {
		case <-stuck:
		case <-time.After(10 * time.Millisecond): // a KILL that was only just sent needs a moment to work
			return nil, fmt.Errorf("nvidia-smi: %w, and is still stuck", child.ErrTimeout)
		}
	}
	result, err := b.runner.Run(ctx, child.Command{Args: append([]string{cmp.Or(b.offPath(smi), smi)}, args...)})
	switch {
	case errors.Is(err, exec.ErrNotFound):
		return nil, fmt.Errorf("nvidia-smi is not on PATH or in the usual places, so %w", job.ErrCannotAsk)
	case errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.ENOEXEC):
		return nil, fmt.Errorf("%w, so %w", err, job.ErrCannotAsk)
	case errors.Is(err, child.ErrTimeout):
		b.mu.Lock()
		defer b.mu.Unlock()
		b.stuck = result.Exited
		return nil, fmt.Errorf("%w; a slow driver needs a longer --driver-timeout", err)
	case err != nil:
		return nil, err
	}
	return result.Stdout, failure(result)
}

func failure(result child.Result) error {
	err := result.Err(smi)
	output := slices.Concat(result.Stdout, result.Stderr)
	neverReached := []int{exitNoPermission, exitNoLibrary, exitBlocked, job.ExitCannotExecute, job.ExitNotFound}
	switch {
	case err == nil:
		return nil
	case bytes.Contains(output, []byte("Unable to determine the device handle")):
		return fmt.Errorf("%w: %w", errLost, err)
	case slices.Contains(neverReached, result.Code):
		return fmt.Errorf("%w: %w", job.ErrCannotAsk, err)
	}
	return err
}
