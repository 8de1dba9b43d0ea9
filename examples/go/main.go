// This program runs one job under quench, and stops it when its context is cancelled, which TERM does here.
//
//	go build -o worker ./examples/go
//	./worker 7 'echo cleaned up' python train.py
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"
)

// stopLimit is longer than a stop can take with quench's defaults:
// 20s of grace, 1m to verify, and 5m for the teardown.
const stopLimit = 7 * time.Minute

// runJob returns when the job is gone and its teardown has run.
func runJob(ctx context.Context, name, teardown string, command []string) error {
	args := []string{"run", "--name", name, "--teardown", teardown, "--die-with-parent", "--"}
	cmd := exec.CommandContext(ctx, "quench", append(args, command...)...)
	cmd.Stdout = os.Stdout
	cmd.Stderr = os.Stderr
	// The default is KILL, after which Run would return while the job still holds its GPU.
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	// Go sends KILL after all if quench has not exited by then.
	cmd.WaitDelay = stopLimit
	return cmd.Run()
}

func main() {
	if len(os.Args) < 4 {
		fmt.Fprintln(os.Stderr, "usage: worker NAME TEARDOWN COMMAND...")
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	err := runJob(ctx, os.Args[1], os.Args[2], os.Args[3:])
	stop()

	var exit *exec.ExitError
	if errors.As(err, &exit) && exit.Exited() {
		os.Exit(exit.ExitCode())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
