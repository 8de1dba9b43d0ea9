//go:build linux

package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
	"github.com/quench-run/quench/internal/sandbox"
)

func TestTheReadmeExample(t *testing.T) {
	asBoth(t, func(b *box) {
		b.quench("run", "--grace", "1s", "--", os.Getenv(binVar)+"/examples/leaky.sh").exits(0).says("gone", "3 processes stopped")
		b.run("pgrep", "sleep").exits(1)
	})
}

func TestRunIsTransparent(t *testing.T) {
	asUser(t, func(b *box) {
		r := b.sh(`echo in | quench run -- sh -c 'cat; echo err >&2; echo three >&3; exit 7' 3>three`).exits(7)
		equal(b, "stdout", r.out, "in\n")
		equal(b, "stderr", r.err, "err\n")
		equal(b, "descriptor 3", b.read("three"), "three\n")
		b.quench("run", "sh", "-c", "kill -SEGV $$").exits(139)
		b.sh(`quench run -- sh -c 'exit 5' >&-`).exits(5)
		equal(b, "into a closed pipe", b.sh(`(quench run -- yes; echo $? >&2) | head -1`).err, "141\n")
		equal(b, "the job's limit on files", b.sh(`ulimit -Sn 256; quench run -- sh -c 'ulimit -n'`).out, "256\n")
		equal(b, "a script without #!", b.quench("run", b.write("plain", "echo $1"), "x").out, "x\n")
		equal(b, "ignored signals", b.sh("quench run grep SigIgn /proc/self/status").out, b.sh("grep SigIgn /proc/self/status").out)
	})
}

func TestRunRefusesBadInput(t *testing.T) {
	asUser(t, func(b *box) {
		b.quench("run", "--", "no-such-program").exits(127).says("no-such-program")
		b.quench("run", "--detach", "--", "./no-such-program").exits(127).says("no-such-program")
		b.must(os.WriteFile(b.path("data"), nil, 0o644))
		b.quench("run", "--", "./data").exits(126).says("permission denied")
		for _, bad := range [][]string{
			{"--name", "a/b"}, {"--name", ""}, {"--name", strings.Repeat("x", 129)}, {"--grace", "soon"}, {"--grace", "-1s"},
			{"--signal", "NOPE"}, {"--as", "daemon"}, {"--track-gid", "7"}, {"--detach", "--die-with-parent"}, {"--nope"},
		} {
			b.quench(slices.Concat([]string{"run"}, bad, []string{"--", "touch", "ran"})...).exits(125).says(bad[0])
		}
		b.quench("run").exits(125).says("no command")
		equal(b, "anything ran", b.exists("ran"), false)
	})
}

func TestALiveNameIsRefused(t *testing.T) {
	asUser(t, func(b *box) {
		var runs []*proc
		for range 8 {
			runs = append(runs, b.start("quench", "run", "--name", "one", "--grace", "0", "actor", "launch", "setsid"))
		}
		b.until("all but one to be refused", func() bool {
			runs = slices.DeleteFunc(runs, func(p *proc) bool { return !p.running() && p.wait().exits(125).says("quench cancel one").code > 0 })
			return len(runs) == 1
		})
		b.pid("ready")
		b.killKeepers("one")
		b.quench("run", "--name", "one", "true").exits(125)
		b.quench("cancel", "one").exits(0)
		b.quench("run", "--name", "one", "true").exits(0)
	})
}

func TestSignalsReachTheMainProcessOnce(t *testing.T) {
	asUser(t, func(b *box) {
		run := b.start("nohup", "quench", "run", "--grace", "1s", "actor", "count", "got")
		b.pid("got.ready")
		run.signal(syscall.SIGHUP)
		run.signal(syscall.SIGUSR1)
		b.untilHas("got", "USR1")
		run.signal(syscall.SIGUSR2)
		b.untilHas("got", "USR2")
		b.must(syscall.Kill(-run.pid, syscall.SIGTERM))
		run.wait().exits(143)
		equal(b, "signals", b.read("got"), "USR1\nUSR2\nTERM\n")
	})
}

func TestATrainerSavesWhileItsLoadersStillAnswer(t *testing.T) {
	need(t, "python3")
	asUser(t, func(b *box) {
		b.write("train.py", `
import os, signal, subprocess, sys, time
loader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
def save(*_):
    time.sleep(0.3)
    loader.stdin.write(b"batch\n")
    print("saved", loader.stdout.readline().decode().strip(), flush=True)
    os._exit(0)
signal.signal(signal.SIGTERM, save)
open("ready", "w").write(str(os.getpid()))
time.sleep(1000)`)
		b.start("quench", "run", "--name", "t", "--", "sh", "-c", "python3 train.py | tee log")
		b.pid("ready")
		b.quench("cancel", "t").exits(0).omits("KILL")
		equal(b, "log", b.read("log"), "saved batch\n")
	})
}

func TestWhatAShellsTrapStartsIsLeftToFinish(t *testing.T) {
	asUser(t, func(b *box) {
		b.start("quench", "run", "--name", "t", "--", "sh", "-c", `trap 'sleep 0.5 && echo saved > log; exit' TERM; sh -c 'echo $$ > ready; exec sleep 1000'`)
		b.pid("ready")
		b.quench("cancel", "t").exits(0).omits("KILL")
		equal(b, "log", b.read("log"), "saved\n")
	})
}

func TestAJanitorGoesLast(t *testing.T) {
	asUser(t, func(b *box) {
		b.alias("torch_shm_manager", "sh")
		b.start("quench", "run", "--name", "t", "--", "sh", "-c",
			`actor count got | torch_shm_manager -c 'echo $$ > ready; read x; echo cleaned > log'`)
		b.pid("ready")
		b.pid("got.ready")
		b.quench("cancel", "--now", "t").exits(0)
		equal(b, "log", b.read("log"), "cleaned\n")
	})
}

func TestTeardown(t *testing.T) {
	asUser(t, func(b *box) {
		b.quench("run", "--teardown", "exit 3", "true").exits(125).says("failed with exit 3")
		b.quench("run", "--teardown", "exit 3", "sh", "-c", "exit 9").exits(9)
		b.quench("run", "--teardown", "sleep 1000", "--teardown-timeout", "100ms", "true").exits(125).says("was killed after 100ms")
		r := b.quench("run", "--teardown", `echo "[$QUENCH_RUN]"`, "true").exits(0)
		equal(b, "stdout and stderr", r.out+"|"+r.err, "|[]\n")

		// It runs in the run's folder, whoever runs it and from wherever.
		home := b.in("it's $HOME")
		home.supervise("far", "actor", "count", "got")
		home.pid("got.ready")
		b.killKeepers("far")
		b.quench("cancel", "far").exits(0)
		b.quench("cancel", "far").exits(0)
		equal(b, "teardown", home.read("teardown"), "far cancelled 143\n")
	})
}

func TestAnInterruptedTeardownIsReportedAndNotRepeated(t *testing.T) {
	asUser(t, func(b *box) {
		for _, name := range []string{"guarded", "alone"} {
			b := b.in(name)
			run := b.start("quench", "run", "--name", name, "--teardown", "echo $$ >> began; sleep 1000", "--teardown-timeout", "3s", "true")
			b.pid("began")
			if name == "alone" {
				b.killKeepers(name)
				b.quench("cancel", name).exits(1).says("interrupted")
			} else {
				run.signal(syscall.SIGKILL)
			}
			b.until("the record", func() bool { return b.show(name).Teardown.State == job.TeardownInterrupted })
			b.until("a quiet cancel", func() bool { return b.quench("cancel", name).code == 0 })
			equal(b, "it outlived its limit", alive(b.pid("began")), false)
			equal(b, "times begun", strings.Count(b.read("began"), "\n"), 1)
		}
	})
}

func TestDetach(t *testing.T) {
	asUser(t, func(b *box) {
		// Command substitution returns only when every holder of the pipes has let go.
		name := strings.TrimSpace(b.sh(`n=$(quench run --detach -- sh -c 'echo hello; exec actor launch setsid' 5>&1); echo $n`).exits(0).out)
		b.pid("ready")
		equal(b, "log", b.read(b.show(name).Log), "hello\n")
		b.quench("cancel", name).exits(0)
		b.wantGone()
	})
}

func TestTheGuardHoldsNoPipeOpen(t *testing.T) {
	asUser(t, func(b *box) {
		b.start("sh", "-c", `quench run --name t -- actor count got 7>&1 | cat`)
		b.pid("got.ready")
		b.until("the guard to let go", func() bool { return !b.exists("/proc/" + strconv.Itoa(*b.show("t").Guard) + "/fd/7") })
		b.quench("cancel", "--now", "t").exits(0)
	})
}

func TestAKilledGuardIsReplaced(t *testing.T) {
	asUser(t, func(b *box) {
		run := b.supervise("t", "actor", "launch", "setsid")
		b.pid("ready")
		first := *b.show("t").Guard
		b.must(syscall.Kill(first, syscall.SIGKILL))
		b.until("a new guard", func() bool { guard := b.show("t").Guard; return guard != nil && *guard != first })
		run.signal(syscall.SIGKILL)
		b.untilHas("teardown", "supervisor-lost")
		b.wantGone()
	})
}

func TestDieWithParent(t *testing.T) {
	asUser(t, func(b *box) {
		parent := b.start("sh", "-c", "quench run --die-with-parent --teardown '"+logTeardown+"' actor launch setsid; :")
		b.pid("ready")
		parent.signal(syscall.SIGKILL)
		b.untilHas("teardown", "signalled")
		b.wantGone()
	})
}

func TestAsPID1OfAContainer(t *testing.T) {
	asRoot(t, func(b *box) {
		unshare := b.start("unshare", "--pid", "--fork", "--mount-proc", "quench", "run", "--grace", "300ms", "--teardown", logTeardown, "--name", "init", "actor", "launch", "double-fork")
		b.pid("ready")
		// From outside, its PIDs mean nothing and it must not be taken for dead.
		equal(b, "verdict", b.show("init").Verdict, job.Wanted)
		b.must(syscall.Kill(b.pid("/proc/"+strconv.Itoa(unshare.pid)+"/task/"+strconv.Itoa(unshare.pid)+"/children"), syscall.SIGTERM))
		unshare.wait().exits(143)
		b.wantGone()
		equal(b, "teardown", b.read("teardown"), "init signalled 143\n")
	})
}

func TestGroupAndAccountHoldAJobThatHides(t *testing.T) {
	asRoot(t, func(b *box) {
		b.must(syscall.Mount("tmpfs", "/sys/fs/cgroup", "tmpfs", 0, ""))
		for _, layer := range [][]string{{"--track-gid", "7001"}, {"--as", "7002"}} {
			b := b.in(layer[1])
			hide := []string{"prlimit", "--locks=unlimited", "env", "-i", os.Getenv(binVar) + "/actor", "launch", "double-fork"}
			b.supervise("t", append(layer, hide...)...)
			b.pid("ready")
			b.quench(slices.Concat([]string{"run"}, layer, []string{"true"})...).exits(125).says("already")
			b.killKeepers("t")
			b.quench("cancel", "t").exits(0)
			b.wantGone()
		}
		b.quench("run", "--as", "root", "true").exits(125)
	})
}

func TestARunInsideARun(t *testing.T) {
	asBoth(t, func(b *box) {
		inner, detached := b.in("inner"), b.in("detached")
		b.write("job.sh", `
(cd detached; quench run --detach --name detached --grace 0 actor launch setsid)
cd inner; quench run --name inner --teardown 'sleep 0.5; `+logTeardown+`' actor launch ignores-term`)
		b.supervise("outer", "sh", "job.sh")
		inner.pid("ready")
		detached.pid("ready")
		b.quench("cancel", "outer").exits(0).says("supervises a detached run")
		inner.wantGone()
		equal(b, "inner teardown", inner.read("teardown"), "inner cancelled 143\n")
		detached.wantAlive()
		b.quench("cancel", "detached").exits(0)
		detached.wantGone()
	})
}

func TestARunCanCancelItself(t *testing.T) {
	asUser(t, func(b *box) {
		b.supervise("me", "sh", "-c", "setsid sleep 1000 & quench cancel me; sleep 1000").wait().exits(143)
		b.run("pgrep", "sleep").exits(1)
		equal(b, "teardown", b.read("teardown"), "me cancelled 143\n")
		b.quench("run", "--name", "tidy", "--teardown", "quench cancel tidy", "true").exits(0)
	})
}

func TestABadStateFolderOnlyWarns(t *testing.T) {
	asRoot(t, func(b *box) {
		b.must(syscall.Mount("tmpfs", b.in("full").dir, "tmpfs", 0, "size=4k,nr_inodes=1"))
		for _, folder := range []string{"/dev/null/state", b.path("full")} {
			b := b.in(filepath.Base(folder) + "-job").with("QUENCH_STATE_DIR=" + folder)
			run := b.supervise("t", "actor", "launch", "setsid")
			b.pid("ready")
			equal(b, "listed", b.jobs()[0].Name, "t")
			b.quench("cancel", "t").exits(0)
			b.wantGone()
			equal(b, "warnings", strings.Count(run.wait().exits(143).err, "state folder"), 1)
			equal(b, "teardown", b.read("teardown"), "t cancelled 143\n")
		}
	})
}

func TestARunWithoutARecordIsDescribedByItsSupervisor(t *testing.T) {
	asUser(t, func(b *box) {
		b = b.with("QUENCH_STATE_DIR=" + b.write("no-folder", ""))
		b.quench("run", "--detach", "--name", "t", "--teardown", "true", "sleep", "1000").exits(0)
		for _, row := range []report.JobRow{b.jobs()[0], decode[report.JobDetail](b.quench("show", "--json", "t").exits(0)).JobRow} {
			equal(b, "command", row.Command, "sleep 1000")
			equal(b, "has its layers", slices.Contains(row.Layers, job.LayerMarker), true)
			equal(b, "has its keepers", row.Supervisor != nil && row.Guard != nil, true)
			equal(b, "has its log", strings.HasSuffix(row.Log, ".log"), true)
		}
		b.quench("cancel", "t").exits(0)
	})
}

func TestSweepClearsWhatAKilledQuenchLeft(t *testing.T) {
	asRoot(t, func(b *box) {
		b = b.with("QUENCH_STATE_DIR=" + b.path("state"))
		b.supervise("live", "actor", "count", "got")
		b.pid("got.ready")
		dir, old := "state/"+sandbox.Host+"/", time.Now().Add(-time.Minute)
		ticket := b.show("live").ID + "+teardown"
		b.write(dir+"young@1+teardown", "")
		for _, path := range []string{b.write(dir+"dead@1+teardown", ""), b.write(dir+"dead@1.json+9.tmp", "{"), b.path(dir + ticket)} {
			b.must(os.Chtimes(path, old, old))
		}
		empty, _ := cgroup.Make("dead@1") // not every machine has a tree to write to
		b.quench("sweep", "--yes").exits(0)
		for name, kept := range map[string]bool{ticket: true, "young@1+teardown": true, "dead@1+teardown": false, "dead@1.json+9.tmp": false} {
			equal(b, name, b.exists(dir+name), kept)
		}
		_, err := os.Stat(empty)
		equal(b, "the empty cgroup is gone", os.IsNotExist(err), true)
		b.quench("cancel", "live").exits(0)
		equal(b, "teardown", b.read("teardown"), "live cancelled 143\n")
	})
}

func TestRecordsArePrivateAndHoldNoEnvironment(t *testing.T) {
	asUser(t, func(b *box) {
		b.with("SECRET=hunter2").supervise("t", "true").wait().exits(0)
		files, _ := filepath.Glob(b.path("state/box/*"))
		equal(b, "files", len(files), 1)
		info, err := os.Stat(files[0])
		b.must(err)
		equal(b, "mode", info.Mode().Perm(), 0o600)
		equal(b, "holds the secret", strings.Contains(b.read(files[0]), "hunter2"), false)

		b.write("state/box/broken@1.json", "{")
		equal(b, "jobs beside a damaged record", len(b.jobs("-a")), 1)
		b.quench("ls").exits(0).says("damaged")
		b.write(".config/quench/config.toml", `keep = "1ms"`)
		equal(b, "jobs after pruning", len(b.jobs("-a")), 0)
	})
}

func TestChildrenInheritedThroughExecAreNotTheJobs(t *testing.T) {
	need(t, "bash")
	asBoth(t, func(b *box) {
		earlier := b.in("earlier")
		b.run("bash", "-c", `(cd earlier; sleep 0.2; actor launch plain &) & exec > >(cat > log) 2>&1
exec quench run --teardown 'echo torn down' -- sh -c 'actor launch env-i & until [ -e ready -a -e earlier/ready ]; do sleep 0.01; done'`).exits(0)
		b.wantGone()
		earlier.wantAlive()
		b.untilHas("log", "torn down")
	})
}

func TestTheJobsArgumentsAreItsOwn(t *testing.T) {
	asUser(t, func(b *box) {
		equal(b, "output", b.quench("run", "--name", "x", "echo", "--wait-gpu", "5s", "--name").out, "--wait-gpu 5s --name\n")
	})
}

func TestAnInnerRunWithNoKeeperGoesWithTheOuter(t *testing.T) {
	asUser(t, func(b *box) {
		b.start("quench", "run", "--name", "outer", "sh", "-c", "quench run --name inner --teardown '"+logTeardown+"' actor launch setsid; sleep 1000")
		b.pid("ready")
		b.killKeepers("inner")
		b.quench("cancel", "outer").exits(0)
		b.wantGone()
		equal(b, "teardown", b.read("teardown"), "inner cancelled 143\n")
	})
}

func TestAnAccountIsOneRunsUntilThatIsConcluded(t *testing.T) {
	asRoot(t, func(b *box) {
		b.supervise("old", "--as", "7002", "actor", "count", "got")
		pid := b.pid("got.ready")
		b.killKeepers("old")
		b.must(syscall.Kill(pid, syscall.SIGKILL))
		b.quench("run", "--as", "7002", "true").exits(125).says("quench cancel old")
		b.quench("cancel", "old").exits(0)
		b.quench("run", "--as", "7002", "true").exits(0)
	})
}

func TestTheGuardRunsATeardownThatIsNotUTF8(t *testing.T) {
	asUser(t, func(b *box) {
		b = b.in("caf\xe9")
		run := b.start("quench", "run", "--name", "t", "--teardown", "echo done > r\xe9sultat", "actor", "count", "got")
		b.pid("got.ready")
		b.quench("cancel", "--dry-run", "t").exits(0)
		run.signal(syscall.SIGKILL)
		b.quench("cancel", "--now", "t").exits(0)
		equal(b, "result", b.read("r\xe9sultat"), "done\n")
	})
}

func TestOtherFatalSignalsGoToTheJob(t *testing.T) {
	asUser(t, func(b *box) {
		for _, sig := range []syscall.Signal{syscall.SIGALRM, syscall.SIGXCPU, syscall.SIGABRT} {
			b := b.in(strconv.Itoa(int(sig)))
			run := b.start("quench", "run", "sh", "-c", "ulimit -c 0; echo $$ > ready; exec sleep 1000")
			b.pid("ready")
			run.signal(sig)
			run.wait().exits(128 + int(sig))
		}
	})
}

func TestAFileOnThePathThatCannotBeExecutedIs126(t *testing.T) {
	asUser(t, func(b *box) {
		b.must(os.Chmod(b.write("bin/train", "#!/bin/sh\n"), 0o644))
		b.quench("run", "train").exits(126).says("permission denied")
	})
}
