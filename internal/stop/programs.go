package stop

import (
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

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
