//go:build linux

package e2e

// These tests show that a run gets one stop and one teardown, whatever fails around it.

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

// outages each take a folder away, and return what brings it back.
func outages() map[string]func(b *box, dir string) (back func()) {
	over := func(b *box, dir, script string) func() {
		b.with("D=" + dir).sh(script).exits(0)
		return func() { b.run("umount", "--lazy", dir).exits(0) }
	}
	return map[string]func(*box, string) func(){
		"read-only": func(b *box, dir string) func() {
			return over(b, dir, `mount --bind "$D" "$D" && mount -o remount,ro,bind "$D"`)
		},
		"dead": func(b *box, dir string) func() {
			_, mount := b.hungMount("dead")
			return over(b, dir, "mount --no-canonicalize --bind "+mount+` "$D"`)
		},
	}
}

func TestATeardownDuringAnOutageIsNotRepeated(t *testing.T) {
	t.Parallel()
	for name, outage := range outages() {
		t.Run(name+", of a run", func(t *testing.T) {
			withFUSE(t, func(b *box) {
				bob := b.user(bobUID)
				run := bob.supervise("train", "actor", "hold", "open")
				bob.record("train")
				back := outage(b, bob.path("state"))
				run.signal(syscall.SIGTERM)
				run.wait().exits(143)
				back()
				b.quench("cancel", "train", "--user", fmt.Sprint(bobUID))
				bob.quench("sweep", "--yes").exits(0)
				equal(b, "teardown", bob.read("teardown"), "train signalled 143\n")
				equal(b, "the record", bob.show("train").Teardown.State, job.TeardownDone)
				equal(b, "spares left", b.run("ls", "/var/tmp").out, "")
			})
		})
		t.Run(name+", of a row", func(t *testing.T) {
			withFUSE(t, func(b *box) {
				bob := b.user(bobUID)
				b.sqlite("db", "INSERT INTO runs VALUES (7, 'cancelled', NULL)")
				sim := bob.simulator("7")
				sweep := []string{
					"quench", "sweep", "--yes", "--db", b.path("db"), "--table", "runs", "--match", "env:RUN_ID",
					"--grace", "1h", "--teardown", "echo ran >> ran",
				}
				first := bob.start(sweep...)
				sim.untilHas("got", "TERM")
				b.until("the intent", func() bool { return strings.HasSuffix(b.run("ls", bob.path("state/box/owed")).out, ".json\n") })
				back := outage(b, bob.path("state"))
				b.must(syscall.Kill(sim.pid("got.ready"), syscall.SIGKILL))
				first.wait()
				back()
				bob.run(sweep...).exits(0)
				equal(b, "teardown", bob.read("ran"), "ran\n")
			})
		})
	}
}

// container returns a box whose commands each run in a new PID namespace, after setup.
func (b *box) container(setup string) *box {
	inside := *b
	inside.prefix = []string{
		"unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net", "--uts",
		"sh", "-c", setup + "\n" + `"$@"; exit $?`, "init",
	}
	return &inside
}

// otherBoot is the setup of a container that stands for another boot, of this machine or another.
func (b *box) otherBoot() string {
	return "mount --bind " + b.write("boot", "11111111-2222-3333-4444-555555555555\n") + " /proc/sys/kernel/random/boot_id"
}

func TestANamesakeIsNotConcludedUntilItsKeepersAreDead(t *testing.T) {
	t.Parallel()
	for name, outcome := range map[string]job.Outcome{"container": job.Unverified, "machine": job.Gone} {
		t.Run(name, func(t *testing.T) {
			asRoot(t, func(b *box) {
				there, here := b.container(""), b.container("")
				if name == "machine" {
					there = b.container(b.otherBoot())
				}
				first := there.supervise("train", "actor", "hold", "open")
				b.record("train")
				// A later run of the name, which is over, must not hide it.
				here.quench("run", "--name", "train", "true").exits(0)
				here.quench("cancel", "train").exits(1).says("cancel it there")
				here.quench("sweep", "--yes").exits(0)
				b.wantAlive()
				equal(b, "teardown", b.read("teardown"), "")

				// While this is open, no new namespace can get the old one's number.
				namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/pid_for_children", first.pid))
				b.must(err)
				defer namespace.Close()
				first.kill()
				b.untilGone()
				b.untilNoQuench()
				here.quench("sweep", "--yes", "--json").receipt(outcome)
				here.quench("sweep", "--yes").exits(0)
				here.quench("run", "--name", "train", "--replace", "true").exits(0)
				equal(b, "teardown", b.read("teardown"), "train supervisor-lost 125\n")
			})
		})
	}
}

func TestARenamedHostKeepsItsRuns(t *testing.T) {
	asRoot(t, func(b *box) {
		bob := b.user(bobUID)
		live, guarded, orphan, empty := bob.in("live"), bob.in("guarded"), bob.in("orphan"), bob.in("empty")
		live.supervise("live", "actor", "hold", "open")
		supervisor := guarded.supervise("guarded", "actor", "hold", "open")
		live.record("live")
		guarded.record("guarded")
		orphan.orphan("orphan")
		empty.orphan("empty")
		b.must(syscall.Kill(empty.pid("got.ready"), syscall.SIGKILL))
		b.must(syscall.Sethostname([]byte("renamed")))

		supervisor.kill()
		guarded.untilHas("teardown", "guarded")
		b.quench("sweep", "--yes").exits(0)
		orphan.wantGone()
		bob.quench("sweep", "--yes").exits(0)
		live.wantAlive()
		bob.quench("cancel", "live").exits(0)
		bob.quench("sweep", "--yes").exits(0)
		for _, run := range []*box{live, guarded, orphan, empty} {
			equal(b, "teardowns in "+run.dir, strings.Count(run.read("teardown"), "\n"), 1)
		}
		equal(b, "open runs", len(bob.jobs()), 0)
	})
}

func TestTheKeepersOutlastAJobThatFillsTheLimitOnProcesses(t *testing.T) {
	need(t, "python3")
	asRoot(t, func(b *box) {
		const bomb = `import fcntl, os, signal, time
lock = open("lock", "w"); fcntl.flock(lock, fcntl.LOCK_SH); signal.signal(15, signal.SIG_IGN)
while True:
    try: os.fork()
    except OSError: open("full", "w").write("1"); time.sleep(0.01)`
		// The limit counts a user's processes on the whole machine, so no other test has this one.
		for _, ending := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
			user := b.user(61003).in(ending.String())
			user.prefix = append([]string{"prlimit", "--nproc=100"}, user.prefix...)
			run := user.supervise("bomb", "python3", "-c", bomb)
			user.pid("full")
			run.signal(ending)
			user.untilHas("teardown", "bomb")
			user.wantGone()
			b.untilNoQuench()
		}
	})
}

func TestTheOOMKillerPrefersTheJob(t *testing.T) {
	asUser(t, func(b *box) {
		out := b.quench("run", "sh", "-c", "cat /proc/$PPID/oom_score_adj /proc/self/oom_score_adj").exits(0).out
		var keeper, work int
		_, err := fmt.Sscan(out, &keeper, &work)
		b.must(err)
		if work <= keeper && keeper < 1000 {
			b.Fatalf("the job has %d, and its supervisor %d", work, keeper)
		}
	})
}

func TestNoCommandHangsByWayOfALinkOrTheCurrentFolder(t *testing.T) {
	t.Parallel()
	t.Run("a link to the state folder", func(t *testing.T) {
		withFUSE(t, func(b *box) {
			_, mount := b.hungMount("stuck")
			b.must(os.Symlink(mount+"/state", b.path("link")))
			b.with("QUENCH_STATE_DIR=" + b.path("link")).everyCommandReturns()
		})
	})
	t.Run("the current folder", func(t *testing.T) {
		need(t, "python3")
		withFUSE(t, func(b *box) {
			_, mount := b.hungMount("open")
			b.sqlite("db")
			inside := func(args ...string) result {
				const enter = "import os, sys; os.chdir(sys.argv[1]); os.execvp('quench', sys.argv[2:])"
				return b.with("PWD="+mount, "QUENCH_STATE_DIR=state").run(slices.Concat([]string{"python3", "-I", "-c", enter, mount, "quench"}, args)...)
			}
			for _, db := range []string{"db", "sqlite:///db"} {
				sim := b.simulator("7")
				inside("cancel", "--now", "--db", db, "--table", "runs", "--match", "env:RUN_ID", "7").exits(1).says("not answering")
				sim.wantGone()
			}
			inside("ls").exits(0)
			inside("run", "--", "./train").exits(126).says("not answering")
			inside("run", "--", "/bin/true").exits(0)
		})
	})
}

func TestAFurtherCtrlCCutsTheTeardownShort(t *testing.T) {
	asUser(t, func(b *box) {
		const slow = "echo >> began; exec actor hold open"
		term := b.terminal("quench", "run", "--name", "t", "--teardown", slow, "--", "sh", "-c", "echo $$ > up; exec sleep 1000")
		b.pid("up")
		term.press(ctrlC)
		term.shows("waiting for the teardown")
		term.press(ctrlC)
		term.wait().exits(130)
		term.shows("cut short by Ctrl-C")
		b.untilGone()
		b.quench("sweep", "--yes").exits(0)
		equal(b, "the record", b.show("t").Teardown.State, job.TeardownInterrupted)
		equal(b, "teardowns", b.read("began"), "\n")

		orphan := b.in("orphan")
		orphan.orphan("o", "--teardown", slow)
		term = b.terminal("quench", "cancel", "o")
		term.shows("waiting for the teardown")
		term.press(ctrlC)
		term.wait().exits(1)
		term.shows("cut short by Ctrl-C")
		orphan.untilGone()
	})
}

func TestAFurtherCtrlCCutsTheVerificationShort(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi(`used0=9000; [ -e ready ] && apps="GPU-aaaa, $(cat ready), 9000\n"`)
		term := b.terminal("quench", "run", "--name", "t", "--timeout", "1h", "--teardown", logTeardown, "actor", "hold", "open", "nvidia0")
		b.until("the run to know its GPU", func() bool { return strings.Contains(b.read(b.record("t")), `"shares"`) })
		term.press(ctrlC)
		term.shows("waiting for the GPU driver")
		term.press(ctrlC)
		term.wait().exits(130)
		term.shows("verification was cut short")
		equal(b, "outcome", b.show("t").Receipt.Outcome, job.Unverified)
		equal(b, "teardown", b.read("teardown"), "t signalled 130\n")
	}, twoGPUs()...)
}

func TestCtrlSBlocksNoTeardown(t *testing.T) {
	asUser(t, func(b *box) {
		const ctrlS, ctrlQ = "\x13", "\x11"
		for i, pipe := range []string{"", "2>&1 | cat"} {
			b := b.in(strconv.Itoa(i))
			term := b.terminal("sh", "-c", `quench run --name t --teardown 'seq 100000; echo done > finished' actor hold open `+pipe)
			b.pid("ready")
			term.press(ctrlS)
			b.quench("cancel", "t").exits(0)
			equal(b, "the teardown's last step", b.read("finished"), "done\n")
			term.press(ctrlQ)
			term.wait()
		}
		const chatty = `quench run --teardown 'seq 100000; echo last > /dev/stderr' true 2>&1 | (sleep 2; wc -l)`
		equal(b, "what a slow reader gets", b.sh(chatty).out, "100001\n")
	})
}
