//go:build linux

package e2e

import (
	"os"
	"strconv"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

// Under hidepid, a process that is not dumpable is hidden from its own user.
func TestHidepid(t *testing.T) {
	t.Parallel()
	for _, level := range []string{"1", "2"} {
		t.Run(level, func(t *testing.T) {
			asRoot(t, func(b *box) {
				b.must(syscall.Mount("proc", "/proc", "proc", 0, "hidepid="+level))
				enter := func(name string) *box {
					inner := b.in(name)
					b.must(os.Chmod(inner.dir, 0o777))
					return inner.with("QUENCH_STATE_DIR=" + inner.dir)
				}
				for name, command := range map[string]string{"main": "exec actor escape non-dumpable", "child": "actor escape non-dumpable & wait"} {
					b := enter(name)
					command = "exec 3>lock; flock -s 3; " + command
					b.start(asNobody("quench", "run", "--name", name, "sh", "-c", command)...)
					b.pid("ready")
					b.run(asNobody("quench", "cancel", name)...).exits(0).says("[hidden]")
					b.wantGone()
				}

				agent := enter("agent")
				agent.start(asNobody("quench", "run", "--name", "agent", "actor", "launch", "non-dumpable")...)
				agent.pid("ready")
				agent.run(asNobody("quench", "cancel", "--json", "agent")...).exits(1).says("--include-shared").receipt(job.Unverified)
				agent.wantAlive()
				agent.run(asNobody("quench", "cancel", "--include-shared", "agent")...).exits(0)
				agent.wantGone()

				// Its tag ties a hidden process to its run, but to no parent or child.
				part := enter("part")
				part.start(asNobody("quench", "run", "--name", "part", "sh", "-c", "sh -c 'echo $$ > parent; actor escape non-dumpable & wait'; sleep 1000")...)
				for _, pid := range []int{part.pid("ready"), part.pid("parent")} {
					part.run(asNobody("quench", "cancel", "--json", "--pid", strconv.Itoa(pid))...).exits(1).says("hid").receipt(job.Unverified)
				}
				part.run(asNobody("quench", "cancel", "part")...).exits(0)

				foreign := enter("foreign")
				parent := foreign.start(asNobody("actor", "launch", "non-dumpable")...)
				child := foreign.pid("ready")
				foreign.run(asNobody("quench", "cancel", "--json", "--pid", strconv.Itoa(parent.pid))...).exits(1).says("pid " + strconv.Itoa(child)).receipt(job.Unverified)
			})
		})
	}
}
