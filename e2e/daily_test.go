//go:build linux

package e2e

import (
	"encoding/json"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
)

const untilQuit = "until [ -e quit ]; do sleep 0.02; done"

func TestLogsFollowsADetachedRunToItsEnd(t *testing.T) {
	asUser(t, func(b *box) {
		b.quench("run", "-dn", "t", "--teardown", "echo torn down", "sh", "-c", "echo unbuffered=$PYTHONUNBUFFERED; "+untilQuit+"; echo last >&2").exits(0)
		following := b.start("quench", "logs", "-f", "t")
		b.untilHas(following.out, "unbuffered=1")
		equal(b, "so far", b.quench("logs", "t").exits(0).out, "unbuffered=1\n")
		b.write("quit", "")
		equal(b, "all", following.wait().exits(0).out, "unbuffered=1\nlast\ntorn down\n")
		b.quench("run", "-n", "plain", "true").exits(0)
		b.quench("logs", "plain").exits(1).says("no log")
		b.quench("logs", "nothing").exits(3)
	})
}

func TestALogAndAReceiptGoWhereTheUserWants(t *testing.T) {
	asUser(t, func(b *box) {
		b.write("my.log", "earlier\n")
		b.quench("run", "-n", "t", "--log", "my.log", "sh", "-c", "echo out; echo err >&2").exits(0).omits("out")
		equal(b, "this run's part", b.quench("logs", "t").out, "out\nerr\n")

		b.quench("run", "-d", "-n", "t", "--log", "my.log", "--receipt", "r.json", "--teardown", "echo by the guard", "sleep", "1000").exits(0)
		b.must(syscall.Kill(*b.show("t").Supervisor, syscall.SIGKILL))
		b.quench("wait", "t").exits(125).says("supervisor-lost")
		equal(b, "log", b.read("my.log"), "earlier\nout\nerr\nby the guard\n")
		b.quench("run", "-n", "later", "--log", "my.log", "echo", "later").exits(0)
		b.quench("logs", "t").says("by the guard").omits("later")
		var receipt report.RunReceipt
		b.must(json.Unmarshal([]byte(b.read("r.json")), &receipt))
		equal(b, "receipt", receipt.Outcome == job.Gone && len(receipt.Stopped) == 1 && receipt.ExitCode == 125, true)

		for _, flag := range []string{"--log", "--receipt"} {
			for _, path := range []string{"", ".", "missing/file", "my.log/file", "/dev/zero"} {
				b.quench("run", "-d", flag, path, "touch", "ran").exits(125).says(flag)
			}
		}
		equal(b, "ran", b.exists("ran"), false)
	})
}

func TestWaitGivesTheFirstFailureAfterTheTeardowns(t *testing.T) {
	asUser(t, func(b *box) {
		for name, code := range map[string]string{"sw-a": "0", "sw-b": "7", "other": "9"} {
			b.quench("run", "-d", "-n", name, "--teardown", "sleep 0.3; touch $QUENCH_RUN_NAME", "sh", "-c", untilQuit+"; exit "+code).exits(0)
		}
		b.quench("wait", "--timeout", "100ms", "sw-*").exits(124).says("sw-a", "sw-b").omits("other")
		waiting := b.with("QUENCH_TIMEOUT=1ms").start("quench", "wait", "sw-*")
		b.write("quit", "")
		waiting.wait().exits(7)
		equal(b, "teardowns", b.exists("sw-a") && b.exists("sw-b"), true)
		b.quench("wait", "sw-a", "other", "sw-b").exits(9)
		b.quench("wait", "sw-a").exits(0)
		b.quench("wait", "typo-*").exits(3)
		b.quench("wait", "sw-[").exits(2)
		ended := b.jobs("-a", "sw-a")[0]
		equal(b, "duration", ended.Ended != nil && *ended.Duration >= 0.3, true)
		b.quench("ls", "-a").says("ENDED", "DURATION")

		b.quench("run", "-d", "-n", "lost", "sleep", "1000").exits(0)
		b.killKeepers("lost")
		b.quench("wait", "lost").exits(125).says("quench cancel lost")
		b.quench("cancel", "lost").exits(0)
	})
}

func TestAPatternIsABroadSelectionOfMyRuns(t *testing.T) {
	asRoot(t, func(b *box) {
		for _, name := range []string{"sw-1", "sw-2", "swan"} {
			b.quench("run", "-d", "-n", name, "sleep", "1000").exits(0)
		}
		theirs := b.in("theirs").with("QUENCH_STATE_DIR=" + b.in("theirs").dir)
		theirs.run(asNobody("quench", "run", "-d", "-n", "sw-3", "sleep", "1000")...).exits(0)
		equal(b, "listed", len(b.jobs("sw-[12]")), 2)
		b.quench("cancel", "sw-*").exits(2).says("would stop", "--yes")
		b.quench("cancel", "--yes", "ws-*").exits(3)
		b.quench("cancel", "--yes", "sw-*", "slurm:1").exits(2)
		equal(b, "before", len(b.jobs()), 4)
		b.quench("cancel", "--yes", "sw-*").exits(0)
		equal(b, "after", len(b.jobs("swan", "sw-3")), 2)
		equal(b, "all", len(b.jobs()), 2)
		b.quench("cancel", "--yes", "sw-*").exits(0)
		b.quench("cancel", "--yes", "--user", "all", "*").exits(0)
	})
}

func TestAJobThatHangsWhenItIsDoneIsASuccess(t *testing.T) {
	asUser(t, func(b *box) {
		flags := []string{"--done-on", "all done", "--fail-on", "Error", "--stall", "1h", "--restart", "2", "sh", "-c"}
		b.supervise("hangs", append(flags, "echo all done; echo Error in shutdown; exec actor launch setsid")...).wait().exits(0)
		b.wantGone()
		b.quench(append([]string{"run", "-n", "fails", "--teardown", logTeardown}, append(flags, "echo all done; exit 3")...)...).exits(3)
		b.quench(append([]string{"run", "-n", "exits", "--teardown", logTeardown}, append(flags, "printf 'all done'; sleep 0.3; touch saved")...)...).exits(0)
		equal(b, "saved", b.exists("saved"), true)
		equal(b, "teardowns", b.read("teardown"), "hangs done 0\nfails exited 3\nexits done 0\n")
		b.quench("run", "--done-on", "x*", "true").exits(125).says("matches anything")
	})
}

func TestACheckpointIsProgressButAHeartbeatBesideItIsNot(t *testing.T) {
	asUser(t, func(b *box) {
		b.in("out")
		watch := []string{"run", "--stall", "2s", "--progress", `step (\d+)`, "--follow", "out", "--follow", "out/*.log", "sh", "-c"}
		b.quench(append(watch, "echo step 1; for i in $(seq 20); do echo more >> out/model; sleep 0.2; done")...).exits(0)
		b.quench(append(watch, "while :; do echo step 1 >> out/train.log; sleep 0.1; done")...).exits(124)
	})
}

func TestEachProgressPatternCounts(t *testing.T) {
	asUser(t, func(b *box) {
		b.quench("run", "--stall", "2s", "--progress", `eval \d+`, "--progress", `step (\d+)`,
			"sh", "-c", "for i in $(seq 20); do echo eval $i; sleep 0.2; done").exits(0)
	})
}

func TestKillSparesTheOtherSessionsOfATmuxThatStartedItsMatch(t *testing.T) {
	need(t, "tmux")
	asUser(t, func(b *box) {
		b.smi("")
		b = b.with("SHELL=/bin/sh")
		first, other := b.in("first"), b.in("other")
		first.sh("tmux -S ../sock new -d 'exec actor count needle'").exits(0)
		other.sh("tmux -S ../sock new -d 'exec actor hold open nvidia0'").exits(0)
		first.pid("needle.ready")
		other.pid("ready")
		b.quench("kill", "--now", "needle").exits(0).omits("--pid")
		first.wantGone()
		other.wantAlive()
	}, twoGPUs()...)
}

func TestAStatusFileThatIsRewrittenInPlaceIsProgress(t *testing.T) {
	asUser(t, func(b *box) {
		b.quench("run", "--stall", "2s", "--progress", `step (\d+)`, "--follow", "status", "sh", "-c",
			`for i in $(seq 100 120); do printf 'step %d %0200d\n' $i 0 1<> status; sleep 0.2; done`).exits(0)
	})
}

func TestACopyOfAnOldLogDoesNotMatchWhileItIsBeingMade(t *testing.T) {
	asUser(t, func(b *box) {
		b.write("log", "CUDA error\n"+strings.Repeat("an old line\n", 1000))
		b.quench("run", "--fail-on", "CUDA error", "--follow", "log*", "sh", "-c",
			"sleep 0.5; { head -c 5000 log; sleep 1; tail -c +5001 log; } > log.1; sleep 0.5").exits(0)
		b.quench("run", "--fail-on", "CUDA error", "--follow", "log*", "sh", "-c",
			"sleep 0.5; echo a new CUDA error > log.2; sleep 1000").exits(124)
		b.quench("run", "--fail-on", "CUDA error", "--follow", "log", "sh", "-c",
			"sleep 0.5; rm log; seq 1000 > log; sleep 0.5; echo CUDA error >> log; sleep 1000").exits(124)
		b.sh("seq 100000 > steps").exits(0)
		b.quench("run", "--stall", "2s", "--progress", `\d+`, "--follow", "steps*", "sh", "-c",
			"for i in $(seq 20); do echo $i >> steps.2; sleep 0.2; done").exits(0)
	})
}
