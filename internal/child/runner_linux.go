package child

import (
	"errors"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// ReapAll makes the runner collect every child of this process, adopted
// orphans included. Call it before any process that is still running was
// started by other means.
func (r *Runner) ReapAll() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.waiting = map[int]*Process{}
	r.started = make(chan struct{}, 1)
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
