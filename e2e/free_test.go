//go:build linux

package e2e

import (
	_ "embed"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
)

var (
	//go:embed testdata/gpu_job.py
	gpuJobScript string
	//go:embed testdata/notebook.py
	notebookScript string
)

const jupyterPython = "jupyter/bin/python"

// gpuJobs installs the script for jobs, and a driver that lists them. It returns the script's path.
func (b *box) gpuJobs() string {
	b.in("rows")
	b.must(os.Chmod(b.write("smi.log", ""), 0o666))
	b.smi(`for row in rows/*; do
	[ -s "$row" ] && ! flock . flock -n "$row" true || continue
	apps="$apps$(cat "$row")\n"
	case $(cat "$row") in GPU-aaaa*) used0=$((used0 + 9000)) ;; *) used1=$((used1 + 9000)) ;; esac
done
[ -e gpu-busy ] || export NVML_IDLE=1`)
	return b.write("gpu_job.py", gpuJobScript)
}

// bystanders starts a nohup job of this user's, whose shell has exited, and an orphan of root's.
func (b *box) bystanders(script string) (user *box, all []*box) {
	user = b.nobody()
	nohup, theirs := user.in("nohup"), b.in("theirs")
	nohup.sh("nohup python3 " + script + " alone >/dev/null 2>&1 &").exits(0)
	nohup.pid("ready0")
	trainer := theirs.start("python3", script, "loaders")
	theirs.pid("ready0")
	trainer.kill()
	return user, []*box{nohup, theirs}
}

func (b *box) jobWith(pid int) report.JobRow {
	b.Helper()
	jobs := b.jobs()
	i := slices.IndexFunc(jobs, func(j report.JobRow) bool { return slices.Contains(j.PIDs, pid) })
	if i < 0 {
		b.Fatalf("pid %d is in none of %+v", pid, jobs)
	}
	return jobs[i]
}

func (b *box) free(args ...string) report.Freed {
	b.Helper()
	return decode[report.Freed](b.quench(append([]string{"free", "--yes", "--json"}, args...)...).exits(0))
}

func TestFreeTakesWorkersOnlyOnceTheirLauncherIsDead(t *testing.T) {
	need(t, "python3")
	t.Parallel()
	for _, how := range []string{"torchrun", "spawn", "fork", "forkserver", "later-forkserver"} {
		t.Run(how, func(t *testing.T) {
			if how == "torchrun" || how == "later-forkserver" {
				need(t, torchrun)
			}
			asRoot(t, func(b *box) {
				script := b.gpuJobs()
				user, bystanders := b.bystanders(script)
				command := []string{"python3", script, how}
				if how == "later-forkserver" {
					command = []string{installed("torch/bin/python"), script, "forkserver"}
				}
				if how == "torchrun" {
					command = []string{installed(torchrun), "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--max-restarts", "3", script, "rank"}
				}
				start := func(name string) (*box, *proc) {
					dir := user.in(name)
					launcher := dir.start(command...)
					first, second := dir.pid("ready0"), dir.pid("ready1")
					j := user.jobWith(first)
					equal(b, "one healthy job", fmt.Sprint(j.ID, j.Name, j.Orphan, slices.Contains(j.PIDs, second)), fmt.Sprint(job.PIDJob(launcher.pid), "gpu_job.py", false, true))
					return dir, launcher
				}

				healthy, launcher := start("healthy")
				user.quench("gpu").exits(0).omits("quench cancel")
				equal(b, "stopped", len(user.free().Stopped), 0)
				user.quench("cancel", "--gpu", "1", "--yes").exits(0)
				launcher.wait()
				healthy.wantGone()

				orphans, launcher := start("orphans")
				launcher.kill()
				j := user.jobWith(orphans.pid("ready0"))
				equal(b, "one orphan", fmt.Sprint(j.Orphan, j.Verdict, slices.Contains(j.PIDs, orphans.pid("ready1"))), fmt.Sprint(true, job.Unknown, true))
				for _, args := range [][]string{{"sweep", "--yes"}, {"kill", "nothing"}, {"kill", "--dry-run", "nothing"}, {"gpu"}} {
					user.quench(args...).exits(0).says(j.ID, "quench free")
				}
				user.quench("free", "--dry-run").exits(0).says("would stop", j.Why, "no sign")
				user.quench("free").exits(2).says("--yes")
				orphans.wantAlive()

				freed := user.free("1")
				equal(b, "freed", fmt.Sprint(*freed.GPUFreed/mib, len(freed.Free), *freed.Free[0].Free/mib), "18000 1 40960")
				orphans.wantGone()
				for _, kept := range bystanders {
					kept.wantAlive()
				}
			}, twoGPUs()...)
		})
	}
}

func TestADaemonThatHasHadAPoolIsNoWorker(t *testing.T) {
	need(t, "python3")
	asUser(t, func(b *box) {
		b.run("python3", b.gpuJobs(), "daemon").exits(0)
		b.pid("ready0")
		equal(b, "stopped", len(b.free().Stopped), 0)
		b.wantAlive()
	}, twoGPUs()...)
}

func TestTheWorkersOfAKilledTrainer(t *testing.T) {
	need(t, "python3")
	asRoot(t, func(b *box) {
		script := b.gpuJobs()
		user, bystanders := b.bystanders(script)
		orphan := func(name string) (*box, string) {
			dir := user.in(name)
			dir.start("sh", "-c", "python3 "+script+" loaders & exec sleep 1000") // The trainer stays defunct.
			pid := dir.pid("ready0")
			b.must(syscall.Kill(pid, syscall.SIGKILL))
			b.until("the trainer to die", func() bool { return !hasThreads(pid) })
			return dir, strconv.Itoa(pid)
		}
		dir, pid := orphan("by-pid")
		heirs := user.jobs()[1]
		equal(b, "the job", fmt.Sprint(len(heirs.PIDs), *heirs.GPUBytes/mib, heirs.Why), "3 9000keeps the GPU memory of pid "+pid+", which is dead")
		user.quench("why", pid).exits(0).says(fmt.Sprint("kept by pid ", heirs.PIDs[0]), "cancel --pid "+pid)
		user.quench("cancel", "--pid", pid).exits(0).says("3 processes stopped, 8.8 GiB").omits("already gone")
		dir.wantGone()
		user.quench("cancel", "--pid", pid).exits(0).says("already gone")
		user.quench("cancel", "--timeout", "1s", "--pid", bystanders[1].read("ready0")).exits(1).says("the driver lists its memory")

		dir, _ = orphan("by-id")
		user.quench("cancel", user.jobs()[1].ID).exits(0)
		dir.wantGone()

		dir, _ = orphan("suspended")
		heirs = user.jobs()[1]
		for _, heir := range heirs.PIDs {
			b.must(syscall.Kill(heir, syscall.SIGSTOP))
			b.until("it to stop", func() bool { return state(heir) == "T" })
		}
		user.quench("free", "--yes").exits(0).says("is suspended")
		user.quench("ls").says("suspended").omits("ORPHAN")
		for _, heir := range heirs.PIDs {
			b.must(syscall.Kill(heir, syscall.SIGCONT))
		}
		b.quench("doctor").says("quench free --user nobody")
		b.quench("free", "--dry-run").exits(0).says("quench free --user nobody")
		user.quench("free", "--user", "root", "--yes").exits(2).says("only root")
		b.quench("free", "--user", "nobody", "--yes").exits(0).says("GPU 1: 40.0 GiB of 40.0 GiB free\n")
		dir.wantGone()
		for _, kept := range bystanders {
			kept.wantAlive()
		}
	}, twoGPUs()...)
}

func TestAJupyterKernel(t *testing.T) {
	need(t, jupyterPython, "python3")
	asRoot(t, func(b *box) {
		user, bystanders := b.bystanders(b.gpuJobs())
		python, lab := installed(jupyterPython), user.in("lab")
		lab = lab.with("PYTHONPATH="+b.dir, "PATH="+strings.TrimSuffix(python, "/python")+":"+os.Getenv("PATH"))
		server := lab.start(python, "-m", "jupyter_server", "--ServerApp.sock=sock", "--IdentityProvider.token=t")
		b.until("the server", func() bool { return lab.exists("sock") })
		// A kernel leaves by itself when its server has died, unless it is in a call that keeps Python's lock.
		const cell = "import ctypes, os, gpu_job; gpu_job.use_gpu(1); print(os.getpid(), file=open('ready', 'w'), flush=True); ctypes.PyDLL(None).sleep(1000)"
		lab.run(python, b.write("notebook.py", notebookScript), cell).exits(0)
		kernel := user.jobWith(lab.pid("ready"))
		equal(b, "a healthy kernel", fmt.Sprint(kernel.Name, kernel.Orphan, slices.Contains(kernel.PIDs, server.pid)), "demo.ipynbfalse false")
		user.quench("ls").says("[demo.ipynb]")
		user.quench("cancel", "--gpu", "1", "--dry-run").says(fmt.Sprint("quench cancel --pid ", server.pid), "shut the kernel down")
		equal(b, "stopped", len(user.free().Stopped), 0)

		server.kill()
		equal(b, "freed", *user.free("--grace", "1s").GPUFreed, 9000*mib)
		lab.wantGone()
		for _, kept := range bystanders {
			kept.wantAlive()
		}
	}, twoGPUs()...)
}

func TestFreeTakesLeftoversOnTheGPUsThatItIsGiven(t *testing.T) {
	need(t, "python3")
	asUser(t, func(b *box) {
		script := b.gpuJobs()
		for _, name := range []string{"old", "live"} {
			b.in(name).supervise(name, "python3", script, "alone")
			b.in(name).pid("ready0")
		}
		b.in("cpu").supervise("cpu", "actor", "launch", "plain")
		b.in("cpu").pid("ready")
		b.killKeepers("old")
		b.killKeepers("cpu")
		b.quench("free", "2", "--yes").exits(2).says("GPU-bbbb")
		b.quench("free", "0,", "--yes").exits(2).says("empty")
		equal(b, "stopped", len(b.free("GPU-bbbb").Stopped), 0)

		term := b.terminal("quench", "free", "1,0")
		term.shows("is a leftover")
		term.shows("is wanted")
		term.shows("Stop them?")
		term.press("y\n")
		term.wait().exits(0)
		term.shows("GPU 0: 31.2 GiB of 40.0 GiB free")
		b.in("old").wantGone()
		equal(b, "teardown", b.in("old").read("teardown") != "", true)
		b.in("cpu").wantAlive()
		b.quench("cancel", "--gpu", "all", "--yes").exits(0)
		b.in("live").wantGone()
	}, twoGPUs()...)
}

func TestAParentThatWillStartTheJobAgainLivesAndIsNamed(t *testing.T) {
	need(t, "python3")
	asUser(t, func(b *box) {
		loop := b.start("sh", "-c", "while :; do timeout 1000 python3 "+b.gpuJobs()+" alone; sleep 1000; done")
		b.pid("ready0")
		b.quench("cancel", "--gpu", "0,1", "--yes").exits(0).says(fmt.Sprint("quench cancel --pid ", loop.pid))
		equal(b, "the loop lives", loop.running(), true)
	}, twoGPUs()...)
}
