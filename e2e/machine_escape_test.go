//go:build linux && machine

package e2e

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

func escapeCases(bed *testbed) {
	bed.run("escape/root", func(g *guest) { nothingEscapes(g, "root") })
	bed.run("escape/alice", func(g *guest) { nothingEscapes(g, "alice") })
	bed.run("escape/systemd-scope", nothingEscapesAUserScope)
}

// launchAll is a job that starts the escapers that are its arguments, each in its own folder. Their launchers
// exit, and the job goes on as the launcher of one more.
const launchAll = `for kind; do (cd $kind; exec actor launch $kind) & done
	for kind; do until [ -e $kind/ready ] && [ -e $kind/main ]; do sleep 0.2; done; done
	for kind; do read -r pid <$kind/main; kill -USR1 $pid; done
	wait; exec actor launch plain`

// crowd makes a folder for each kind of escaper, and returns the command that starts them all.
func (b *box) crowd(kinds []string) []string {
	for _, kind := range kinds {
		b.in(kind)
	}
	return append([]string{"sh", "-c", launchAll, "sh"}, kinds...)
}

// nothingEscapes crosses every ending with every escaper. Unlike in the sandbox, one job has all the escapers.
func nothingEscapes(g *guest, user string) {
	g.run("uname", "-r").says("6.1.")
	equal(g.box, "cgroup hierarchies", strings.Count(g.read("/proc/self/cgroup"), "\n"), 1)
	owner := g.as(user)
	kinds := g.escapers()
	// A bystander that forks without end would take most of the only CPU.
	calm := slices.DeleteFunc(slices.Clone(kinds), func(kind string) bool { return kind == "fork-and-exit" })
	bystanders := owner.in("bystanders")
	bystanders.start(bystanders.crowd(calm)...)
	bystanders.pid("ready")

	for _, e := range endings() {
		g.Log(e.name)
		b := owner.in(e.name)
		// The teardown itself checks that it runs after the job is gone.
		teardown := "for lock in lock */lock; do flock -n $lock true || exit; done; " + logTeardown
		flags := slices.Concat(e.flags, []string{"--teardown", teardown, "--"})
		if e.name == "time-limit" {
			// The limit has to outlast the start of all the escapers.
			flags = slices.Concat([]string{"--time-limit", "20s"}, flags[len(e.flags):])
		}
		run := b.supervise(e.name, append(flags, b.crowd(kinds)...)...)
		(&guest{b}).await("the escapers", func() bool { return b.exists("ready") && b.exists("main") })
		equal(b, "the run has a cgroup", slices.Contains(b.show(e.name).Layers, job.LayerCgroup), user == "root")
		e.end(b, run, e.name)
		b.wantGone()
		for _, kind := range kinds {
			b.in(kind).wantGone()
		}
		equal(b, "teardown", b.read("teardown"), e.name+" "+e.teardown+"\n")
		for _, kind := range calm {
			bystanders.in(kind).wantAlive()
		}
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
