//go:build linux && machine

package e2e

import (
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
)

func endingCases(bed *testbed) {
	bed.run("oom/machine", theOOMKillerTakesTheMainProcess)
	bed.run("oom/small-processes", theOOMKillerSparesTheKeepers)
	bed.run("crash/teardown", crashUnderTwoRuns, theTeardownsRunAfterACrash)
}

func theOOMKillerTakesTheMainProcess(g *guest) {
	script := "setsid -f gpujob 0 100; until [ -e go ]; do sleep 0.1; done; exec tail /dev/zero"
	run := g.asAlice().supervise("hungry", "--", "sh", "-c", script)
	g.awaitClient(0)
	g.write("go", "")
	run.wait().exits(137)
	g.run("dmesg").says("Out of memory: Killed process")
	g.wantFree()
	equal(g.box, "teardown", g.read("teardown"), "hungry exited 137\n")
}

// Each of the job's processes is smaller than the supervisor, which the OOM killer would therefore take first.
func theOOMKillerSparesTheKeepers(g *guest) {
	const unit = "crowded"
	script := `setsid -f gpujob 0 100
		for _ in $(seq 30); do (head -c 1500000 /dev/zero; exec sleep 1000) | tail -c 1500000 & done
		touch started; exec sleep 1000`
	g.write("job.sh", script)
	g.run("systemd-run", "--unit", unit, "--uid=alice", "--same-dir", "--collect",
		"-p", "MemoryMax=40M", "-p", "OOMPolicy=continue", "-p", "KillMode=mixed",
		"quench", "run", "--name", unit, "--teardown", logTeardown, "--", "sh", "job.sh").exits(0)
	kills := regexp.MustCompile(`Memory cgroup out of memory: Killed process \d+ \((.*?)\)`)
	g.await("several kills", func() bool { return len(kills.FindAllString(g.run("dmesg").out, -1)) >= 3 })
	g.systemctl("stop", unit)
	for _, kill := range kills.FindAllStringSubmatch(g.run("dmesg").out, -1) {
		equal(g.box, "the OOM killer took quench", strings.Contains(kill[1], "quench"), false)
	}
	g.wantFree()
	equal(g.box, "teardown", g.read("teardown"), unit+" signalled 143\n")
}

func crashUnderTwoRuns(g *guest) {
	for gpu, name := range []string{"first", "second"} {
		index := strconv.Itoa(gpu)
		run := []string{"run", "--detach", "--name", name, "--teardown", logTeardown, "--", "gpujob", index, "100"}
		g.asAlice().quench(run...).exits(0)
		g.awaitClient(gpu)
	}
	syscall.Sync()
	g.must(os.WriteFile("/proc/sysrq-trigger", []byte("b"), 0))
}

func theTeardownsRunAfterACrash(g *guest) {
	g.wantEnding(endedBySysRq)
	alice := g.asAlice()
	// This process may well have a PID from the records of the last boot.
	stranger := alice.start("gpujob", "1", "100")
	equal(g.box, "teardowns before anything is asked", g.read("teardown"), "")
	for _, name := range []string{"first", "second"} {
		equal(g.box, "processes of "+name, len(alice.show(name).PIDs), 0)
	}
	alice.quench("cancel", "first").exits(0)
	equal(g.box, "teardowns after the cancel", strings.Count(g.read("teardown"), "\n"), 1)
	for range 2 {
		alice.quench("sweep", "--yes").exits(0)
		equal(g.box, "teardowns of the cancelled run", strings.Count(g.read("teardown"), "first "), 1)
		equal(g.box, "teardowns of the swept run", strings.Count(g.read("teardown"), "second "), 1)
	}
	alice.quench("run", "--name", "second", "--", "true").exits(0)
	equal(g.box, "the stranger lives", stranger.running(), true)
}
