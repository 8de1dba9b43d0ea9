//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/sandbox"
)

const runOurs = "docker run --network none --name ours "

const composeFile = `services:
  sim: {image: ` + sandbox.Image + `, container_name: ours, network_mode: none, command: sleep 1000}
`

// script starts a run of a shell script, and waits for its container.
func (d docker) script(name, script string) (run *proc, first int) {
	d.Helper()
	run = d.supervise(name, "sh", "-c", script)
	return run, d.first("docker", "ours")
}

func (d docker) clear() { d.run("docker", "rm", "--force", "ours") }

func TestARunsContainersGoWithIt(t *testing.T) {
	withDocker(t, func(d docker) {
		d.write("compose.yaml", composeFile)
		sdk := `import docker; docker.from_env().containers.run("` + sandbox.Image + `", "sleep 1000", name="ours", network_mode="none")`
		for _, script := range []string{
			runOurs + "--rm " + deaf,
			runOurs + "--rm " + polite,
			runOurs + "--detach --restart always " + deaf + "; sleep 1000",
			"docker compose --project-name p up",
			"docker compose --project-name p up --detach; sleep 1000",
			"python3 -c '" + sdk + "'",
			"docker create --network none --name ours " + deaf + "; /usr/bin/docker start ours; docker pause ours; sleep 1000",
		} {
			d.Log(script)
			run, first := d.script("job", script)
			receipt := d.quench("cancel", "--json", "job").exits(0).receipt(job.Gone)
			d.wantStopped("docker", first)
			run.wait().exits(job.ExitCancelled)
			if relays, _ := filepath.Glob("/tmp/quench-docker-*"); len(relays) > 0 {
				d.Fatalf("%v is left after %+v", relays, receipt)
			}
			d.until("--rm to act", func() bool { return !strings.Contains(script, "--rm") || d.inspect("docker", "ours", "Id") == "" })
			d.clear()
		}
	})
}

func TestEveryEndingStopsTheContainers(t *testing.T) {
	withDocker(t, func(d docker) {
		for name, end := range map[string]func(*proc){
			"exit": func(*proc) { d.write("exit", "") },
			"int":  func(run *proc) { run.signal(syscall.SIGINT) },
			"kill": func(run *proc) { run.signal(syscall.SIGKILL) },
			"now":  func(*proc) { d.quench("cancel", "--now", "now").exits(0) },
			"lost": func(*proc) {
				d.killKeepers("lost")
				d.quench("sweep", "--yes").exits(0).says("docker:ours")
			},
			"root": func(*proc) {
				d.killKeepers("root")
				d.root.quench("sweep", "--yes", "--user", "all").exits(0).says("docker:ours")
			},
		} {
			d.Log(name)
			run, first := d.script(name, runOurs+"--detach "+deaf+"; touch up."+name+"; until rm exit 2>&-; do sleep 0.1; done")
			d.until("the start", func() bool { return d.exists("up." + name) })
			end(run)
			d.untilHas("teardown", name+" ")
			d.wantStopped("docker", first)
			run.wait()
			d.clear()
		}
	})
}

func TestOnlyAStartThatTheRelaySawIsProof(t *testing.T) {
	withDocker(t, func(d docker) {
		// The job asks for the start of one that runs already, and starts one that ends and that a stranger starts again.
		d.supervise("job", "sh", "-c", "docker start twin; "+runOurs+"--detach "+deaf+"; docker kill ours; docker commit ours copy; "+
			"tmux -S tmux new -d 'sleep 1000'; touch up; sleep 1000")
		d.until("the job", func() bool { return d.exists("up") })
		d.sh("docker start ours").exits(0)
		again, copied := d.first("docker", "ours"), d.begin("docker", "copied", "copy sleep 1000")
		// A window of the job's tmux inherits the relay's address.
		const inWindow = "tmux -S tmux new -d 'docker run --detach --network none --name %s " + deaf + "'"
		d.sh(fmt.Sprintf(inWindow, "windowed")).exits(0)
		windowed := d.first("docker", "windowed")
		d.quench("cancel", "--json", "job").exits(0).receipt(job.Gone)
		for _, pid := range []int{again, copied, windowed} {
			equal(d.box, fmt.Sprint("a stranger's container lives, pid ", pid), alive(pid), true)
		}
		// The spared tmux can still reach Docker.
		d.sh(fmt.Sprintf(inWindow, "later")).exits(0)
		d.first("docker", "later")
	})
}

func TestAnAttachedClientPassesNoSignalOn(t *testing.T) {
	withDocker(t, func(d docker) {
		first := d.begin("docker", "ours", polite)
		for _, command := range []string{"attach --no-stdin ours", "start --attach ours"} {
			for _, client := range []string{"docker ", "timeout 1h docker "} {
				d.supervise("job", "sh", "-c", client+command)
				d.await(installed("docker/bin/docker") + " " + command)
				d.quench("cancel", "job").exits(0)
				equal(d.box, "it lives after "+client+command, alive(first), true)
			}

			d.with("RUN_ID=6").start("sh", "-c", "docker "+command)
			d.await(installed("docker/bin/docker") + " " + command)
			d.quench("cancel", "--yes", "--env", "RUN_ID=6").exits(1).says("(KILL)", "only a client")
			equal(d.box, "it lives after a job that is no run has used "+command, alive(first), true)
		}
		d.supervise("job", "sh", "-c", "docker run --detach --network none "+sandbox.Image+" sleep 1002; timeout 1h docker attach --no-stdin ours")
		d.await(installed("docker/bin/docker") + " attach --no-stdin ours")
		d.quench("cancel", "job").exits(0).says("through its engine")
		equal(d.box, "it lives after a job with a container of its own", alive(first), true)

		d.supervise("guest", "docker", "exec", "ours", "sleep", "1001")
		d.await("sleep 1001")
		d.quench("cancel", "--pid", fmt.Sprint(first)).exits(1).says("another job")
		d.quench("cancel", "guest").exits(0).omits("through its engine")
	})
}

func TestAnExecIsStoppedAndItsContainerIsNot(t *testing.T) {
	withDocker(t, func(d docker) {
		shared := d.begin("docker", "shared", deaf)
		d.sh("docker exec --detach shared sleep 2000").exits(0)
		d.supervise("job", "sh", "-c", `docker exec --detach shared sh -c 'setsid sleep 1001 & env -i sleep 1002 &'
			docker exec shared sleep 1003`)
		stranger := d.await("sleep 2000")
		ours := []int{d.await("sleep 1001"), d.await("sleep 1002"), d.await("sleep 1003")}
		d.quench("cancel", "--json", "job").exits(0).receipt(job.Gone)
		equal(d.box, "alive", fmt.Sprint(alive(ours[0]), alive(ours[1]), alive(ours[2]), alive(stranger), alive(shared)),
			"false false false true true")
		equal(d.box, "containers", len(strings.Fields(d.sh("docker ps --all --quiet").out)), 2)
	})
}

func TestTheRelayIsTransparentAndPrivate(t *testing.T) {
	withDocker(t, func(d docker) {
		through := func(script string) result { return d.quench("run", "--", "sh", "-c", script) }
		const once = "docker run --rm --network none "
		through("seq 50000 | " + once + "--interactive " + sandbox.Image + " wc -l").exits(0).says("50000")
		through(once + sandbox.Image + " sh -c 'exit 7'").exits(7)
		through("script -qec '" + once + "-it " + sandbox.Image + " tty' /dev/null").exits(0).says("/dev/")
		through("echo carried > f; docker cp f twin:/f; docker cp twin:/f g; cat g; docker exec twin cat /f").exits(0).says("carried\ncarried")
		d.write("context/quench", d.read(os.Getenv(binVar)+"/quench"))
		for _, builder := range []string{"DOCKER_BUILDKIT=0", "DOCKER_BUILDKIT=1"} {
			through(builder + " /usr/bin/docker build --build-arg BASE=" + sandbox.Image + " --file " + os.Getenv(binVar) +
				"/packaging/kubernetes/Dockerfile context").exits(0)
		}
		through(`stat -c %a "$(dirname "${DOCKER_HOST#unix://}")"`).says("700")
		d.quench("run", "--no-containers", "--", "sh", "-c", `echo "[$DOCKER_HOST]"`).says("[]")
		d.with("DOCKER_HOST=tcp://127.0.0.1:1").quench("run", "--", "printenv", "DOCKER_HOST").says("tcp://127.0.0.1:1")

		// A context chooses the engine.
		d.sh("ln -s /run/docker.sock other.sock; docker context create other --docker host=unix://$PWD/other.sock").exits(0)
		d.with("DOCKER_CONTEXT=other").quench("run", "--", "printenv", job.RealDockerVar).says("other.sock")
		// An account that could not open Docker's socket gets no relay.
		d.root.quench("run", "--as", "4711", "--", "sh", "-c", `echo "[$DOCKER_HOST]"`).says("[]")
	})
}

func TestWaysRoundTheRelayAreUnverified(t *testing.T) {
	withDocker(t, func(d docker) {
		for _, client := range []string{"docker -H unix:///run/docker.sock", "env -u DOCKER_HOST docker"} {
			_, first := d.script("job", client+" run --network none --name ours "+deaf)
			d.quench("cancel", "--json", "job").exits(1).says("docker stop ours").receipt(job.Unverified)
			equal(d.box, "it lives", alive(first), true)
			d.clear()
		}
	})
}

func TestAStopRefusesNewStartsAndRelaysTheRest(t *testing.T) {
	withDocker(t, func(d docker) {
		d.write("job.sh", `trap 'docker ps > listed; docker run --detach --network none --name late `+deaf+` 2> refused; exit' TERM
			touch up; sleep 1000 & wait`)
		d.start("quench", "run", "--name", "job", "--grace", "60s", "--", "sh", "job.sh")
		d.until("the job", func() bool { return d.exists("up") })
		d.quench("cancel", "job").exits(0)
		d.untilHas("listed", "twin")
		d.untilHas("refused", "being stopped")

		// A start whose client has left is finished by Docker all the same.
		d.sh("docker create --network none --name ours " + deaf).exits(0)
		d.write("leave.py", `import os, socket, time
s = socket.socket(socket.AF_UNIX); s.connect(os.environ["DOCKER_HOST"][7:])
s.sendall(b"POST /containers/ours/start HTTP/1.1\r\nHost: d\r\nContent-Length: 0\r\n\r\n"); time.sleep(0.05)`)
		d.quench("run", "--grace", "300ms", "--", "python3", "leave.py").exits(0)
		equal(d.box, "running", d.inspect("docker", "ours", "State.Running"), "false")
	})
}

func TestAFrozenEngineGivesUnverified(t *testing.T) {
	withDocker(t, func(d docker) {
		_, first := d.script("job", runOurs+"--detach --restart always "+deaf+"; touch up; sleep 1000")
		d.until("the start", func() bool { return d.exists("up") })
		d.must(syscall.Kill(d.dockerd.PID, syscall.SIGSTOP))
		d.quench("cancel", "--json", "job").exits(1).says("did not answer").receipt(job.Unverified)
		d.quench("cancel", "--json", "docker:twin").exits(1).receipt(job.Unverified)
		d.must(syscall.Kill(d.dockerd.PID, syscall.SIGCONT))
		// Root has killed the first process by itself, which the engine then restarts.
		d.until("the engine to catch up", func() bool { return alive(first) || d.inspect("docker", "ours", "RestartCount") != "0" })
		d.quench("cancel", "--json", "job").exits(0).receipt(job.Gone)
		d.wantStopped("docker", first)
	})
}
