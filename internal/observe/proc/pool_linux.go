package proc

import (
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// A read that is still on the same process after this many checks of the
	// watchdog is abandoned. Counting checks, not time, keeps a suspended
	// quench from blaming the process that it happened to be reading.
	watchdogPeriod = 100 * time.Millisecond
	watchdogChecks = 4

	maxWorkers    = 8
	pidsPerWorker = 64

	idle      = -1
	abandoned = -2
)

type worker struct {
	index  atomic.Int64 // the item in hand, or idle or abandoned
	last   int64
	checks int
}

// each calls read for every PID, on several threads. A read of a process
// whose memory is locked ignores every deadline, so each leaves such a thread
// behind, notes the PID in t.blocked until it returns, and lists it as stuck.
func each[T any](t *Table, pids []int, read func(*reader, int) T) (results []T, stuck []int) {
	if len(pids) == 0 {
		return nil, nil
	}
	results = make([]T, len(pids))
	var next, left atomic.Int64
	left.Store(int64(len(pids)))
	done := make(chan struct{})
	finish := func() {
		if left.Add(-1) == 0 {
			close(done)
		}
	}
	var workers []*worker
	hire := func() {
		w := &worker{last: idle}
		w.index.Store(idle)
		workers = append(workers, w)
		go func() {
			r := t.reader()
			defer r.release()
			for i := next.Add(1) - 1; i < int64(len(pids)); i = next.Add(1) - 1 {
				w.index.Store(i)
				value := read(r, pids[i])
				if !w.index.CompareAndSwap(i, idle) {
					<-done
					t.blocked.Delete(pids[i])
					return
				}
				results[i] = value
				finish()
			}
		}()
	}
	for range min(runtime.GOMAXPROCS(0), maxWorkers, 1+len(pids)/pidsPerWorker) {
		hire()
	}
	watchdog := time.NewTicker(watchdogPeriod)
	defer watchdog.Stop()
	for {
		select {
		case <-done:
			return results, stuck
		case <-watchdog.C:
		}
		for _, w := range workers {
			if i := w.index.Load(); w.overdue(i) && w.index.CompareAndSwap(i, abandoned) {
				t.blocked.Store(pids[i], true)
				stuck = append(stuck, pids[i])
				// One dead mount blocks many processes. Hiring more than one
				// keeps the delay from growing with their number.
				for range 4 {
					hire()
				}
				finish()
			}
		}
	}
}

func (w *worker) overdue(index int64) bool {
	if index < 0 || index != w.last {
		w.last = index
		w.checks = 0
		return false
	}
	w.checks++
	return w.checks >= watchdogChecks
}
