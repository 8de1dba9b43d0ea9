package child

import (
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// forkExec starts a process. Its tag and cgroup are in place before the program
// runs, since setting either afterwards would lose a race with its first fork.
// The caller holds the runner's lock.
func (r *Runner) forkExec(spec Spec, attr *syscall.ProcAttr) (pid int, inCgroup bool, err error) {
	if spec.Keeper || spec.Tag == 0 && spec.Cgroup == "" {
		pid, err = syscall.ForkExec(spec.Path, spec.Args, attr)
		if err == nil && spec.Tag != 0 {
			_ = SetTag(pid, spec.Tag) // Where no tag can be set, the other layers remain.
		}
		return pid, false, err
	}
	var opened descriptors
	defer opened.close()
	c, err := prepareChild(spec, attr, &opened)
	if err != nil {
		return 0, false, err
	}
	c.openFiles = r.callersFileLimit()
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		return 0, false, err
	}
	opened.add(pipe[0])
	c.report, err = unix.FcntlInt(uintptr(pipe[1]), unix.F_DUPFD_CLOEXEC, len(c.files))
	_ = unix.Close(pipe[1])
	if err != nil {
		return 0, false, err
	}
	pid, err = forkWithSignalsBlocked(c)
	_ = unix.Close(c.report)
	if err != nil {
		return 0, false, err
	}
	joined, err := readReports(pipe[0])
	if err != nil {
		_, _ = unix.Wait4(pid, nil, 0, nil)
		return 0, false, err
	}
	return pid, c.bornInCgroup || joined, nil
}

// descriptors are those that one start has opened.
type descriptors []int

func (d *descriptors) add(fd int) { *d = append(*d, fd) }

func (d *descriptors) close() {
	for _, fd := range *d {
		_ = unix.Close(fd)
	}
}

// prepareChild works out all that the child needs, since it may not allocate.
func prepareChild(spec Spec, attr *syscall.ProcAttr, opened *descriptors) (*newborn, error) {
	c := &newborn{sys: attr.Sys, cgroupProcs: -1}
	var pathErr, argsErr, envErr error
	c.path, pathErr = syscall.BytePtrFromString(spec.Path)
	c.args, argsErr = syscall.SlicePtrFromStrings(spec.Args)
	c.env, envErr = syscall.SlicePtrFromStrings(attr.Env)
	if err := errors.Join(pathErr, argsErr, envErr); err != nil {
		return nil, err
	}
	for _, fd := range attr.Files {
		// Each copy is above every number that the child is about to overwrite.
		copied, err := unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, len(attr.Files))
		if err != nil {
			return nil, err
		}
		opened.add(copied)
		c.files = append(c.files, copied)
	}
	if spec.Tag != 0 && unix.Getrlimit(unix.RLIMIT_LOCKS, &c.tag) == nil {
		c.tag.Cur = uint64(spec.Tag)
		c.hasTag = true
	}
	c.processes = unix.Rlimit{Cur: spec.Processes, Max: spec.Processes}
	if spec.OOMScore != 0 {
		c.oomPath, _ = syscall.BytePtrFromString("/proc/self/oom_score_adj") // It has no NUL.
		c.oomScore = []byte(strconv.Itoa(spec.OOMScore))
	}
	if spec.Cgroup == "" {
		return c, nil
	}
	// A cgroup that cannot be opened is done without.
	if fd, err := unix.Open(spec.Cgroup, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err == nil {
		opened.add(fd)
		const flags = cloneFlags | unix.CLONE_INTO_CGROUP
		c.cloneArgs = cloneArgs{flags: flags, exitSignal: uint64(unix.SIGCHLD), cgroup: uint64(fd)}
	}
	if fd, err := unix.Open(filepath.Join(spec.Cgroup, "cgroup.procs"), unix.O_WRONLY|unix.O_CLOEXEC, 0); err == nil {
		opened.add(fd)
		c.cgroupProcs = fd
	}
	return c, nil
}

// callersFileLimit returns the limit on open files that quench was started with.
// Go raises that limit at start-up, and only its own Exec and ForkExec put it
// back. So an Exec that cannot succeed is used to read it, which works only once.
func (r *Runner) callersFileLimit() unix.Rlimit {
	if r.fileLimit == nil {
		var raised, original unix.Rlimit
		_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &raised)
		_ = syscall.Exec("", os.Args, nil)
		_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &original)
		_ = unix.Setrlimit(unix.RLIMIT_NOFILE, &raised)
		r.fileLimit = &original
	}
	return *r.fileLimit
}

// forkWithSignalsBlocked keeps Go's signal handlers from running in the child,
// where the rest of the runtime is missing.
func forkWithSignalsBlocked(c *newborn) (int, error) {
	syscall.ForkLock.Lock()
	defer syscall.ForkLock.Unlock()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all unix.Sigset_t
	for i := range all.Val {
		all.Val[i] = ^all.Val[i]
	}
	if err := unix.PthreadSigmask(unix.SIG_SETMASK, &all, &c.mask); err != nil {
		return 0, err
	}
	pid, errno := c.fork()
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &c.mask, nil)
	if errno != 0 {
		return 0, errno
	}
	return int(pid), nil
}

// readReports follows the child until it has become its program, or has failed to.
func readReports(pipe int) (joinedCgroup bool, failure error) {
	for {
		var word [4]byte
		n, err := unix.Read(pipe, word[:])
		switch report := binary.NativeEndian.Uint32(word[:]); {
		case errors.Is(err, unix.EINTR):
		case n < len(word):
			return joinedCgroup, nil
		case report == reportJoined:
			joinedCgroup = true
		default:
			return false, syscall.Errno(report)
		}
	}
}
