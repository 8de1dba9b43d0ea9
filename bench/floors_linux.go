package main

import (
	"errors"
	"os"
	"runtime"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A floor is the least that some work takes with all of quench's checks: one start
// of quench, and then the bare system calls, which the benchmark makes itself.

// readEach reads these files of every process on all cores.
func readEach(files ...string) {
	var pids []int
	proc, err := os.Open("/proc")
	must(err)
	defer proc.Close()
	names, err := proc.Readdirnames(0)
	must(err)
	for _, name := range names {
		if pid, err := strconv.Atoi(name); err == nil {
			pids = append(pids, pid)
		}
	}
	var all sync.WaitGroup
	for first := range runtime.NumCPU() {
		all.Go(func() {
			for i := first; i < len(pids); i += runtime.NumCPU() {
				for _, file := range files {
					readOnce(int(proc.Fd()), strconv.Itoa(pids[i])+"/"+file)
				}
			}
		})
	}
	all.Wait()
}

func readOnce(dir int, path string) {
	var buffer [4096]byte
	if fd, err := unix.Openat(dir, path, unix.O_RDONLY, 0); err == nil { // The process may have ended.
		_, _ = unix.Read(fd, buffer[:])
		_ = unix.Close(fd)
	}
}

func scanFloor() time.Duration {
	began := time.Now()
	timed("quench", "--version")
	readEach("cmdline")
	return time.Since(began)
}

// reapGroup waits for all of a process group, whose orphans this process adopts.
func reapGroup(group int) {
	for {
		if _, err := syscall.Wait4(-group, nil, 0, nil); errors.Is(err, syscall.ECHILD) {
			return
		}
	}
}

// cancelFloor reads who each process is and what it runs, and then stops them all with one blind call.
func cancelFloor() time.Duration {
	group := crowd("job", 999).Process.Pid
	began := time.Now()
	timed("quench", "--version")
	readEach("stat", "cmdline")
	must(syscall.Kill(-group, syscall.SIGTERM))
	reapGroup(group)
	return time.Since(began)
}

// runFloor has no guard, so SIGKILL on such a quench would leave its job running.
func runFloor() time.Duration { return timed("quench", "--version") + timed("true") }
