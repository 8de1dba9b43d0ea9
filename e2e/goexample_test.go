//go:build linux

package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
)

// The program of docs/go.md.
func TestTheGoExampleWaitsForTheStopAndTheTeardown(t *testing.T) {
	worker := filepath.Join(os.Getenv(binVar), "go-worker")
	if os.Getenv(insideVar) == "" { // A sandbox has no compiler.
		out, err := exec.Command("go", "build", "-buildvcs=false", "-o", worker, "../examples/go").CombinedOutput()
		if err != nil {
			t.Fatalf("build the example: %v\n%s", err, out)
		}
	}
	asUser(t, func(b *box) {
		p := b.with("QUENCH_GRACE=300ms").start(worker, "7", logTeardown, "actor", "launch", "setsid")
		b.pid("ready")
		p.signal(syscall.SIGTERM)
		p.wait().exits(143)
		b.wantGone()
		// After a KILL, the guard would run the teardown later, with the reason supervisor-lost.
		equal(b, "the teardown", b.read("teardown"), "7 signalled 143\n")
	})
}
