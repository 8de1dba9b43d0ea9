//go:build linux && machine

package e2e

import (
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/quench-run/quench/internal/report"
)

// longestSilence is how long a command may say nothing. It allows for the emulator's slowness.
const longestSilence = 15 * time.Second

func nfsCases(bed *testbed) {
	bed.run("nfs/dead-server", aDeadServerLeavesNoPhantomAndNoSilence)
}

// mountHome mounts a hard NFS share, and returns alice with that as her home and her working folder.
func (g *guest) mountHome() *guest {
	g.sh("install -d -o alice /srv/home /nfs").exits(0)
	g.install("/etc/exports.d/home.exports", "/srv/home 127.0.0.1(rw,fsid=0,no_subtree_check)\n")
	g.startUnit("nfs-server")
	// Without actimeo, cached attributes would hide a dead server for up to a minute.
	g.run("mount", "-t", "nfs4", "-o", "hard,timeo=10,actimeo=1", "127.0.0.1:/", "/nfs").exits(0)
	g.Cleanup(func() { g.run("umount", "--lazy", "/nfs") })
	// Nothing can enter the folder once the server is dead, so the commands inherit it from the test.
	g.Chdir("/nfs")
	alice := g.asAlice().with("HOME=/nfs", "PWD=/nfs", "QUENCH_GRACE=1s", "QUENCH_TIMEOUT=4s")
	alice.dir = ""
	alice.run("touch", "first").exits(0)
	return &guest{alice}
}

// cancelAloud starts a cancel that will have to wait for a teardown on the dead mount. It must say so.
func (g *guest) cancelAloud(name string, gpu int) *proc {
	g.Helper()
	cancel := g.start("quench", "cancel", name)
	g.awaitFree(gpu)
	said := func() string { return g.read(cancel.out) + g.read(cancel.err) }
	// A writer may be asleep in the dead mount, and then it is waited for first.
	explains := func() bool {
		return strings.Contains(said(), "teardown") || strings.Contains(said(), "to die after KILL")
	}
	deadline := time.Now().Add(longestSilence)
	g.await("a word from the cancel", func() bool {
		return !cancel.running() || explains() || time.Now().After(deadline)
	})
	if cancel.running() && !explains() {
		g.Errorf("the cancel of %s does not say what it waits for\n%s", name, said())
	}
	g.Log(said())
	return cancel
}

func aDeadServerLeavesNoPhantomAndNoSilence(g *guest) {
	alice := g.mountHome()
	teardown := "echo $QUENCH_RUN_NAME >>" + g.path("teardown")
	detach := []string{"run", "--detach", "--teardown", teardown, "--name"}
	alice.quench(append(detach, "idle", "--", "gpujob", "0", "100")...).exits(0)
	writes := "gpujob 1 100 & while :; do date >>log; sync log; sleep 0.3; done"
	alice.quench(append(detach, "writer", "--", "sh", "-c", writes)...).exits(0)
	sleeps := "echo $$ >" + g.path("main") + "; exec sleep 1000"
	finishing := alice.start("quench", "run", "--name", "finishing", "--", "sh", "-c", sleeps)
	main := g.pid("main")
	g.awaitClient(0)
	g.awaitClient(1)

	g.systemctl("stop", "nfs-server")
	g.await("the mount to hang", func() bool { return g.run("timeout", "-s", "KILL", "2", "stat", "/nfs").code != 0 })

	g.kill(main, syscall.SIGKILL)
	finishing.wait().exits(137)
	alice.quench("run", "--name", "brief", "--", "true").exits(0)
	cancels := []*proc{alice.cancelAloud("idle", 0), alice.cancelAloud("writer", 1)}
	for _, user := range []*guest{alice, g} {
		r := user.quench("ls", "--json")
		// The cancelled runs are not over, as their teardowns are still to come.
		isPhantom := func(j report.JobRow) bool { return j.Name != "idle" && j.Name != "writer" }
		r.expect(!slices.ContainsFunc(decode[report.JobList](r).Jobs, isPhantom), "no job for a finished run")
	}

	g.systemctl("start", "nfs-server")
	alice.run("touch", "back").exits(0)
	for _, cancel := range cancels {
		cancel.wait()
	}
	g.await("every run to be over", func() bool {
		alice.quench("sweep", "--yes")
		return len(alice.jobs()) == 0
	})
	names := strings.Fields(g.read("teardown"))
	slices.Sort(names)
	equal(g.box, "teardowns", strings.Join(names, " "), "idle writer")
}
