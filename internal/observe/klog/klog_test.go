package klog_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/diagnose"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/observe/klog"
	"github.com/quench-run/quench/internal/skips"
)

func TestCaptures(t *testing.T) {
	for name, want := range map[string]struct{ check, says string }{
		"d-state-rm-lock-journal.log":    {"attention hung task 1014", "GPU driver"},
		"hung-task-4.4-uvm.log":          {"attention hung task 5403", "GPU driver"},
		"hung-task-5.15-after-xid45.log": {"info xid 45 on 0000:61:00", "6 time(s)"},
		"fallen-off-bus-no-xid.log":      {"attention gpu at 0000:b3:00", "restart the machine"},
		"xid-119-gsp-timeout.log":        {"attention xid 119 on 0000:9b:00", "reset the GPU"},
		"xid-149-154.log":                {"attention xid 154 on 0019:01:00", "GPU Reset Required"},
		"xid-43-31-94.log":               {"info xid 31 on 0000:00:07", "restart the application"},
		"xid-45-caused-by.log":           {"info xid 45 on 0000:dc:00", "another Xid"},
	} {
		checks := diagnose.Doctor(diagnose.Machine{Log: klog.Parse(string(skips.Capture(t, "gpu/kernel/"+name)))})
		if !slices.ContainsFunc(checks, func(c job.Check) bool {
			return fmt.Sprint(c.Status, " ", c.Name) == want.check && strings.Contains(c.Detail+c.Advice, want.says)
		}) {
			t.Errorf("%s: got %+v", name, checks)
		}
	}
}

func TestOldAndPartitionedXidLines(t *testing.T) {
	events := klog.Parse("NVRM: Xid (0000:03:00): 8, Channel 1\nNVRM: Xid (PCI:0000:3B:00 GPU-I:01): 94, pid='<unknown>', name=x\n")
	if len(events) != 2 || events[0].Xid != 8 || events[1].Xid != 94 || events[1].Bus != "0000:3b:00" || events[1].Task != 0 {
		t.Errorf("got %+v", events)
	}
}

func TestAResetCuresOnlyEarlierFaultsOfItsGPU(t *testing.T) {
	const log = `[1.0] NVRM: Xid (PCI:0000:01:00): 119, pid=7, name=python, no answer
[2.0] NVRM: Xid (PCI:0000:02:00): 119, pid=7, name=python, no answer
[3.0] quench: GPU 0000:01:00.0 has been reset, and works
[4.0] NVRM: Xid (PCI:0000:01:00): 48, pid=8, name=python, a double-bit error
`
	events, want := klog.Parse(log), []bool{true, false, false}
	if !slices.EqualFunc(events, want, func(e job.KernelEvent, cured bool) bool { return e.Cured == cured }) {
		t.Errorf("got %+v, want cured %v", events, want)
	}
}
