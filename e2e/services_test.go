//go:build linux

package e2e

// These tests show that a stop costs nobody their work: not a service's other clients, and not the job's last save.

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/sandbox"
)

// service accepts clients on the socket "sock". With an argument, it holds that file open.
const service = `import fcntl, os, socket, sys
lock = open("lock", "w"); fcntl.flock(lock, fcntl.LOCK_SH)
held = [open(name) for name in sys.argv[1:]]
s = socket.socket(socket.AF_UNIX); s.bind("sock"); os.chmod("sock", 0o777); s.listen()
open("ready", "w").write(str(os.getpid()))
while True:
    held.append(s.accept()[0])
    if "FORKS" in os.environ:
        if not os.fork(): s.close(); held[-1].recv(1)
        held.pop().close()
    open("accepted", "w").write("1")`

const client = `import ctypes, socket, sys
if sys.argv[1:]: ctypes.CDLL(None).prctl(4, 0)
s = socket.socket(socket.AF_UNIX); s.connect("sock"); s.recv(1)`

func TestAServiceIsKnownByItsClients(t *testing.T) {
	need(t, "python3")
	const serve, ready = "python3 service.py", "; until [ -e ready ]; do sleep 0.01; done; "
	asRoot(t, func(b *box) {
		b.smi("")
		for name, c := range map[string]struct {
			script         string
			outside, lives bool
		}{
			"outside client":            {"(setsid " + serve + " &)" + ready + "exec sleep 1000", true, true},
			"the job's own":             {"(setsid " + serve + " &)" + ready + "exec python3 client.py", false, false},
			"the job's own, unreadable": {"(setsid " + serve + " &)" + ready + "python3 client.py hidden; :", false, false},
			"served by a child":         {"(FORKS=1 setsid " + serve + " &)" + ready + "exec sleep 1000", true, true},
			"the command itself":        {"exec " + serve, true, false},
			"the holder of a GPU":       {"(setsid " + serve + " /dev/nvidia0 &)" + ready + "exec sleep 1000", true, false},
		} {
			for _, selection := range []string{"run", "env"} {
				bob := b.user(bobUID).in(name + selection)
				bob.write("service.py", service)
				bob.write("client.py", client)
				cancel := []string{"cancel", "--json", "a"}
				if selection == "run" {
					bob.supervise("a", "sh", "-c", c.script)
				} else {
					bob.with("JOB="+name).start("sh", "-c", c.script)
					cancel = []string{"cancel", "--json", "--yes", "--env", "JOB=" + name}
				}
				pid := bob.pid("ready")
				if c.outside {
					b.user(aliceUID).start("sh", "-c", `cd "$0" && exec python3 client.py`, bob.dir)
				}
				bob.pid("accepted")
				plan := bob.quench(append(cancel, "--dry-run")...).exits(0).receipt(job.Planned)
				receipt := bob.quench(cancel...).exits(0).receipt(job.Gone)
				for _, r := range []job.Receipt{plan, receipt} {
					named := slices.ContainsFunc(r.Spared, func(p job.Spared) bool { return p.PID == pid })
					equal(b, name+" by "+selection+" is named as spared", named, c.lives)
				}
				b.quench("sweep", "--yes").exits(0)
				equal(b, name+" by "+selection+" lives", bob.locked(), c.lives)
			}
		}
	}, twoGPUs()...)
}

func TestAJobsUnreadableAgentIsNamed(t *testing.T) {
	need(t, "ssh-agent")
	asRoot(t, func(b *box) {
		bob := b.user(bobUID)
		b.sqlite("db", "INSERT INTO runs VALUES (7, 'cancelled', NULL)")
		for _, command := range []string{"cancel --env RUN_ID=7", "sweep --db ../db --table runs --match env:RUN_ID"} {
			dir := bob.in(command[:5])
			dir.with("RUN_ID=7").start("sh", "-c", "ssh-agent -a agent; exec actor hold open")
			dir.pid("ready")
			bob.quench(append(strings.Fields(command), "--yes")...).exits(0).says("(ssh-agent)")
			dir.wantGone()
		}
	})
}

func TestTheHelperThatServesTheJobsFilesGoesLast(t *testing.T) {
	need(t, "squashfuse_ll", "mksquashfs")
	withFUSE(t, func(b *box) {
		b.alias("helper", "squashfuse_ll") // It is known by what it does, not by its name.
		b.sh("mkdir tree image; echo saved > tree/code; mksquashfs tree image.sqfs -quiet").exits(0)
		b.write("train.sh", `trap 'sleep 2; cat image/code > result; exit' TERM; echo $$ > ready; while :; do sleep 0.05; done`)
		b.supervise("t", "--grace", "1h", "sh", "-c", "helper image.sqfs image && sh train.sh")
		b.pid("ready")
		stopped := b.quench("cancel", "--json", "t").exits(0).receipt(job.Gone).Stopped
		equal(b, "the save", b.read("result"), "saved\n")
		equal(b, "the helper is asked to end", slices.ContainsFunc(stopped, func(p job.Stopped) bool {
			return strings.HasPrefix(p.Command, "helper") && p.Signal == job.Term
		}), true)
	})
}

func TestACommandThatServesFilesItselfIsAskedFirst(t *testing.T) {
	withFUSE(t, func(b *box) {
		b.supervise("t", "sh", "-c", "actor count worker & exec actor count main 9<> /dev/fuse")
		b.pid("main.ready")
		b.pid("worker.ready")
		b.quench("cancel", "t").exits(0)
		equal(b, "signals", b.read("main"), "TERM\n")
	})
}

func TestTorchrunGetsTheGrace(t *testing.T) {
	need(t, torchrun)
	asUser(t, func(b *box) {
		const ask = `from torch.distributed.launcher.api import LaunchConfig as C; print(C(1, 1, 1).shutdown_timeout)`
		python := installed("torch/bin/python")
		equal(b, "torchrun's timer", b.quench("run", "--grace", "120s", "--", python, "-c", ask).exits(0).out, "120\n")
		show := []string{"--", "sh", "-c", "echo $TORCH_ELASTIC_SHUTDOWN_TIMEOUT"}
		equal(b, "with the usual grace", b.quench(append([]string{"run"}, show...)...).out, "\n")
		nested := b.quench(append([]string{"run", "--grace", "40s", "--", "quench", "run", "--grace", "120s"}, show...)...)
		equal(b, "inside another run", nested.out, "120\n")
		own := b.with("TORCH_ELASTIC_SHUTDOWN_TIMEOUT=7").quench(append([]string{"run", "--grace", "120s"}, show...)...)
		equal(b, "the user's own", own.out, "7\n")
	})
}

// lazyService opens a GPU at SIGUSR1, and at SIGUSR2 starts a child that does.
const lazyService = `import os, signal, subprocess
def load(*_):
    os.open("/dev/nvidia0", os.O_RDONLY)
    open("loaded", "w").write(str(os.getpid()))
signal.signal(signal.SIGUSR1, load)
signal.signal(signal.SIGUSR2, lambda *_: subprocess.Popen("exec sleep 1002 7</dev/nvidia0", shell=True))
signal.signal(signal.SIGALRM, lambda *_: subprocess.Popen("setsid -f sleep 1003 7</dev/nvidia0", shell=True))
` + service

// withLazyService has start run a job that serves an outside client, and gives body the service's PID.
func withLazyService(t *testing.T, start func(*box), body func(b *box, pid int)) {
	t.Helper()
	need(t, "python3")
	asUser(t, func(b *box) {
		b.smi("")
		b.write("client.py", client)
		b.write("service.py", lazyService)
		start(b)
		pid := b.pid("ready")
		b.start("python3", "client.py")
		b.pid("accepted")
		body(b, pid)
	}, twoGPUs()...)
}

func TestASparedServiceAnswersForAGPUThatItOpensLater(t *testing.T) {
	start := func(b *box) { b.supervise("a", "sh", "-c", "python3 service.py; :") }
	withLazyService(t, start, func(b *box, pid int) {
		b.quench("cancel", "a").exits(0).says("a service")
		b.sh(fmt.Sprint("kill -USR1 ", pid)).exits(0)
		b.pid("loaded")
		b.quench("cancel", "a").exits(1).says("gpu-held")
		equal(b, "it lives", alive(pid), true)
	})
}

func TestASparedServiceAnswersForAGPUThatItOpensInTheGrace(t *testing.T) {
	const script = `trap 'read p < ready; kill -USR1 $p; until [ -s loaded ]; do :; done; exit' TERM
sleep 0.05; (python3 service.py &); sleep 1001 & wait`
	start := func(b *box) { b.with("RUN_ID=7").start("sh", "-c", script) }
	withLazyService(t, start, func(b *box, _ int) {
		b.quench("cancel", "--yes", "--env", "RUN_ID=7").exits(1).says("gpu-held")
	})
}

func TestARequeueDoesNotGiveARowTheWorkOfItsSparedService(t *testing.T) {
	const requeue = `import sqlite3; sqlite3.connect("db", isolation_level=None).execute("UPDATE runs SET status = 'queued'")`
	start := func(b *box) {
		b.sqlite("db", "INSERT INTO runs VALUES (7, 'running', NULL)")
		b.with("RUN_ID=7").start("sh", "-c", "sleep 0.05; python3 service.py; :")
	}
	withLazyService(t, start, func(b *box, pid int) {
		const table = " --db db --table runs --match env:RUN_ID"
		b.sh("quench cancel 7" + table).exits(0).says("a service")
		b.run("python3", "-c", requeue).exits(0)
		b.sh("quench sweep --yes" + table).exits(0)
		b.sh(fmt.Sprint("kill -USR2 ", pid)).exits(0)
		work := b.await("sleep 1002")
		b.sh("quench cancel 7" + table).exits(1).says("or the next attempt")
		equal(b, "the client's work lives", alive(work), true)

		b.must(syscall.Kill(pid, syscall.SIGKILL))
		b.run("python3", "-c", requeue).exits(0)
		b.sh("quench sweep --yes" + table)
		b.sh("quench cancel 7" + table).exits(1)
		equal(b, "it outlives its service", alive(work), true)
	})
}

func TestASparedServiceDoesNotKeepARequeuedRowOnTheBoard(t *testing.T) {
	need(t, "python3")
	onDatabase(t, "sqlite", func(d *database) {
		d.set(7, "'running'")
		d.write("client.py", client)
		d.write("service.py", service)
		d.with("RUN_ID=7").start("sh", "-c", "sleep 0.05; python3 service.py; :")
		pid := d.pid("ready")
		d.start("python3", "client.py")
		d.pid("accepted")
		w := d.watch("--announce")
		head := d.node("head")
		for range 2 {
			d.set(7, "'running'")
			d.untilHeld("7", 1)
			head.quench(d.args("cancel", "--wait", "1m", "7")...).exits(0)
		}
		w.stop()
		equal(d.box, "it lives", alive(pid), true)
	})
}

func TestARowLearnsOfTheServiceThatItsRunHasSpared(t *testing.T) {
	start := func(b *box) {
		b.sqlite("db", "INSERT INTO runs VALUES (7, 'running', NULL)")
		b.with("RUN_ID=7").supervise("a", "sh", "-c", "sleep 0.05; python3 service.py; :")
	}
	withLazyService(t, start, func(b *box, pid int) {
		const table = " --db db --table runs --match env:RUN_ID"
		b.sh("quench cancel 7" + table).exits(0).says("a service")
		b.sh("quench cancel 7" + table).exits(0)
		b.sh("quench sweep --yes" + table).exits(0)
		equal(b, "it lives", alive(pid), true)
	})
}

func TestARowLearnsOfTheServiceOfARunThatHasEndedFirst(t *testing.T) {
	start := func(b *box) {
		b.sqlite("db", "INSERT INTO runs VALUES (7, 'running', NULL)")
		b.with("RUN_ID=7").supervise("a", "sh", "-c", "sleep 0.05; python3 service.py; :")
	}
	withLazyService(t, start, func(b *box, pid int) {
		b.quench("cancel", "a").exits(0).says("a service")
		b.untilNoQuench()
		b.sh(fmt.Sprint("kill -USR2 ", pid)).exits(0)
		work := b.await("sleep 1002")
		b.sh("quench cancel 7 --db db --table runs --match env:RUN_ID").exits(1).says("a client's work")
		equal(b, "the client's work lives", alive(work), true)
	})
}

func TestAnEndedRunsTmuxDoesNotShelterAnotherJob(t *testing.T) {
	need(t, "tmux")
	asUser(t, func(b *box) {
		b = b.with("SHELL=/bin/sh")
		b.sqlite("db", "INSERT INTO runs VALUES (7, 'running', NULL)")
		b.supervise("a", "sh", "-c", "tmux -S socket new -d 'exec sleep 1001'; exec sleep 1002")
		b.await("sleep 1001")
		b.sh("tmux -S socket new -d 'RUN_ID=7 exec sleep 1003'; tmux -S socket new -d 'EXP=2 exec sleep 1004'").exits(0)
		ofRow, ofVariable := b.await("sleep 1003"), b.await("sleep 1004")
		b.quench("cancel", "a").exits(0)
		b.sh("quench cancel 7 --db db --table runs --match env:RUN_ID").exits(0)
		b.quench("cancel", "--yes", "--env", "EXP=2").exits(0)
		equal(b, "either lives", alive(ofRow) || alive(ofVariable), false)
	})
}

func TestAWorkerThatClaimsItsRowIsNoService(t *testing.T) {
	start := func(b *box) {
		b.sqlite("db", "INSERT INTO runs VALUES (7, 'running', NULL)")
		b.start("sh", "-c", "quench claim --pid $$ 7; exec python3 service.py")
	}
	withLazyService(t, start, func(b *box, pid int) {
		b.sh("quench cancel 7 --db db --table runs --match claim").exits(0)
		equal(b, "it lives", alive(pid), false)
	})
}

func TestTheServiceOfAJobThatClaimsItsRowIsSpared(t *testing.T) {
	id := strings.Repeat("a", 32)
	start := func(b *box) {
		b.mlflowRun(id)
		b.start("sh", "-c", "quench claim --pid $$ "+id+"; sleep 0.05; MLFLOW_RUN_ID="+id+" python3 service.py; :")
	}
	withLazyService(t, start, func(b *box, pid int) {
		b.quench("cancel", "--db", "db", "--preset", "mlflow", id).exits(0).says("a service")
		equal(b, "it lives", alive(pid), true)
	})
}

// mlflowRun makes "db" a file with one running row in MLflow's table.
func (b *box) mlflowRun(id string) {
	b.sqlite("db", "DROP TABLE runs; CREATE TABLE runs (run_uuid, status); INSERT INTO runs VALUES ('"+id+"', 'RUNNING')")
}

func TestAClaimantThatItsRunHasSparedIsNotGone(t *testing.T) {
	start := func(b *box) {
		b.sqlite("db", "INSERT INTO runs VALUES (7, 'running', NULL)")
		b.write("claimant.sh", "quench claim --pid $$ 7; exec python3 service.py")
		b.start("sh", "-c", "quench claim --pid $$ 7; quench run -- sh -c 'sh claimant.sh; :'; :")
	}
	withLazyService(t, start, func(b *box, pid int) {
		const cancel = "quench cancel 7 --db db --table runs --match claim"
		b.sh(cancel).exits(1).says("its run has spared it")
		b.sh(cancel).exits(0)
		equal(b, "it lives", alive(pid), false)
	})
}

func TestAClaimOutweighsTheShelterOfATmuxServer(t *testing.T) {
	need(t, "tmux")
	asUser(t, func(b *box) {
		id := strings.Repeat("a", 32)
		b.mlflowRun(id)
		b.write("job.sh", `tmux -S socket new -d 'exec sleep 1002' \; new-window 'quench claim --pid $$ $MLFLOW_RUN_ID; sh deaf.sh; :'
exec sleep 1003`)
		b.write("deaf.sh", "trap '' TERM HUP; exec sleep 1001")
		b.with("SHELL=/bin/sh", "MLFLOW_RUN_ID="+id).start("sh", "job.sh")
		trainer, other := b.await("sleep 1001"), b.await("sleep 1002")
		b.await("sleep 1003")
		b.quench("cancel", "--grace", "200ms", "--db", "db", "--preset", "mlflow", id).exits(0)
		equal(b, "who lives", fmt.Sprint(alive(trainer), alive(other)), "false true")
	})
}

func TestARowLearnsOfTheTmuxThatItsRunHasSpared(t *testing.T) {
	need(t, "tmux")
	asUser(t, func(b *box) {
		b.sqlite("db", "INSERT INTO runs VALUES (7, 'running', NULL)")
		b.with("RUN_ID=7", "SHELL=/bin/sh").supervise("a", "sh", "-c", "tmux -S socket new -d 'exec sleep 1001'; sleep 1002; :")
		board := b.await("sleep 1001")
		b.await("sleep 1002")
		const table = " --db db --table runs --match env:RUN_ID"
		b.sh("quench cancel 7" + table).exits(0).says("shared daemon")
		b.sh("quench cancel 7" + table).exits(0)
		b.sh("quench sweep --yes" + table).exits(0)
		equal(b, "its window lives", alive(board), true)
	})
}

func TestAServiceThatHasStartedTheTrainerMayBeTheJob(t *testing.T) {
	need(t, "python3")
	asUser(t, func(b *box) {
		b.smi("")
		b.write("client.py", client)
		b.write("service.py", "import subprocess\nsubprocess.Popen('trap \"\" TERM; exec sleep 1001 7</dev/nvidia0', shell=True)\n"+service)
		b.sh("RUN_ID=7 python3 service.py >/dev/null 2>&1 &")
		b.pid("ready")
		trainer := b.await("sleep 1001")
		b.start("python3", "client.py")
		b.pid("accepted")
		b.quench("cancel", "--yes", "--grace", "300ms", "--env", "RUN_ID=7").exits(1).says("may be the job itself")
		equal(b, "the trainer lives", alive(trainer), false)
	}, twoGPUs()...)
}

func TestARowKeepsItsDoubtAboutAServiceThatMayBeTheJob(t *testing.T) {
	start := func(b *box) {
		b.sqlite("db", "INSERT INTO runs VALUES (7, 'running', NULL)")
		b.sh("RUN_ID=7 python3 service.py >/dev/null 2>&1 &")
	}
	withLazyService(t, start, func(b *box, pid int) {
		for range 2 {
			b.sh("quench cancel 7 --db db --table runs --match env:RUN_ID").exits(1).says(fmt.Sprint("--pid ", pid))
		}
	})
}

func TestAnEarlierAttemptsTmuxDoesNotShelterTheNextOnesOrphan(t *testing.T) {
	need(t, "tmux")
	onSlurm(t, 1, slurmConf(), func(b *box) {
		const text = "#!/bin/sh\nif [ -z $SLURM_RESTART_COUNT ]; then SHELL=/bin/sh tmux -S socket new -d 'exec sleep 1001'; " +
			"else setsid -f sleep 1002; fi\nsleep 1000"
		id := strings.TrimSpace(b.run("sbatch", "--parsable", "--requeue", "-o", "/dev/null", b.write("job.sh", text)).exits(0).out)
		b.await("sleep 1001")
		b.run("scontrol", "requeuehold", id).exits(0)
		b.untilSlurmSays(id, "PENDING")
		b.with("TERM=xterm").terminal("tmux", "-S", "socket", "attach")
		b.until("the client", func() bool { return b.run("tmux", "-S", "socket", "list-clients").out != "" })
		b.quench("sweep", "--yes", "--declare-ended", "slurm:"+id).says("shared daemon")
		b.releaseAgain(id)
		orphan := b.await("sleep 1002")
		b.run("scancel", id).exits(0)
		b.untilSlurmSays(id, "CANCELLED")
		b.quench("sweep", "--yes", "--declare-ended", "slurm:"+id)
		equal(b, "the orphan lives", alive(orphan), false)
	})
}

// releaseAgain starts the next attempt of a Slurm job that is requeued and held.
func (b *box) releaseAgain(id string) {
	time.Sleep(time.Second) // slurmd refuses a launch from the second in which it revoked the last.
	b.run("scontrol", "release", id).exits(0)
	b.until("the next attempt", func() bool {
		b.run("scontrol", "update", "job="+id, "StartTime=now")
		return b.slurmState(id) == "RUNNING"
	})
}

func TestEachAttemptsOrphanIsSweptBesideTheFirstOnesDaemons(t *testing.T) {
	need(t, "ssh-agent", "sshd")
	onSlurm(t, 1, slurmConf(), func(b *box) {
		b.run("ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", "key").exits(0)
		b.must(os.MkdirAll("/run/sshd", 0o755))
		// The title of an sshd overwrites its variables. The second attempt's finds the port taken.
		sshd := "/usr/sbin/sshd -D -f /dev/null -h $PWD/key -o ListenAddress=127.0.0.1:2299 -o PidFile=none"
		script := b.write("job.sh", "#!/bin/sh\nssh-agent; setsid -f "+sshd+"; setsid -f sleep 100${SLURM_RESTART_COUNT:-0}1; sleep 1000")
		id := strings.TrimSpace(b.run("sbatch", "--parsable", "--requeue", script).exits(0).out)
		b.must(sandbox.AwaitPort("127.0.0.1:2299"))
		for attempt := range 2 {
			if attempt > 0 {
				b.releaseAgain(id)
			}
			orphan := b.await(fmt.Sprintf("sleep 100%d1", attempt))
			b.run("scontrol", "requeuehold", id).exits(0)
			b.untilSlurmSays(id, "PENDING")
			b.sweepNow().exits(0).says("shared daemon")
			equal(b, fmt.Sprint("the orphan lives of attempt ", attempt), alive(orphan), false)
		}
	})
}

func TestASweepTakesASlurmJobsDaemonOnRequestThoughLaterWorkHasItsID(t *testing.T) {
	need(t, "ssh-agent")
	onSlurm(t, 1, slurmConf(), func(b *box) {
		script := b.write("job.sh", "#!/bin/sh\nenv | grep ^SLURM > labels; ssh-agent; sleep 1000")
		id := strings.TrimSpace(b.run("sbatch", "--parsable", "-o", "/dev/null", script).exits(0).out)
		b.await("sleep 1000")
		b.quench("cancel", "slurm:"+id).exits(0).says("shared daemon")
		agent := b.await("ssh-agent")
		b.untilNextTick()
		later := b.with(strings.Fields(b.read("labels"))...).start("sleep", "1001")
		b.await("sleep 1001")
		b.quench("sweep", "--dry-run", "--settle", "0", "--include-shared").says(fmt.Sprint("would stop ", agent))
		b.quench("sweep", "--yes", "--settle", "0", "--include-shared").exits(0)
		equal(b, "the daemon lives", alive(agent), false)
		equal(b, "the later work lives", later.running(), true)
	})
}

func TestASlurmJobsServiceIsRememberedByAllOfItsAttempts(t *testing.T) {
	need(t, "python3")
	onSlurm(t, 1, slurmConf(), func(b *box) {
		b.smi("")
		b.write("client.py", client)
		b.write("service.py", lazyService)
		script := b.write("job.sh", "#!/bin/sh\nsleep 0.05; setsid -f python3 service.py; setsid -f sleep 1001; sleep 1000")
		id := strings.TrimSpace(b.run("sbatch", "--parsable", "--requeue", "-o", "/dev/null", script).exits(0).out)
		service := b.pid("ready")
		b.start("python3", "client.py")
		b.pid("accepted")
		b.run("scontrol", "requeuehold", id).exits(0)
		b.untilSlurmSays(id, "PENDING")
		b.sweepNow().says("a service")
		b.must(syscall.Kill(service, syscall.SIGUSR2))
		work := b.await("sleep 1002")
		b.run("scancel", id).exits(0)
		b.untilSlurmSays(id, "CANCELLED")
		b.sweepNow().exits(1).says("gpu-held", fmt.Sprint("--pid ", work))
		equal(b, "the client's work lives", alive(work), true)
		b.must(syscall.Kill(service, syscall.SIGKILL))
		b.until("the service to die", func() bool { return !alive(service) })
		b.sweepNow()
		equal(b, "the client's work outlives the service", alive(work), true)
	}, twoGPUs()...)
}

func TestWhatASlurmJobsServiceDetachesAfterTheEpilogIsSpared(t *testing.T) {
	need(t, "python3")
	onSlurm(t, 1, slurmConf(), func(b *box) {
		b.smi("")
		for name, c := range map[string]struct {
			end, state string
			then       func(b *box, id string) result
		}{
			"a cancel": {"scancel", "CANCELLED", func(b *box, id string) result {
				return b.quench("cancel", "--yes", "slurm:"+id)
			}},
			"a cancel and a sweep": {"scancel", "CANCELLED", func(b *box, id string) result {
				b.quench("cancel", "--yes", "slurm:"+id)
				return b.sweepNow()
			}},
			"a cancel of its attempt": {"scontrol requeuehold", "PENDING", func(b *box, id string) result {
				return b.quench("cancel", "slurm:"+id+"/earlier")
			}},
			"a second epilog": {"scancel", "CANCELLED", func(b *box, id string) result {
				return b.quench("sweep", "--yes", "--declare-ended", "slurm:"+id)
			}},
			"a sweep while it waits": {"scontrol requeuehold", "PENDING", func(b *box, _ string) result { return b.sweepNow() }},
			"a sweep once it is cancelled in the queue": {"scontrol requeuehold", "PENDING", func(b *box, id string) result {
				time.Sleep(time.Second) // Slurm's times are whole seconds.
				b.run("scancel", id).exits(0)
				b.untilSlurmSays(id, "CANCELLED")
				return b.sweepNow()
			}},
		} {
			b := b.in(strings.ReplaceAll(name, " ", "-"))
			b.write("client.py", client)
			b.write("service.py", lazyService)
			script := b.write("job.sh", "#!/bin/sh\nsleep 0.05; setsid -f python3 service.py; sleep 1000")
			id := strings.TrimSpace(b.run("sbatch", "--parsable", "--requeue", "-o", "/dev/null", script).exits(0).out)
			service := b.pid("ready")
			b.start("python3", "client.py")
			b.pid("accepted")
			b.run("sh", "-c", c.end+" "+id).exits(0)
			b.untilSlurmSays(id, c.state)
			b.quench("sweep", "--yes", "--declare-ended", "slurm:"+id).says("a service")
			time.Sleep(20 * time.Millisecond) // A start time is counted in ticks of 10 ms.
			b.must(syscall.Kill(service, syscall.SIGALRM))
			work := b.await("sleep 1003")
			c.then(b, id).exits(1).says("gpu-held", fmt.Sprint("--pid ", work))
			equal(b, "the client's work lives after "+name, alive(work), true)
			b.quench("cancel", "--yes", "--pid", fmt.Sprint(work), "--pid", fmt.Sprint(service)).exits(0)
		}
	}, twoGPUs()...)
}
