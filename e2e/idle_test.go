//go:build linux

package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// idleAndBusy starts a holder that sleeps, and one whose child computes. The time that
// an interpreter takes to start is over when it returns.
func (b *box) idleAndBusy() (idle, busy *box) {
	script := b.gpuJobs()
	idle, busy = b.in("idle"), b.in("busy")
	idle.start("python3", script, "alone")
	busy.start("sh", "-c", "(while :; do :; done) & exec python3 "+script+" alone")
	idle.pid("ready0")
	busy.pid("ready0")
	return idle, busy
}

func (b *box) untilIdle(limit string) {
	b.until("a job to be idle", func() bool { return len(b.jobs("--idle", limit)) > 0 })
}

func TestIdleIsMeasured(t *testing.T) {
	need(t, "python3")
	asUser(t, func(b *box) {
		idle, busy := b.idleAndBusy()
		b.quench("free", "--idle", "1h", "--yes").exits(0).says("not been observed before; ask again in 1h")
		b.quench("kill", "gpu_job", "--idle", "1h").exits(0).omits("killed")
		b.untilIdle("2s")
		equal(b, "idle jobs", len(b.jobs("--idle", "2s")), 1)
		b.quench("gpu").says("IDLE", "busy")

		// The GPU is at work, and its driver cannot say for whom.
		b.write("gpu-busy", "")
		b.quench("cancel", "--gpu", "0", "--idle", "2s", "--yes").exits(0).says("the driver does not say")
		idle.wantAlive()
		b.must(os.Remove(b.path("gpu-busy")))
		b.quench("free", "--idle", "2s", "--yes").exits(0).says("at work when it was last observed")
		b.untilIdle("2s")

		b.quench("free", "--idle", "2s", "--yes").exits(0).says("has been idle for", "8.8 GiB")
		idle.wantGone()
		busy.wantAlive()
		b.quench("kill", "gpu_job", "--idle", "1s").exits(0).says("no processes")
		b.quench("cancel", "train", "--idle", "1s").exits(2)
		b.quench("ls", "--idle", "0").exits(2)
	}, twoGPUs()...)
}

func TestARunThatWaitsForAnotherIsNotIdle(t *testing.T) {
	asUser(t, func(b *box) {
		b.quench("run", "--detach", "--name", "trial", "--", "sleep", "1000").exits(0)
		b.quench("run", "--detach", "--name", "driver", "--", "quench", "wait", "trial").exits(0)
		b.quench("run", "--detach", "--name", "sweep", "--", "sh", "-c", "quench run --name retry --restart 5 --backoff 1m -- false; true").exits(0)
		b.until("the trial to be idle", func() bool { return len(b.jobs("--idle", "2s")) > 0 })
		equal(b, "idle jobs", len(b.jobs("--idle", "1s")), 1)
		b.quench("cancel", "driver", "trial", "sweep").exits(0)
	})
}

func TestAJobThatWakesWhileTheQuestionIsOpenLives(t *testing.T) {
	need(t, "python3")
	asUser(t, func(b *box) {
		const wakes = `import gpu_job, signal
def wake(*_):
    sum(range(20_000_000)); open("woke", "w")
    while True: pass
signal.signal(signal.SIGUSR1, wake); gpu_job.work(0)`
		b.gpuJobs()
		sleeper := b.start("python3", "-c", wakes)
		b.pid("ready0")
		b.untilIdle("1s")
		term := b.terminal("quench", "free", "--idle", "1s")
		term.shows("Stop them?")
		sleeper.signal(syscall.SIGUSR1)
		b.until("it to work", func() bool { return b.exists("woke") })
		term.press("y\n")
		term.wait().exits(1)
		term.shows("no longer known to be idle")
		b.wantAlive()
	}, twoGPUs()...)
}

func TestWatchWarnsOfIdleHoldersAndStopsThemOnlyIfTold(t *testing.T) {
	need(t, "python3")
	asUser(t, func(b *box) {
		idle, busy := b.idleAndBusy()
		b.quench("watch", "--stop-idle").exits(2)
		watch := b.start("quench", "watch", "--idle", "2s", "--interval", "200ms")
		b.untilHas(watch.err, "idle, and holding a GPU")
		b.untilIdle("3s")
		watch.signal(syscall.SIGTERM)
		equal(b, "warnings", strings.Count(watch.wait().err, "holding a GPU"), 1)
		idle.wantAlive()

		watch = b.start("quench", "watch", "--idle", "2s", "--stop-idle", "--interval", "200ms")
		b.untilHas(watch.err, "outcome=gone")
		idle.wantGone()
		busy.wantAlive()
		watch.signal(syscall.SIGTERM)
		watch.wait()
	}, twoGPUs()...)
}

func TestOlderThanLeavesTheRecentOnes(t *testing.T) {
	asUser(t, func(b *box) {
		start := func(name string) {
			b.in(name).with("KIND=x").start("actor", "count", "forgotten-"+name)
			b.in(name).pid("forgotten-" + name + ".ready")
			b.in(name+"-run").supervise(name, "actor", "launch", "plain")
			b.in(name + "-run").pid("ready")
		}
		start("old")
		time.Sleep(4 * time.Second)
		between := time.Now()
		time.Sleep(4 * time.Second)
		start("new")
		age := func() string { return time.Since(between).String() }
		equal(b, "listed", len(b.jobs("--older-than", age())), 1)
		plan := b.quench("cancel", "--env", "KIND=x", "--dry-run", "--json", "--older-than", age()).receipt(job.Planned)
		equal(b, "planned", len(plan.Stopped), 1)
		b.quench("kill", "forgotten", "--now", "--older-than", age()).exits(0)
		b.quench("cancel", "--all", "--yes", "--older-than", age()).exits(0)
		b.in("old").wantGone()
		b.in("old-run").wantGone()
		b.in("new").wantAlive()
		b.in("new-run").wantAlive()
		b.quench("cancel", "new").exits(0)
	})
}

func TestIdleDoesNotWidenAllToJobsThatAreNoRuns(t *testing.T) {
	asUser(t, func(b *box) {
		plain, run := b.in("plain"), b.in("run")
		b.smi(fmt.Sprintf(`export NVML_IDLE=1; used0=1000 apps='GPU-aaaa, %d, 1000\n'`, b.hold("plain", "open", "nvidia0")))
		run.supervise("idle", "actor", "hold", "open")
		sleeper := run.pid("ready")
		b.until("the idle run to be stopped", func() bool {
			b.quench("cancel", "--all", "--idle", "1s", "--yes", "--timeout", "1s")
			return !alive(sleeper)
		})
		plain.wantAlive()
	}, twoGPUs()...)
}

func TestAJobIsNoIdlerThanTheRunsInsideIt(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi("")
		idle, busy := b.in("idle"), b.in("busy")
		idle.supervise("idle", "sh", "-c", "quench run -n asleep actor hold open; true")
		busy.supervise("busy", "sh", "-c", `quench run -n at-work sh -c '(while :; do :; done) & exec actor hold open'; true`)
		idle.pid("ready")
		busy.pid("ready")
		b.until("both idle runs to be known so", func() bool { return len(b.jobs("--idle", "2s")) >= 2 })
		b.quench("cancel", "--all", "--idle", "2s", "--yes").exits(0)
		idle.wantGone()
		busy.wantAlive()
		b.quench("cancel", "busy").exits(0)
	}, twoGPUs()...)
}

func TestAMatchIsNoIdlerThanARunBesideItInItsJob(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi("")
		idle, busy := b.in("idle"), b.in("busy")
		const client = `quench run -n client sh -c 'echo $$ > client; while :; do :; done'`
		busy.supervise("busy", "sh", "-c", "ROLE=server actor hold open & "+client+"; true")
		busy.pid("ready")
		busy.pid("client")
		idle.supervise("idle", "sh", "-c", "ROLE=server actor hold open & wait")
		sleeper := idle.pid("ready")
		b.until("the idle server to be stopped", func() bool {
			b.quench("cancel", "--env", "ROLE=server", "--idle", "1s", "--yes")
			return !alive(sleeper)
		})
		busy.wantAlive()
		b.quench("cancel", "busy").exits(0)
	}, twoGPUs()...)
}

func TestNeitherAJobAroundARunWithNodesNorAPartOfOneIsIdle(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(1)
		b.smi("")
		outer, part, nested, idle := b.in("outer"), b.in("part"), b.in("nested"), b.in("idle")
		inner := "quench run -n inner --hostfile " + b.path("hosts") + " actor hold open; true"
		outer.with("ROLE=launcher").start("sh", "-c", inner)
		part.supervise("part", "--hostfile", b.path("hosts"), "sh", "-c", "ROLE=launcher actor hold open; true")
		nested.supervise("around", "--hostfile", b.path("hosts"), "quench", "run", "env", "ROLE=launcher", "actor", "hold", "open")
		nested.pid("ready")
		outer.pid("ready")
		part.pid("ready")
		idle.with("ROLE=launcher").start("actor", "hold", "open")
		idle.pid("ready")
		b.until("the idle job to be stopped", func() bool {
			b.quench("cancel", "--env", "ROLE=launcher", "--idle", "1s", "--yes")
			return !idle.locked()
		})
		outer.wantAlive()
		part.wantAlive()
		nested.wantAlive()
		b.quench("cancel", "inner", "part", "around").exits(0)
	}, twoGPUs()...)
}

func TestAJobIsNoIdlerThanTheRestOfItsProcessGroup(t *testing.T) {
	asUser(t, func(b *box) {
		idle, busy := b.in("idle"), b.in("busy")
		idle.start("actor", "hold", "open", "nvidia0")
		busy.start("sh", "-c", "( (while :; do :; done) & ); exec actor hold open nvidia0")
		sleeper := idle.pid("ready")
		const listing = `export NVML_IDLE=1; used0=2000 apps='GPU-aaaa, %d, 1000\nGPU-aaaa, %d, 1000\n'`
		b.smi(fmt.Sprintf(listing, sleeper, busy.pid("ready")))
		b.until("the idle holder to be stopped", func() bool {
			b.quench("cancel", "--gpu", "0", "--idle", "1s", "--yes", "--timeout", "1s")
			return !alive(sleeper)
		})
		busy.wantAlive()
	}, twoGPUs()...)
}

func TestAScriptWhoseRunWaitsForAGPUIsNotIdle(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi("")
		b.in("first").supervise("first", "--gpus", "2", "actor", "hold", "open")
		b.in("first").pid("ready")
		b.write("sweep.sh", "quench run -n next --gpus 1 true; true")
		script := b.start("sh", "sweep.sh")
		b.until("the run to wait", func() bool { return strings.Contains(b.quench("ls").out, "waiting") })
		b.until("the other run to be idle", func() bool {
			b.quench("kill", "sweep.sh", "--idle", "1s").omits("killed")
			return len(b.jobs("--idle", "3s")) > 0
		})
		b.quench("cancel", "first").exits(0)
		script.wait().exits(0)
	}, twoGPUs()...)
}
