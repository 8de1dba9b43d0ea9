package sandbox

import (
	"fmt"
	"os"
	"os/exec"
)

// Build builds quench and the actor into a new folder that any user may read.
func Build(race bool) (dir string, err error) {
	const module = "github.com/quench-run/quench"
	dir, err = os.MkdirTemp("", "quench-bin-")
	if err != nil {
		return "", err
	}
	for _, pkg := range []string{"/cmd/quench", "/internal/actor"} {
		build := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", dir, module+pkg)
		build.Env = append(os.Environ(), "CGO_ENABLED=0")
		if race && pkg == "/cmd/quench" {
			build = exec.Command("go", "build", "-buildvcs=false", "-race", "-o", dir, module+pkg)
		}
		if out, err := build.CombinedOutput(); err != nil {
			return dir, fmt.Errorf("build %s: %w\n%s", pkg, err, out)
		}
	}
	return dir, os.Chmod(dir, 0o755)
}
