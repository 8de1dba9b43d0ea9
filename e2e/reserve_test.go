//go:build linux

package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/report"
)

// queue starts a detached run that wants some GPUs. It notes those, and works until the file NAME.quit appears.
func (b *box) queue(name, gpus string) result {
	b.Helper()
	script := `echo $CUDA_VISIBLE_DEVICES > $0.got; echo $0 >> order; until [ -e $0.quit ]; do sleep 0.02; done`
	return b.quench("run", "-d", "-n", name, "--grace", "300ms", "--gpus", gpus, "sh", "-c", script, name).exits(0)
}

func TestRunsGetTheirGPUsWholeAndInTurn(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi("")
		b.queue("first", "1")
		b.untilHas("first.got", "GPU-aaaa\n")
		b.queue("large", "2").says("waiting for GPU 0 (reserved by first of")
		b.queue("small", "1").says("its turn after large")
		b.quench("ls").says("waiting", "its turn after large")
		b.quench("gpu").says("reserved by first")
		b.quench("run", "--gpus", "3", "true").exits(125).says("only 2")
		b.quench("run", "-d", "--gpus", "3", "true").exits(125).says("only 2")
		b.quench("run", "--gpus", "1", "--wait-gpu", "0", "true").exits(124)
		equal(b, "waiting", b.show("small").Waiting, true)

		b.write("first.quit", "")
		b.untilHas("large.got", "GPU-aaaa,GPU-bbbb\n")
		b.quench("cancel", "large").exits(0)
		b.write("small.quit", "")
		b.quench("wait", "small").exits(0)
		equal(b, "order", b.read("order"), "first\nlarge\nsmall\n")
	}, twoGPUs()...)
}

func TestAReservationStaysWithinWhatTheCallerSees(t *testing.T) {
	asUser(t, func(b *box) {
		other := b.hold("other", "open", "nvidia0")
		b.smi(fmt.Sprintf(`lives other && used0=4000 apps='GPU-aaaa, %d, 4000\n'`, other))
		show := []string{"run", "--gpus", "1", "--wait-gpu", "0", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES $QUENCH_GPUS"}
		equal(b, "the clean one", b.quench(show...).exits(0).out, "GPU-bbbb 1\n")
		b.with("CUDA_VISIBLE_DEVICES=0").quench(show...).exits(124).says("held by pid")
		b.with("CUDA_VISIBLE_DEVICES=1").quench("run", "--gpus", "2", "true").exits(125)
		inner := append([]string{"run", "--gpus", "1", "quench"}, show...)
		equal(b, "a run inside a run", b.quench(inner...).exits(0).out, "GPU-bbbb 1\n")
		for _, count := range []string{"0", "-1", "two", "1.5"} {
			b.quench("run", "--gpus", count, "touch", "ran").exits(125).says("--gpus")
		}
		equal(b, "ran", b.exists("ran"), false)
	}, twoGPUs()...)
}

func TestAReservationOutlivesAKilledSupervisorAndSpansRestarts(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi("")
		b = b.with("CUDA_VISIBLE_DEVICES=0")
		script := `echo attempt $QUENCH_ATTEMPT >> order; until [ -e fail ]; do sleep 0.02; done; [ $QUENCH_ATTEMPT = 2 ] && sleep 1000`
		teardown := `[ $QUENCH_ATTEMPT = 1 ] || { touch tearing; until [ -e torn ]; do sleep 0.02; done; echo teardown on $CUDA_VISIBLE_DEVICES >> order; }`
		b.quench("run", "-d", "-n", "a", "--gpus", "1", "--restart", "1", "--backoff", "200ms", "--teardown", teardown, "sh", "-c", script).exits(0)
		b.untilHas("order", "attempt 1")
		b.queue("b", "1")
		b.write("fail", "")
		b.untilHas("order", "attempt 2")
		b.must(syscall.Kill(*b.show("a").Supervisor, syscall.SIGKILL))
		b.until("the guard's teardown", func() bool { return b.exists("tearing") })
		b.quench("run", "--wait-gpu=0", "true").exits(124).says("reserved by a")
		b.write("torn", "")
		b.write("b.quit", "")
		b.quench("wait", "b").exits(0)
		equal(b, "order", b.read("order"), "attempt 1\nattempt 2\nteardown on GPU-aaaa\nb\n")
	}, twoGPUs()...)
}

func TestTheNextRunNeverStartsOnADirtyGPU(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi(`[ -e a.got ] && [ ! -e released ] && used0=4000`)
		b = b.with("CUDA_VISIBLE_DEVICES=0")
		b.queue("a", "1")
		b.queue("b", "1")
		b.write("a.quit", "")
		b.until("b to see the memory", func() bool { return strings.Contains(b.show("b").Why, "no visible process") })
		equal(b, "started", b.exists("b.got"), false)
		b.write("released", "")
		b.write("b.quit", "")
		b.quench("wait", "b").exits(0)
	}, twoGPUs()...)
}

func TestTwentyRunsOfTwoUsersNeverShareAGPU(t *testing.T) {
	asRoot(t, func(b *box) {
		// Gaudi's devices need no driver's tool, so that there can be four.
		b.must(os.Chmod(b.dir, 0o777))
		shared, theirs := b.in("shared"), b.in("shared").with("QUENCH_STATE_DIR="+b.in("theirs").dir)
		const work = `for g in $(echo $HABANA_VISIBLE_DEVICES | tr , ' '); do mkdir $g || echo $0 $g >> shared; echo $g >> used; done
sleep 0.2; [ $0 != 3 ] || kill -9 $PPID; rmdir $(echo $HABANA_VISIBLE_DEVICES | tr , ' ')`
		b.must(os.Chmod(shared.write("used", ""), 0o666))
		for n := range 20 {
			args := []string{"quench", "run", "-d", "-n", fmt.Sprint("sw-", n), "--signal", "WINCH", "--gpus", fmt.Sprint(1 + n%3/2), "sh", "-c", work, fmt.Sprint(n)}
			if n%2 == 0 {
				shared.run(args...).exits(0)
			} else {
				theirs.run(asNobody(args...)...).exits(0)
			}
		}
		shared.quench("wait", "sw-*").exits(0)
		done := decode[report.JobList](theirs.run(asNobody("quench", "wait", "--json", "sw-*")...).exits(125))
		equal(b, "their runs", len(done.Jobs), 10)
		equal(b, "shared", shared.read("shared"), "")
		equal(b, "uses", len(strings.Fields(shared.read("used"))), 26)
	}, "accel/accel0", "accel/accel1", "accel/accel2", "accel/accel3")
}

func TestAWaitingRunIsNamedWhenItIsTakenAndIsNotOld(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi("")
		b.queue("holder", "2")
		b.queue("queued", "1")
		b.quench("run", "-n", "holder", "--replace", "--gpus", "3", "true").exits(125).says("not replacing")
		b.quench("kill", "--dry-run", "queued").says("would cancel the run queued").omits("no processes")
		b.quench("kill", "--older-than", "1ms", "queued").exits(0).says("no processes")
		b.quench("cancel", "--all", "--older-than", "1ms", "--yes").exits(0).says("gone: holder:")
		b.untilHas("queued.got", "GPU-")
		b.quench("cancel", "queued").exits(0)
	}, twoGPUs()...)
}
