// Package skips lets a test step aside for want of a program, a privilege or a
// capture, and says so where it will be seen. It is not part of the binary.
package skips

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"
)

// Because skips a test. In CI, which installs everything, it fails it.
func Because(t testing.TB, reason string) {
	t.Helper()
	if os.Getenv("CI") != "" && os.Getenv("QUENCH_TEST_PROGRAMS") != "" {
		t.Fatalf("cannot run in CI: %s", reason)
	}
	announce(t, reason)
}

func announce(t testing.TB, reason string) {
	t.Helper()
	// `go test ./...` hides all that a passing package prints, skips included.
	if goTool, err := os.OpenFile(fmt.Sprintf("/proc/%d/fd/2", os.Getppid()), os.O_WRONLY|os.O_APPEND, 0); err == nil {
		if !testing.Verbose() {
			fmt.Fprintf(goTool, "skipped %s: %s\n", t.Name(), reason)
		}
		_ = goTool.Close()
	}
	t.Skip(reason)
}

// Root is the top folder of the source.
func Root() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(file), "..", "..")
}

// Capture returns a file of real output from other people's hardware and
// schedulers. Those are kept beside the source, not in it, so the test is
// skipped where they are absent.
func Capture(t testing.TB, name string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(Root(), "..", "shared", "captures", name))
	if err != nil {
		announce(t, "the capture "+name+" is not beside the source")
	}
	return data
}
