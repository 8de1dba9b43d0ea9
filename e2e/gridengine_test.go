//go:build linux

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/sandbox"
)

// cell is a real Grid Engine.
type cell struct{ root *box }

func (cell) submit(folder *box) string {
	return strings.TrimSpace(folder.run("qsub", "-terse", "-cwd", "job.sh").exits(0).out)
}

func (c cell) remove(id string) { c.root.run("qdel", id).exits(0) }

func (c cell) cancelled(id string) bool {
	return strings.Contains(c.root.run("qstat", "-j", id).err, "do not exist")
}

func (c cell) crash() { c.root.crashServer(c.root.pidOf("sge_qmaster")) }

func gridEngineOwner(t *testing.T, body func(owner)) {
	onTrixie(t, func(b *box) {
		b.must(sandbox.GridEngine())
		// It takes privilege to leave the job's extra group. This copy exists only in the sandbox's overlay.
		leaveGroups := b.write("/usr/local/bin/leave-groups", b.read(installed("setpriv")))
		b.must(os.Chmod(leaveGroups, 0o755|os.ModeSetuid))
		body(owner{
			box: b.user(sandbox.Andy), scheduler: cell{b}, kind: "sge", escape: "open",
			unmark: fmt.Sprintf("%s --reuid %d --clear-groups ", leaveGroups, sandbox.Andy),
			own:    []behaviour{{"sweep knows a process by its extra group alone", sweepKnowsAProcessByItsGroupAlone}},
		})
	})
}

func sweepKnowsAProcessByItsGroupAlone(o owner) {
	j := o.launchJob("grouped", survivor{"bare", cleared() + silenced})
	o.end(j)
	o.sweepNow().exits(0)
	j.wantSurvivors((*box).wantGone)
}

func TestACancelLeavesGridEnginesEpilogAlone(t *testing.T) {
	gridEngineOwner(t, func(o owner) {
		root := o.scheduler.(cell).root
		epilog := root.write("epilog", "#!/bin/sh\nsleep 3; echo done >"+root.path("epilog.out")+"\n")
		root.run("qconf", "-mattr", "queue", "epilog", "root@"+epilog, "all.q").exits(0)
		j := o.launchJob("job", survivor{"deaf", "setsid -f actor hold deaf"})
		root.quench("cancel", "--grace", "2s", j.name).exits(0).omits("epilog")
		root.untilHas("epilog.out", "done")
	})
}

func TestACancelLeavesNoWaitingTaskOfGridEnginesDependentArray(t *testing.T) {
	gridEngineOwner(t, func(o owner) {
		submit := func(flags ...string) string {
			command := slices.Concat([]string{"qsub", "-terse", "-b", "y", "-cwd", "-t", "1-4"}, flags, []string{"sleep", "1000"})
			id, _, _ := strings.Cut(o.run(command...).exits(0).out, ".")
			return id
		}
		first := submit("-h")
		second := submit("-tc", "1", "-hold_jid_ad", first)
		o.remove(first + ".1")
		o.remove(first + ".2")
		o.until("the first task", func() bool { return o.verdicts()["sge:"+second+".1"] == job.Wanted })
		o.quench("cancel", "--yes", "--grace", "2s", "sge:"+second).exits(0)
		o.until("the array to leave the queue", func() bool { return o.cancelled(second) })
	})
}
