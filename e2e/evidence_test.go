//go:build linux

package e2e

// These tests show that nobody is stopped on weak evidence: an inherited label, a reused number, a scan that missed
// a supervisor, or a verdict that has aged.

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

// awaitReady is a shell command that returns once an actor of the current folder has started.
const awaitReady = "until [ -e ready ]; do sleep 0.01; done"

// untilNextTick returns when a new process would have a later start time than all that has happened so far.
func (b *box) untilNextTick() {
	uptime := func() string { return strings.Fields(b.read("/proc/uptime"))[0] }
	began := uptime()
	b.until("the clock to tick", func() bool { return uptime() != began })
}

// watchAWhile lets a watch make several passes over quench's runs and over these other authorities, and finish any
// stop that it has begun.
func (b *box) watchAWhile(authorities ...string) {
	b.Helper()
	w := b.start("quench", "watch", "--interval", "20ms", "--scheduler-interval", "20ms", "--settle", "0",
		"--metrics", "127.0.0.1:9477")
	b.untilHas(w.err, "watching")
	for _, authority := range append(authorities, "runs-of-quench") {
		b.until("five passes over "+authority, func() bool {
			_, metrics := get(b, "/metrics")
			_, rest, _ := strings.Cut(metrics, `quench_passes_total{authority="`+authority+`"} `)
			count, _, _ := strings.Cut(rest, "\n")
			passes, _ := strconv.Atoi(count)
			return passes >= 5
		})
	}
	w.stop()
}

// wantRunUntouched checks that nothing has begun to stop a run, and then cancels it.
func (b *box) wantRunUntouched(name string) {
	b.Helper()
	if reason := b.show(name).Reason; reason != nil {
		b.Fatalf("the run %s was ended: %s", name, *reason)
	}
	b.wantAlive()
	b.quench("cancel", name).exits(0)
}

func TestASweepSparesARunThatStartsDuringItsScan(t *testing.T) {
	need(t, "strace")
	asUser(t, func(b *box) {
		// A scan sees each of these as a shell. It becomes a supervisor when it is continued.
		var shells []*proc
		name := func(i int) string { return fmt.Sprint("run", i) }
		for i := range 4 {
			script := "kill -STOP $$; exec quench run --name " + name(i) + " actor hold open"
			shell := b.in(name(i)).start("sh", "-c", script)
			b.until("the shell to stop", func() bool { return state(shell.pid) == "T" })
			shells = append(shells, shell)
		}

		// A scan reads the last PID before and after it looks at the processes. The sweep pauses at each such read.
		sweep := b.start("strace", "-f", "-o", "trace", "-e", "trace=openat", "-e", "inject=openat:signal=STOP",
			"-P", "sys/kernel/ns_last_pid", "-P", "/proc/sys/kernel/ns_last_pid", "quench", "sweep", "--yes")
		pause := regexp.MustCompile(`(?s)--- SIGSTOP .*?--- stopped by SIGSTOP`)
		pauses := 0
		for {
			b.until("the sweep to pause or end", func() bool {
				return len(pause.FindAllString(b.read("trace"), -1)) > pauses || !sweep.running()
			})
			if !sweep.running() {
				break
			}
			if pauses < len(shells) {
				shells[pauses].signal(syscall.SIGCONT)
				b.in(name(pauses)).pid("ready")
			}
			pauses++
			b.must(syscall.Kill(-sweep.pid, syscall.SIGCONT))
		}
		equal(b, "a run started in the middle of a scan", pauses >= 2, true)
		for i := range min(pauses, len(shells)) {
			b.in(name(i)).wantRunUntouched(name(i))
		}
		sweep.wait().exits(0)
	})
}

func TestShortRunsFinishBesideALoopOfSweeps(t *testing.T) {
	asUser(t, func(b *box) {
		sweeps := b.start("sh", "-c", "until [ -e enough ]; do quench sweep --yes; done")
		for range 40 {
			b.quench("run", "sleep", "0.02").exits(0)
		}
		b.write("enough", "")
		sweeps.wait()
	})
}

func TestALiveRunWithoutATagIsNoLeftover(t *testing.T) {
	t.Parallel()
	for name, clean := range map[string]func(*box){
		"sweep": func(b *box) { b.sweepNow().exits(0) },
		"watch": func(b *box) { b.watchAWhile() },
	} {
		t.Run(name, func(t *testing.T) {
			asUser(t, func(b *box) {
				b.prefix = []string{"prlimit", "--locks=100:100"}
				b.supervise("t", "actor", "launch", "setsid")
				b.pid("ready")
				equal(b, "the run has a tag", slices.Contains(b.show("t").Layers, job.LayerTag), false)
				clean(b)
				b.wantRunUntouched("t")
			})
		})
	}
}

func TestASlurmJobIsNoPartOfTheRunThatSubmittedIt(t *testing.T) {
	// submit has a run queue a command and end. Only then does Slurm start the command.
	submit := func(b *box, command string, prefix ...string) {
		sbatch := []string{"sbatch", "--parsable", "--hold", "-o", "/dev/null", "--wrap", "exec " + command}
		run := b.run(slices.Concat(prefix, []string{"quench", "run", "--name", "submitter"}, sbatch)...).exits(0)
		id := strings.TrimSpace(run.out)
		b.run("scontrol", "release", id).exits(0)
		b.pid("ready")
		b.untilSlurmSays(id, "RUNNING")
	}
	t.Parallel()
	for name, body := range map[string]func(*box){
		"the run ends": func(b *box) {
			b.quench("run", "sh", "-c", "sbatch -o /dev/null --wrap 'exec actor hold open'; "+awaitReady).exits(0)
			b.wantAlive()
		},
		"sweep": func(b *box) {
			submit(b, "actor hold open")
			sweep := b.sweepNow()
			b.wantAlive()
			sweep.exits(0)
		},
		"watch": func(b *box) {
			submit(b, "actor hold open")
			b.watchAWhile("slurm")
			b.wantAlive()
		},
		"watch with a submitter on a login node": func(b *box) {
			login := []string{"unshare", "--uts", "sh", "-c", `hostname login; exec "$@"`, "sh"}
			submit(b, "quench run --name successor actor hold open", login...)
			b.watchAWhile("slurm")
			b.wantRunUntouched("successor")
		},
	} {
		t.Run(name, func(t *testing.T) { onSlurm(t, 1, slurmConf(), body) })
	}
}

// leaveInWindow runs a command that starts an actor in a new window of the tmux server at socket. It returns the
// actor's PID once the window has closed, when the actor no longer descends from the server.
func (b *box) leaveInWindow(socket, command string) int {
	b.Helper()
	script := b.write("window.sh", "echo $$ > window\n"+command+"\n"+awaitReady+"\n")
	b.run("tmux", "-S", socket, "new-window", "-d", "-c", b.dir, "sh", script).exits(0)
	window := b.pid("window")
	b.until("the window to close", func() bool { return !alive(window) })
	return b.pid("ready")
}

func TestAJobLeftInAWindowOfALiveRunsTmuxIsSpared(t *testing.T) {
	need(t, "tmux")
	t.Parallel()
	for name, command := range map[string]string{
		"nohup":  "nohup actor hold open > /dev/null 2>&1 &",
		"setsid": "setsid -f actor hold open > /dev/null 2>&1",
	} {
		t.Run(name, func(t *testing.T) {
			asUser(t, func(b *box) {
				b = b.with("SHELL=/bin/sh")
				b.supervise("t", "sh", "-c", "tmux -S sock new -d 'sleep 1000'; exec actor launch setsid")
				b.pid("ready")
				stranger := b.in("stranger")
				pid := stranger.leaveInWindow(b.path("sock"), command)

				receipt := b.quench("cancel", "--json", "t").exits(0).receipt(job.Gone)
				b.wantGone()
				stranger.wantAlive()
				listed := slices.ContainsFunc(receipt.Spared, func(s job.Spared) bool { return s.PID == pid })
				equal(b, "the stranger is listed as spared", listed, true)
				b.sweepNow().exits(0)
				stranger.wantAlive()
			})
		})
	}
}

func TestARowsIDThatTmuxHandsOnProvesNothing(t *testing.T) {
	need(t, "tmux")
	asUser(t, func(b *box) {
		b = b.with("SHELL=/bin/sh")
		b.smi("")
		b.sqlite("r.db", "INSERT INTO runs VALUES (7, 'cancelled', NULL)")
		table := []string{"--db", "r.db", "--table", "runs", "--match", "env:RUN_ID"}
		b.with("RUN_ID=7").start("sh", "-c", "tmux -S sock new -d 'sleep 1000'; exec actor launch plain")
		b.pid("ready")
		b.sweepNow(table...).exits(0)
		b.wantGone()

		b.untilNextTick()
		stranger := b.in("stranger")
		stranger.leaveInWindow(b.path("sock"), "setsid -f actor hold open nvidia0 > /dev/null 2>&1")
		sweep := b.sweepNow(table...)
		stranger.wantAlive()
		sweep.exits(0)
	}, twoGPUs()...)
}

func TestCancelOfAGPUSparesTheOtherChildrenOfItsCaller(t *testing.T) {
	asUser(t, func(b *box) {
		// The shell is like a notebook: it uses the GPU, and has started something else before.
		b.smi(`used0=4000 apps="GPU-aaaa, $(cat notebook), 4000\n"`)
		b.write("notebook.sh", `echo $$ > notebook
actor hold open &
`+awaitReady+`
exec 7< /dev/nvidia0
(exec 7<&- quench cancel --gpu 0 --yes --json --grace 200ms --timeout 200ms)
exit 0`)
		notebook := b.run("sh", "notebook.sh").exits(0)
		b.wantAlive()
		equal(b, "processes stopped", len(decode[job.Receipt](notebook).Stopped), 0)
	}, twoGPUs()...)
}

func TestAYesDoesNotCoverAJobThatStartsDuringTheQuestion(t *testing.T) {
	asUser(t, func(b *box) {
		shown := b.simulator("1")
		term := b.terminal("quench", "cancel", "--env", "RUN_ID", "--grace", "200ms")
		term.shows("[y/N]")
		unseen := b.simulator("2")
		term.press("y\n")
		term.wait()
		shown.wantGone()
		unseen.wantAlive()
		equal(b, "signals", unseen.read("got"), "")
	})
}

func TestNoHookRunsForARowThatIsRequeuedDuringTheGrace(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		hooks := []string{"--teardown", logTeardown, "--on-stopped", recordOutcome}
		d.set(1, "'cancelled'")
		first := d.simulator("1")
		w := d.watch(slices.Concat(hooks, []string{"--grace", "1h"})...)
		first.untilHas("got", "TERM")
		d.set(1, "'running'")
		second := d.simulator("1")
		d.must(syscall.Kill(first.pid("got.ready"), syscall.SIGKILL))
		d.untilHas(w.err, "msg=stopped")
		w.stop()
		// The hooks are not owed to a later sweep either.
		d.sweep(hooks...).exits(0)

		second.wantAlive()
		equal(d.box, "signals", second.read("got"), "")
		equal(d.box, "teardown", d.read("teardown"), "")
		equal(d.box, "outcome", d.cell("SELECT outcome FROM runs"), "")
	})
}

func TestAGroupWhoseNumberIsReusedDuringACancelIsNotSignalled(t *testing.T) {
	t.Parallel()
	for name, leaderStays := range map[string]bool{"its leader lives": true, "its leader has exited": false} {
		t.Run(name, func(t *testing.T) {
			asRoot(t, func(b *box) {
				// TERM empties the job's group and session. The child outside them keeps the cancel waiting.
				leader := b.start("sh", "-c", "setsid actor count got & wait")
				child := b.pid("got.ready")
				cancel := b.start("quench", "cancel", "--json", "--grace", "1h", "--pid", strconv.Itoa(leader.pid))
				b.untilHas("got", "TERM")
				leader.wait()

				stranger := b.in("stranger")
				stranger.write("group.sh", "actor hold open &\n"+map[bool]string{true: "wait\n"}[leaderStays])
				stranger.reusePID(leader.pid, "setsid sh group.sh")
				group, err := syscall.Getpgid(stranger.pid("ready"))
				b.must(err)
				equal(b, "the stranger's group", group, leader.pid)
				b.until("the new leader to settle", func() bool { return alive(group) == leaderStays })

				b.must(syscall.Kill(child, syscall.SIGKILL))
				ended := cancel.wait()
				stranger.wantAlive()
				// Without its leader, a group that forms between two looks may be one that has shed the job's tag.
				receipt := decode[job.Receipt](ended)
				if leaderStays || len(receipt.Spared) == 0 {
					ended.exits(0).receipt(job.Gone)
				} else {
					ended.exits(1).receipt(job.Unverified)
				}
				equal(b, "processes stopped", len(receipt.Stopped), 2)
			})
		})
	}
}
