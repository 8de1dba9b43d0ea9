//go:build linux && !amd64

package child

import "syscall"

// cloneFlags give the child a copy of the parent's memory, which needs no assembly.
const cloneFlags = 0

//go:nosplit
//go:norace
func clone(call, first, second uintptr) (pid uintptr, errno syscall.Errno) {
	pid, _, errno = syscall.RawSyscall(call, first, second, 0)
	return pid, errno
}
