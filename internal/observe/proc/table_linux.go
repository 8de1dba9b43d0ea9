package proc

import (
	"bytes"
	"cmp"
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
	uid     int
	devices Devices
	// hasChildren is whether the kernel lists each thread's children.
	hasChildren bool
	// hasClocks is whether other processes' CPU time can be read.
	hasClocks bool
	// hides is whether hidepid applies to this user.
	hides bool
	// blocked holds the PIDs with an abandoned read still outstanding.
	blocked      sync.Map
	readers      sync.Pool
	ownContainer func() job.Container
}

// Open opens the process table mounted at root.
func Open(root string, devices Devices) (*Table, error) {
	fd, err := unix.Open(root, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", root, err)
	}
	t := &Table{root: fd, uid: os.Geteuid(), devices: devices}
	t.ownContainer = sync.OnceValue(t.readOwnContainer)
	r := t.reader()
	defer r.release()
	// PIDs read from another namespace's /proc would name strangers in ours.
	if self := strconv.Itoa(os.Getpid()); r.link("self") != self {
		_ = unix.Close(fd)
		foreign := fmt.Errorf("%s does not show this PID namespace; mount a fresh one (unshare --mount-proc)", root)
		return nil, cmp.Or(r.failure, foreign)
	}
	_, t.hasClocks = cpuTime(1)
	t.hasClocks = t.hasClocks && os.Getpid() != 1
	t.hides = t.Hidden(1)
	t.hasChildren = unix.Faccessat(fd, "thread-self/children", unix.F_OK, 0) == nil
	return t, nil
}

// Place says where this process table's PIDs and start times are valid.
func (t *Table) Place() (job.Place, error) {
	r := t.reader()
	defer r.release()
	host, _ := os.Hostname() // uname cannot fail
	_, inode, _ := strings.Cut(r.link("self/ns/pid"), "[")
	boot, _ := r.whole("sys/kernel/random/boot_id")
	return job.Place{Host: host, Boot: string(bytes.TrimSpace(boot)), PIDNamespace: digits([]byte(inode))}, r.failure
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

// Identify returns the identity of the process with this PID, and whether one
// is alive. It reads nothing that can block.
func (t *Table) Identify(pid int) (job.ID, job.Liveness) {
	r := t.reader()
	defer r.release()
	s, ok := r.stat(pid)
	id := job.ID{PID: pid, Start: s.start}
	switch {
	case ok && s.alive():
		return id, job.Alive
	case ok || r.failure == nil && !t.hides:
		return id, job.Dead
	case !exists(pid) || exited(pid): // These system calls need nothing from /proc.
		return id, job.Dead
	}
	return id, job.Uncertain
}

// Leader returns the process that a thread's id belongs to, or 0.
func (t *Table) Leader(tid int) int {
	r := t.reader()
	defer r.release()
	return r.leader(tid)
}

// LastPID returns the PID that was handed out last, or 0.
func (t *Table) LastPID() int {
	r := t.reader()
	defer r.release()
	return r.lastPID()
}

// ReadAll returns the live ones among these processes, in the detail that want
// asks for. With an error, some that are missing may be alive.
func (t *Table) ReadAll(pids []int, want job.Interest) (map[int]*job.Process, error) {
	s := newScan(t, want)
	s.visit(pids, true)
	return s.found, s.failure()
}

// Ancestors returns the ancestors of this process, nearest first.
func (t *Table) Ancestors() (chain []job.ID, err error) {
	r := t.reader()
	defer r.release()
	for pid := os.Getppid(); pid > 0; {
		s, ok := r.stat(pid)
		if !ok {
			break
		}
		chain = append(chain, job.ID{PID: pid, Start: s.start})
		pid = s.ppid
	}
	return chain, r.failure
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
