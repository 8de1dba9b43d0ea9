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

// withPodman runs body as root and without root, beside a twin that must stay alive.
func withPodman(t *testing.T, body func(*box)) {
	t.Helper()
	t.Parallel()
	for _, who := range []string{"root", "user"} {
		t.Run(who, func(t *testing.T) {
			withEngines(t, func(b *box) {
				b.must(sandbox.Podman())
				if who == "user" {
					b = b.ordinary()
				}
				// Without root, this first use makes the pause process, inside a run.
				b.quench(append([]string{"run", "--"}, sandbox.ImportIntoPodman()...)...).exits(0)
				pause := named("catatonit -P")
				twin := b.begin("podman", "twin", deaf)
				body(b)
				equal(b, "the twin lives", alive(twin), true)
				equal(b, "the pause process lives", who == "root" || len(pause) == 1 && alive(pause[0]), true)
			})
		})
	}
}

func TestPodmansContainersGoWithTheirRun(t *testing.T) {
	withPodman(t, func(b *box) {
		for _, script := range []string{
			"podman run --name ours --rm " + deaf,
			"podman run --name ours --rm " + polite,
			"podman run --name ours --detach --restart always --user 4711 " + deaf + "; sleep 1000",
			"podman pod create --name p --network none; podman run --name ours --pod p " + deaf,
		} {
			b.Log(script)
			run := b.supervise("job", "sh", "-c", script)
			first := b.first("podman", "ours")
			b.quench("cancel", "--json", "job").exits(0).receipt(job.Gone)
			run.wait().exits(job.ExitCancelled)
			b.wantStopped("podman", first)
			if strings.Contains(script, "--rm") {
				equal(b, "what --rm has left", b.inspect("podman", "ours", "Id"), "")
			}
			b.run("podman", "rm", "--force", "ours")
		}

		run := b.supervise("killed", "sh", "-c", "podman run --name ours --detach "+deaf+"; sleep 1000")
		first := b.first("podman", "ours")
		run.signal(syscall.SIGKILL)
		b.untilHas("teardown", "killed")
		b.wantStopped("podman", first)

		// An exec has a conmon too, which names a container that is not the job's.
		b.supervise("job", "podman", "exec", "twin", "sleep", "1001")
		work := b.await("sleep 1001")
		b.quench("cancel", "--json", "job").exits(0).receipt(job.Gone)
		equal(b, "the exec lives", alive(work), false)
	})
}

func TestPodmansContainersAreJobs(t *testing.T) {
	withPodman(t, func(b *box) {
		for _, selection := range []string{"podman:ours", "--env=RUN_ID=7", "--pid"} {
			first := b.begin("podman", "ours", "--restart always --user 4711 --env RUN_ID=7 "+deaf)
			b.quench("ls").exits(0).says("podman:ours", "podman:twin")
			b.quench("why", strconv.Itoa(first)).says("podman:ours")
			if selection == "--pid" {
				selection += "=" + strconv.Itoa(first)
			}
			b.quench("cancel", "--json", "--yes", "--grace", "300ms", selection).exits(0).receipt(job.Gone)
			b.wantStopped("podman", first)
			b.run("podman", "rm", "ours").exits(0)
		}
	})
}

func TestRootTakesAUsersPodmanOnlyWhenTold(t *testing.T) {
	withEngines(t, func(b *box) {
		b.must(sandbox.Podman())
		user := b.ordinary()
		user.run(sandbox.ImportIntoPodman()...).exits(0)
		first := user.begin("podman", "ours", "--user 4711 --env RUN_ID=7 "+deaf)
		b.quench("cancel", "--yes", "--now", "--env", "RUN_ID=7").exits(0)
		equal(b, "it lives", alive(first), true)
		b.quench("cancel", "--yes", "--now", "--env", "RUN_ID=7", "--user", "nobody").exits(0).says("podman:ours")
		user.wantStopped("podman", first)
	})
}

func TestApptainerStaysInItsRun(t *testing.T) {
	need(t, "apptainer/bin/apptainer")
	withEngines(t, func(b *box) {
		user := b.ordinary().with("PATH=" + os.Getenv("PATH") + ":" + installed("apptainer/bin"))
		user.start("apptainer", "exec", sandbox.Rootfs, "sleep", "2000")
		twin := user.await("/bin/sleep 2000")
		for _, script := range []string{
			"apptainer exec " + sandbox.Rootfs + " sleep 1001",
			"apptainer exec --pid " + sandbox.Rootfs + " sleep 1001",
			"apptainer build --sandbox built " + sandbox.Rootfs + "; apptainer instance start built i; apptainer exec instance://i sleep 1001",
		} {
			user.supervise("job", "sh", "-c", script)
			work := user.await("/bin/sleep 1001")
			user.quench("cancel", "--json", "job").exits(0).receipt(job.Gone)
			equal(b, "alive after "+script, alive(work), false)
		}
		user.run("apptainer", "instance", "list").exits(0).omits("built")
		equal(b, "the twin lives", alive(twin), true)
	})
}

func TestAnApptainerInstanceThatAnotherRunHasJoinedIsSpared(t *testing.T) {
	need(t, "apptainer/bin/apptainer")
	withEngines(t, func(b *box) {
		user := b.ordinary().with("PATH=" + os.Getenv("PATH") + ":" + installed("apptainer/bin"))
		user.run("apptainer", "build", "--sandbox", "built", sandbox.Rootfs).exits(0)
		user.supervise("first", "sh", "-c", "apptainer instance start built i; apptainer exec instance://i sleep 1001")
		work := user.await("/bin/sleep 1001")
		user.supervise("second", "apptainer", "exec", "instance://i", "sleep", "1002")
		joined := user.await("/bin/sleep 1002")
		user.quench("cancel", "first").exits(0).says("spared", "Apptainer instance")
		equal(b, "the first run's work lives", alive(work), false)
		equal(b, "the second run's work lives", alive(joined), true)
		user.quench("cancel", "second").exits(0)
		user.run("apptainer", "instance", "stop", "i").exits(0)

		// The instance adopts the orphans of both its own job and an outsider.
		const orphan = "apptainer exec instance://j sh -c 'sleep %d >/dev/null 2>&1 &'"
		user.supervise("third", "sh", "-c", "apptainer instance start built j; "+fmt.Sprintf(orphan, 1003)+"; sleep 1005")
		user.await("sleep 1005")
		user.sh(fmt.Sprintf(orphan, 1004)).exits(0)
		ours, theirs := user.await("sleep 1003"), user.await("sleep 1004")
		user.quench("cancel", "third").exits(0)
		equal(b, "the run's orphan lives", alive(ours), false)
		equal(b, "the outsider's orphan lives", alive(theirs), true)
		user.run("apptainer", "instance", "stop", "j").exits(0)
	})
}

func TestAnOrphanWithASubordinateIDGoesWithItsRun(t *testing.T) {
	withEngines(t, func(b *box) {
		b.must(sandbox.Podman())
		user := b.ordinary()
		user.run(sandbox.ImportIntoPodman()...).exits(0)
		first := user.begin("podman", "dev", "--user 4711 "+deaf)
		user.supervise("job", "podman", "exec", "dev", "sh", "-c", "(sleep 1001 &); sleep 1002")
		orphan := user.await("sleep 1001")
		user.await("sleep 1002")
		user.quench("cancel", "--json", "job").exits(0).receipt(job.Gone)
		equal(b, "the orphan lives", alive(orphan), false)
		equal(b, "the container lives", alive(first), true)
	})
}

func TestAContainerThatIsStartedAgainIsNotItsFirstJobs(t *testing.T) {
	withPodman(t, func(b *box) {
		b.begin("podman", "train", "--env SLURM_JOB_ID=1 --env SLURMD_NODENAME=n "+deaf)
		b.run("podman", "restart", "--time", "0", "train").exits(0)
		first := b.first("podman", "train")
		b.quench("sweep", "--yes", "--now", "--declare-ended", "slurm:1").exits(1).says("earlier start")
		equal(b, "it lives", alive(first), true)
		b.quench("cancel", "--now", "podman:train").exits(0)

		b.run("podman", "commit", "train", "committed").exits(0)
		first = b.begin("podman", "next", "committed")
		b.quench("sweep", "--yes", "--now", "--declare-ended", "slurm:1").exits(1).says("from its image")
		equal(b, "a container of its image lives", alive(first), true)
		b.quench("cancel", "--now", "podman:next").exits(0)
	})
}

func TestARunAsAFirstProcessIsStoppedThroughPodman(t *testing.T) {
	withPodman(t, func(b *box) {
		quench := strings.TrimSpace(b.sh("command -v quench").out)
		first := b.begin("podman", "ours", "--restart always --env RUN_ID=7 --volume "+quench+":/quench "+sandbox.Image+" /quench run -- sleep 1001")
		b.await("sleep 1001")
		b.quench("cancel", "--yes", "--grace", "2s", "--env", "RUN_ID=7").exits(0).says("through its engine")
		b.wantStopped("podman", first)
	})
}
