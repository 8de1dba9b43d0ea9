//go:build linux

package e2e

import (
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"

	"github.com/quench-run/quench/internal/job"
)

// watched runs a shell script under these flags, as the run "t".
func (b *box) watched(script string, flags ...string) *proc {
	return b.supervise("t", slices.Concat(flags, []string{"--", "sh", "-c", script})...)
}

func TestAStallIsStoppedWithItsEvidence(t *testing.T) {
	asUser(t, func(b *box) {
		b.watched("actor count got & until [ -e got.ready ]; do sleep 0.01; done; echo unbuffered=$PYTHONUNBUFFERED; while :; do :; done",
			"--stall", "1s", "--start-within", "1m", "--before-stop", "kill -0 $QUENCH_PIDS && echo $QUENCH_REASON $(cat got) > before").
			wait().exits(124).says("the run is stopped at 1s", "| unbuffered=1")
		b.wantGone()
		equal(b, "hooks", b.read("before")+b.read("teardown"), "stalled\nt stalled 124\n")
		alarm := b.show("t").Receipt.Alarm
		equal(b, "the receipt", alarm.Processes[0].State+alarm.Processes[1].State+" "+alarm.LastLines[0], "RS unbuffered=1")
		equal(b, "a wait channel", alarm.Processes[1].Wait != "", true)

		b.watched("while :; do echo step 7 at $(date +%N); sleep 0.01; done", "--stall", "300ms", "--progress", `step (\d+)`).wait().exits(124)
		b.sh("quench run --stall 300ms --follow '*.log' sleep 1000 > out.log 2>&1").exits(124)
		b.quench("run", "--stall", "300ms", "--follow", "*.typo", "sleep", "1000").exits(124).says("matched no file")
		b.sh("quench run --stall 1s --follow '*.log' sleep 1000 2>&1 | tee tee.log").says("stalled")
		b.sh("mkdir out; quench run --stall 1s --follow out sleep 1000 2>&1 | tee out/log").says("stalled")
		b.watched("sleep 1000", "--stall", "1h", "--start-within", "100ms", "--before-stop", "sleep 1000", "--before-stop-timeout", "100ms").
			wait().exits(124).says("--before-stop timed-out")
	})
}

func TestWhatIsNoStall(t *testing.T) {
	const repeat = "for i in $(seq 60); do sleep 0.1; "
	t.Parallel()
	for name, c := range map[string][]string{
		"output":        {repeat + "printf .; done"},
		"steps":         {repeat + `printf '\rstep %s' $i >&2; done`, "--progress", `step (\d+)`},
		"a heartbeat":   {repeat + "touch beat; done", "--follow", "beat"},
		"brackets":      {"mkdir 'n=[6,6]'; " + repeat + "echo >> 'n=[6,6]/a.log'; done", "--follow", "n=[6,6]/*.log"},
		"a negation":    {repeat + "echo >> rank1.log; done", "--follow", "{rank,r}[!0].log"},
		"a checkpoint":  {"mkdir ckpt; " + repeat + "head -c 9 /dev/zero >> ckpt/a.pt; done", "--follow", "ckpt/*.pt"},
		"a folder":      {"mkdir ckpt; " + repeat + "head -c 9 /dev/zero >> ckpt/a.pt; done", "--follow", "~/ckpt"},
		"a deep folder": {"mkdir -p ck/step1; touch -d tomorrow ck/a; " + repeat + "echo >> ck/step1/a.pt; done", "--follow", "ck"},
		"a link":        {"mkdir o s; ln -s ../s o/ck; ln -s ../o s/back; " + repeat + "echo >> s/a.pt; done", "--follow", "o"},
		"start-up":      {"sleep 6", "--start-within", "1h"},
		"a new folder":  {"mkdir ck; sleep 6", "--start-within", "1h", "--follow", "ck", "--progress", "step"},
	} {
		t.Run(name, func(t *testing.T) {
			asUser(t, func(b *box) { b.watched(c[0], append(c[1:], "--stall", "4s")...).wait().exits(0) })
		})
	}
	t.Run("a log that is quench's output too", func(t *testing.T) {
		asUser(t, func(b *box) {
			b.sh("quench run --stall 4s --follow o.log sh -c '" + repeat + "echo >> o.log; done' >> o.log 2>&1").exits(0)
		})
	})
	for name, follow := range map[string]string{"folder": "out", "file": `out/log --progress 'progress\D*(\d+)' --fail-on stopped`} {
		t.Run("a warning in a followed "+name, func(t *testing.T) {
			asUser(t, func(b *box) {
				b.write("out/log", "")
				b.sh("quench run --start-within 20s --stall 500ms --follow " + follow + " sleep 17 2>&1 | tee -a out/log").
					says("no progress").omits("stalled").omits("matched")
			})
		})
	}
	t.Run("suspended", func(t *testing.T) {
		asUser(t, func(b *box) {
			b.write("job", "echo $$ > ready; echo started; kill -STOP $$")
			run := b.supervise("t", "--stall", "2s", "sh", "job")
			main := b.pid("ready")
			b.until("the job to stop", func() bool { return state(main) == "T" })
			time.Sleep(3 * time.Second) // past the limit
			run.signal(syscall.SIGSTOP)
			time.Sleep(3 * time.Second)
			run.signal(syscall.SIGCONT)
			run.wait().exits(0)
		})
	})
	t.Run("a slow reader", func(t *testing.T) {
		asUser(t, func(b *box) {
			b.sh("{ quench run --stall 2s -- head -c 9000000 /dev/zero; echo exit $? >&2; } | { sleep 5; wc -c; }").says("exit 0", "9000000")
		})
	})
}

func TestWatchedOutputIsUnchanged(t *testing.T) {
	asUser(t, func(b *box) {
		b.sh(`head -c 20000000 /dev/urandom > a; tr -d '\n\r' < a > b
quench run --fail-on 'CUDA error' -- sh -c 'cat a; cat b >&2' > a2 2> b2 && cmp a a2 && cmp b b2`).exits(0)
		equal(b, "both streams in one", b.sh(`quench run --fail-on X -- sh -c 'for i in 1 2 3; do echo o$i; echo e$i >&2; done' 2>&1`).out, "o1\ne1\no2\ne2\no3\ne3\n")
		equal(b, "into a closed pipe", b.sh(`(quench run --fail-on X -- yes; echo $? >&2) | head -1`).err, "141\n")
		equal(b, "without the flags", b.sh(`quench run --restart 1 -- readlink /proc/self/fd/1 > real; cat real`).out, b.path("real")+"\n")
		equal(b, "the user's own setting", b.with("PYTHONUNBUFFERED=").quench("run", "--stall", "1h", "printenv", "PYTHONUNBUFFERED").out, "\n")

		term := b.terminal("quench", "run", "--fail-on", "done", "--", "sh", "-c",
			`test -t 1 && test -t 2 && stty size <&1; until [ "$(stty size <&2)" = "50 132" ]; do sleep 0.02; done; printf 'do\033[0mne\n'; sleep 1000`)
		term.shows("24 80\r\n")
		b.must(pty.Setsize(term.keys, &pty.Winsize{Rows: 50, Cols: 132}))
		term.wait().exits(124)
		term.shows("do\x1b[0mne\r\n")
	})
}

func TestFailOn(t *testing.T) {
	asUser(t, func(b *box) {
		const old = "an old CUDA error\n"
		for name, script := range map[string]string{
			"unfinished":    `printf '10%%\rCUDA '; sleep 0.1; printf '\033[31merror' >&2; printf '\033[31merror'`,
			"then exit 0":   "echo CUDA error; exit 0",
			"appended":      "echo CUDA error >> now/a.log",
			"a later file":  "sleep 0.3; echo CUDA error > now/b.log",
			"truncated":     "echo CUDA error > now/a.log",
			"rewritten":     "echo 'CUDA error, and longer than before' > now/a.log",
			"rotated":       "mv now/a.log now/a.old; echo CUDA error > now/a.log",
			"then rotated":  "echo CUDA error >> now/a.log; mv now/a.log now/a.old",
			"a new session": "mkdir two; ln -sfn two now; sleep 0.3; echo CUDA error > now/a.log",
		} {
			b := b.in(name)
			b.write("one/a.log", old)
			b.must(os.Symlink("one", b.path("now")))
			b.watched(script+"; sleep 1000", "--fail-on", "NaN", "--fail-on", "CUDA error", "--follow", "now/*.log").wait().exits(124).says("matched in").omits("an old")
			equal(b, name, b.read("teardown"), "t matched 124\n")
		}
		b.write("one/a.log", old)
		b.write("earlier/a.log", old)
		b.sh("ln -s one now; sleep 0.1")
		b.watched("echo fine >> now/a.log; touch now/a.log; cp now/a.log now/a.log.1; mv now/a.log now/a.log.2; sleep 0.5; ln -sfn earlier now; echo fine >> now/a.log; sleep 0.5",
			"--fail-on", "CUDA error", "--follow", "now/*.log*").wait().exits(0)

		b.write("twice/a.log", old)
		b.write("twice/a.log.1", "an earlier attempt\n")
		b.watched("sleep 0.3; cp twice/a.log twice/a.log.1; echo fine > twice/a.log; sleep 0.5",
			"--fail-on", "CUDA error", "--follow", "twice/a.log*").wait().exits(0)

		b.write("long/now.txt", strings.Repeat("a line\n", 200)+old)
		b.watched("cp long/now.txt copy; mv copy long/previous.txt; sleep 0.5", "--fail-on", "CUDA error", "--follow", "long/*.txt").wait().exits(0)
		for _, first := range []string{"500", "1200"} {
			b.write(first+"/now.txt", strings.Repeat("a line\n", 200)+old)
			const slowCopy = "cd $0; sleep 0.3; mv now.txt was.txt; (dd bs=$0 count=1; sleep 0.5; cat) < was.txt > copy.txt; sleep 0.5"
			b.supervise("t", "--fail-on", "CUDA error", "--follow", first+"/*.txt", "--", "sh", "-c", slowCopy, first).wait().exits(0)
		}

		b.write("workers/worker-0a.err", strings.Repeat("a line\n", 200)+old)
		b.watched("sleep 0.1; cat workers/worker-0a.err > workers/worker-$$.err; sleep 1000", "--fail-on", "CUDA error", "--follow", "workers/*.err").wait().exits(124)

		for _, bad := range [][]string{
			{"--fail-on", "("}, {"--fail-on", "a|"}, {"--stall", "soon"}, {"--progress", "x"}, {"--progress", "[", "--stall", "1"},
			{"--follow", "x"}, {"--follow", "a/**/b", "--stall", "1"}, {"--follow", "[", "--stall", "1"}, {"--restart", "-1"}, {"--restart", "often"}, {"--replace"},
		} {
			b.quench(slices.Concat([]string{"run"}, bad, []string{"--", "touch", "ran"})...).exits(125).says(bad[0])
		}
		equal(b, "anything ran", b.exists("ran"), false)
	})
}

func TestRestart(t *testing.T) {
	asBoth(t, func(b *box) {
		// Each attempt finds the last one's leftover gone, and leaves its own.
		b.watched(`flock -n lock true || exit 0; rm -f ready; setsid actor launch plain & until [ -e ready ]; do sleep 0.01; done
case $QUENCH_ATTEMPT in 1) exit 3 ;; 2) echo oops; sleep 1000 ;; 3) echo quiet; sleep 1000 ;; esac`,
			"--restart", "always", "--backoff", "10ms", "--stall", "2s", "--start-within", "1m", "--fail-on", "oops").wait().exits(0).says("in 10ms", "in 20ms", "in 40ms")
		b.wantGone()
		equal(b, "teardowns", b.read("teardown"), "t exited 3\nt matched 124\nt stalled 124\nt exited 0\n")
		equal(b, "live jobs", len(b.jobs()), 0)

		equal(b, "attempts", b.quench("run", "--restart", "2", "--backoff", "0", "sh", "-c", "echo $QUENCH_ATTEMPT; exit 9").exits(9).out, "1\n2\n3\n")
		b.sh("quench run --restart always -- yes | head -1").exits(0)
		term := b.terminal("quench", "run", "--interactive", "--restart", "always", "--", "sh", "-c", "echo $$ > began; exec sleep 1000")
		b.pid("began")
		term.press(ctrlC)
		term.wait().exits(130)
		b.quench("run", "--restart", "always", "no-such-program").exits(127)
		b.quench("run", "--restart", "always", "--backoff", "10ms", "--time-limit", "300ms", "false").exits(124)
	})
}

func TestNothingRestartsAfterACancel(t *testing.T) {
	asUser(t, func(b *box) {
		cancel := func(b *box, _ *proc) { b.quench("cancel", "t").exits(0) }
		for name, c := range map[string]struct {
			script, teardown string
			end              func(*box, *proc)
			code             int
		}{
			"running":  {"sleep 1000", "t cancelled 143\n", cancel, 143},
			"pausing":  {"exit 1", "t exited 1\n", cancel, 143},
			"ctrl-c":   {"exit 1", "t exited 1\n", func(_ *box, run *proc) { run.signal(syscall.SIGINT) }, 130},
			"killed":   {"exit 1", "t exited 1\n", func(_ *box, run *proc) { run.signal(syscall.SIGKILL) }, 137},
			"stopping": {"setsid -f actor count got; until [ -e got.ready ]; do sleep 0.01; done; exit 1", "t exited 1\n", func(b *box, _ *proc) { b.quench("cancel", "--now", "t").exits(0) }, 143},
		} {
			b := b.in(name)
			run := b.watched("echo $$ >> began; "+c.script, "--restart", "always", "--backoff", "1h", "--grace", "1h")
			b.pid("began")
			if name == "stopping" {
				b.untilHas("got", "TERM")
			} else if name != "running" {
				b.untilHas(run.err, "restarting")
			}
			c.end(b, run)
			run.wait().exits(c.code)
			b.until("the record to close", func() bool { return len(b.jobs()) == 0 })
			b.untilNoQuench()
			equal(b, name, b.read("teardown"), c.teardown)
			equal(b, "attempts", strings.Count(b.read("began"), "\n"), 1)
		}
	})
}

func TestNothingRestartsOrReplacesOntoAHeldGPU(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi(`used0=4000 apps="GPU-aaaa, $(cat ready), 4000\n"`)
		const script = "echo >> began; actor hold deaf nvidia0 & until [ -e ready ]; do sleep 0.01; done; "
		b.watched(script+"exit 1", "--restart", "always", "--backoff", "0", "--timeout", "1s").wait().exits(1).says("not restarting")
		b.quench("run", "--name", "t", "--replace", "touch", "ran").exits(125).says("gpu-held")
		equal(b, "starts", b.read("began")+b.read("ran"), "\n")
	}, twoGPUs()...)
}

func TestAWatchedJobOfAnotherAccountCanOpenItsOwnStreams(t *testing.T) {
	asRoot(t, func(b *box) {
		b.quench("run", "--as", "nobody", "--stall", "1h", "sh", "-c", "echo opened > /dev/stderr").exits(0).says("opened")
	})
}

func TestReplace(t *testing.T) {
	asUser(t, func(b *box) {
		b.quench("run", "--name", "t", "--replace", "true").exits(0)
		old := b.supervise("t", "--restart", "always", "actor", "launch", "ignores-term")
		b.pid("ready")
		b.quench("run", "--name", "t", "--replace", "no-such-program").exits(125)
		b.wantAlive()
		b.quench("run", "--name", "t", "--replace", "flock", "-n", "lock", "cat", "teardown").exits(0).says("t replaced 143")
		old.wait().exits(143)
	})
}

func TestADeadlockedTorchrunIsRestarted(t *testing.T) {
	need(t, torchrun)
	asUser(t, func(b *box) {
		b.torchrun("--stall", "15s", "--start-within", "3m", "--progress", `step (\d+)`, "--restart", "1", "--backoff", "0")
		b.untilHas("teardown", "train stalled 124\n")
		b.untilHas("teardown", "train stalled 124\ntrain exited 0\n")
		b.wantGone()
	})
}

func TestARayWorkerNodeHealsItself(t *testing.T) {
	need(t, rayCommand)
	asRoot(t, func(b *box) {
		b, _ = b.rayHead()
		head := b.run("pgrep", "-x", "raylet|gcs_server").out
		// The recipe of docs/ray.md. On one machine, the nodes share their logs.
		// Ray joins no cluster while this is 0.
		node := b.with("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1").supervise("node", slices.Concat([]string{"--fail-on", "CUDA error", "--follow", "ray/session_latest/logs/worker-*.err", "--restart", "always", "--grace", "5s", "--"},
			rayNode(), []string{"--address=127.0.0.1:6379", `--resources={"gpu-node": 1}`})...)
		b.untilHas(node.out, "Ray runtime started")
		before := b.show("node").PIDs
		b.drive("fail")
		b.untilHas("teardown", "node matched 124\n")
		equal(b, "a process of the node lives", slices.ContainsFunc(before, alive), false)
		b.until("the node to start again", func() bool { return strings.Count(b.read(node.out), "Ray runtime started") == 2 })
		b.run(installed("ray/bin/python"), "-c", `import ray; ray.init(address="127.0.0.1:6379")
print(ray.get(ray.remote(resources={"gpu-node": 1}, num_cpus=0)(lambda: "rejoined").remote()))`).exits(0).says("rejoined")
		b.quench("cancel", "--json", "--now", "node").exits(0).receipt(job.Gone)
		equal(b, "the head", b.run("pgrep", "-x", "raylet|gcs_server").out, head)
		equal(b, "restarts", b.read("teardown"), "node matched 124\nnode cancelled 143\n")
	})
}

func TestARerunThatRepeatsAnOldLogKeepsItsStartUpTimeAndItsProgress(t *testing.T) {
	asUser(t, func(b *box) {
		banner := strings.Repeat("option = value\n", 100)
		b.write("banner", banner)
		b.write("logs/first.log", banner+"step 1\nstep 2\nstep 3\nstep 4\nstep 5\nstep 6\nfinished\n")
		flags := []string{"--follow", "logs/*.log", "--progress", `step (\d+)`, "--start-within", "1m", "--stall", "2s"}
		b.watched("{ cat banner; sleep 3; for n in 1 2 3 4 5 6; do echo step $n; sleep 0.5; done; } > logs/second.log", flags...).wait().exits(0)
		b.watched("{ cat banner; sleep 0.5; echo step 1; sleep 30; } > logs/third.log", flags...).wait().exits(124)
		b.write("other/first.log", banner+"option = x, no error\nfinished\n")
		const differsInALine = "{ cat banner; printf 'option = x, no '; sleep 1; echo ERROR; sleep 1; } > other/second.log"
		b.watched(differsInALine, "--follow", "other/*.log", "--fail-on", "^ERROR").wait().exits(0)
	})
}

func TestATeardownCannotReplaceItsOwnRun(t *testing.T) {
	asUser(t, func(b *box) {
		const again = "quench run -d --replace -n train -- touch started"
		b.quench("run", "-n", "train", "--teardown", again, "--", "true").exits(125).says("use --restart")
		equal(b, "the next run has started", b.exists("started"), false)
	})
}

func TestAJobReplacesItsOwnRunOnlyIfDetached(t *testing.T) {
	asUser(t, func(b *box) {
		b.quench("run", "-n", "train", "--", "sh", "-c", "quench run --replace -n train -- touch started").exits(125).says("use --restart")
		equal(b, "the next run has started", b.exists("started"), false)
		b.quench("run", "-n", "train", "--", "sh", "-c", "quench run -d --replace -n train -- sh -c 'echo yes > started'").exits(143)
		b.untilHas("started", "yes")
	})
}

func TestARunThatWaitsToReplaceAnotherIsCancelledWithIt(t *testing.T) {
	for name, how := range map[string]string{
		"name": "cancel train", "pattern": "cancel --yes tr*", "all": "cancel --all --yes", "text": "kill actor",
	} {
		t.Run(name, func(t *testing.T) {
			asUser(t, func(b *box) {
				b.supervise("train", "--grace", "1h", "actor", "launch", "ignores-term")
				b.pid("ready")
				next := b.start("quench", "run", "-n", "train", "--replace", "--", "sh", "-c", "touch started; actor hold open")
				b.until("the old run's stop", func() bool { return strings.Contains(b.quench("ls").out, "replaced") })
				b.until("its record", func() bool { return b.sh("grep -rq replaced $QUENCH_STATE_DIR").code == 0 })
				b.quench("show", "train").says("ignores-term")
				b.quench(append(strings.Fields(how), "--grace", "500ms")...).exits(0)
				next.wait()
				equal(b, "the next run has started", b.exists("started"), false)
			})
		})
	}
}

func TestAReplacementThatWaitsForATeardownIsCalledOff(t *testing.T) {
	asUser(t, func(b *box) {
		old := b.start("quench", "run", "-n", "train", "--teardown", "echo began > teardown; until [ -e go ]; do sleep 0.01; done", "true")
		b.untilHas("teardown", "began")
		replace := func() *proc {
			next := b.start("quench", "run", "-d", "-n", "train", "--replace", "touch", "started")
			b.until("the replacement", func() bool { return strings.Contains(b.quench("ls").out, "starting") })
			return next
		}
		interrupted := replace()
		interrupted.signal(syscall.SIGINT)
		interrupted.wait().says("interrupted")
		b.until("it to go", func() bool { return !strings.Contains(b.quench("ls").out, "starting") })

		next := replace()
		cancel := b.start("quench", "cancel", "train")
		b.untilHas(cancel.err, "teardown")
		b.write("go", "")
		cancel.wait().exits(0)
		next.wait().exits(143)
		old.wait()
		equal(b, "a next run has started", b.exists("started"), false)
	})
}
