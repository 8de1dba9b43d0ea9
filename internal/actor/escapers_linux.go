package main

import (
	"bytes"
	"os"
	"os/exec"
	"os/signal"
	"runtime/debug"
	"slices"
	"strconv"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// escaper is one way of outliving a cancel.
type escaper struct {
	name string
	// start shapes how it is started, and act is what it does then.
	start func(*exec.Cmd)
	act   func(lock *os.File)
}

func escapers() []escaper {
	session := func(cmd *exec.Cmd) { cmd.SysProcAttr.Setsid = true }
	return []escaper{
		{name: "plain"},
		{name: "ignores-term", act: func(*os.File) { signal.Ignore(syscall.SIGTERM) }},
		{name: "stopped", start: session, act: func(*os.File) {
			announce("ready")
			must(unix.Kill(os.Getpid(), unix.SIGSTOP))
		}},
		{name: "setsid", start: session},
		{name: "double-fork", start: session, act: func(lock *os.File) {
			must(self(lock, "escape", "plain").Start())
			os.Exit(0)
		}},
		{name: "env-i", start: func(cmd *exec.Cmd) {
			cmd.Env = []string{}
			session(cmd)
		}},
		{name: "retitled", start: session, act: retitle},
		{name: "respawns", act: func(lock *os.File) {
			signal.Notify(make(chan os.Signal, 1), syscall.SIGTERM)
			for {
				_ = self(lock, "escape", "plain").Run()
			}
		}},
		{name: "main-thread-exits", start: session, act: func(*os.File) {
			debug.SetGCPercent(-1)
			announce("ready")
			_, _, _ = syscall.Syscall(unix.SYS_EXIT, 0, 0, 0)
		}},
		{name: "fork-and-exit", start: session, act: func(*os.File) {
			debug.SetGCPercent(-1)
			announce("ready")
			must(unix.PthreadSigmask(unix.SIG_SETMASK, &unix.Sigset_t{Val: [16]uint64{^uint64(0)}}, nil))
			hop(&unix.Timespec{Nsec: 1e6})
		}},
		{name: "forks-on-term", act: func(lock *os.File) {
			term := make(chan os.Signal, 1)
			signal.Notify(term, syscall.SIGTERM)
			announce("ready")
			<-term
			heir := self(lock, "idle")
			session(heir)
			must(heir.Start())
			os.Exit(0)
		}},
		{name: "non-dumpable", start: session, act: func(*os.File) {
			must(unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0))
		}},
		{name: "odd-name", act: func(*os.File) {
			must(os.WriteFile("/proc/self/comm", []byte(") Z 1 1\n))\n) Z"), 0))
		}},
		{name: "pid-namespace", start: func(cmd *exec.Cmd) {
			cmd.SysProcAttr.Cloneflags = unix.CLONE_NEWPID
			if os.Geteuid() != 0 {
				cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
			}
		}},
	}
}

func find(kind string) escaper {
	all := escapers()
	return all[slices.IndexFunc(all, func(e escaper) bool { return e.name == kind })]
}

// launch is a job's main process. It starts one escaper, leaves the lock to it
// alone, and exits on USR1.
func launch(kind string) {
	exit := make(chan os.Signal, 1)
	signal.Notify(exit, syscall.SIGUSR1)
	lock := takeLock()
	cmd := self(lock, "escape", kind)
	if start := find(kind).start; start != nil {
		start(cmd)
	}
	must(cmd.Start())
	must(lock.Close())
	announce("main")
	<-exit
}

func escape(kind string) {
	lock := os.NewFile(lockFD, "lock")
	defer lock.Close()
	if act := find(kind).act; act != nil {
		act(lock)
	}
	announce("ready")
	idle()
}

// retitle overwrites the arguments and the environment, as setproctitle does.
func retitle(*os.File) {
	stat, err := os.ReadFile("/proc/self/stat")
	must(err)
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+2:])
	start, _ := strconv.ParseInt(string(fields[48-3]), 10, 64)
	end, _ := strconv.ParseInt(string(fields[51-3]), 10, 64)
	memory, err := os.OpenFile("/proc/self/mem", os.O_WRONLY, 0)
	must(err)
	title := make([]byte, end-start)
	copy(title, "ray::Worker")
	_, err = memory.WriteAt(title, start)
	must(err)
}

// hop forks and exits, for ever. The children have no Go runtime, so it makes
// only raw system calls, and never grows its stack.
//
//go:nosplit
func hop(pause *unix.Timespec) {
	for {
		if pid, _, errno := syscall.RawSyscall(unix.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0); errno == 0 && pid != 0 {
			_, _, _ = syscall.RawSyscall(unix.SYS_EXIT_GROUP, 0, 0, 0)
		}
		_, _, _ = syscall.RawSyscall(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(pause)), 0, 0)
	}
}

// oldKernel runs a command without the system calls that Linux 5 added.
func oldKernel(command []string) {
	const (
		load        = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
		jumpIfEqual = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		answer      = unix.BPF_RET | unix.BPF_K
	)
	filter := []unix.SockFilter{{Code: load}}
	for _, call := range []uint32{unix.SYS_PIDFD_OPEN, unix.SYS_PIDFD_SEND_SIGNAL, unix.SYS_CLONE3} {
		filter = append(filter,
			unix.SockFilter{Code: jumpIfEqual, K: call, Jf: 1},
			unix.SockFilter{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)})
	}
	filter = append(filter, unix.SockFilter{Code: answer, K: unix.SECCOMP_RET_ALLOW})
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	must(unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	_, _, errno := syscall.RawSyscall(unix.SYS_PRCTL,
		unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		must(errno)
	}
	path, err := exec.LookPath(command[0])
	must(err)
	must(syscall.Exec(path, command, os.Environ()))
}
