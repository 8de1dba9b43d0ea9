package proc

import (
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
func (*Table) Place() job.Place {
	host, _ := os.Hostname()
	boot, _ := unix.Sysctl("kern.bootsessionuuid")
	return job.Place{Host: host, Boot: boot}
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
		Ignored: uint64(k.Proc.P_sigignore), Comm: unix.ByteSliceToString(k.Proc.P_comm[:]), UID: int(k.Eproc.Pcred.P_ruid),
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

// Identify returns the identity of the live process with this PID.
func (*Table) Identify(pid int) (job.ID, bool) {
	if p := lookup(pid); p != nil {
		return p.ID, true
	}
	return job.ID{PID: pid}, false
}

// Hidden is false: macOS lists every process.
func (*Table) Hidden(int) bool { return false }

// Leader returns pid if it is a live process, or 0.
func (t *Table) Leader(pid int) int {
	if _, ok := t.Identify(pid); !ok {
		return 0
	}
	return pid
}

// ReadAll returns the live ones among these processes.
func (*Table) ReadAll(pids []int, _ job.Interest) map[int]*job.Process {
	found := map[int]*job.Process{}
	for _, pid := range pids {
		if p := lookup(pid); p != nil {
			found[pid] = complete(p)
		}
	}
	return found
}

// Ancestors returns the ancestors of pid, nearest first.
func (*Table) Ancestors(pid int) (chain []job.ID) {
	for p := lookup(pid); p != nil && p.PPID > 0; {
		if p = lookup(p.PPID); p != nil {
			chain = append(chain, p.ID)
		}
	}
	return chain
}

// Pipeline is empty: other processes' descriptors cannot be read without cgo.
func (*Table) Pipeline() []job.ID { return nil }

// Scan returns the live processes that want selects, with their descendants.
// The kernel lists all processes in one call, so none is born behind the scan.
func (*Table) Scan(want job.Interest) (*job.Snapshot, error) {
	if len(want.Env)+len(want.GIDs) > 0 {
		return nil, fmt.Errorf("this needs Linux; on macOS, use `kill STRING` or `cancel --pid`: %w", errors.ErrUnsupported)
	}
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
	return job.NewSnapshot(all).Beneath(seeds), nil
}

// Memo is unused: one call lists every process.
type Memo struct{}

// Rescan is Scan.
func (t *Table) Rescan(want job.Interest, _ *Memo) (*job.Snapshot, error) { return t.Scan(want) }

// ScanWithin is Scan.
func (t *Table) ScanWithin(want job.Interest, _ *Memo) (*job.Snapshot, error) { return t.Scan(want) }

// Inspect needs Linux.
func (*Table) Inspect(int) (job.Inspection, bool) { return job.Inspection{}, false }

// Suspended reports whether a signal has stopped a process.
func (*Table) Suspended(id job.ID) bool {
	p := lookup(id.PID)
	return p != nil && p.ID == id && p.Stopped()
}
