//go:build linux

package e2e

import (
	_ "embed"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

//go:embed testdata/deadlock.py
var deadlockScript string

const torchrun = "torch/bin/torchrun"

func (b *box) torchrun(flags ...string) *proc {
	b.write("deadlock.py", deadlockScript)
	command := []string{"--grace", "2s", "--", installed(torchrun), "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", "29511", "deadlock.py"}
	return b.with("GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1").supervise("train", append(flags, command...)...)
}

func TestADeadlockedTorchrunLeavesNothing(t *testing.T) {
	need(t, torchrun)
	asBoth(t, func(b *box) {
		for _, ending := range []string{"cancelled 143", "exited 137"} {
			b := b.in(ending)
			run := b.torchrun()
			b.pid("rank0")
			b.pid("rank1")
			tree := b.show("train").Processes
			if len(tree) < 7 {
				b.Fatalf("want a launcher, two ranks and four loaders, got %+v", tree)
			}
			if ending == "exited 137" {
				b.must(syscall.Kill(tree[0].PID, syscall.SIGKILL))
				run.wait().exits(137)
			} else {
				b.quench("cancel", "--json", "train").exits(0).receipt(job.Gone)
				// The supervisor names the script too, and exits only after it has answered.
				run.wait().exits(143)
			}
			b.wantGone()
			b.run("pgrep", "-f", "deadlock.py").exits(1)
			equal(b, "teardown", b.read("teardown"), "train "+ending+"\n")
		}
	})
}
