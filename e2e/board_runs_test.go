//go:build linux

package e2e

import (
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
)

func TestARunsFailedStopStandsForItsRow(t *testing.T) {
	need(t, "tmux")
	asRoot(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (7, 'running', NULL)")
		table := []string{"--db", b.path("runs.db"), "--table", "runs"}
		cancel := slices.Concat([]string{"cancel", "--wait", "1m", "7"}, table)
		held := func() bool { return b.isAnnounced("7") }
		b.with("SHELL=/bin/sh").supervise("7", "--", "sh", "-c", "tmux -S socket new -d 'exec actor hold open neuron0'; sleep 1000")
		b.pid("ready")
		// A watch that last saw tmux before it was a server would keep the row for as long as that member lives.
		watch := b.start(slices.Concat([]string{"quench", "watch", "--announce", "--interval", "50ms"}, table)...)
		b.until("the announcement", held)
		b.quench("cancel", "7").exits(1).says("gpu-held")
		b.until("the end of the announcement", func() bool { return !held() })
		b.sqlite("runs.db", "UPDATE runs SET status = 'cancelled'")

		elsewhere := b.with("QUENCH_STATE_DIR=" + b.in("elsewhere").dir)
		elsewhere.quench(cancel...).exits(1).says("gpu-held")
		b.quench(cancel...).exits(1).says("gpu-held")
		b.sh("tmux -S socket kill-server").exits(0)
		b.until("the end of the holder", func() bool { return !b.locked() })
		b.quench(cancel...).exits(0)
		watch.signal(syscall.SIGTERM)
	}, "neuron0")
}

// isAnnounced reports whether some watch of runs.db holds a row's job.
func (b *box) isAnnounced(id string) bool {
	answer := b.quench("fleet", "--json", "--db", "runs.db")
	if answer.code != 0 {
		return false
	}
	return slices.ContainsFunc(decode[report.Fleet](answer).Nodes, func(n report.FleetRow) bool { return slices.Contains(n.Jobs, id) })
}

func TestAnOldReceiptDoesNotStandForAnAttemptThatIsToBeStopped(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		head, n1 := d.node("head"), d.node("n1")
		watch := n1.watch("--announce", "--program", "sleep", "--settle", "1s")
		d.set(1, "'running'")
		for range 2 {
			attempt := n1.with("RUN_ID=1").start("sleep", "1000")
			d.untilHeld("1", 1)
			head.quench(d.args("cancel", "--json", "--wait", "1m", "1")...).exits(0).receipt(job.Gone)
			attempt.wait()
		}
		watch.signalInside(syscall.SIGTERM)
	})
}

func TestWatchesOfTwoProgramsAnnounceApart(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'running'")
		for i, command := range [][]string{{"sleep", "1000"}, {"tail", "-f", "/dev/null"}} {
			defer d.watch("--announce", "--program", command[0]).signal(syscall.SIGTERM)
			d.with("RUN_ID=1").start(command...)
			d.untilHeld("1", i+1)
		}
	})
}

func TestACancelLeavesAnotherQuenchsTeardownAlone(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'cancelled'")
		d.simulator("1")
		const teardown = `RUN_ID=$QUENCH_RUN_NAME quench run -- sh -c 'echo > began; until [ -e end ]; do sleep 0.05; done'`
		sweep := d.start(append([]string{"quench"}, d.args("sweep", "--yes", "--grace", "100ms", "--teardown", teardown)...)...)
		d.untilHas("began", "\n")
		d.quench(d.args("cancel", "1")...).exits(1).says("a teardown that is still running")
		d.write("end", "")
		sweep.wait().exits(0)
	})
}

func TestAProgramMayBeOneOfSeveral(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'running'")
		row := d.with("RUN_ID=1")
		trainer, evaluator := row.start("sleep", "1000"), row.start("tail", "-f", "/dev/null")
		plot := row.hold("plot", "open")
		d.quench(d.args("cancel", "--program", "/bin/sleep, tail", "1")...).exits(0)
		trainer.wait()
		evaluator.wait()
		equal(d.box, "the plot lives", alive(plot), true)
	})
}

func TestTorchrunGoesWithTheProgramThatItWouldRestart(t *testing.T) {
	need(t, "torch/bin/torchrun")
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'running'")
		d.write("train.py", "import time; open('up', 'w').write('yes'); time.sleep(1000)")
		launcher := d.with("RUN_ID=1").start(installed("torch/bin/torchrun"), "--max-restarts=3", "train.py")
		d.untilHas("up", "yes")
		d.write("evaluate.py", "import time; open('evaluating', 'w').write('yes'); time.sleep(1000)")
		flags := []string{"--max-restarts=3", "--master-port=29501", "-m", "evaluate", "--config", "train.py"}
		other := d.with("RUN_ID=1").start(append([]string{installed("torch/bin/torchrun")}, flags...)...)
		d.untilHas("evaluating", "yes")
		d.quench(d.args("cancel", "--program", "train.py", "1")...).exits(0)
		equal(d.box, "torchrun lives", alive(launcher.pid), false)
		equal(d.box, "another program's torchrun lives", alive(other.pid), true)
	})
}

func TestASecondCancelWithAShorterGraceStillLetsEveryMemberSave(t *testing.T) {
	need(t, "python3")
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'running'")
		const parent = `import signal, subprocess
signal.signal(signal.SIGTERM, lambda *_: open('asked', 'w').write('yes'))
subprocess.run(['actor', 'count', 'got'])`
		d.with("RUN_ID=1").start("python3", "-c", parent)
		d.pid("got.ready")
		first := d.start(append([]string{"quench"}, d.args("cancel", "--grace", "1h", "1")...)...)
		d.untilHas("asked", "yes")
		d.quench(d.args("cancel", "--grace", "4s", "1")...).exits(0)
		first.wait().exits(0)
		equal(d.box, "TERMs", strings.Count(d.read("got"), "TERM"), 1)
	})
}

func TestASweepLeavesARunsTeardownAlone(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'cancelled'")
		run := d.with("RUN_ID=1").start("quench", "run", "--teardown", "env -i RUN_ID=1 \"$(command -v actor)\" hold open", "true")
		d.pid("ready")
		d.quench(d.args("sweep", "--yes", "--program", "actor")...).exits(0).says("no leftovers")
		d.wantAlive()
		d.must(syscall.Kill(d.pid("ready"), syscall.SIGKILL))
		run.wait()
	})
}

func TestAResumedStopWaitsForAMemberThatFeedsQuench(t *testing.T) {
	need(t, "tmux")
	asUser(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'cancelled', NULL)")
		row := b.with("SHELL=/bin/sh", "RUN_ID=1")
		row.start("sleep", "1000")
		row.sh("tmux -S socket new -d 'exec sleep 1001'").exits(0)
		b.await("sleep 1001")
		b.write("stops", `
stop() { quench "$@" --yes --db runs.db --table runs --match env:RUN_ID --teardown 'touch teardown'; }
until [ -s ready ]; do sleep 0.01; done
stop cancel 1
sleep 0.05
RUN_ID=1 sh -c 'echo > later; exec sleep 1002' &
until [ -e later ]; do sleep 0.01; done
stop sweep > swept 2>&1
echo "exit $?" >> swept`)
		b.start("sh", "-c", "RUN_ID=1 actor hold open | sh stops")
		b.untilHas("swept", "exit")
		equal(b, "the teardown has run", b.exists("teardown"), false)
		b.sh("cat swept").says("in this quench's pipeline", "exit 1")
	})
}
