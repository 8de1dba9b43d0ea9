// Command actor plays the processes that tests and benchmarks stop: escapers,
// crowds and device holders. It is not shipped.
//
// Every actor holds a shared lock on the file "lock" in its folder, which its
// forks inherit. Whoever can take that lock exclusively knows, without asking
// quench or /proc, that all of them are gone.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// lockFD is where actors pass the lock on.
const lockFD = 3

// Only init can keep main on the main thread, which some actors end or rename.
func init() { runtime.LockOSThread() }

func main() {
	role, args := os.Args[1], os.Args[2:]
	switch role {
	case "kinds":
		for _, e := range escapers() {
			fmt.Println(e.name)
		}
	case "launch":
		launch(args[0])
	case "escape":
		escape(args[0])
	case "idle":
		idle()
	case "crowd":
		crowd(args[0], args[1:])
	case "count":
		count(args[0])
	case "hold":
		hold(args[0], args[1:])
	case "peak":
		peak(args)
	case "fuse":
		serveFUSE(args[0], args[1])
	case "old-kernel":
		oldKernel(args)
	default:
		must(fmt.Errorf("no role %q", role))
	}
}

func must(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "actor:", err)
		os.Exit(99)
	}
}

func takeLock() *os.File {
	lock, err := os.OpenFile("lock", os.O_CREATE|os.O_RDONLY, 0o666)
	must(err)
	must(unix.Flock(int(lock.Fd()), unix.LOCK_SH))
	return lock
}

// announce writes this process's PID to a file, whole or not at all.
func announce(name string) {
	temp := name + "." + strconv.Itoa(os.Getpid())
	must(os.WriteFile(temp, []byte(strconv.Itoa(os.Getpid())), 0o666))
	must(os.Rename(temp, name))
}

func idle() {
	for {
		time.Sleep(time.Hour)
	}
}

func self(lock *os.File, args ...string) *exec.Cmd {
	path, err := os.Executable()
	must(err)
	cmd := exec.Command(path, args...)
	cmd.ExtraFiles = []*os.File{lock}
	cmd.SysProcAttr = &syscall.SysProcAttr{}
	return cmd
}

// crowd starts many copies of a command, and stays as their parent.
func crowd(size string, command []string) {
	n, err := strconv.Atoi(size)
	must(err)
	path, err := exec.LookPath(command[0])
	must(err)
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	must(err)
	lock := takeLock()
	attr := &syscall.ProcAttr{Env: os.Environ(), Files: []uintptr{null.Fd(), null.Fd(), null.Fd(), lock.Fd()}}
	for range n {
		_, err := syscall.ForkExec(path, command, attr)
		must(err)
	}
	announce("ready")
	defer lock.Close()
	idle()
}

// count appends the name of each signal that it gets to a file, and never exits.
func count(name string) {
	defer takeLock().Close()
	signals := make(chan os.Signal, 64)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGUSR1, syscall.SIGUSR2)
	log, err := os.OpenFile(name, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o666)
	must(err)
	announce(name + ".ready")
	for sig := range signals {
		number, _ := sig.(syscall.Signal)
		fmt.Fprintln(log, strings.TrimPrefix(unix.SignalName(number), "SIG"))
	}
}

// hold takes hold of device nodes in one of the ways that GPU programs do.
func hold(how string, nodes []string) {
	lock := takeLock()
	defer lock.Close()
	heir := self(lock, "idle")
	for _, node := range nodes {
		fd, err := unix.Open("/dev/"+node, unix.O_RDWR, 0)
		must(err)
		if how == "map" {
			// A shared mapping of /dev/zero would lose the node's name.
			_, err = unix.Mmap(fd, 0, 4096, unix.PROT_READ, unix.MAP_PRIVATE)
			must(errors.Join(err, unix.Close(fd)))
		}
	}
	switch how {
	case "bequeath":
		must(heir.Start())
		must(os.WriteFile("heir", []byte(strconv.Itoa(heir.Process.Pid)), 0o666))
		announce("ready")
		return
	case "defunct":
		find("main-thread-exits").act(lock)
	case "deaf":
		signal.Ignore(syscall.SIGTERM)
	}
	announce("ready")
	idle()
}

// peak prints a command's peak memory in KiB. The kernel counts the parent's
// own into that, so the parent has to be small.
func peak(command []string) {
	cmd := exec.Command(command[0], command[1:]...)
	must(cmd.Run())
	usage, _ := cmd.ProcessState.SysUsage().(*syscall.Rusage)
	fmt.Print(usage.Maxrss)
}
