//go:build linux && machine

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func escapeCases(bed *testbed) {
	bed.run("escape/root", func(g *guest) { nothingEscapes(g, "root") })
	bed.run("escape/alice", func(g *guest) { nothingEscapes(g, "alice") })
	bed.run("escape/systemd-scope", nothingEscapesAUserScope)
}

// launchAll is a job that starts each escaper but the first of its arguments in a folder of its own.
// Their launchers exit, and the job goes on as the launcher of the first.
const launchAll = `last=$1; shift
	for kind; do (cd $kind; exec actor launch $kind) & done
	for kind; do until [ -e $kind/ready ] && [ -e $kind/main ]; do sleep 0.2; done; done
	for kind; do read -r pid <$kind/main; kill -USR1 $pid; done
	wait; exec actor launch $last`

// hopper is the escaper that forks without end. It takes much of the only CPU, so it is started last.
const hopper = "fork-and-exit"

// crowd makes a folder for each kind of escaper, and returns the command that starts them all, and then the last.
func (b *box) crowd(kinds []string, last string) []string {
	for _, kind := range kinds {
		b.in(kind)
	}
	return append([]string{"sh", "-c", launchAll, "sh", last}, kinds...)
}

// nothingEscapes crosses every ending with every escaper. Unlike in the sandbox, one job has all the escapers.
func nothingEscapes(g *guest, user string) {
	g.run("uname", "-r").says("6.1.")
	equal(g.box, "cgroup hierarchies", strings.Count(g.read("/proc/self/cgroup"), "\n"), 1)
	owner := g.as(user)
	kinds := slices.DeleteFunc(g.escapers(), func(kind string) bool { return kind == hopper })
	bystanders := owner.in("bystanders")
	bystanders.start(bystanders.crowd(kinds, "plain")...)
	bystanders.pid("ready")

	for _, e := range endings() {
		began := time.Now()
		b := owner.in(e.name)
		if e.name == "time-limit" {
			// The limit has to outlast the start of all the escapers.
			e.flags = []string{"--time-limit", "15s"}
		}
		// The teardown itself checks that it runs after the job is gone.
		teardown := `for lock in lock */lock; do flock -n 3 3<$lock || echo "$lock is held" >>teardown; done; ` +
			logTeardown
		flags := slices.Concat(e.flags, []string{"--teardown", teardown, "--"}, b.crowd(kinds, hopper))
		run := b.supervise(e.name, flags...)
		(&guest{b}).await("the escapers", func() bool { return b.exists("ready") && b.exists("main") })
		e.end(b, run, e.name)
		g.Logf("%s took %.0f s", e.name, time.Since(began).Seconds())
		if b.locked() {
			g.Fatalf("%s: %s has escaped\n%s", e.name, hopper, b.read(run.err))
		}
		for _, kind := range kinds {
			b.in(kind).wantGone()
			bystanders.in(kind).wantAlive()
		}
		equal(b, "teardown", b.read("teardown"), e.name+" "+e.teardown+"\n")
		equal(b, "the run had a cgroup", slices.Contains(b.show(e.name).Layers, job.LayerCgroup), user == "root")
	}
}

// This measures the last column of the escape table in docs/performance.md, and fails if that is out of date.
func nothingEscapesAUserScope(g *guest) {
	g.linger()
	g.systemctl("start", "user@1000")
	alice := g.asAlice().with("XDG_RUNTIME_DIR=/run/user/1000")
	for _, kind := range g.escapers() {
		b := alice.in(kind)
		b.start("systemd-run", "--user", "--scope", "--collect", "--unit", kind, "-p", "TimeoutStopSec=200ms",
			"actor", "launch", kind)
		b.pid("ready")
		b.wantAlive()
		b.run("systemctl", "--user", "stop", kind+".scope").exits(0)
		g.await(fmt.Sprint("the escaper ", kind, " to go"), func() bool { return !b.locked() })
		g.Logf("| %s | gone |", kind)
	}
}
