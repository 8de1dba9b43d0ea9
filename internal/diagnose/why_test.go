package diagnose

import (
	"strings"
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
	if d := look(before, before); d.Cause != job.CauseExiting {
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

func TestAnExitThatSticksAfterTermShowsNoKill(t *testing.T) {
	asleep := job.Thread{State: 'D', Exiting: true, Closing: true, Wait: "nv_release"}
	polled := asleep
	polled.Switches = 40
	if d := look(asleep, polled); d.Cause != job.CauseUninterruptible || !d.In(job.CulpritGPU) {
		t.Errorf("a driver that polls: got %+v", d)
	}
	// A user can read no stack, and a running thread has no wait channel.
	running := job.Thread{State: 'R', Exiting: true, Closing: true}
	later := running
	later.KernelTicks = 20
	if d := look(running, later); d.Cause != job.CauseKernelSpin {
		t.Errorf("a spin in the release: got %+v", d)
	}
	later.Stack = []string{"shmem_undo_range", "shmem_truncate_range", "evict"}
	if d := look(running, later); d.Cause != job.CauseExiting {
		t.Errorf("freeing shared memory: got %+v", d)
	}
}

func TestAdviceNamesTheGPUThatAProcessIsStuckOn(t *testing.T) {
	listing := job.Occupancy{Device: job.Device{Index: 3, Clients: []job.Client{{PID: 7}}}}
	hung := job.Occupancy{Device: job.Device{Index: 1, Problem: "no answer in time"}}
	for name, c := range map[string]struct {
		wait    string
		devices []job.Occupancy
		want    string
	}{
		"listed":        {"", []job.Occupancy{hung, listing}, "sudo quench recover --gpu 3"},
		"a hung driver": {"nv_release", []job.Occupancy{hung}, "sudo quench recover --gpu 1"},
		"no evidence":   {"", []job.Occupancy{hung}, "sudo dmesg"},
		"a dead mount":  {"rpc_wait_bit_killable", []job.Occupancy{listing}, "findmnt"},
	} {
		thread := job.Thread{State: 'D', Exiting: true, Wait: c.wait}
		d := look(thread, thread)
		d.PID = 7
		steps := Place(d, c.devices).NextSteps
		if !strings.HasPrefix(steps[len(steps)-1], c.want) {
			t.Errorf("%s: got %q", name, steps)
		}
	}
}

func TestACuredFaultCallsForNothing(t *testing.T) {
	fault := job.KernelEvent{Xid: 119, Bus: "0000:01:00"}
	for _, cured := range []bool{false, true} {
		fault.Cured = cured
		status, _, _ := judgeEvent(fault, Machine{})
		logged := LoggedFault([]job.KernelEvent{fault}, "0000:01:00.0")
		if (status == job.StatusInfo) != cured || (logged == "") != cured {
			t.Errorf("cured %v: got %s and %q", cured, status, logged)
		}
	}
}

func TestOnlyAProcessThatIsDeafToTermLosesItsGrace(t *testing.T) {
	for signal, wantsNow := range map[job.Signal]bool{job.Term: true, job.Int: false} {
		seen := job.Inspection{Threads: []job.Thread{{State: 'S'}}, Ignored: 1 << (signal - 1)}
		d := Process(Facts{Before: seen, Now: seen, Permitted: true})
		if d.Cause != job.CauseIgnoresSignals || strings.Contains(strings.Join(d.NextSteps, " "), "--now") != wantsNow {
			t.Errorf("ignoring %v: got %s, %q", signal, d.Cause, d.NextSteps)
		}
	}
}
