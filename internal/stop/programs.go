package stop

import (
	"path"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

func isShell(p *job.Process) bool {
	shells := []string{"sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish"}
	if slices.Contains(shells, p.Comm) {
		return true
	}
	// A script goes by its own name, with its interpreter as first argument.
	return len(p.Args) > 0 && slices.Contains(shells, strings.TrimPrefix(path.Base(p.Args[0]), "-"))
}

// isJanitor recognises the helpers that remove a job's shared memory after it
// has died. Killing one leaks those files until the next reboot.
func isJanitor(p *job.Process) bool {
	if p.Program() == "torch_shm_manager" {
		return true
	}
	i := slices.Index(p.Args, "-c")
	if i < 0 || i+1 >= len(p.Args) {
		return false
	}
	module, _, _ := strings.Cut(p.Args[i+1], " import main")
	return strings.HasPrefix(module, "from ") &&
		(strings.HasSuffix(module, ".resource_tracker") || strings.HasSuffix(module, ".semaphore_tracker"))
}
