//go:build linux && hardware

package e2e

import (
	"cmp"
	"os"
	"os/exec"
	"slices"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
	"github.com/quench-run/quench/internal/sandbox"
)

// A forked worker keeps the memory of the parent, which the cancel kills first.
const allocate = `
import os, time, torch
block = torch.ones(1 << 30, dtype=torch.uint8, device="cuda")
torch.cuda.synchronize()
if os.fork():
    open("ready", "w").write(str(os.getpid()))
time.sleep(1000)`

// TestHardware needs a GPU with 1 GiB free, and a PyTorch that can use it in
// the interpreter that QUENCH_TEST_PYTHON names (default python3).
func TestHardware(t *testing.T) {
	python, err := exec.LookPath(cmp.Or(os.Getenv("QUENCH_TEST_PYTHON"), "python3"))
	if err != nil {
		t.Fatal(err)
	}
	os.Setenv("QUENCH_TEST_PYTHON", python)
	isolate(t, sandbox.Options{}, func(b *box) {
		b.supervise("hardware", "--grace", "5s", "--", python, "-c", allocate)
		pid := b.pid("ready")
		holds := func() bool {
			return slices.ContainsFunc(b.gpus().GPUs, func(g report.GPURow) bool {
				return slices.ContainsFunc(g.Holders, func(h report.HolderRow) bool { return h.PID == pid })
			})
		}
		equal(b, "listed as a holder", holds(), true)
		freed := b.quench("cancel", "--json", "hardware").exits(0).receipt(job.Gone).GPUFreed
		if freed == nil || *freed < 1<<30 {
			b.Errorf("freed %s, want at least 1 GiB", report.Bytes(freed))
		}
		equal(b, "still listed", holds(), false)
	})
}
