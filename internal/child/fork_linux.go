package child

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// This file is what a tagged child does between fork and exec.
//
// Go's own ForkExec cannot set a limit for the child alone. A supervisor that
// took its child's tag for the moment of the fork would be misread by any scan
// at that moment, and a second copy of quench that tagged itself would make each
// start a third slower. So quench forks by itself.
//
// The child has one thread and no working runtime, and may share the parent's memory.
// These functions must not allocate, grow the stack or write a pointer; they make
// only raw system calls.

// reportJoined is what the child sends when it has moved itself into its cgroup.
// Anything else that it sends is the errno with which it failed.
const reportJoined = 0

const (
	lastSignal   = 64
	signalSetLen = 8
	ignoreSignal = 1 // SIG_IGN
)

// cloneArgs is the kernel's struct clone_args.
type cloneArgs struct {
	flags      uint64
	_          [3]uint64
	exitSignal uint64
	_          [5]uint64
	cgroup     uint64
}

// signalAction is the kernel's struct sigaction. Its zero value is the default action.
type signalAction struct {
	handler uintptr
	_       [3]uint64
}

// newborn is all that the child needs.
type newborn struct {
	path      *byte
	args, env []*byte
	// files become descriptors 0, 1, 2 and so on.
	files []int
	sys   *syscall.SysProcAttr
	mask  unix.Sigset_t

	tag, openFiles unix.Rlimit
	hasTag         bool
	// processes is a limit to take unless it is zero, and oomScore what to write to oomPath unless it is empty.
	processes unix.Rlimit
	oomPath   *byte
	oomScore  []byte

	// cloneArgs names the cgroup to be born in. Before Linux 5.7, or where
	// seccomp forbids clone3, the child joins it through cgroupProcs instead.
	cloneArgs    cloneArgs
	cgroupProcs  int
	bornInCgroup bool

	// report is a pipe to the parent, which closes when the exec succeeds.
	report int
	// The rest is room for what system calls read and write.
	word           uint32
	action, before signalAction
}

// fork returns only in the parent.
//
//go:nosplit
//go:norace
//go:nocheckptr
func (c *newborn) fork() (pid uintptr, errno syscall.Errno) {
	if c.cloneArgs.flags != 0 {
		pid, errno = clone(unix.SYS_CLONE3, uintptr(unsafe.Pointer(&c.cloneArgs)), unsafe.Sizeof(c.cloneArgs))
		c.bornInCgroup = errno == 0
	}
	if !c.bornInCgroup {
		pid, errno = clone(unix.SYS_CLONE, cloneFlags|uintptr(unix.SIGCHLD), 0)
	}
	if errno == 0 && pid == 0 {
		c.become()
	}
	return pid, errno
}

// become is all that the child does, and never returns. It has a frame of its
// own, so that it leaves that of fork as the parent needs it.
//
//go:nosplit
//go:norace
//go:nocheckptr
//go:noinline
func (c *newborn) become() {
	c.enterLayers()
	c.yieldToKeepers()
	errno := c.takeIdentity()
	if errno == 0 {
		errno = c.exec()
	}
	c.send(uint32(errno))
	for {
		_, _, _ = syscall.RawSyscall(unix.SYS_EXIT_GROUP, 127, 0, 0)
	}
}

//go:nosplit
//go:norace
//go:nocheckptr
func (c *newborn) send(report uint32) {
	c.word = report
	_, _, _ = syscall.RawSyscall(unix.SYS_WRITE,
		uintptr(c.report), uintptr(unsafe.Pointer(&c.word)), unsafe.Sizeof(c.word))
}

// enterLayers takes the tag and joins the cgroup. Where one is refused, the other layers remain.
//
//go:nosplit
//go:norace
//go:nocheckptr
func (c *newborn) enterLayers() {
	if c.hasTag {
		_, _, _ = syscall.RawSyscall6(unix.SYS_PRLIMIT64,
			0, unix.RLIMIT_LOCKS, uintptr(unsafe.Pointer(&c.tag)), 0, 0, 0)
	}
	if c.bornInCgroup || c.cgroupProcs < 0 {
		return
	}
	// To cgroup.procs, "0" means the process that writes it.
	*(*byte)(unsafe.Pointer(&c.word)) = '0'
	_, _, errno := syscall.RawSyscall(unix.SYS_WRITE, uintptr(c.cgroupProcs), uintptr(unsafe.Pointer(&c.word)), 1)
	if errno == 0 {
		c.send(reportJoined)
	}
}

// yieldToKeepers makes a job run out of processes and memory before its keepers do. A refusal is ignored.
//
//go:nosplit
//go:norace
//go:nocheckptr
func (c *newborn) yieldToKeepers() {
	if c.processes.Cur != 0 {
		_, _, _ = syscall.RawSyscall6(unix.SYS_PRLIMIT64,
			0, unix.RLIMIT_NPROC, uintptr(unsafe.Pointer(&c.processes)), 0, 0, 0)
	}
	if len(c.oomScore) == 0 {
		return
	}
	// The path is absolute, so the folder that it would be relative to does not matter.
	fd, _, errno := syscall.RawSyscall(unix.SYS_OPENAT,
		0, uintptr(unsafe.Pointer(c.oomPath)), unix.O_WRONLY|unix.O_CLOEXEC)
	if errno == 0 {
		_, _, _ = syscall.RawSyscall(unix.SYS_WRITE,
			fd, uintptr(unsafe.Pointer(&c.oomScore[0])), uintptr(len(c.oomScore)))
	}
}

// takeIdentity sets the session or group, and the account.
//
//go:nosplit
//go:norace
//go:nocheckptr
func (c *newborn) takeIdentity() (errno syscall.Errno) {
	if c.sys.Setsid {
		_, _, errno = syscall.RawSyscall(unix.SYS_SETSID, 0, 0, 0)
	} else if c.sys.Setpgid {
		_, _, errno = syscall.RawSyscall(unix.SYS_SETPGID, 0, 0, 0)
	}
	account := c.sys.Credential
	if errno != 0 || account == nil {
		return errno
	}
	_, _, errno = syscall.RawSyscall(unix.SYS_SETGROUPS,
		uintptr(len(account.Groups)), uintptr(unsafe.Pointer(unsafe.SliceData(account.Groups))), 0)
	if errno == 0 {
		_, _, errno = syscall.RawSyscall(unix.SYS_SETGID, uintptr(account.Gid), 0, 0)
	}
	if errno == 0 {
		_, _, errno = syscall.RawSyscall(unix.SYS_SETUID, uintptr(account.Uid), 0, 0)
	}
	return errno
}

// exec returns only if it fails.
//
//go:nosplit
//go:norace
//go:nocheckptr
func (c *newborn) exec() (errno syscall.Errno) {
	for number, fd := range c.files {
		_, _, errno = syscall.RawSyscall(unix.SYS_DUP3, uintptr(fd), uintptr(number), 0)
		if errno != 0 {
			return errno
		}
	}
	_, _, _ = syscall.RawSyscall6(unix.SYS_PRLIMIT64,
		0, unix.RLIMIT_NOFILE, uintptr(unsafe.Pointer(&c.openFiles)), 0, 0, 0)
	// A signal that is ignored stays so, as under nohup. No other may reach Go's handler.
	for sig := uintptr(1); sig <= lastSignal; sig++ {
		_, _, _ = syscall.RawSyscall6(unix.SYS_RT_SIGACTION,
			sig, 0, uintptr(unsafe.Pointer(&c.before)), signalSetLen, 0, 0)
		if c.before.handler != ignoreSignal {
			_, _, _ = syscall.RawSyscall6(unix.SYS_RT_SIGACTION,
				sig, uintptr(unsafe.Pointer(&c.action)), 0, signalSetLen, 0, 0)
		}
	}
	_, _, _ = syscall.RawSyscall6(unix.SYS_RT_SIGPROCMASK,
		unix.SIG_SETMASK, uintptr(unsafe.Pointer(&c.mask)), 0, signalSetLen, 0, 0)
	_, _, errno = syscall.RawSyscall(unix.SYS_EXECVE,
		uintptr(unsafe.Pointer(c.path)), uintptr(unsafe.Pointer(&c.args[0])), uintptr(unsafe.Pointer(&c.env[0])))
	return errno
}
