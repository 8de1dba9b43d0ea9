package proc

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// States of struct extern_proc.
const (
	stateStopped = 4
	stateZombie  = 5
)

// Table is the machine's process table. Start times are in microseconds.
type Table struct{}

// Open opens the process table.
func Open(string, Devices) (*Table, error) { return &Table{}, nil }

// Place says where this process table's PIDs and start times are valid.
func (*Table) Place() (job.Place, error) {
	host, _ := os.Hostname()
	boot, _ := unix.Sysctl("kern.bootsessionuuid")
	return job.Place{Host: host, Boot: boot}, nil
}

// Now is the present on the scale of start times.
func (*Table) Now() uint64 { return uint64(time.Now().UnixMicro()) }

// Started is the time of day at which a process started.
func (*Table) Started(id job.ID) time.Time { return time.UnixMicro(int64(id.Start)) }

func outline(k *unix.KinfoProc) *job.Process {
	if k.Proc.P_stat == stateZombie || k.Proc.P_pid == 0 {
		return nil
	}
	p := &job.Process{
		ID:   job.ID{PID: int(k.Proc.P_pid), Start: uint64(k.Proc.P_starttime.Nano() / 1000)},
		PPID: int(k.Eproc.Ppid), PGID: int(k.Eproc.Pgid), State: 'S', Threads: 1,
		Ignored: uint64(k.Proc.P_sigignore),
		Comm:    unix.ByteSliceToString(k.Proc.P_comm[:]),
		UID:     int(k.Eproc.Pcred.P_ruid),
	}
	if k.Proc.P_stat == stateStopped {
		p.State = 'T'
	}
	return p
}

func lookup(pid int) *job.Process {
	k, err := unix.SysctlKinfoProc("kern.proc.pid", pid)
	if err != nil {
		return nil
	}
	return outline(k)
}

func complete(p *job.Process) *job.Process {
	p.SID, _ = unix.Getsid(p.PID)
	raw, _ := unix.SysctlRaw("kern.procargs2", p.PID) // refused for other users' processes
	p.Args = parseProcArgs(raw)
	return p
}

// Identify returns the identity of the process with this PID, and whether one is alive.
func (*Table) Identify(pid int) (job.ID, job.Liveness) {
	k, err := unix.SysctlKinfoProc("kern.proc.pid", pid)
	if err != nil {
		// The call fails in the same way for a PID that is not in use, and for want of memory.
		if _, err := unix.Getpgid(pid); !errors.Is(err, unix.ESRCH) {
			return job.ID{PID: pid}, job.Uncertain
		}
	} else if p := outline(k); p != nil {
		return p.ID, job.Alive
	}
	return job.ID{PID: pid}, job.Dead
}

// Hidden is false: macOS lists every process.
func (*Table) Hidden(int) bool { return false }

// Leader returns pid if it is a live process, or 0.
func (t *Table) Leader(pid int) int {
	if _, liveness := t.Identify(pid); liveness == job.Dead {
		return 0
	}
	return pid
}

// LastPID is not known on macOS.
func (*Table) LastPID() int { return 0 }

// ReadAll returns the live ones among these processes.
func (*Table) ReadAll(pids []int, _ job.Interest) (map[int]*job.Process, error) {
	found := map[int]*job.Process{}
	for _, pid := range pids {
		if p := lookup(pid); p != nil {
			found[pid] = complete(p)
		}
	}
	return found, nil
}

// Ancestors returns the ancestors of this process, nearest first.
func (*Table) Ancestors() (chain []job.ID, err error) {
	for p := lookup(os.Getppid()); p != nil; p = lookup(p.PPID) {
		chain = append(chain, p.ID)
	}
	return chain, nil
}

// AwaitPipeline does nothing, since no pipeline is ever found.
func (*Table) AwaitPipeline() {}

// Pipeline is empty: other processes' descriptors cannot be read without cgo.
func (*Table) Pipeline() (readers, feeders []job.ID, err error) { return nil, nil, nil }

// Scan returns the live processes that want selects, with their descendants.
// The kernel lists all processes in one call, so none is born behind the scan.
func (t *Table) Scan(_ context.Context, want job.Interest) (*job.Snapshot, error) {
	if len(want.Env)+len(want.GIDs) > 0 {
		const text = "this needs Linux; on macOS, use `kill STRING` or `cancel --pid`"
		return nil, fmt.Errorf("%s: %w", text, errors.ErrUnsupported)
	}
	began := t.Now()
	infos, err := unix.SysctlKinfoProcSlice("kern.proc.all")
	if err != nil {
		return nil, fmt.Errorf("list the process table: %w", err)
	}
	var all, seeds []*job.Process
	for i := range infos {
		p := outline(&infos[i])
		if p == nil {
			continue
		}
		all = append(all, complete(p))
		if slices.Contains(want.PIDs, p.PID) || slices.Contains(want.UIDs, p.UID) ||
			slices.Contains(want.Leaders, p.PGID) || slices.Contains(want.Leaders, p.SID) ||
			slices.ContainsFunc(want.Text, func(text string) bool { return strings.Contains(p.Command(), text) }) {
			seeds = append(seeds, p)
		}
	}
	snapshot := job.NewSnapshot(all).Beneath(seeds)
	snapshot.Began = began
	return snapshot, nil
}

// Memo is unused: one call lists every process.
type Memo struct{}

// Rescan is Scan.
func (t *Table) Rescan(ctx context.Context, want job.Interest, _ *Memo) (*job.Snapshot, error) {
	return t.Scan(ctx, want)
}

// Serving needs Linux.
func (*Table) Serving([]int, func() []int) map[int]job.Service { return nil }

// Inspect needs Linux.
func (*Table) Inspect(int) (job.Inspection, bool) { return job.Inspection{}, false }

// Suspended reports whether a signal has stopped a process.
func (*Table) Suspended(id job.ID) bool {
	p := lookup(id.PID)
	return p != nil && p.ID == id && p.Stopped()
}
