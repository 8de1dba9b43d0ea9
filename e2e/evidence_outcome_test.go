//go:build linux

package e2e

// These tests show that a stop finds all of its job, and that its outcome claims no more than was observed.

import (
	"database/sql"
	"encoding/base64"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestAProcessWhoseStatCannotBeOpenedIsUnverified(t *testing.T) {
	need(t, "strace")
	t.Parallel()
	for _, errno := range []string{"EMFILE", "ENFILE", "ENOMEM"} {
		t.Run(errno, func(t *testing.T) {
			asUser(t, func(b *box) {
				pid := strconv.Itoa(b.hold("job", "open"))
				cancel := b.run("strace", "-f", "-o", "trace", "-e", "inject=openat:error="+errno,
					"-P", pid+"/stat", "-P", "/proc/"+pid+"/stat",
					"quench", "cancel", "--json", "--grace", "200ms", "--timeout", "200ms", "--pid", pid)
				equal(b, "a read failed", strings.Contains(b.read("trace"), "INJECTED"), true)
				b.in("job").wantAlive()
				cancel.exits(1).receipt(job.Unverified)
			})
		})
	}
}

func TestACancelShortOfDescriptorsSucceedsOnlyIfTheJobIsGone(t *testing.T) {
	asUser(t, func(b *box) {
		// Each limit makes a different open the first to fail.
		for limit := 4; limit <= 16; limit++ {
			id := strconv.Itoa(limit)
			sim := b.simulator(id)
			cancel := b.run("prlimit", "--nofile="+id+":"+id,
				"quench", "cancel", "--yes", "--now", "--timeout", "300ms", "--env", "RUN_ID="+id)
			if cancel.code == 0 && sim.locked() {
				b.Errorf("with %d descriptors, the job lives and the cancel succeeded\n%s", limit, cancel.out)
			}
		}
	})
}

func TestARunWhoseSupervisorCannotScanIsStoppedBeforeItsTeardown(t *testing.T) {
	asUser(t, func(b *box) {
		const teardown = "flock -n lock echo after >> teardown || echo before >> teardown"
		run := b.supervise("t", "--timeout", "1s", "--teardown", teardown, "actor", "launch", "setsid")
		b.pid("ready")
		b.until("the record", func() bool {
			return strings.Contains(b.sh("cat state/box/*.json").out, `"main":{"pid":`)
		})
		b.run("prlimit", "--pid", strconv.Itoa(run.pid), "--nofile=3:3").exits(0)
		run.signal(syscall.SIGTERM)
		run.wait()
		b.untilNoQuench() // the guard may be the one that finishes
		b.wantGone()
		equal(b, "teardown", b.read("teardown"), "after\n")
	})
}

func TestARowWithAMemberThatCannotBeReadIsUnverified(t *testing.T) {
	asRoot(t, func(b *box) {
		db, err := sql.Open("sqlite", b.path("r.db")+waitForLocks)
		b.must(err)
		defer db.Close()
		b.sqlite("r.db", "INSERT INTO runs VALUES (7, 'running', '')")
		readable, unreadable := b.simulator("7"), b.simulator("7")
		// Opening a FIFO blocks as reading a process with locked memory does.
		b.must(syscall.Mkfifo(b.path("fifo"), 0o666))
		for _, name := range []string{"cmdline", "environ", "maps"} {
			file := fmt.Sprint("/proc/", unreadable.pid("got.ready"), "/", name)
			b.must(syscall.Mount(b.path("fifo"), file, "", syscall.MS_BIND, ""))
		}
		cancel := b.quench("cancel", "--json", "--now", "--timeout", "1s", "--db", "r.db", "--table", "runs",
			"--match", "env:RUN_ID", "--on-stopped", recordOutcome, "7")
		readable.wantGone()
		unreadable.wantAlive()
		for _, result := range cancel.exits(1).receipt(job.Unverified).Jobs {
			equal(b, "the outcome of "+result.ID, result.Outcome, job.Unverified)
		}
		var written job.Outcome
		b.must(db.QueryRow("SELECT outcome FROM runs").Scan(&written))
		equal(b, "the row says gone", written == job.Gone, false)
	})
}

func TestATrainerThatIsSparedForFeedingQuenchIsUnverified(t *testing.T) {
	t.Parallel()
	for name, args := range map[string]string{"cancel": "--yes --env RUN_ID=7", "kill": "train.py"} {
		t.Run(name, func(t *testing.T) {
			asUser(t, func(b *box) {
				b.write("monitor.sh", `RUN_ID=7 actor count got train.py | {
	until [ -e got.ready ]; do sleep 0.01; done
	quench `+name+` --json --grace 200ms --timeout 200ms `+args+`
	echo $? > code
}`)
				monitor := b.start("sh", "monitor.sh")
				b.untilHas("code", "\n")
				b.wantAlive()
				b.must(syscall.Kill(b.pid("got.ready"), syscall.SIGKILL))
				monitor.wait().receipt(job.Unverified)
				equal(b, "exit code", b.read("code"), "1\n")
			})
		})
	}
}

func TestAReaderThatOnlyMentionsThePatternDoesNotFailAKill(t *testing.T) {
	need(t, "pgrep")
	asUser(t, func(b *box) {
		b.write("pipeline.sh", `{
	until pgrep -x grep > /dev/null; do sleep 0.01; done
	quench kill train.py
	echo $? >> codes
} | grep train.py`)
		b.start("actor", "launch", "plain", "train.py")
		b.pid("ready")
		b.run("sh", "pipeline.sh").exits(0).says("killed")
		b.wantGone()
		// Now the reader is the only match.
		b.run("sh", "pipeline.sh")
		equal(b, "exit codes", b.read("codes"), "0\n0\n")
	})
}

// startTrapping starts a shell that has no child until its TERM handler forks one. It and all its forks hold the
// actors' lock.
func (b *box) startTrapping(handler string) *proc {
	b.Helper()
	b.write("trapping.sh", `mkfifo silence
exec 8<> silence 9> lock
flock -s 9
on_term() {
`+handler+`
}
trap on_term TERM
echo $$ > ready
while :; do read -r _ <&8; done`)
	shell := b.start("sh", "trapping.sh")
	b.pid("ready")
	return shell
}

// interruptCancel starts a cancel of a process, and interrupts it once the process has written to a file.
func (b *box) interruptCancel(target *proc, file string) {
	b.Helper()
	cancel := b.start("quench", "cancel", "--grace", "1h", "--pid", strconv.Itoa(target.pid))
	b.untilHas(file, "\n")
	cancel.signal(syscall.SIGINT)
	cancel.wait()
}

func TestASecondCancelFindsWhatTheJobForksWhileDying(t *testing.T) {
	asUser(t, func(b *box) {
		shell := b.startTrapping(`[ -e warned ] || { echo > warned; return; }
trap '' TERM
setsid -f sleep 1000
echo > forked
exit`)
		b.interruptCancel(shell, "warned")
		cancel := b.quench("cancel", "--json", "--grace", "1s", "--pid", strconv.Itoa(shell.pid))
		equal(b, "the job forked", b.exists("forked"), true)
		b.wantGone()
		cancel.exits(0).receipt(job.Gone)
	})
}

func TestACancelByEnvironmentFindsWhatAnInterruptedCancelTagged(t *testing.T) {
	asUser(t, func(b *box) {
		shell := b.with("RUN_ID=7").startTrapping(`trap '' TERM
env -i setsid -f sleep 1000
echo > forked`)
		b.interruptCancel(shell, "forked")
		cancel := b.quench("cancel", "--json", "--yes", "--grace", "200ms", "--env", "RUN_ID=7")
		b.wantGone()
		cancel.exits(0).receipt(job.Gone)
	})
}

func TestAFlagOfTheRemoteCommandDoesNotMakeSSHAMaster(t *testing.T) {
	need(t, "sshd", "ssh", "pgrep")
	asRoot(t, func(b *box) {
		b.cluster(1)
		remote := b.in("n1")
		b.supervise("t", "sh", "-c", `ssh n1 "cd $0 && actor launch plain" -M 8 & wait`, remote.dir)
		remote.pid("ready")
		receipt := b.quench("cancel", "--json", "t").exits(0).receipt(job.Gone)
		equal(b, "ssh clients left", b.run("pgrep", "-ax", "ssh").out, "")
		equal(b, "processes spared", len(receipt.Spared), 0)
	})
}

func TestARunIsUnverifiedIfARunInsideItIs(t *testing.T) {
	asUser(t, func(b *box) {
		b.program("docker", "echo $$ > ready; sleep 1000")
		outer := b.supervise("outer", "--grace", "1m", "sh", "-c", "quench run --name inner docker run image; :")
		b.pid("ready")
		id := b.show("outer").ID
		receipt := b.quench("cancel", "--json", "outer").exits(1).receipt(job.Unverified)
		outer.wait()
		for which, jobs := range map[string][]job.Result{"printed": receipt.Jobs, "stored": b.show(id).Receipt.Jobs} {
			i := slices.IndexFunc(jobs, func(r job.Result) bool { return r.ID == id })
			equal(b, "the "+which+" receipt lists the outer run", i >= 0, true)
			equal(b, "its outcome in the "+which+" receipt", jobs[i].Outcome, job.Unverified)
		}
	})
}

func TestAnotherCancelOfARunLooksAgainAtTheRunsInsideIt(t *testing.T) {
	need(t, "tmux")
	asUser(t, func(b *box) {
		b.smi(`lives . && used0=4000 apps="GPU-aaaa, $(cat ready), 4000\n"`)
		b.write("inner.sh", "tmux -S socket new -d 'exec actor hold open nvidia0'; exec sleep 1000")
		b.with("SHELL=/bin/sh").supervise("outer", "sh", "-c", "quench run -n middle sh -c 'quench run -n inner sh inner.sh; :'; :")
		trainer := b.pid("ready")
		b.quench("cancel", "--json", "--timeout", "2s", "outer").exits(1).receipt(job.GPUHeld)
		b.untilNoQuench()
		b.quench("cancel", "--json", "--timeout", "2s", "--include-shared", "outer").exits(1).receipt(job.GPUHeld)
		b.wantAlive()
		b.quench("cancel", "--pid", fmt.Sprint(trainer)).exits(0)
		b.quench("cancel", "--json", "outer").exits(0).receipt(job.Gone)
	}, twoGPUs()...)
}

func TestAnUnknownOutcomeFromANodeIsUnverified(t *testing.T) {
	asUser(t, func(b *box) {
		cancel := func(outcome string) result {
			reply := fmt.Sprintf(`{"place": {"host": "n1"}, "receipt": {"outcome": %q, "gpu_freed_bytes": 0}}`, outcome)
			data := base64.StdEncoding.EncodeToString([]byte(reply))
			b.program("ssh", `cat > /dev/null; printf 'quench-node-1 - %s\n' alive 'data `+data+`' end`)
			return b.quench("cancel", "--json", "--yes", "--hostfile", b.write("hosts", "n1\n"), "--env", "RUN_ID=7")
		}
		cancel("gone").exits(0).receipt(job.Gone)
		b.quench("cancel", "--yes", "--hostfile", "hosts", "--env", "X=caf\xe9").exits(2).says("UTF-8")

		nodes := cancel("quarantined").exits(1).receipt(job.Unverified).Nodes
		i := slices.IndexFunc(nodes, func(node job.NodeResult) bool { return node.Host == "n1" })
		equal(b, "the node is listed", i >= 0, true)
		equal(b, "the node's outcome", nodes[i].Outcome, job.Unverified)
	})
}

func TestAPlanWithANodeDownDoesNotSayStopped(t *testing.T) {
	asUser(t, func(b *box) {
		b.program("ssh", "exit 255")
		sim := b.simulator("7")
		plan := b.quench("cancel", "--dry-run", "--hostfile", b.write("hosts", "n1\n"), "--env", "RUN_ID=7")
		equal(b, "signals", sim.read("got"), "")
		if regexp.MustCompile(`stopped \d|\d+ process\S* stopped`).MatchString(plan.out + plan.err) {
			b.Fatalf("the plan says that a process was stopped\n%s%s", plan.out, plan.err)
		}
		plan.exits(1).says("would stop")
	})
}

func TestANodeThatBothARunAndItsCancelNameIsCountedOnce(t *testing.T) {
	need(t, "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.cluster(2)
		cancel := func(name string, flags ...string) result {
			dir := b.in(name)
			dir.supervise(name, "--hostfile", b.path("hosts"), "actor", "launch", "plain")
			dir.pid("ready")
			return b.quench(append([]string{"cancel", "--hostfile", "hosts", name}, flags...)...).exits(0)
		}
		var hosts []string
		for _, node := range cancel("json", "--json").receipt(job.Gone).Nodes {
			hosts = append(hosts, node.Host)
		}
		slices.Sort(hosts)
		equal(b, "nodes", strings.Join(hosts, " "), "box n1 n2")
		cancel("text").says("on 3 nodes")
	})
}
