package child

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// ReapAll makes the runner collect every child of this process, adopted
// orphans included. Call it before any process that is still running was
// started by other means.
func (r *Runner) ReapAll() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.waiting, r.started = map[int]*Process{}, make(chan struct{}, 1)
	go func() {
		for {
			var info unix.Siginfo
			if err := unix.Waitid(unix.P_ALL, 0, &info, unix.WEXITED|unix.WNOWAIT, nil); errors.Is(err, unix.ECHILD) {
				<-r.started
			}
			orphans := 0
			for pid, ours := r.reapOne(); pid > 0; pid, ours = r.reapOne() {
				if !ours {
					orphans++
				}
			}
			// Each wait walks the list of all children, so a crowd is reaped in batches.
			if orphans > 0 {
				time.Sleep(time.Millisecond)
			}
		}
	}()
}

func (r *Runner) reapOne() (pid int, ours bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var status syscall.WaitStatus
	pid, _ = syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
	p, ours := r.waiting[pid]
	if ours {
		delete(r.waiting, pid)
		p.status = status
		close(p.done)
	}
	return pid, ours
}

// SetOwnTag tags this process, and reports whether the hard limit allowed it.
func (r *Runner) SetOwnTag(tag job.Tag) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, ok := swapTag(tag)
	return ok
}

func swapTag(tag job.Tag) (old unix.Rlimit, ok bool) {
	if tag == 0 || unix.Getrlimit(unix.RLIMIT_LOCKS, &old) != nil {
		return old, false
	}
	return old, unix.Setrlimit(unix.RLIMIT_LOCKS, &unix.Rlimit{Cur: uint64(tag), Max: old.Max}) == nil
}

// forkExec starts the process with its tag and cgroup in place from its first
// instruction. Setting either afterwards would lose a race with its first fork.
func forkExec(spec Spec, attr *syscall.ProcAttr) (pid int, inCgroup bool, err error) {
	if old, ok := swapTag(spec.Tag); ok {
		defer func() { _ = unix.Setrlimit(unix.RLIMIT_LOCKS, &old) }() // it was valid a moment ago
	}
	if spec.Cgroup != "" {
		if pid, err := cloneInto(spec, *attr); err == nil {
			return pid, true, nil
		}
		// Before Linux 5.7, or where seccomp forbids clone3: step in, fork, step out.
		if inCgroup = join(spec.Cgroup); inCgroup {
			defer join(filepath.Dir(spec.Cgroup))
		}
	}
	pid, err = syscall.ForkExec(spec.Path, spec.Args, attr)
	return pid, inCgroup, err
}

func cloneInto(spec Spec, attr syscall.ProcAttr) (int, error) {
	fd, err := unix.Open(spec.Cgroup, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	sys := *attr.Sys
	sys.UseCgroupFD, sys.CgroupFD = true, fd
	attr.Sys = &sys
	return syscall.ForkExec(spec.Path, spec.Args, &attr)
}

func join(cgroup string) bool {
	return os.WriteFile(filepath.Join(cgroup, "cgroup.procs"), []byte("0"), 0) == nil
}
