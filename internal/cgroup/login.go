package cgroup

import (
	"os"

	"github.com/quench-run/quench/internal/job"
)

// Scope returns this process's.
func Scope() job.Scope {
	text, _ := os.ReadFile("/proc/self/cgroup") // A kernel may have no cgroups.
	return job.ScopeOf(string(text))
}

// Leave moves this process, which must be root's, to the top of the hierarchies by which systemd
// kills a unit or a login session. Not all of them exist on any one machine, so errors are ignored.
func Leave() {
	for _, root := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/systemd"} {
		if procs, err := os.OpenFile(root+"/cgroup.procs", os.O_WRONLY, 0); err == nil {
			_, _ = procs.WriteString("0")
			_ = procs.Close()
		}
	}
}

// LeaveLogin is Leave for a process that a logout could end.
func LeaveLogin() {
	if Scope().OfLogin() {
		Leave()
	}
}
