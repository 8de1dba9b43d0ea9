//go:build linux

package e2e

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/sandbox"
)

func TestAContainerIsAJob(t *testing.T) {
	withDocker(t, func(d docker) {
		holder := d.in("holder")
		first := d.begin("docker", "ours", "--restart always --device /dev/nvidia0 --workdir /w --volume "+holder.dir+":/w "+
			sandbox.Image+" actor hold deaf nvidia0")
		holder.pid("ready")
		d.smi(fmt.Sprintf(`! lives %s || { used0=4000; apps='GPU-aaaa, %d, 4000\n'; }`, holder.dir, first))
		d.quench("ls").exits(0).says("docker:ours", "docker:twin")
		d.quench("gpu").exits(0).says("docker:ours").omits("cancel --pid")
		d.quench("show", "docker:ours").exits(0).says("actor hold")
		d.quench("why", strconv.Itoa(first)).says("docker:ours")
		d.quench("free", "--yes").exits(0)
		d.quench("cancel", "--dry-run", "docker:ours").exits(0).says("would stop " + strconv.Itoa(first))
		d.quench("cancel", "docker:nothing").says("no container of that name")
		holder.wantAlive()

		r := d.quench("cancel", "--json", "--grace", "300ms", "docker:ours").exits(0).receipt(job.Gone)
		equal(d.box, "freed", job.OrZero(r.GPUFreed), 4000*mib)
		d.wantStopped("docker", first)
		equal(d.box, "its policy", d.inspect("docker", "ours", "HostConfig.RestartPolicy.Name"), "no")
		d.quench("cancel", "docker:ours").exits(0)
	}, twoGPUs()...)
}

func TestAFirstProcessIsStoppedThroughItsEngine(t *testing.T) {
	withDocker(t, func(d docker) {
		const saves = ` sh -c 'trap "echo saved; exit" USR1; sleep 1000 & wait'`
		other := d.begin("docker", "other", "--env RUN_ID=77 "+deaf)
		for _, selection := range []string{"--pid", "--env"} {
			first := d.begin("docker", "ours", "--restart always --stop-signal USR1 --user 4711 --env RUN_ID=7 "+sandbox.Image+saves)
			d.until("its trap", func() bool { return d.read(fmt.Sprintf("/proc/%d/task/%[1]d/children", first)) != "" })
			value := map[string]string{"--pid": strconv.Itoa(first), "--env": "RUN_ID=7"}[selection]
			d.quench("cancel", "--json", "--yes", selection, value).exits(0).receipt(job.Gone)
			d.wantStopped("docker", first)
			d.run("docker", "logs", "ours").says("saved")
			d.clear()
		}

		d.sqlite("runs.db", "INSERT INTO runs VALUES (7, 'cancelled', NULL), (77, 'running', NULL)")
		d.must(os.Chmod(d.path("runs.db"), 0o666))
		first := d.begin("docker", "ours", "--restart always --env RUN_ID=7 "+deaf)
		d.start("quench", "watch", "--db", "sqlite:runs.db", "--table", "runs", "--match", "env:RUN_ID", "--grace", "300ms",
			"--settle", "0s").endAfter(func() {
			d.until("the row's container to stop", func() bool { return d.inspect("docker", "ours", "State.Running") == "false" })
		})
		d.wantStopped("docker", first)
		equal(d.box, "the wanted row's container lives", alive(other), true)
	})
}

func TestAClientThatEndsWithTheJobsContainerCastsNoDoubt(t *testing.T) {
	withDocker(t, func(d docker) {
		client := d.with("RUN_ID=7").start("sh", "-c", "exec docker run --network none --name ours --env RUN_ID "+deaf)
		d.until("the container", func() bool { return d.run("docker", "top", "ours").code == 0 })
		d.quench("cancel", "--json", "--yes", "--grace", "300ms", "--env", "RUN_ID=7").exits(0).receipt(job.Gone)
		client.wait()
		equal(d.box, "it runs", d.inspect("docker", "ours", "State.Running"), "false")
	})
}

func (p *proc) endAfter(wait func()) {
	wait()
	p.signal(syscall.SIGTERM)
	p.wait()
}

func TestAContainerWithAnotherJobInItIsRefused(t *testing.T) {
	withDocker(t, func(d docker) {
		first := d.begin("docker", "ours", "--env RUN_ID=7 "+deaf)
		d.sh("docker exec --detach --env RUN_ID=8 ours quench run --name guest -- sleep 1001").exits(0)
		guest := d.await("sleep 1001")
		for _, selection := range [][]string{{"--env", "RUN_ID=7"}, {"docker:ours"}} {
			args := append([]string{"cancel", "--json", "--yes", "--grace", "300ms"}, selection...)
			d.quench(args...).exits(1).says("another job").receipt(job.Unverified)
			equal(d.box, "both live", alive(first) && alive(guest), true)
		}
		d.quench("cancel", "--grace", "300ms", "--include-shared", "docker:ours").exits(0)
		d.wantStopped("docker", first)
	})
}

func TestAClientThatAttachesToItsJobsContainerIsAccountedFor(t *testing.T) {
	withDocker(t, func(d docker) {
		first := d.begin("docker", "ours", "--env RUN_ID=7 "+polite)
		d.with("RUN_ID=7").start("docker", "attach", "--no-stdin", "ours")
		d.await(installed("docker/bin/docker") + " attach --no-stdin ours")
		d.quench("cancel", "--yes", "--env", "RUN_ID=7").exits(0)
		d.wantStopped("docker", first)
	})
}

func TestARowLeavesTheClientOfAnotherRowsContainer(t *testing.T) {
	withDocker(t, func(d docker) {
		d.sqlite("r.db", "INSERT INTO runs VALUES (1, 'running', NULL), (2, 'running', NULL)")
		d.must(os.Chmod(d.path("r.db"), 0o666))
		d.with("RUN_ID=1").start("sh", "-c", "env -u RUN_ID docker run --network none -e RUN_ID=2 "+sandbox.Image+` sh -c 'trap exit TERM; sleep 1001 & wait'; :`)
		trial := d.await("sleep 1001")
		cancel := []string{"cancel", "--db", "r.db", "--table", "runs", "--match", "env:RUN_ID"}
		d.quench(append(cancel, "1")...).exits(0).says("1 process stopped")
		equal(d.box, "the trial lives", alive(trial), true)
		d.quench(append(cancel, "2")...).exits(0)
		equal(d.box, "it outlives its own cancel", alive(trial), false)
	})
}

func TestAContainerThatIsRestartedWithItsWorkIsNotGone(t *testing.T) {
	withDocker(t, func(d docker) {
		d.begin("docker", "ours", "--restart always --user 65534:65534 "+sandbox.Image+" sh -c 'sleep 1001; sleep 5'")
		work := strconv.Itoa(d.await("sleep 1001"))
		d.quench("cancel", "--json", "--pid", work).exits(1).says("quench cancel docker:ours").receipt(job.Unverified)
	})
}

func TestAsAFirstProcessQuenchFinishesWithinTheEnginesGrace(t *testing.T) {
	withDocker(t, func(d docker) {
		d.begin("docker", "ours", sandbox.Image+` quench run --grace 1s --teardown 'echo torn down' -- sh -c 'trap "" TERM; sleep 1001'`)
		d.await("sleep 1001")
		d.run("docker", "stop", "--time", "60", "ours").exits(0)
		d.run("docker", "logs", "ours").says("torn down")
		equal(d.box, "its exit code", d.inspect("docker", "ours", "State.ExitCode"), "143")
	})
}

func TestWithNoEngineNoSocketIsOpened(t *testing.T) {
	need(t, "strace")
	asRoot(t, func(b *box) {
		b.must(syscall.Mount("tmpfs", "/run", "tmpfs", 0, ""))
		b.sh("strace -f -e connect,bind -o trace sh -c 'quench run -- true; quench ls; quench sweep --yes'").exits(0)
		for line := range strings.Lines(b.read("trace")) {
			if strings.Contains(line, "docker") || strings.Contains(line, "AF_INET") {
				b.Error(line)
			}
		}
	})
}

func TestTheCancelOfARunAsAFirstProcessMindsItsContainer(t *testing.T) {
	withDocker(t, func(d docker) {
		if d.box != d.root { // The container runs as root, and so does its run.
			return
		}
		quench := strings.TrimSpace(d.sh("command -v quench").out)
		d.begin("docker", "ours", "--restart always --volume "+quench+":/quench "+sandbox.Image+" /quench run --name train -- sleep 1001")
		trainer := d.await("sleep 1001")
		d.sh("docker exec --detach ours /quench run --name other -- sleep 1002").exits(0)
		other := d.await("sleep 1002")
		d.quench("cancel", "train").exits(1).says("is another job's")
		equal(d.box, "both jobs live", alive(trainer) && alive(other), true)

		d.quench("cancel", "train", "other").exits(1).says("whose policy starts it again")
		equal(d.box, "either job lives", alive(trainer) || alive(other), false)
	})
}

func TestAContainerThatHasStartedAnotherRowsJob(t *testing.T) {
	withDocker(t, func(d docker) {
		if d.box != d.root { // The container's variables are root's to read.
			return
		}
		d.sqlite("r.db", "INSERT INTO runs VALUES (1, 'running', NULL), (2, 'running', NULL), (3, 'running', NULL)")
		cancel := func(id string) result {
			return d.quench("cancel", "--db", "r.db", "--table", "runs", "--match", "env:RUN_ID", "--grace", "200ms", id)
		}
		const driver = "--env RUN_ID " + sandbox.Image + " sh -c 'RUN_ID=2 sleep 1002 & wait'"
		d.with("RUN_ID=1").sh(runOurs + "--detach " + driver).exits(0)
		trial := d.await("sleep 1002")
		cancel("1").exits(1).says("is another job's")
		equal(d.box, "the trial lives", alive(trial), true)
		d.clear()

		// A run takes its containers with it, so nothing is left to be in doubt about.
		run := d.with("RUN_ID=3").supervise("sweep", "sh", "-c", runOurs+"--rm "+driver)
		trial = d.await("sleep 1002")
		cancel("3").exits(0).omits("was left running")
		equal(d.box, "the trial lives", alive(trial), false)
		run.wait()
	})
}
