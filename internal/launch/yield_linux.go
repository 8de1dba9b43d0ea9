package launch

import (
	"bytes"
	"os"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/cgroup"
)

// A job shares its limits on processes and memory with its keepers. This file sees
// to it that the job meets them first.

const (
	// keeperCores caps a keeper's need for threads, which would otherwise grow with the machine.
	keeperCores = 4
	// keeperThreads is what a supervisor, a guard and a cancel may need together.
	keeperThreads = 64
	// keeperMemory is well above what a keeper has resident.
	keeperMemory = 64 << 20
	maxOOMScore  = 1000
)

func limitOwnThreads() {
	if runtime.GOMAXPROCS(0) > keeperCores {
		runtime.GOMAXPROCS(keeperCores)
	}
}

// jobProcesses returns the job's limit on processes, or 0 to leave that as it is. Go
// dies if it cannot start a thread, and the kernel counts threads against that limit.
func jobProcesses(limit uint64, uid int) uint64 {
	if uid == 0 || limit == unix.RLIM_INFINITY {
		return 0
	}
	return limit - min(keeperThreads, limit/4)
}

func ownProcessLimit() uint64 {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NPROC, &limit) // It cannot fail.
	return limit.Cur
}

// jobOOMScore returns the least oom_score_adj that puts every process of the job ahead of its
// keepers. A point is a thousandth of the memory. More would put it ahead of other people's jobs.
func jobOOMScore(own int, memory uint64) int {
	memory = max(memory, 1)
	return min(own+int((keeperMemory*maxOOMScore+memory-1)/memory), maxOOMScore)
}

func ownOOMScore() int {
	text, _ := os.ReadFile("/proc/self/oom_score_adj") // Without the file, no score can be set either.
	score, _ := strconv.Atoi(string(bytes.TrimSpace(text)))
	return score
}

// availableMemory is what the OOM killer will measure against.
func availableMemory() uint64 {
	var machine unix.Sysinfo_t
	_ = unix.Sysinfo(&machine) // It cannot fail.
	return min(machine.Totalram*uint64(machine.Unit), cgroup.MemoryLimit())
}
