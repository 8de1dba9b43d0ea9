package proc

import (
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// onLaterThread runs f on one thread, which is not the process's first.
func onLaterThread(f func(id int)) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		if unix.Gettid() == os.Getpid() {
			onLaterThread(f)
		} else {
			f(unix.Gettid())
		}
	}()
	<-done
}

func TestARescanTakesNoThreadOfItsOwnForAProcess(t *testing.T) {
	table, err := Open("/proc", nil)
	if err != nil {
		t.Skip("needs a /proc of this PID namespace: ", err)
	}
	onLaterThread(func(thread int) {
		var memo Memo
		for range 3 {
			snapshot, err := table.Rescan(t.Context(), job.Interest{PIDs: []int{thread}}, &memo)
			if err != nil || snapshot.Get(thread) != nil {
				t.Errorf("thread %d is listed, or the scan has failed: %v", thread, err)
			}
		}
	})
}
