//go:build linux && machine

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/quench-run/quench/internal/job"
)

func unitCases(bed *testbed) {
	bed.run("unit/example-stops", theExampleUnitStopsWithOneTerm)
	bed.run("unit/example-loses-quench", theExampleUnitTearsDownWithoutQuench)
	bed.run("unit/system-watch", theSystemUnitWatchesATable)
	bed.run("unit/user-watch", theUserUnitWatchesATable)
}

// installUnit installs a shipped file, unchanged, for the rest of the test.
func (g *guest) installUnit(shipped, folder string) {
	g.install(filepath.Join(folder, filepath.Base(shipped)), g.read("/payload/"+shipped))
	g.systemctl("daemon-reload")
}

func (g *guest) startUnit(unit string) {
	g.Cleanup(func() {
		if g.Failed() {
			g.Log(g.run("journalctl", "--output=cat", "--unit", unit).out)
		}
		g.systemctl("stop", unit)
	})
	g.systemctl("start", unit)
}

func (g *guest) mainPID(unit string) int {
	pid, err := strconv.Atoi(g.property(unit, "MainPID"))
	g.must(err)
	equal(g.box, unit+" has a main process", pid > 0, true)
	return pid
}

// startExample starts the example unit on a job that counts its signals, never exits, and has an escaper on the GPU.
func (g *guest) startExample() {
	g.write("train.sh", "#!/bin/sh\nsetsid -f gpujob 0 100\nsetsid -f actor count worker\nexec actor count main\n")
	g.write("teardown.sh", "#!/bin/sh\nflock -n lock true && "+logTeardown+"\n")
	own := "[Service]\nUser=alice\nWorkingDirectory=" + g.dir + "\nEnvironment=QUENCH_GRACE=3s\n"
	g.install("/run/systemd/system/train.service.d/own.conf", own)
	g.installUnit("examples/systemd/train.service", "/run/systemd/system")
	g.startUnit("train")
	g.pid("main.ready")
	g.pid("worker.ready")
	g.awaitClient(0)
}

func theExampleUnitStopsWithOneTerm(g *guest) {
	g.startExample()
	equal(g.box, "the run has a cgroup", slices.Contains(g.asAlice().show("train").Layers, job.LayerCgroup), true)
	g.systemctl("stop", "train")
	g.wantGone()
	g.wantFree()
	equal(g.box, "the main process's signals", g.read("main"), "TERM\n")
	equal(g.box, "the worker's signals", g.read("worker"), "TERM\n")
	equal(g.box, "teardown", g.read("teardown"), "train signalled 143\n")
	equal(g.box, "the unit's state", g.property("train", "ActiveState"), "inactive")
	equal(g.box, "the unit's result", g.property("train", "Result"), "success")
	equal(g.box, "jobs", len(g.asAlice().jobs()), 0)
}

func theExampleUnitTearsDownWithoutQuench(g *guest) {
	g.startExample()
	g.kill(g.mainPID("train"), syscall.SIGKILL)
	g.await("the unit to fail", func() bool { return g.property("train", "ActiveState") == "failed" })
	g.wantGone()
	g.wantFree()
	equal(g.box, "teardowns", strings.Count(g.read("teardown"), "train "), 1)
	g.systemctl("reset-failed", "train")
}

// runsTable makes a table of running jobs, and returns a configuration that watches the table of this name.
func (g *guest) runsTable() func(table string) string {
	g.sql("create table runs(id integer primary key, status text);" +
		"insert into runs select value, 'running' from generate_series(1, 9)")
	return func(table string) string {
		const config = "grace = '4s'\n[[table]]\ndb = %q\ntable = %q\nmatch = 'env:RUN_ID'\n"
		return fmt.Sprintf(config, g.path("runs.db"), table)
	}
}

func (g *guest) sql(statement string) {
	g.asAlice().run("sqlite3", "-cmd", ".timeout 30000", "runs.db", statement).exits(0)
}

// cancelStubbornRow starts a row's worker, cancels the row, and returns when the worker has ignored its TERM.
func (g *guest) cancelStubbornRow(id string) *proc {
	worker := g.asAlice().with("RUN_ID="+id).start("actor", "count", "signals"+id)
	g.pid("signals" + id + ".ready")
	g.sql("update runs set status = 'cancelled' where id = " + id)
	g.awaitText("signals"+id, "TERM")
	return worker
}

func theSystemUnitWatchesATable(g *guest) {
	const unit = "quench-watch"
	config := g.runsTable()
	g.installUnit("packaging/systemd/quench-watch.service", "/run/systemd/system")

	g.Log("a wrong table fails the unit, and it is not restarted")
	g.install("/etc/quench/config.toml", config("no_such_table"))
	g.run("systemctl", "start", unit).exits(1)
	equal(g.box, "the unit's state", g.property(unit, "ActiveState"), "failed")
	equal(g.box, "the exit status", g.property(unit, "ExecMainStatus"), "2")

	g.Log("stopping the unit lets it finish the stop that it has begun")
	teardown := "user = 'all'\nteardown = 'echo $QUENCH_OUTCOME >>" + g.path("teardown") + "'\n"
	g.must(os.WriteFile("/etc/quench/config.toml", []byte(config("runs")+teardown), 0o644))
	wanted := g.asAlice().with("RUN_ID=9").start("gpujob", "1", "100")
	g.startUnit(unit)
	g.cancelStubbornRow("1")
	g.systemctl("stop", unit)
	g.wantGone()
	equal(g.box, "the unit's result", g.property(unit, "Result"), "success")
	equal(g.box, "teardown", g.read("teardown"), "gone\n")

	g.Log("a watch that is killed in mid-stop is restarted, and finishes the stop")
	g.systemctl("start", unit)
	watch := g.mainPID(unit)
	worker := g.cancelStubbornRow("2")
	g.kill(watch, syscall.SIGKILL)
	worker.wait().exits(137)
	g.awaitText("teardown", "gone\ngone\n")

	g.Log("it stops a user's run that has lost its keepers, and runs the teardown as that user")
	g.asAlice().start("quench", "run", "--name", "lost", "--teardown", "id -un >lost", "--", "gpujob", "0", "100")
	g.awaitClient(0)
	g.asAlice().killKeepers("lost")
	g.awaitText("lost", "alice")
	g.wantFree()
	equal(g.box, "the wanted row's worker lives", wanted.running(), true)
}

func theUserUnitWatchesATable(g *guest) {
	g.install("/home/alice/.config/quench/config.toml", g.runsTable()("runs"))
	g.installUnit("packaging/systemd/user/quench-watch.service", "/usr/lib/systemd/user")
	g.linger()
	wanted := g.asAlice().with("RUN_ID=9").start("gpujob", "1", "100")
	g.ssh("systemctl --user daemon-reload && systemctl --user start quench-watch").exits(0)
	g.awaitLogout()

	g.cancelStubbornRow("1")
	r := g.ssh("systemctl --user stop quench-watch && systemctl --user show --value -p Result quench-watch").exits(0)
	g.wantGone()
	equal(g.box, "the unit's result", r.out, "success\n")
	equal(g.box, "the wanted row's worker lives", wanted.running(), true)
}
