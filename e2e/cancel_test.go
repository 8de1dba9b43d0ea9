//go:build linux

package e2e

import (
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/sandbox"
)

// asNobody prefixes a command so that root runs it as an ordinary user.
func asNobody(command ...string) []string {
	id := strconv.Itoa(sandbox.Nobody)
	return append([]string{"setpriv", "--reuid", id, "--regid", id, "--clear-groups"}, command...)
}

func TestTenCancelsAtOnceSendOneSignalAndRunOneTeardown(t *testing.T) {
	asUser(t, func(b *box) {
		for _, keepers := range []string{"alive", "dead"} {
			b := b.in(keepers)
			b.supervise(keepers, "--grace", "3s", "actor", "count", "got")
			b.pid("got.ready")
			if keepers == "dead" {
				b.killKeepers(keepers)
			}
			var cancels []*proc
			for range 10 {
				cancels = append(cancels, b.start("sh", "-c", "quench cancel $0 && cat teardown", keepers))
			}
			for _, cancel := range cancels {
				cancel.wait().exits(0).says(keepers + " cancelled 143")
			}
			equal(b, "signals", b.read("got"), "TERM\n")
			equal(b, "teardown", b.read("teardown"), keepers+" cancelled 143\n")
		}
	})
}

// wedge stops every thread of a process in a way that CONT does not undo.
func (b *box) wedge(pid int) {
	runtime.LockOSThread() // a tracer is a thread
	threads, err := os.ReadDir("/proc/" + strconv.Itoa(pid) + "/task")
	b.must(err)
	for _, thread := range threads {
		tid, _ := strconv.Atoi(thread.Name())
		b.must(syscall.PtraceAttach(tid))
	}
}

func TestAProcessWhoseDeadThreadsAwaitTheirDebuggerIsGone(t *testing.T) {
	asRoot(t, func(b *box) {
		b.start("sh", "-c", "actor count got &")
		pid := b.pid("got.ready")
		b.wedge(pid)
		b.quench("cancel", "--json", "--now", "--pid", strconv.Itoa(pid)).exits(0).receipt(job.Gone)
		b.wantGone()
	})
}

func TestCancelWithTheSupervisorStoppedOrWedged(t *testing.T) {
	asRoot(t, func(b *box) {
		for _, how := range []string{"stopped", "wedged", "wedged-and-lost", "other-network"} {
			b := b.in(how)
			args := []string{"quench", "run", "--name", how, "--grace", "300ms", "--teardown", logTeardown, "actor", "launch", "ignores-term"}
			if how == "other-network" {
				args = append([]string{"unshare", "--net"}, args...)
			}
			b.start(append([]string{"sh", "-c", `"$@" &`, "sh"}, args...)...)
			b.pid("ready")
			switch supervisor := *b.show(how).Supervisor; how {
			case "stopped":
				b.must(syscall.Kill(supervisor, syscall.SIGSTOP))
			case "wedged-and-lost":
				b.must(os.RemoveAll(os.Getenv("QUENCH_STATE_DIR")))
				fallthrough
			case "wedged":
				b.wedge(supervisor)
			}
			b.quench("cancel", "--grace", "300ms", how).exits(0)
			b.wantGone()
			equal(b, "teardown", b.read("teardown"), how+" cancelled 143\n")
		}
	})
}

func TestCancelUsesTheRunsOwnPlanUnlessGivenOne(t *testing.T) {
	asUser(t, func(b *box) {
		b.write(".config/quench/config.toml", "signal = 'usr2'\ngrace = 1000\n")
		b.start("quench", "run", "--name", "t", "--signal", "hup", "actor", "count", "got")
		b.pid("got.ready")
		slow := b.start("quench", "cancel", "t")
		b.untilHas("got", "HUP")
		receipt := b.with("QUENCH_GRACE=10ms").quench("cancel", "--json", "t").exits(0).receipt(job.Gone)
		equal(b, "signal", receipt.Stopped[0].Signal, job.Kill)
		slow.wait().exits(0)

		other := b.start("actor", "count", "other")
		b.pid("other.ready")
		b.quench("cancel", "--grace", "500ms", "--pid", strconv.Itoa(other.pid)).exits(0)
		equal(b, "signals", b.read("got")+b.read("other"), "HUP\nUSR2\n")
	})
}

func TestCancelOfSeveralAndUnknownNames(t *testing.T) {
	asUser(t, func(b *box) {
		for _, name := range []string{"train-a", "train-b"} {
			b.supervise(name, "actor", "count", name)
			b.pid(name + ".ready")
		}
		b.quench("cancel", "trian-a").exits(3).says("did you mean train-a")
		b.quench("show", "train").exits(3).says("train-a, train-b")
		b.quench("cancel", "../../x").exits(3)
		plan := b.quench("cancel", "--dry-run", "--json", "train-a").exits(0).receipt(job.Planned)
		equal(b, "planned", len(plan.Stopped), 1)
		equal(b, "signals after a dry run", b.read("train-a"), "")
		b.quench("cancel", "train-a", "nope", "train-b").exits(3).says("2 jobs", `"nope"`)
		b.wantGone()
		b.quench("cancel", "train-a").exits(0).says("already ended")
		equal(b, "live jobs", len(b.jobs()), 0)
		equal(b, "all jobs", len(b.jobs("-a")), 2)
		equal(b, "stored receipt", b.show("train-a").Receipt.Stopped[0].Signal, job.Kill)
	})
}

func TestSelectionsThatAreRefused(t *testing.T) {
	asUser(t, func(b *box) {
		for _, args := range [][]string{
			{}, {""}, {"--pid", "1"}, {"--pid", "0"}, {"--pid", "-1"}, {"--pid", strconv.Itoa(os.Getpid())}, {"--env", ""}, {"--env", "=x"},
			{"--env", "A="}, {"--gid", "0"}, {"--account", "root"}, {"--account", "0"}, {"--account", ""}, {"--account", "no-such-user"},
			{"--all", "name"}, {"--all", "--env", "A"}, {"--grace", "x", "name"},
			{"--env", "A=1", "--env", "B="}, {"--pid", "4294967297"}, {"--account", "4294967296"}, {"--env", "A", "--user", "all"},
		} {
			b.quench(append([]string{"cancel", "--yes"}, args...)...).exits(2)
		}
	})
}

func TestAReaderThatItsShellStartsLateIsSpared(t *testing.T) {
	asUser(t, func(b *box) {
		b = b.with("RUN_ID=12")
		b.start("sh", "-c", "actor count got | cat")
		b.pid("got.ready")
		const script = `exec 3< <(exec quench cancel --env RUN_ID=12 --yes --grace 1s)
late=$((${EPOCHREALTIME//[.,]} + 150000))
while ((${EPOCHREALTIME//[.,]} < late)); do :; done
cat <&3; exit`
		b.run("bash", "-c", script).exits(0).says("gone", "pipeline")
	})
}

func TestCancelByEnvironmentMatchesWholeValues(t *testing.T) {
	asBoth(t, func(b *box) {
		var others []*box
		for _, env := range []string{"RUN_ID=123", "MY_RUN_ID=12", "RUN_ID=012"} {
			other := b.in(env)
			other.with(env).start("actor", "launch", "plain")
			others = append(others, other)
		}
		others = append(others, b.in("child"))
		b.with("RUN_ID=12").start("sh", "-c", "(cd child; RUN_ID=13 exec actor launch plain) & exec actor launch env-i")
		for _, each := range append(others, b) {
			each.pid("ready")
		}
		b.quench("cancel", "--env", "RUN_ID=12").exits(2).says("would stop", "--yes")
		b.wantAlive()
		// The caller's shell and its pipeline have the variable too.
		b.with("RUN_ID=12").sh("quench cancel --env RUN_ID=12 --yes | cat | cat; echo survived").says("gone", "survived", "ancestor", "pipeline")
		b.wantGone()
		for _, other := range others {
			other.wantAlive()
		}
	})
}

func TestAScriptsBackgroundJobIsNotItsPipeline(t *testing.T) {
	asUser(t, func(b *box) {
		b.sh(`{ JOB=1 actor launch plain & until [ -e ready ]; do sleep 0.01; done; quench cancel --env JOB --yes; } | cat`).says("gone")
		b.wantGone()
	})
}

func TestCancelByPIDTakesNeitherParentNorSibling(t *testing.T) {
	asUser(t, func(b *box) {
		sibling := b.in("sibling")
		parent := b.start("sh", "-c", "(cd sibling; exec actor launch plain) & actor launch setsid & wait")
		sibling.pid("ready")
		b.pid("ready")
		b.quench("cancel", "--pid", strconv.Itoa(b.pid("main"))).exits(0)
		b.wantGone()
		sibling.wantAlive()
		equal(b, "the parent lives", parent.running(), true)
		b.quench("cancel", "--pid", strconv.Itoa(b.pid("main"))).exits(0).says("already gone")

		// An orphan is reached through the session that the PID leads.
		orphan := b.in("orphan")
		leader := orphan.start("sh", "-c", "(actor launch plain &); exec sleep 1000")
		orphan.pid("ready")
		b.quench("cancel", "--pid", strconv.Itoa(leader.pid)).exits(0)
		orphan.wantGone()

		widow := b.in("widow")
		leader = widow.start("sh", "-c", "actor launch plain &")
		leader.wait()
		widow.pid("ready")
		time.Sleep(20 * time.Millisecond) // A group that began in the cancel's own clock tick may be a new one.
		b.quench("cancel", "--pid", strconv.Itoa(leader.pid)).exits(0)
		widow.wantGone()
	})
}

func TestSelectingASupervisorCancelsItsRun(t *testing.T) {
	asUser(t, func(b *box) {
		for _, by := range []string{"pid", "env"} {
			b := b.in(by)
			run := b.with("JOB="+by).supervise(by, "actor", "count", "got")
			b.pid("got.ready")
			value := map[string]string{"pid": strconv.Itoa(run.pid), "env": "JOB=env"}[by]
			b.quench("cancel", "--yes", "--"+by, value).exits(0)
			equal(b, "teardown", b.read("teardown"), by+" cancelled 143\n")
			equal(b, "signals", b.read("got"), "TERM\n")
			run.wait().exits(143)
		}
	})
}

func TestCancelByGroupAndAccount(t *testing.T) {
	asRoot(t, func(b *box) {
		group, account, other := b.in("group"), b.in("account"), b.in("other")
		group.start("setpriv", "--groups", "700", "actor", "launch", "env-i")
		other.start("setpriv", "--groups", "7000", "actor", "launch", "env-i")
		account.start(asNobody("actor", "launch", "double-fork")...)
		for _, each := range []*box{group, account, other} {
			each.pid("ready")
		}
		b.quench("cancel", "--yes", "--gid", "0700").exits(0)
		group.wantGone()
		account.wantAlive()
		b.quench("cancel", "--yes", "--account", "nobody").exits(0)
		account.wantGone()
		other.wantAlive()
	})
}

func TestRootAndAnotherUsersRun(t *testing.T) {
	asRoot(t, func(b *box) {
		theirs := b.in("theirs")
		theirs = theirs.with("QUENCH_STATE_DIR=" + theirs.path("state"))
		theirs.start(asNobody("quench", "run", "--name", "t", "--teardown", `echo "$(id -u) $SECRET" > who`, "actor", "launch", "setsid")...)
		theirs.pid("ready")
		b.killKeepers("t")
		b.quench("cancel", "--all", "--yes").exits(0)
		b.quench("cancel", "t").exits(3).says("--user nobody")
		theirs.wantAlive()
		b.with("SECRET=root's").quench("cancel", "--all", "--yes", "--user", "nobody").exits(0)
		theirs.wantGone()
		equal(b, "the teardown's user and secret", theirs.read("who"), "65534 \n")
		theirs.run(asNobody("quench", "show", "t")...).exits(0).says("cancelled, exit 143")
	})
}

func TestAUsersRecordCannotTurnRootOnOthers(t *testing.T) {
	asRoot(t, func(b *box) {
		victim := b.in("victim")
		victim.start("setpriv", "--groups", "700", "actor", "launch", "plain")
		victim.pid("ready")
		theirs := b.in("theirs")
		theirs = theirs.with("QUENCH_STATE_DIR=" + theirs.path("state"))
		theirs.start(asNobody("quench", "run", "--name", "t", "actor", "launch", "plain")...)
		theirs.pid("ready")
		var files []string
		b.until("its record", func() bool {
			files, _ = filepath.Glob(theirs.path("state/box/*.json"))
			return len(files) > 0
		})
		b.killKeepers("t")
		stat := strings.Fields(b.read("/proc/" + victim.read("main") + "/stat"))
		forged := strings.TrimSuffix(b.read(files[0]), "}\n") +
			`,"uid":0,"track_gid":700,"account_uid":0,"supervisor":{"pid":` + stat[0] + `,"start_ticks":` + stat[21] + `}}`
		b.must(os.WriteFile(files[0], []byte(forged), 0o600))
		b.quench("cancel", "--user", "nobody", "t").exits(0)
		theirs.wantGone()
		victim.wantAlive()
	})
}

func TestARefusalIsReportedAtOnceWithTheOwner(t *testing.T) {
	asRoot(t, func(b *box) {
		theirs := b.start("actor", "count", "got")
		b.pid("got.ready")
		b.run(asNobody("quench", "cancel", "--grace", "1h", "--pid", strconv.Itoa(theirs.pid))...).exits(1).says("survivors", "belongs to root")
		b.wantAlive()
	})
}

func TestAReusedPIDIsNotSignalled(t *testing.T) {
	asRoot(t, func(b *box) {
		b.supervise("t", "actor", "launch", "plain")
		worker, main, detail := b.pid("ready"), b.pid("main"), b.show("t")
		b.killKeepers("t")
		stranger := b.in("stranger")
		for _, pid := range []int{main, worker} {
			b.must(syscall.Kill(pid, syscall.SIGKILL))
		}
		reused := []int{main, *detail.Supervisor, *detail.Guard}
		for _, pid := range reused {
			stranger.reusePID(pid, "sleep 1000")
		}
		equal(b, "stopped", len(b.quench("cancel", "--json", "t").exits(0).receipt(job.Gone).Stopped), 0)
		equal(b, "a stranger died", slices.ContainsFunc(reused, func(pid int) bool { return !alive(pid) }), false)
	})
}

func TestSharedDaemonsAreSpared(t *testing.T) {
	need(t, "tmux", "ssh-agent")
	asBoth(t, func(b *box) {
		b = b.with("SHELL=/bin/sh")
		b.alias("cached", "sleep")
		b.write(".config/quench/config.toml", `shared_daemons = ["cached"]`)
		b.supervise("t", "sh", "-c", "tmux -S sock new -d 'sleep 1000'; ssh-agent -a agent; cached 1000 & exec actor launch plain")
		b.pid("ready")
		b.quench("cancel", "t").exits(0).says("spared", "tmux", "ssh-agent", "cached")
		b.wantGone()

		// A stranger's work inherits the tag and the marker from the daemon.
		stranger := b.in("stranger")
		b.run("sleep", "0.05") // start times count in hundredths
		b.run("tmux", "-S", "sock", "new", "-d", "cd stranger; setsid -f actor launch plain; sleep 1").exits(0)
		stranger.pid("ready")
		equal(b, "leftovers", len(b.jobs()), 0)
		b.quench("cancel", "t").exits(0)
		b.quench("run", "--name", "t", "true").exits(0)
		stranger.wantAlive()

		inner := b.in("inner")
		b.supervise("u", "sh", "-c", "tmux -S sock2 new -d 'cd inner; exec actor launch plain'; exec sleep 1000")
		inner.pid("ready")
		b.quench("cancel", "--include-shared", "u").exits(0)
		inner.wantGone()
		b.quench("run", "--time-limit", "200ms", "cached", "1000").exits(124).omits("spared")
	})
}

func TestADockerClientIsUnverified(t *testing.T) {
	asUser(t, func(b *box) {
		b.program("docker", "echo $$ > ready; sleep 1000")
		b.supervise("t", "docker", "run", "--name", "sim", "image")
		b.pid("ready")
		b.quench("cancel", "t").exits(1).says("unverified", "docker stop sim")
		b.quench("cancel", "t").exits(1).says("docker stop sim")
		b.program("docker", "kill -KILL $$")
		b.quench("run", "docker", "run", "--name=sim", "image").exits(137).says("unverified", "docker stop sim")
	})
}

func TestAnOutsideRestarterIsNamedNotKilled(t *testing.T) {
	asUser(t, func(b *box) {
		restarter := b.start("sh", "-c", "while :; do JOB=1 sh -c 'echo $$ > ready; exec sleep 1000'; done")
		b.pid("ready")
		b.until("the restarter to be named", func() bool {
			r := b.quench("cancel", "--env", "JOB=1", "--yes")
			return r.code == 1 && strings.Contains(r.out, "quench cancel --pid "+strconv.Itoa(restarter.pid))
		})
		equal(b, "the restarter lives", restarter.running(), true)
	})
}

func TestARunOnAnotherHostIsNamed(t *testing.T) {
	asRoot(t, func(b *box) {
		remote := b.start("unshare", "--pid", "--uts", "--fork", "--mount-proc", "sh", "-c",
			"hostname gpu7; exec quench run --name far actor launch plain")
		b.pid("ready")
		b.until("the record", func() bool { return strings.Contains(b.sh("cat state/gpu7/*.json").out, `"main":{"pid":`) })
		b.run("unshare", "--pid", "--fork", "--mount-proc", "quench", "cancel", "far").exits(1).says("gpu7")
		b.wantAlive()
		b.must(syscall.Kill(-remote.pid, syscall.SIGTERM))
	})
}

func TestLsAndShow(t *testing.T) {
	asBoth(t, func(b *box) {
		b.supervise("t", "sh", "-c", "actor launch odd-name; :", "\x1b]0;pwned\a\u009b\n")
		b.pid("ready")
		row := b.jobs()[0]
		equal(b, "row", row.Owner+" "+string(row.Verdict)+" "+strconv.Itoa(len(row.PIDs)), "run:t wanted 3")
		if !slices.Contains(row.Layers, job.LayerTag) || hasCgroup() && !slices.Contains(row.Layers, job.LayerCgroup) {
			b.Fatalf("layers: %v", row.Layers)
		}
		for _, args := range [][]string{{"ls"}, {"ls", "--json"}, {"show", "t"}, {"show", "--json", "t"}, {"cancel", "--dry-run", "t"}} {
			b.quench(args...).exits(0).says("pwned").omits("\x1b").omits("\a").omits("\u009b")
		}
		b.quench("show", "-v", "t").says("tag, marker", "  └ ")

		b.killKeepers("t")
		b.quench("ls").says("LEFTOVER")
		b.must(os.RemoveAll(os.Getenv("QUENCH_STATE_DIR")))
		equal(b, "verdict without a record", b.jobs()[0].Verdict, job.Unknown)
	})
}

func TestAProcessThatHidesItsEnvironmentIsNamed(t *testing.T) {
	asUser(t, func(b *box) {
		b.start("actor", "launch", "non-dumpable")
		pid := b.pid("ready")
		b.quench("cancel", "--env", "JOB", "--yes").says("hides its environment", "--pid "+strconv.Itoa(pid))
	})
}

func TestTenCancelsOfOnePIDSendOneSignal(t *testing.T) {
	asUser(t, func(b *box) {
		worker := b.start("actor", "count", "got")
		b.pid("got.ready")
		var cancels []*proc
		for range 10 {
			cancels = append(cancels, b.start("quench", "cancel", "--grace", "2s", "--pid", strconv.Itoa(worker.pid)))
		}
		for _, cancel := range cancels {
			cancel.wait().exits(0)
		}
		equal(b, "signals", b.read("got"), "TERM\n")
	})
}

func TestASupervisorThatOutlastsItsRunAddsNothingToIt(t *testing.T) {
	asUser(t, func(b *box) {
		b.program("sccache", "sleep 1000 & echo $! > stranger; echo $$ > daemon; wait")
		b.write("job.sh", "sccache"+silenced+" & until [ -s daemon ]; do sleep 0.01; done; head -c 200000 /dev/zero; echo X > log; sleep 1000")
		// The supervisor stays for a reader that does not read.
		b.start("sh", "-c", "quench run --name t --grace 300ms --fail-on X --follow log -- sh job.sh | sleep 1000")
		stranger, daemon := b.pid("stranger"), b.pid("daemon")
		b.until("the run to leave the list", func() bool { return len(b.jobs()) == 0 })
		b.must(syscall.Kill(daemon, syscall.SIGKILL))
		b.until("the daemon to go", func() bool { return !alive(daemon) })
		b.quench("cancel", "--dry-run", "t").exits(0).omits("would stop")
		b.quench("cancel", "t").exits(0)
		equal(b, "the stranger lives", alive(stranger), true)
	})
}

func TestWhatWasSparedBeneathADaemonStaysSpared(t *testing.T) {
	asUser(t, func(b *box) {
		b.program("sccache", "sleep 1000 & echo $! > stranger; echo $$ > daemon; wait")
		b.supervise("t", "sh", "-c", "sccache; :")
		stranger, daemon := b.pid("stranger"), b.pid("daemon")
		b.quench("cancel", "t").exits(0).says("runs beneath")
		b.must(syscall.Kill(daemon, syscall.SIGKILL))
		b.until("the daemon to go", func() bool { return !alive(daemon) })
		b.quench("cancel", "t").exits(0)
		b.quench("sweep", "--yes").exits(0)
		equal(b, "the stranger lives", alive(stranger), true)
		b.quench("cancel", "--include-shared", "t").exits(0)
		equal(b, "the stranger lives", alive(stranger), false)
	})
}
