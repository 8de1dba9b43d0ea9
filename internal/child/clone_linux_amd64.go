package child

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// cloneFlags let the child borrow the parent's memory until it execs. After a plain fork, the
// parent would take a fault on each page that it writes, which slows a short run by a tenth.
const cloneFlags = unix.CLONE_VM | unix.CLONE_VFORK

// clone makes the system call clone or clone3. It is in assembly because the child runs
// on the parent's stack, and would overwrite the address that the parent returns to.
func clone(call, first, second uintptr) (pid uintptr, errno syscall.Errno)
