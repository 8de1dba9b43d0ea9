package diagnose

import (
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/skips"
)

func look(before, now job.Thread, log ...job.KernelEvent) job.Diagnosis {
	return Process(Facts{Before: job.Inspection{Threads: []job.Thread{before}}, Now: job.Inspection{Threads: []job.Thread{now}}, Log: log, Permitted: true})
}

const killed = 1 << (job.Kill - 1)

func TestASpinInTheDriver(t *testing.T) {
	before := job.Thread{State: 'R', Pending: killed, Stack: job.ParseFrames(string(skips.Capture(t, "gpu/proc/stack-uvm-spin.txt")))}
	now := before
	now.KernelTicks = 20
	if d := look(before, now); d.Cause != job.CauseKernelSpin || *d.StuckIn != job.CulpritGPU {
		t.Errorf("got %+v", d)
	}
	if d := look(before, before); d.Cause != job.CauseNone {
		t.Errorf("a thread that has had no CPU: got %s", d.Cause)
	}
}

func TestFreeingMemoryIsNoHang(t *testing.T) {
	before := job.Thread{State: 'R', Pending: killed, Exiting: true, Stack: []string{"unmap_vmas", "exit_mmap"}}
	now := before
	now.KernelTicks = 20
	if d := look(before, now); d.Cause != job.CauseExiting {
		t.Errorf("got %s", d.Cause)
	}
	if d := look(job.Thread{State: 'D'}, job.Thread{State: 'D', Switches: 9}); d.Cause != job.CauseNone {
		t.Errorf("busy I/O: got %s", d.Cause)
	}
}

func TestAHungMountIsNeverBlamedOnTheGPU(t *testing.T) {
	earlier := job.KernelEvent{Hung: true, Frames: []string{"os_acquire_mutex [nvidia]"}}
	for frame, want := range map[string]job.Culprit{
		"rpc_wait_bit_killable [sunrpc]": job.CulpritNFS, "ptlrpc_set_wait [ptlrpc]": job.CulpritLustre,
		"request_wait_answer": job.CulpritFUSE, "folio_wait_bit_common": job.CulpritDisk, "down_write": job.CulpritGPU,
	} {
		thread := job.Thread{State: 'D', Stack: []string{frame, "get_user_pages", "os_lock_user_pages [nvidia]"}}
		if d := look(thread, thread, earlier); d.Cause != job.CauseUninterruptible || *d.StuckIn != want {
			t.Errorf("%s: got %+v", frame, d)
		}
	}
}
