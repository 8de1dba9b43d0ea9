//go:build linux

package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
)

// node starts a machine with a process table and a name of its own, and returns the box of its commands.
func (d *database) node(name string) *database {
	dir := d.in(name)
	machine := dir.start("unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc", "--uts",
		"sh", "-c", "hostname "+name+"; echo 1 > up; while :; do sleep 1000; done")
	dir.pid("up")
	first := strings.TrimSpace(d.read(fmt.Sprintf("/proc/%d/task/%[1]d/children", machine.pid)))
	on := *d
	on.box = dir.with("QUENCH_STATE_DIR=" + dir.dir + "/state")
	on.prefix = []string{"nsenter", "--target", first, "--user", "--preserve-credentials", "--pid", "--mount", "--uts", "--wd=."}
	return &on
}

// signalInside signals what a command of a node has started there.
func (p *proc) signalInside(sig syscall.Signal) {
	var pid int
	_, err := fmt.Sscan(p.b.read(fmt.Sprintf("/proc/%d/task/%[1]d/children", p.pid)), &pid)
	p.b.must(err)
	p.b.must(syscall.Kill(pid, sig))
}

func (d *database) fleet() []report.FleetRow {
	return decode[report.Fleet](d.quench("fleet", "--json", "--db", d.URL).exits(0)).Nodes
}

func (d *database) untilHeld(id string, nodes int) {
	d.until("the announcement of "+id, func() bool {
		return len(slices.DeleteFunc(d.fleet(), func(n report.FleetRow) bool { return !slices.Contains(n.Jobs, id) })) == nodes
	})
}

func TestACancelIsProvenFromAnyNode(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"sqlite", "postgres", "mariadb", "mysql"} {
		t.Run(kind, func(t *testing.T) {
			onDatabase(t, kind, func(d *database) {
				head, n1, n2 := d.node("head"), d.node("n1"), d.node("n2")
				cancel := func(id string, more ...string) result {
					return head.quench(d.args("cancel", append(more, "--json", id)...)...)
				}
				for id, status := range []string{"'queued'", "'running'", "'running'", "'running'", "'running'", "'running'"} {
					d.set(id, status)
				}
				cancel("0").exits(0).receipt(job.Gone)
				cancel("0").exits(0).receipt(job.Gone)
				cancel("1").exits(1).says("--announce").receipt(job.Unverified)
				cancel("1").exits(1).receipt(job.Unverified)
				equal(d.box, "tables made without --announce", d.cell("SELECT COUNT(*) FROM quench_nodes"), "")

				flags := []string{"--announce", "--grace", "300ms", "--lost-after", "1s",
					"--on-lost", "UPDATE runs SET outcome = CASE WHEN outcome IS NULL THEN :host ELSE 'twice' END WHERE id = :id"}
				w1, w2 := n1.watch(flags...), n2.watch(flags...)
				ranks := []*box{n1.simulator("2"), n2.simulator("2")}
				d.untilHeld("2", 2)
				r := cancel("2", "--wait", "1m").exits(0).receipt(job.Gone)
				equal(d.box, "nodes and processes", fmt.Sprint(len(r.Nodes), r.Nodes[0].Host, len(r.Stopped)), fmt.Sprint(2, "n1", 2))
				ranks[0].wantGone()
				ranks[1].wantGone()
				cancel("2").exits(0).receipt(job.Gone)

				// Once the row is requeued, the last attempt's receipts prove nothing, however often it is cancelled.
				d.set(2, "'running'")
				cancel("2").exits(1).receipt(job.Unverified)
				cancel("2").exits(1).receipt(job.Unverified)

				// The row is lost only when its last node has seen it end.
				first, last := n1.with("RUN_ID=3").start("sleep", "1000"), n2.with("RUN_ID=3").start("sleep", "1000")
				d.untilHeld("3", 2)
				first.signalInside(syscall.SIGKILL)
				d.untilHas(w1.err, "row:runs/3")
				last.signalInside(syscall.SIGKILL)
				d.untilHas(w2.err, "msg=lost")
				equal(d.box, "who has reported it", d.cell("SELECT outcome FROM runs WHERE id = 3"), "n2")
				equal(d.box, "a row that was never seen", d.cell("SELECT outcome FROM runs WHERE id = 5"), "")

				// A watch is killed, and its successor finishes the cancel.
				sim := n2.simulator("4")
				d.untilHeld("4", 1)
				w2.signalInside(syscall.SIGKILL)
				d.until("its silence", func() bool { return d.fleet()[0].Stale })
				equal(d.box, "the silent node", d.fleet()[0].Host, "n2")
				cancel("4", "--wait", "1s").exits(1).says("n2", "silent").receipt(job.Unverified)
				sim.wantAlive()
				w2 = n2.watch(flags...)
				cancel("4", "--wait", "1m").exits(0).receipt(job.Gone)
				sim.wantGone()
				w1.signalInside(syscall.SIGTERM)
				w2.signalInside(syscall.SIGTERM)
			})
		})
	}
}

func TestANetworkCutInMidCancelIsUnverifiedUntilItHeals(t *testing.T) {
	need(t, "pgbouncer")
	onDatabase(t, "postgres", func(d *database) {
		pooler := d.pooler()
		head, n1 := d.node("head"), d.node("n1")
		n1.Server = pooler // Only this node's way to the database is cut.
		w := n1.watch("--announce", "--grace", "2s", "--db-timeout", "1s")
		d.set(1, "'running'")
		sim := n1.simulator("1")
		d.untilHeld("1", 1)
		waiting := head.start(append([]string{"quench"}, d.args("cancel", "--json", "--wait", "4s", "1")...)...)
		sim.untilHas("got", "TERM")
		d.must(pooler.Signal(syscall.SIGSTOP))
		waiting.wait().exits(1).says("n1").receipt(job.Unverified)
		d.must(pooler.Signal(syscall.SIGCONT))
		head.quench(d.args("cancel", "--json", "--wait", "1m", "1")...).exits(0).receipt(job.Gone)
		sim.wantGone()
		w.signalInside(syscall.SIGTERM)
	})
}

func TestAWatchTellsOfWhatIsWrong(t *testing.T) {
	const promtool = "prometheus/promtool"
	need(t, promtool)
	asRoot(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'failed', NULL), (2, 'running', NULL), (3, 'REVOKED', NULL)")
		table := []string{"--db", "runs.db", "--table", "runs", "--match", "env:RUN_ID"}
		finished := b.with("RUN_ID=1").hold("finished", "open", "nvidia0")
		b.smi(fmt.Sprintf(`used0=4000; ! lives finished || apps='GPU-aaaa, %d, 4000\n'`, finished))
		b.simulator("3")
		b.with("RUN_ID=9").start("setpriv", "--reuid=nobody", "sleep", "1000")
		b.quench(append([]string{"sweep", "--yes"}, table...)...).exits(0).says("--reap-finished", "killed,revoked")
		b.quench(append([]string{"doctor"}, table...)...).says("table runs")

		watch := func(more ...string) *proc {
			return b.start(slices.Concat([]string{"quench", "watch", "--interval", "100ms", "--audit", "audit", "--timeout", "1s",
				"--on-alert", "cat >> alerts", "--lost-after", "0s"}, table, more)...)
		}
		w := watch("--metrics", "127.0.0.1:9477")
		b.untilHas(w.err, "--user nobody")
		b.untilHas(w.err, "--reap-finished")
		response, err := http.Get("http://127.0.0.1:9477/metrics")
		b.must(err)
		metrics, _ := io.ReadAll(response.Body)
		b.must(response.Body.Close())
		b.write("metrics", string(metrics))
		b.sh("cat metrics; " + installed(promtool) + " check metrics < metrics").exits(0).says(`quench_gpu_leftover_bytes{gpu="0",user="root"} 4194304000`)
		b.run(installed(promtool), "check", "rules", os.Getenv(binVar)+"/packaging/prometheus/alerts.yml").exits(0)
		w.stop()
		b.in("finished").wantAlive()

		w = watch("--reap-finished", "1s")
		b.untilHas("alerts", `"kind":"gpu-held"`)
		b.must(os.Rename(b.path("runs.db"), b.path("away.db")))
		b.untilHas("alerts", `"kind":"authority-failing"`)
		b.must(os.Rename(b.path("away.db"), b.path("runs.db")))
		b.untilHas(w.err, "answering again")
		w.stop()
		equal(b, "alerts", strings.Count(b.read("alerts"), "\n"), 2)
		var line struct {
			User     string
			GPUs     int     `json:"gpu_count"`
			Duration float64 `json:"duration_seconds"`
		}
		b.must(json.NewDecoder(strings.NewReader(b.read("audit"))).Decode(&line))
		equal(b, "the audit line", fmt.Sprint(line.User, line.GPUs, line.Duration >= 1), fmt.Sprint("root", 1, true))
	}, twoGPUs()...)
}

func TestAnEpilogIsAudited(t *testing.T) {
	asUser(t, func(b *box) {
		b.with("PBS_JOBID=5.srv", "PBS_JOBCOOKIE=1").hold("job", "open")
		b.quench("sweep", "--declare-ended", "pbs:5.srv", "--yes").exits(0)
		b.sh("cat state/*/audit.jsonl").says(`"user":"`, `"id":"pbs:5`, `"duration_seconds":`)
	})
}

func TestALostRunReportsItsExitCode(t *testing.T) {
	asUser(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (7, 'running', NULL)")
		b.start("quench", "run", "--name", "7", "--", "sh", "-c", "touch up; until [ -e end ]; do sleep 0.05; done; exit 9")
		b.until("the run", func() bool { return b.exists("up") })
		w := b.start("quench", "watch", "--db", "runs.db", "--table", "runs", "--interval", "100ms", "--lost-after", "500ms",
			"--on-lost", "UPDATE runs SET status = 'exit ' || :exit_code WHERE id = :id", "--on-alert", "cat >> alerts")
		b.untilHas(w.err, "jobs=1")
		b.write("end", "")
		b.untilHas("alerts", `"kind":"lost"`)
		w.stop()
		b.quench("cancel", "--db", "runs.db", "--table", "runs", "7").exits(1).says("it was exit 9")
	})
}

func TestARowsStopLeavesTheRowsThatItHasStartedAndOwnsUpToAStray(t *testing.T) {
	need(t, "perl")
	onDatabase(t, "sqlite", func(d *database) {
		head, node := d.node("head"), d.node("n1")
		for id := range 4 {
			d.set(id, "'running'")
		}
		w := node.watch("--announce", "--grace", "300ms")
		const retitles = `sleep 1 until -e "go"; $0 = "x" x 99999; open F, ">retitled"; print F "yes"; close F; sleep 1000`
		node.with("RUN_ID=1").start("sh", "-c", `mkdir two stray; (cd two; quench run -d -n two -- env RUN_ID=2 actor hold open)
RUN_ID=3 perl -e '`+retitles+`' &
(cd stray; env -i "$(command -v actor)" hold open & until [ -e ../go ]; do sleep 0.02; done); sleep 1000`)
		two, stray := node.in("two"), node.in("stray")
		two.pid("ready")
		stray.pid("ready")
		d.untilHeld("3", 1)
		d.set(0, "'running'")
		node.simulator("0") // Once this is announced, the watch has seen all the rest.
		d.untilHeld("0", 1)
		node.write("go", "")
		node.untilHas("retitled", "yes")
		d.untilHas(w.err, "row:runs/1 has left")

		head.quench(d.args("cancel", "--wait", "1m", "--json", "1")...).says("no longer matches").receipt(job.Unverified)
		d.set(1, "'running'")
		node.in("retry").with("RUN_ID=1").start("actor", "hold", "open")
		d.untilHeld("1", 1)
		head.quench(d.args("cancel", "--wait", "1m", "--json", "1")...).says("no longer matches").receipt(job.Unverified)
		two.wantAlive()
		node.run("pgrep", "^xxx").exits(0)
		node.quench("cancel", "two").exits(0)
		w.signalInside(syscall.SIGTERM)
		w.wait()
	})
}

func TestTheReceiptOfOneAttemptDoesNotPassForTheNext(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		head, node := d.node("head"), d.node("n1")
		d.set(1, "'running'")
		w := node.watch("--announce", "--grace", "1m")
		first, second := node.in("first"), node.in("second")
		const lingers = `trap 'echo yes > asked' TERM; echo $$ > ready; until [ -e end ]; do sleep 0.02; done`
		first.with("RUN_ID=1").start("sh", "-c", lingers)
		first.pid("ready")
		d.set(1, "'cancelled'")
		first.untilHas("asked", "yes")

		d.set(1, "'running'")
		second.with("RUN_ID=1").start("actor", "hold", "open")
		second.pid("ready")
		node.until("the stop to have seen it", func() bool { // A newcomer is tagged just before its row is read.
			return !strings.Contains(node.sh(fmt.Sprintf("grep locks /proc/%d/limits", second.pid("ready"))).out, "unlimited            unlimited")
		})
		cancel := head.start(append([]string{"quench"}, d.args("cancel", "--wait", "1m", "1")...)...)
		d.until("the second cancel", func() bool { return d.cell("SELECT status FROM runs") == "cancelled" })
		first.write("end", "")
		cancel.wait().exits(0)
		second.wantGone()
		w.signalInside(syscall.SIGTERM)
		w.wait()
	})
}

func TestAWorkerThatClaimsItsRequeuedRowAgainIsSpared(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'running'")
		const worker = `trap 'echo yes > asked' TERM; quench claim 1; echo $$ > ready
until [ -e again ]; do sleep 0.02; done; quench claim 1; actor hold open`
		d.start("sh", "-c", worker)
		pid := d.pid("ready")
		cancel := d.start("quench", "cancel", "--db", d.URL, "--table", "runs", "--match", "claim", "--grace", "1m", "1")
		d.untilHas("asked", "yes")
		d.set(1, "'running'")
		d.write("again", "")
		cancel.wait().exits(0).says("wanted again")
		equal(d.box, "the worker lives", alive(pid), true)
		d.quench("claim", "--release", "--pid", strconv.Itoa(pid)).exits(0)
		d.quench("cancel", "--now", "--pid", strconv.Itoa(pid)).exits(0)
	})
}

func TestAResumedStopSparesAWorkerThatHasMovedOn(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'running'")
		d.set(2, "'running'")
		child := d.in("child")
		d.start("sh", "-c", `trap 'quench claim 2; echo yes > moved' TERM; quench claim 1; echo $$ > ready
(cd child; exec actor hold deaf) & until [ -e end ]; do sleep 0.02; done; quench claim --release`)
		worker := d.pid("ready")
		child.pid("ready")
		table := []string{"--db", d.URL, "--table", "runs", "--match", "claim"}
		cancel := d.start(slices.Concat([]string{"quench", "cancel", "--grace", "1m"}, table, []string{"1"})...)
		d.untilHas("moved", "yes")
		cancel.signal(syscall.SIGKILL)
		cancel.wait()
		d.quench(slices.Concat([]string{"sweep", "--yes", "--grace", "200ms"}, table)...).exits(0)
		child.wantGone()
		equal(d.box, "the worker lives", alive(worker), true)
		d.write("end", "")
		d.until("the worker to end", func() bool { return !alive(worker) })
	})
}

func TestAWorkerThatMovesOnAfterItsStopWasInterruptedIsSpared(t *testing.T) {
	for name, launcher := range map[string][]string{"bare": nil, "in a run": {"quench", "run", "--"}} {
		t.Run(name, func(t *testing.T) {
			onDatabase(t, "sqlite", func(d *database) {
				d.set(1, "'running'")
				const pool = `trap 'echo yes > asked' TERM; quench claim 1; echo $$ > ready; (cd child; exec actor hold deaf) &
until [ -e next ]; do sleep 0.02; done; quench claim 2; quench claim --release; echo yes > idle
until [ -e end ]; do sleep 0.02; done`
				child := d.in("child")
				started := d.start(append(launcher, "sh", "-c", pool)...)
				worker := d.pid("ready")
				child.pid("ready")
				table := []string{"--db", d.URL, "--table", "runs", "--match", "claim"}
				cancel := d.start(slices.Concat([]string{"quench", "cancel", "--grace", "1m"}, table, []string{"1"})...)
				d.untilHas("asked", "yes")
				cancel.kill()
				d.write("next", "")
				d.untilHas("idle", "yes")
				d.quench(slices.Concat([]string{"cancel", "--now"}, table, []string{"1"})...).exits(0)
				child.wantGone()
				d.quench(slices.Concat([]string{"sweep", "--yes", "--now"}, table)...).exits(0).says("no leftovers")
				equal(d.box, "the worker lives", alive(worker), true)
				d.write("end", "")
				started.wait()
			})
		})
	}
}

func TestAStopIsResumedThoughItsWorkerHasWrittenFailed(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'running'")
		worker := d.start("sh", "-c", "quench claim 1; actor hold deaf & wait")
		d.pid("ready")
		table := []string{"--db", d.URL, "--table", "runs", "--match", "claim"}
		cancel := d.start(slices.Concat([]string{"quench", "cancel", "--grace", "1m"}, table, []string{"1"})...)
		worker.wait()
		cancel.kill()
		d.set(1, "'completed'")
		d.quench(slices.Concat([]string{"sweep", "--yes", "--now"}, table)...)
		d.wantAlive()
		d.set(1, "'failed'")
		d.quench(slices.Concat([]string{"sweep", "--yes", "--now", "--teardown", "echo done >> teardown"}, table)...).exits(0)
		d.wantGone()
		equal(d.box, "teardowns", d.read("teardown"), "done\n")
	})
}

func TestAnInterruptedStopOfAWorkerThatHasOnlyReleasedItsClaim(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'running'")
		worker := d.start("sh", "-c", `trap 'quench claim --release; echo yes > released' TERM; quench claim 1
actor hold deaf & while :; do sleep 0.05; done`)
		d.pid("ready")
		table := []string{"--db", d.URL, "--table", "runs", "--match", "claim"}
		cancel := d.start(slices.Concat([]string{"quench", "cancel", "--grace", "1m"}, table, []string{"1"})...)
		d.untilHas("released", "yes")
		cancel.kill()
		d.set(1, "'completed'")
		d.quench(slices.Concat([]string{"sweep", "--yes", "--now"}, table)...)
		equal(d.box, "the worker lives through a sweep", worker.running(), true)
		d.quench(slices.Concat([]string{"cancel", "--now"}, table, []string{"1"})...).exits(0)
		d.wantGone()
	})
}

func TestTheTeardownOfAFailedRowWaitsForItsTrainerInTmux(t *testing.T) {
	need(t, "tmux")
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'failed'")
		d.with("SHELL=/bin/sh", "RUN_ID=1").sh("tmux -S socket new -d 'exec actor hold open'").exits(0)
		d.pid("ready")
		flags := []string{"--db", d.URL, "--table", "runs", "--match", "env:RUN_ID", "--yes", "--teardown", "touch teardown"}
		d.quench(slices.Concat([]string{"cancel"}, flags, []string{"1"})...).exits(1).says("unverified")
		d.quench(append([]string{"sweep"}, flags...)...)
		equal(d.box, "the teardown has run", d.exists("teardown"), false)
		d.sh("tmux -S socket kill-server").exits(0)
		d.until("the teardown", func() bool {
			d.quench(append([]string{"sweep"}, flags...)...)
			return d.exists("teardown")
		})
	})
}

func TestAWatchCorrectsABoardThatHasGoneBack(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'running'")
		d.with("RUN_ID=1").start("actor", "hold", "open")
		w := d.start(append([]string{"quench"}, d.args("watch", "--announce")...)...)
		d.untilHeld("1", 1)
		d.exec("UPDATE quench_jobs SET job_id = '2'")
		d.untilHeld("1", 1)
		d.untilHeld("2", 0)
		w.stop()
	})
}

func TestARestartedWatchAnnouncesAFailedStopAsFailed(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		const stage = "SELECT stage || ' ' || outcome FROM quench_jobs WHERE stage = 'stopped'"
		d.set(1, "'running'")
		d.alias("docker", "sh")
		d.write("run", "sleep 1000; :")
		d.with("RUN_ID=1").start("docker", "run")
		watch := append([]string{"quench"}, d.args("watch", "--announce", "--grace", "200ms")...)
		w := d.start(watch...)
		d.untilHeld("1", 1)
		d.set(1, "'cancelled'")
		d.until("the stop", func() bool { return d.cell(stage) == "stopped unverified" })
		w.stop()

		d.exec("UPDATE quench_jobs SET stage = 'stopping', outcome = '', receipt = ''")
		w = d.start(watch...)
		d.until("the announcement", func() bool { return d.cell(stage) != "" })
		equal(d.box, "the stop", d.cell(stage), "stopped unverified")
		w.stop()
	})
}

func TestTheTimeOfAFinishedRowStartsAgainWithANewTrainer(t *testing.T) {
	asUser(t, func(b *box) {
		b.sqlite("db", "INSERT INTO runs VALUES (7, 'failed', NULL)")
		sweep := strings.Fields("sweep --yes --db db --table runs --match env:RUN_ID --reap-finished 1h")
		first := b.with("RUN_ID=7").hold("first", "open", "nvidia0")
		b.smi(fmt.Sprintf(`used0=4000 apps='GPU-aaaa, %d, 4000\n'`, first))
		settling := func() string {
			return regexp.MustCompile(`until \S+`).FindString(b.quench(sweep...).exits(0).says("until").out)
		}
		until := settling()
		time.Sleep(1100 * time.Millisecond) // That time is shown in whole seconds.
		equal(b, "without a retry", settling(), until)
		b.with("RUN_ID=7").hold("retry", "open", "nvidia0")
		moved := settling()
		equal(b, "moved by a retry", moved != until, true)
		time.Sleep(1100 * time.Millisecond)
		b.in("run").with("RUN_ID=7").supervise("again", "actor", "hold", "open", "nvidia0")
		b.in("run").pid("ready")
		equal(b, "moved by a retry in a run", settling() != moved, true)
		b.quench("cancel", "again").exits(0)
	}, twoGPUs()...)
}

func TestAClaimedJobOwnsUpToAStray(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'running'")
		d.start("sh", "-c", "quench claim 1; (actor hold open & until [ -e go ]; do sleep 0.02; done); sleep 1000; true")
		d.pid("ready")
		w := d.start("quench", "watch", "--db", d.URL, "--table", "runs", "--match", "claim", "--interval", "100ms", "--announce")
		d.untilHeld("1", 1)
		d.write("go", "")
		d.untilHas(w.err, "row:runs/1 has left")
		d.set(1, "'cancelled'")
		d.untilHas(w.err, "outcome=unverified")
		w.stop()
		d.quench("cancel", "--pid", strconv.Itoa(d.pid("ready"))).exits(0)
	})
}

func TestTheLeftoverOfAnEarlierAttemptIsNoProofForTheNext(t *testing.T) {
	onDatabase(t, "sqlite", func(d *database) {
		d.set(1, "'running'")
		worker := d.with("RUN_ID=1").start("sh", "-c", "env -u RUN_ID actor hold deaf & wait")
		d.pid("ready")
		cancel := d.start(append([]string{"quench"}, d.args("cancel", "--grace", "1m", "1")...)...)
		worker.wait()
		cancel.kill()
		d.set(1, "'running'")
		d.quench(d.args("cancel", "--now", "1")...).exits(1).says("unverified", "may still run")
		d.wantGone()
	})
}

func TestACancelAfterOneThatWasKilledTellsWhatThisNodeHasSeen(t *testing.T) {
	asUser(t, func(b *box) {
		b.smi(`lives . && used0=4000 apps="GPU-aaaa, $(cat ready), 4000\n"`)
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'running', NULL)")
		args := []string{"cancel", "--db", "runs.db", "--table", "runs", "--match", "env:RUN_ID", "--grace", "1m", "1"}
		interrupt := func() {
			b.sh("rm -f asked ready end")
			const lingers = `exec 3</dev/nvidia0; trap 'echo yes > asked' TERM; echo $$ > ready
until [ -e end ]; do sleep 0.02; done`
			worker := b.with("RUN_ID=1").start("sh", "-c", lingers)
			b.pid("ready")
			cancel := b.start(append([]string{"quench"}, args...)...)
			b.untilHas("asked", "yes")
			cancel.kill()
			b.write("end", "")
			worker.wait()
		}
		interrupt()
		b.quench(args...).exits(1).says("known only to the quench that began").omits("ever seen here")
		b.quench(args...).exits(1).says("its stop here ended as unverified").omits("ever seen here")

		interrupt()
		b.sqlite("runs.db", "UPDATE runs SET status = 'running'")
		b.quench(args...).omits("known only to the quench that began")
	}, twoGPUs()...)
}

func TestAFailedRowThatHoldsAGPUInItsTmuxIsNamed(t *testing.T) {
	need(t, "tmux")
	asUser(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'failed', NULL)")
		b.with("SHELL=/bin/sh", "RUN_ID=1").run("tmux", "-S", "socket", "new", "-d", "exec actor hold open nvidia0").exits(0)
		trainer := b.pid("ready")
		b.smi(fmt.Sprintf(`used0=4000 apps='GPU-aaaa, %d, 4000\n'`, trainer))
		b.quench("sweep", "--yes", "--db", "runs.db", "--table", "runs", "--match", "env:RUN_ID").
			exits(0).says(fmt.Sprint("quench cancel --pid ", trainer))
		b.wantAlive()
	}, twoGPUs()...)
}

func TestWhatTwoJobsHaveSparedIsListedOnce(t *testing.T) {
	need(t, "tmux")
	asUser(t, func(b *box) {
		b.with("SHELL=/bin/sh", "K=1").supervise("outer", "sh", "-c", "tmux -S socket new -d 'quench run -n inner -- sleep 1001'; sleep 1002")
		b.await("sleep 1001")
		r := b.quench("cancel", "--env", "K=1", "--yes").exits(0).omits("__guard")
		equal(b, "lines about the inner run", strings.Count(r.out, "): quench run -n inner"), 1)
		b.quench("cancel", "inner").exits(0)
	})
}

func TestARunThatEndedByItselfIsNoProofOfACancel(t *testing.T) {
	asUser(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'cancelled', NULL), (2, 'cancelled', NULL)")
		b.quench("run", "-n", "1", "false").exits(1)
		b.supervise("2", "sleep", "1000")
		b.await("sleep 1000")
		b.quench("cancel", "2").exits(0)
		b.quench("cancel", "--db", "runs.db", "--table", "runs", "1").exits(1).says("unverified")
		b.quench("cancel", "--db", "runs.db", "--table", "runs", "2").exits(0)
	})
}

func TestARowHoldsTheGPUOfItsRun(t *testing.T) {
	asUser(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'cancelled', NULL)")
		table := []string{"--db", "runs.db", "--table", "runs", "--match", "env:RUN_ID"}
		// The second run has the id after a verified stop.
		for _, command := range []string{"free", "sweep"} {
			work := b.in(command)
			work.with("RUN_ID=1").supervise(command, "actor", "hold", "open", "nvidia0")
			b.smi(fmt.Sprintf(`! lives %s || used0=4000 apps='GPU-aaaa, %d, 4000\n'`, command, work.pid("ready")))
			b.quench(append([]string{"gpu"}, table...)...).says("LEFTOVER", "quench cancel --pid")
			b.quench(append([]string{command, "--yes"}, table...)...).exits(0)
			work.wantGone()
		}
	}, twoGPUs()...)
}
