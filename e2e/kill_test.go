//go:build linux

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

func TestKillPrintsTheLinesOfEzpz(t *testing.T) {
	asBoth(t, func(b *box) {
		long := strings.Repeat("x", 200)
		polite, deaf := b.start("actor", "idle", "run 7", long), b.start("actor", "count", "got", "run", "7")
		b.pid("got.ready")
		cut := ("actor idle run 7 " + long)[:117] + "..."
		equal(b, "a dry run", b.quench("kill", "run 7", "--dry-run").exits(0).out,
			fmt.Sprintf("  would kill %d: %s\n  would kill %d: actor count got run 7\n", polite.pid, cut, deaf.pid))
		equal(b, "a kill", b.quench("kill", "--signal", "sigterm", "run 7").exits(0).out,
			fmt.Sprintf("  killed %d (TERM): %s\n  killed %d (KILL): actor count got run 7\n", polite.pid, cut, deaf.pid))
		equal(b, "no match", b.quench("kill", "run 7").exits(0).out, "  no processes matching 'run 7'\n")
		equal(b, "no launch", b.quench("kill").exits(0).out, "  no processes with EZPZ_RUN_COMMAND env var found on box\n")
		for _, args := range [][]string{{""}, {" "}, {"a", "b"}, {"--signal", "NOPE"}, {"--hostfile", "missing"}, {"--via", "rsh"}} {
			b.quench(append([]string{"kill"}, args...)...).exits(2)
		}
		b.quench("kill", "--hostfile", b.write("empty", "# none\n")).exits(1).says("  no worker nodes discovered\n")
	})
}

func TestKillWithoutAStringTakesWhatEzpzLaunched(t *testing.T) {
	asUser(t, func(b *box) {
		other := b.in("other")
		other.with("NOT_EZPZ_RUN_COMMAND=1").start("actor", "launch", "plain")
		other.pid("ready")
		for _, kind := range []string{"env-i", "main-thread-exits", "respawns", "forks-on-term"} {
			b.in(kind).with("EZPZ_RUN_COMMAND=").start("actor", "launch", kind)
			b.in(kind).pid("ready")
		}
		b.quench("kill", "--grace", "300ms").exits(0)
		for _, kind := range []string{"env-i", "main-thread-exits", "respawns", "forks-on-term"} {
			b.in(kind).wantGone()
		}
		other.wantAlive()
	})
}

func TestKillSparesThoseWhoOnlyMentionTheString(t *testing.T) {
	asUser(t, func(b *box) {
		b.write("bin/vim", b.read(os.Getenv(binVar)+"/actor"))
		editor, tail := b.start("vim", "idle", "train.py"), b.start("tail", "-f", b.write("train.py.log", ""))
		wrapped := b.start("timeout", "1000", "tail", "-f", "train.py.log")
		run := b.in("run")
		run.supervise("u", "actor", "launch", "setsid", "train.py")
		run.pid("ready")
		b.sh("quench kill train.py | grep -v 'no train.py'; echo done").says("done", "killed", "only mentions it): vim", "only mentions it): tail")
		run.wantGone()
		equal(b, "teardown", run.read("teardown"), "u cancelled 143\n")
		equal(b, "they live", wrapped.running() && editor.running() && tail.running(), true)
	})
}

func TestKillTakesOnlyTheCallersProcessesEvenForRoot(t *testing.T) {
	asRoot(t, func(b *box) {
		b.start(asNobody("actor", "launch", "plain", "train.py")...)
		b.pid("ready")
		b.quench("kill", "train.py").exits(0).says("1 matching process(es) of other users")
		b.wantAlive()
		b.quench("kill", "train.py", "--user", "nobody").exits(0)
		b.wantGone()

		mine := b.start("actor", "idle", "train.py")
		b.run(asNobody("quench", "kill", "train.py", "--user", "all")...).exits(1).says(fmt.Sprintf("  failed to kill %d: actor", mine.pid))
	})
}

func TestKillTakesAMatchBeneathTheTmuxServerThatItStarted(t *testing.T) {
	need(t, "tmux")
	asUser(t, func(b *box) {
		b = b.with("SHELL=/bin/sh")
		b.run("tmux", "-S", "sock", "new", "-d", "actor launch plain train.py").exits(0)
		b.in("other")
		b.run("tmux", "-S", "sock", "new", "-d", "cd other; actor launch plain").exits(0)
		b.pid("ready")
		b.pid("other/ready")
		b.quench("kill", "train.py").exits(0).says("killed", "only mentions it")
		b.wantGone()
		b.in("other").wantAlive()
	})
}

func TestADetachedRunThatMatchesGoesThoughItsDriverDoesToo(t *testing.T) {
	asUser(t, func(b *box) {
		b.write("sweep.sh", "quench run -d -n mine -- sleep $1; quench run -d -n other -- sleep 1002; sleep 1003")
		b.quench("run", "-d", "-n", "driver", "--", "sh", "sweep.sh", "1001").exits(0)
		b.await("sleep 1003")
		mine, other := b.await("sleep 1001"), b.await("sleep 1002")
		equal(b, "runs listed as spared", strings.Count(b.quench("kill", " 1001").exits(0).out, "a detached run"), 1)
		equal(b, "the run that matches lives", alive(mine), false)
		equal(b, "the other run lives", alive(other), true)
		b.quench("cancel", "other").exits(0)
	})
}

func TestASelectionLooksBeneathTheTmuxOfARunThatItCancels(t *testing.T) {
	need(t, "tmux")
	asUser(t, func(b *box) {
		b = b.with("SHELL=/bin/sh")
		b.write("driver.sh", `tmux -S socket new -d "sleep $1" \; new-window "quench run -- sleep $1 1"; sleep 1003`)
		b.quench("run", "-d", "--", "sh", "driver.sh", "1001").exits(0)
		b.await("sleep 1003")
		plain, inRun := b.await("sleep 1001"), b.await("sleep 1001 1")
		b.quench("kill", " 1001").exits(1).says(fmt.Sprintf("pid %d (sleep) matches", plain))
		equal(b, "the run in a window lives", alive(inRun), false)
		b.sh("tmux -S socket kill-server").exits(0)

		b.quench("run", "-d", "--include-shared", "--", "sh", "driver.sh", "1006").exits(0)
		b.await("sleep 1003")
		b.await("sleep 1006 1")
		b.quench("kill", " 1006").exits(0)

		b.with("EXP=1").quench("run", "-d", "--", "sh", "-c", "tmux -S other new -d sleep 1004; sleep 1005").exits(0)
		b.await("sleep 1005")
		b.sh("tmux -S other new-window 'quench run -d -n typed -- sleep 1002'").exits(0)
		typed := b.await("sleep 1002")
		b.quench("cancel", "--yes", "--env", "EXP=1").exits(0)
		equal(b, "the run that was typed in a window lives", alive(typed), true)
		b.quench("cancel", "typed").exits(0)
	})
}

func TestARunThatBeginsDuringTheStopOfOthersIsNamed(t *testing.T) {
	for name, how := range map[string]string{"pattern": "cancel --yes sw-*", "all": "cancel --yes --all", "env": "cancel --yes --env K=1"} {
		t.Run(name, func(t *testing.T) {
			asUser(t, func(b *box) {
				const slow = "echo began > slow; until [ -e go ]; do sleep 0.01; done"
				b.with("K=1").start("quench", "run", "-n", "sw-1", "--teardown", slow, "sleep", "1001")
				b.await("sleep 1001")
				cancel := b.start(append([]string{"quench"}, strings.Fields(how)...)...)
				b.untilHas("slow", "began")
				b.with("K=1").supervise("sw-2", "sleep", "1002")
				next := b.await("sleep 1002")
				b.write("go", "")
				if r := cancel.wait(); alive(next) {
					r.exits(1).says("unverified", "run this again")
				}
				b.quench("cancel", "sw-2").exits(0)
			})
		})
	}
}

func TestACancelFromInsideARunEndsItAndTheOthersTogether(t *testing.T) {
	asUser(t, func(b *box) {
		other := b.start("quench", "run", "-n", "other", "--teardown", "until [ -e go ]; do sleep 0.01; done", "sleep", "1001")
		b.await("sleep 1001")
		b.quench("run", "-n", "boss", "--teardown", "touch go", "quench", "cancel", "--all", "--yes").exits(143)
		other.wait().exits(143)
	})
}

func TestKillOfARunsTrainerDoesNotSuspectALaterMention(t *testing.T) {
	asUser(t, func(b *box) {
		b.write("train.sh", `trap 'echo >asked; until [ -e mentioned ]; do sleep 0.05; done; exit' TERM; echo $$ >ready; sleep 1000 & wait`)
		b.supervise("job", "--", "sh", b.write("job.sh", "sh train.sh; tail -f train.sh.log; true"))
		b.pid("ready")
		kill := b.start("quench", "kill", "--grace", "1m", "train.sh")
		b.untilHas("asked", "\n")
		b.start("tail", "-f", b.write("train.sh.log", ""))
		b.write("mentioned", "")
		kill.wait().exits(0)
		b.quench("cancel", "job").exits(0)
	})
}
