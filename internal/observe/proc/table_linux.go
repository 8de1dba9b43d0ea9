package proc

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// tick is the unit of start times: USER_HZ is 100 wherever Go runs on Linux.
const tick = 10 * time.Millisecond

// Table is the machine's process table.
type Table struct {
	root    int
	devices Devices
	// hasChildren is whether the kernel lists each thread's children.
	hasChildren bool
	// hasClocks is whether other processes' CPU time can be read.
	hasClocks bool
	// hides is whether hidepid applies to this user.
	hides bool
	// blocked holds the PIDs with an abandoned read still outstanding.
	blocked sync.Map
	readers sync.Pool
}

// Open opens the process table mounted at root.
func Open(root string, devices Devices) (*Table, error) {
	fd, err := unix.Open(root, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", root, err)
	}
	t := &Table{root: fd, devices: devices}
	r := t.reader()
	defer r.release()
	// PIDs read from another namespace's /proc would name strangers in ours.
	if self := strconv.Itoa(os.Getpid()); r.link("self") != self {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("%s does not show this PID namespace; mount a fresh one (unshare --mount-proc)", root)
	}
	_, t.hasClocks = cpuTime(1)
	t.hasClocks = t.hasClocks && os.Getpid() != 1
	t.hides = t.Hidden(1)
	t.hasChildren = unix.Faccessat(fd, "thread-self/children", unix.F_OK, 0) == nil
	return t, nil
}

// Place says where this process table's PIDs and start times are valid.
func (t *Table) Place() job.Place {
	r := t.reader()
	defer r.release()
	host, _ := os.Hostname() // uname cannot fail
	_, inode, _ := strings.Cut(r.link("self/ns/pid"), "[")
	boot, _ := r.whole("sys/kernel/random/boot_id")
	return job.Place{Host: host, Boot: string(bytes.TrimSpace(boot)), PIDNamespace: digits([]byte(inode))}
}

// Now is the present on the scale of start times.
func (t *Table) Now() uint64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // present since Linux 2.6.39
	return uint64(time.Duration(now.Nano()) / tick)
}

// Started is the time of day at which a process started.
func (t *Table) Started(id job.ID) time.Time {
	now := t.Now()
	return time.Now().Add(-time.Duration(now-min(id.Start, now)) * tick) // a hidden process has no start time
}

// Identify returns the identity of the live process with this PID. It reads
// nothing that can block.
func (t *Table) Identify(pid int) (job.ID, bool) {
	r := t.reader()
	defer r.release()
	s, ok := r.stat(pid)
	return job.ID{PID: pid, Start: s.start}, ok && s.alive()
}

// Leader returns the process that a thread's id belongs to, or 0.
func (t *Table) Leader(tid int) int {
	r := t.reader()
	defer r.release()
	return r.leader(tid)
}

// ReadAll returns the live ones among these processes, in the detail that want asks for.
func (t *Table) ReadAll(pids []int, want job.Interest) map[int]*job.Process {
	s := scan{table: t, want: want}
	s.visit(pids, true)
	return s.found
}

// Ancestors returns the ancestors of pid, nearest first.
func (t *Table) Ancestors(pid int) (chain []job.ID) {
	r := t.reader()
	defer r.release()
	for s, ok := r.stat(pid); ok && s.ppid > 0; {
		pid = s.ppid
		if s, ok = r.stat(pid); ok {
			chain = append(chain, job.ID{PID: pid, Start: s.start})
		}
	}
	return chain
}

// list returns the PID of every process.
func (t *Table) list() ([]int, error) {
	r := t.reader()
	defer r.release()
	pids, err := r.numbered(".")
	if err == nil && len(pids) == 0 {
		err = errors.New("it is empty")
	}
	if err != nil {
		return nil, fmt.Errorf("list the process table: %w", err)
	}
	return pids, nil
}
