package proc

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// Memo lets repeated scans skip the processes that cannot have changed.
//
// exec changes a process's command line and environment but not its identity,
// so a memo goes by CPU time: a process that has used none has neither forked
// nor execed, and a reused PID has another total. Reading that clock costs a
// twentieth of reading the environment.
type Memo struct {
	last atomic.Pointer[memory]
}

// memory is what one scan saw. It is never changed once it is stored.
type memory struct {
	want job.Interest
	// began is when everything was last read, and listed when /proc was.
	began, listed, at time.Time
	lastPID           int
	entries           map[int]entry
}

type entry struct {
	cpu int64
	// process is nil if it was ruled out.
	process *job.Process
}

// memoLife bounds how long a change from outside, such as a move to another
// cgroup, can go unnoticed.
const memoLife = 5 * time.Minute

// A listing of /proc is most of what a rescan costs. For relistAfter, and while
// rescans are no further apart than maxGap, the new PIDs are probed instead.
const relistAfter, maxGap = 15 * time.Second, 3 * time.Second

// cpuTime is the time used by all threads of a process. Any process's can be
// read. It fails for a PID that is not in use, and for the id of any thread but the caller.
func cpuTime(pid int) (nanoseconds int64, ok bool) {
	const schedulerClock = 2
	var used unix.Timespec
	ok = unix.ClockGettime(int32(^pid<<3|schedulerClock), &used) == nil
	return used.Nano(), ok
}

// isOwnThread reports whether a number is the id of one of quench's later threads. Signal 0 sends nothing.
func isOwnThread(id int) bool {
	self := unix.Getpid()
	return id != self && unix.Tgkill(self, id, 0) == nil
}

// Rescan is Scan for a caller that scans again and again. A process that has
// not run is returned as it was, so its parent may be out of date.
func (t *Table) Rescan(ctx context.Context, want job.Interest, memo *Memo) (*job.Snapshot, error) {
	s := newScan(t, want)
	now := time.Now()
	want.PIDs = nil // Those are read whatever the memo says.
	next := &memory{want: want, began: now, listed: now, at: now}
	last := memo.last.Load()
	if last != nil && reflect.DeepEqual(last.want, want) && time.Since(last.began) < memoLife {
		s.known = last.entries
		next.began = last.began
		if t.hasClocks && last.lastPID != 0 && now.Sub(last.listed) < relistAfter && now.Sub(last.at) < maxGap {
			s.pids = slices.Collect(maps.Keys(last.entries))
			s.lastPID = last.lastPID
			next.listed = last.listed
		}
	}
	s.learnt = make(map[int]entry, len(s.known))
	snapshot, err := s.run(ctx)
	if err != nil || len(s.failures) > 0 {
		memo.last.Store(nil) // What was not read must not be remembered as ruled out.
		return snapshot, err
	}
	next.lastPID = s.lastPID
	next.entries = s.learnt
	memo.last.Store(next)
	return snapshot, nil
}

// recall takes from the memo what it can, and returns the PIDs that must be read
// with the CPU time of each.
func (s *scan) recall(pids []int, taken bool) (rest []int, clocks map[int]int64) {
	if s.learnt == nil {
		return pids, nil
	}
	clocks = map[int]int64{}
	for _, pid := range pids {
		cpu, exists := cpuTime(pid)
		before := s.known[pid]
		switch same := cpu != 0 && cpu == before.cpu; {
		case !exists && s.table.hasClocks:
			continue
		case same && before.process == nil && !taken:
		case same && before.process != nil:
			again := *before.process
			again.RunCgroups = nil
			s.found[pid] = &again
		case isOwnThread(pid): // The next scan would take it for a process, as it does all that the memo has.
			continue
		default:
			rest = append(rest, pid)
			clocks[pid] = cpu
			continue
		}
		s.learnt[pid] = before
	}
	return rest, clocks
}
