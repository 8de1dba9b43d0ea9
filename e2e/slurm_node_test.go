//go:build linux

package e2e

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/sandbox"
	"github.com/quench-run/quench/internal/skips"
)

// spread submits a job that leaves a daemon on both nodes, each in the subfolder of that node's name.
// Its script ends well as soon as its step has ended.
func (b *box) spread(folder string) (id string, n1, n2 *box) {
	b = b.in(folder)
	n1, n2 = b.in("n1"), b.in("n2")
	step := `cd $SLURMD_NODENAME; setsid -f actor hold open` + silenced + `; exec sleep 1000`
	b.write("job.sh", "#!/bin/sh\nsrun sh -c '"+step+"'\nexit 0\n")
	id = strings.TrimSpace(b.run("sbatch", "--parsable", "-N2", "job.sh").exits(0).out)
	n1.pid("ready")
	n2.pid("ready")
	return id, n1, n2
}

// wantNothingSuspended fails if any process in the sandbox is stopped.
func (b *box) wantNothingSuspended() {
	b.Helper()
	everywhere := &box{T: b.T, dir: b.dir}
	equal(b, "suspended processes", everywhere.run("pgrep", "-a", "-r", "T").out, "")
}

// wantNotCompleted checks a job that Slurm could not cancel. If its work was stopped, it must not pass for a success.
func (b *box) wantNotCompleted(id string, work *box) {
	b.Helper()
	if !work.locked() {
		b.until("the end of the job", func() bool { return b.slurmState(id) != "RUNNING" && b.slurmState(id) != "COMPLETING" })
	}
	equal(b, "recorded as completed", b.slurmState(id) == "COMPLETED", false)
}

const failingScancel = "echo 'scancel: error: Unable to contact slurm controller' >&2; exit 1"

func TestCancelGoesToASlurmJobsNodes(t *testing.T) {
	need(t, "slurmctld", "slurmd", "munged", "sbatch", "sshd", "ssh")
	asRoot(t, func(b *box) {
		head, err := sandbox.SlurmCluster(b.dir, 2)
		b.must(err)
		b.prefix = head
		_, live1, live2 := b.spread("live")
		for name, test := range map[string]func(b *box, id string, n1, n2 *box){
			"by default": func(b *box, id string, n1, n2 *box) {
				b.quench("cancel", "--json", "--grace", "200ms", "slurm:"+id).exits(0).receipt(job.Gone)
				n1.wantGone()
				n2.wantGone()
				b.untilSlurmSays(id, "CANCELLED")
			},
			"not with local on the login node": func(b *box, id string, n1, n2 *box) {
				b.quench("cancel", "--local", "--json", "--grace", "200ms", "slurm:"+id).exits(1).receipt(job.Unverified)
				n1.wantAlive()
				n2.wantAlive()
			},
			"not with local on one of them": func(b *box, id string, n1, n2 *box) {
				b.run("ssh", "n2", "quench cancel --local --json --grace 200ms slurm:"+id).exits(1).says("n1").receipt(job.Unverified)
				n1.wantAlive()
				n2.wantGone()
			},
			"a node that is not reached is unverified": func(b *box, id string, n1, n2 *box) {
				b.program("ssh", `case " $* " in *" n2 "*) exit 255 ;; esac; exec /usr/bin/ssh "$@"`)
				defer os.Remove(b.path("bin/ssh"))
				b.quench("cancel", "--via", "ssh", "--json", "--grace", "200ms", "slurm:"+id).exits(1).says("n2").receipt(job.Unverified)
				n1.wantGone()
				n2.wantAlive()
			},
			"scancel fails": func(b *box, id string, n1, _ *box) {
				b.program("scancel", failingScancel)
				defer os.Remove(b.path("bin/scancel"))
				b.quench("cancel", "--grace", "200ms", "--timeout", "2s", "slurm:"+id).exits(1).says("Unable to contact")
				b.wantNothingSuspended()
				b.wantNotCompleted(id, n1)
			},
		} {
			b.Run(name, func(t *testing.T) {
				b := &box{T: t, dir: b.dir, prefix: head}
				id, n1, n2 := b.spread(strings.ReplaceAll(name, " ", "-"))
				test(b, id, n1, n2)
			})
		}
		live1.wantAlive()
		live2.wantAlive()
	})
}

func TestACancelOfACompletingSlurmJobDoubtsTheNodesThatItHasLeft(t *testing.T) {
	need(t, "slurmctld", "slurmd", "munged", "sbatch", "sshd", "ssh")
	asRoot(t, func(b *box) {
		hold := b.write("hold", "")
		epilog := b.write("epilog", "#!/bin/sh\nwhile [ $SLURMD_NODENAME = n1 ] && [ -e "+hold+" ]; do sleep 0.1; done\n")
		head, err := sandbox.SlurmCluster(b.dir, 2, "Epilog="+epilog)
		b.must(err)
		b.prefix = head
		id, n1, n2 := b.spread("job")
		b.run("scancel", id).exits(0)
		b.until("n2 to be released", func() bool { return b.run("squeue", "-h", "-j", id, "-o", "%T %N").out == "COMPLETING n1\n" })
		b.quench("cancel", "--grace", "200ms", "slurm:"+id).exits(1).says("unverified", "cancel it again")
		n1.wantGone()
		b.must(os.Remove(hold))
		b.untilSlurmSays(id, "CANCELLED")
		b.quench("cancel", "--grace", "200ms", "slurm:"+id).exits(0)
		n2.wantGone()
	})
}

func TestAnEpilogWithoutSqueueNamesAHolderThatHasNoOwner(t *testing.T) {
	asRoot(t, func(b *box) {
		b.smi("")
		b.program("squeue", "echo 'squeue: error: Socket timed out' >&2; exit 1")
		epilog := []string{"sweep", "--declare-ended", "slurm:1", "--yes"}
		b.quench(epilog...).exits(0)
		b.sh(cleared() + " nvidia0" + silenced).exits(0)
		holder := fmt.Sprint(b.pid("ready"))
		b.quench(epilog...).exits(1).says("unverified", holder, "timed out")
		b.quench("cancel", "--pid", holder).exits(0)
	}, twoGPUs()...)
}

func TestAFailedScancelLeavesNothingSuspendedOrCompleted(t *testing.T) {
	onBothSlurms(t, slurmConf(), func(b *box) {
		o := asSlurmUser(b)
		j := o.prepareJob("job", "actor hold open; exit 0")
		id := o.submit(j.box)
		j.awaitStart()
		b.program("scancel", failingScancel)
		o.quench("cancel", "--grace", "200ms", "--timeout", "2s", "slurm:"+id).exits(1).says("Unable to contact")
		b.wantNothingSuspended()
		b.wantNotCompleted(id, j.in("main"))
	})
}

// installOnNode puts quench and the test's own programs where Slurm's scripts look for them.
func (b *box) installOnNode() {
	b.must(syscall.Mount(b.in("bin").dir, "/usr/local/bin", "", syscall.MS_BIND, ""))
	b.must(os.Symlink(os.Getenv(binVar)+"/quench", b.path("bin/quench")))
	b.program("logger", "cat >>"+b.path("syslog"))
}

// withEpilog configures the shipped epilog, and two GPUs for jobs to ask for.
// While the file "no-epilog" exists, Slurm is on its own.
func withEpilog(b *box) []string {
	b.installOnNode()
	b.write("gres.conf", "Name=gpu File=/dev/nvidia[0-1]\n")
	shipped := os.Getenv(binVar) + "/packaging/slurm/epilog.sh"
	epilog := b.write("epilog", fmt.Sprintf("#!/bin/sh\n[ -e %s ] || exec %s\n", b.path("no-epilog"), shipped))
	return []string{"Epilog=" + epilog, "GresTypes=gpu", "NodeName=DEFAULT Gres=gpu:2"}
}

// drainReason is why the node is drained, or "" if it is not.
func (b *box) drainReason() string {
	b.Helper()
	state, reason, _ := strings.Cut(b.run("sinfo", "-h", "-N", "-p", "main", "-o", "%T %E").exits(0).out, " ")
	if !strings.HasPrefix(state, "drain") {
		return ""
	}
	return reason
}

func (b *box) wantDrainedFor(texts ...string) {
	b.Helper()
	for _, text := range texts {
		if reason := b.drainReason(); !strings.Contains(reason, text) {
			b.Fatalf("the node is drained for %q, which does not say %q\n%s", reason, text, b.read("syslog"))
		}
	}
}

func (b *box) wantNotDrained() {
	b.Helper()
	equal(b, "the reason for a drain\n"+b.read("syslog"), b.drainReason(), "")
}

func TestTheSlurmEpilogTakesTheJobsOwnTmux(t *testing.T) {
	need(t, "tmux")
	onBothSlurms(t, withEpilog, func(b *box) {
		b.smi(`lives job/window && used0=4000 apps="GPU-aaaa, $(cat job/window/ready), 4000\n"`)
		o := asSlurmUser(b)
		o.box = o.with("SHELL=/bin/sh")
		const tmux = "tmux -S socket new-session -d 'exec actor hold open"
		mine := o.in("mine")
		mine.sh(tmux + "'").exits(0)
		mine.pid("ready")

		b.write("no-epilog", "")
		left := o.launchJob("left", survivor{"window", tmux + "'"})
		o.end(left)
		b.must(os.Remove(b.path("no-epilog")))

		j := o.launchJob("job", survivor{"window", tmux + " nvidia0'"})
		server := b.parentOf(j.in("window").pid("ready"))

		o.remove(j.id)
		b.untilSlurmSays(j.id, "CANCELLED")
		b.wantNotDrained()
		j.wantAll((*box).wantGone)
		equal(b, "the job's tmux lives", alive(server), false)

		// The tmux of any other job stays until it is asked for.
		left.wantSurvivors((*box).wantAlive)
		o.quench("show", left.name).exits(0).says("tmux")
		o.sweepNow("--include-shared").exits(0).says(left.name)
		left.wantSurvivors((*box).wantGone)
		mine.wantAlive()
	}, twoGPUs()...)
}

// The node's name in Slurm, n1, is not its host name.
func TestAJobsTmuxIsItsOwnOnlyIfSlurmSaysThatItsUserHasNoOtherJob(t *testing.T) {
	need(t, "tmux")
	onBothSlurms(t, slurmConf(), func(b *box) {
		o := asSlurmUser(b)
		o.box = o.with("SHELL=/bin/sh")
		j := o.launchJob("job", survivor{"window", "tmux -S socket new-session -d 'exec actor hold open'"})
		o.sh("salloc --no-shell -n1 -J other").exits(0)
		o.end(j)
		epilog := []string{"sweep", "--declare-ended", j.name, "--user", "all", "--yes", "--dry-run"}
		onNode := b.with("SLURMD_NODENAME=n1")
		onNode.quench(epilog...).says("shared daemon")

		// A cancelled job goes on while its script saves.
		o.write("saves.sh", "#!/bin/sh\ntrap 'touch saving' TERM; touch up; until [ -e saved ]; do sleep 0.1; done")
		o.sh("sbatch -J other -o /dev/null saves.sh").exits(0)
		b.until("the script", func() bool { return o.exists("up") })
		o.sh("scancel -n other").exits(0)
		b.until("the save", func() bool { return o.exists("saving") })
		onNode.quench(epilog...).says("shared daemon")

		o.write("saved", "")
		b.until("the end of the other jobs", func() bool { return b.run("squeue", "-h").out == "" })
		onNode.quench(epilog...).omits("shared daemon").says("tmux")

		b.program("squeue", "echo Socket timed out >&2; exit 1")
		onNode.quench(epilog...).says("shared daemon")
	})
}

func TestTheSlurmEpilogDrainsForAnUnmarkedHolderOfTheJobsGPU(t *testing.T) {
	onBothSlurms(t, withEpilog, func(b *box) {
		b.smi(`[ -e other/holder/ready ] && used1=4000 apps="GPU-bbbb, $(cat other/holder/ready), 4000\n"
[ -e own/holder/ready ] && used0=4000 apps="${apps}GPU-aaaa, $(cat own/holder/ready), 4000\n"`)
		o := asSlurmUser(b)
		o.box = o.with("SBATCH_GRES=gpu:1")
		// Each job is alone on the node, and so is given the first GPU.
		end := func(folder, node string) int {
			j := o.launchJob(folder, survivor{"holder", cleared() + " " + node + silenced})
			o.end(j)
			return j.in("holder").pid("ready")
		}
		end("other", "nvidia1")
		b.wantNotDrained()
		holder := end("own", "nvidia0")
		b.wantDrainedFor(fmt.Sprint(holder), "actor")
	}, twoGPUs()...)
}

func TestASlurmJobsOutputTiesAnOrphanToItAfterBeingMoved(t *testing.T) {
	onSlurm(t, 1, slurmConf(), func(b *box) {
		o := asSlurmUser(b)
		j := o.launchJob("job", writer())
		j.sh("mv slurm-*.out moved.out").exits(0)
		o.quench("cancel", "--grace", "200ms", j.name).exits(0)
		j.in("writer").wantGone()
	})
}

// checkHealth runs the shipped health check as slurmd does.
func (b *box) checkHealth(env ...string) {
	b.Helper()
	b.with(append(env, "SLURMD_NODENAME=n1")...).run(os.Getenv(binVar) + "/packaging/slurm/healthcheck.sh")
}

func withHealthCheck(b *box) []string {
	b.installOnNode()
	return nil
}

func TestTheSlurmHealthCheckDrainsForAnUnkillableProcess(t *testing.T) {
	if _, err := os.Stat("/dev/fuse"); err != nil {
		skips.Because(t, "there is no /dev/fuse")
	}
	onSlurm(t, 1, withHealthCheck, func(b *box) {
		b.checkHealth()
		b.wantNotDrained()
		server, mount := b.hungMount("stuck")
		defer server.kill()
		stuck := b.start("cat", mount+"/f")
		b.pid("stuck/asked")
		stuck.signal(syscall.SIGKILL)
		b.why(stuck.pid, job.CauseUninterruptible)
		b.checkHealth()
		b.wantDrainedFor(fmt.Sprint(stuck.pid), "cat")
	})
}

func TestTheSlurmHealthCheckDrainsForASickGPUOrAStray(t *testing.T) {
	need(t, "tmux")
	onBothSlurms(t, withHealthCheck, func(b *box) {
		const strays = "QUENCH_DRAIN_STRAYS=1"
		b.smi(`[ -e job/holder/ready ] && used0=4000 apps="GPU-aaaa, $(cat job/holder/ready), 4000\n"
[ -e job/window/ready ] && used0=8000 apps="${apps}GPU-aaaa, $(cat job/window/ready), 4000\n"
[ -e crashed ] && used0=9000 apps="${apps}GPU-aaaa, 99999, 1000\n"
[ -e stray/ready ] && used1=4000 apps="${apps}GPU-bbbb, $(cat stray/ready), 4000\n"
[ -e lost ] && { echo "Unable to determine the device handle for GPU0000:0F:00.0: Unknown Error"; exit 15; }`)
		o := asSlurmUser(b)
		o.box = o.with("SHELL=/bin/sh")
		inItsTmux := `tmux -S socket new -d "exec env -i $(command -v actor) hold open nvidia0"`
		j := o.launchJob("job", survivor{"holder", "setsid -f actor hold open nvidia0"}, survivor{"window", inItsTmux})
		b.checkHealth(strays)
		b.wantNotDrained()

		// A crashed trial's memory, which a process that has only opened the GPU may be keeping.
		o.hold("fork", "open", "nvidia0")
		b.write("crashed", "")
		b.checkHealth()
		b.wantNotDrained()
		b.must(os.Remove(b.path("crashed")))

		stray := o.hold("stray", "open", "nvidia1")
		b.checkHealth()
		b.wantNotDrained()
		b.checkHealth(strays)
		b.wantDrainedFor(fmt.Sprint(stray), "actor")

		b.run("scontrol", "update", "NodeName=n1", "State=RESUME").exits(0)
		b.wantNotDrained()
		b.write("lost", "")
		b.checkHealth()
		b.wantDrainedFor("GPU")
		b.in("stray").wantAlive()
		j.wantAll((*box).wantAlive)
	}, twoGPUs()...)
}

func TestAnEpilogSeesAHolderInTheTmuxOfAnEarlierJob(t *testing.T) {
	need(t, "tmux")
	asUser(t, func(b *box) {
		b.smi("")
		job := func(id string) *box { return b.with("SHELL=/bin/sh", "PBS_JOBID="+id+".srv", "PBS_JOBCOOKIE="+id) }
		job("1").sh("tmux -S socket new -d 'exec sleep 1000'").exits(0)
		job("2").hold("second", "open")
		b.quench("sweep", "--declare-ended", "pbs:1.srv", "--yes").exits(0).says("shared daemon")
		job("2").sh("tmux -S socket new -d 'exec actor hold open nvidia0'").exits(0)
		b.pid("ready")
		b.quench("sweep", "--declare-ended", "pbs:2.srv", "--yes").exits(1).says("gpu-held", "beneath a daemon of pbs:1")
		b.wantAlive()
		b.sh("tmux -S socket kill-server").exits(0)
	}, twoGPUs()...)
}

func TestAnEpilogThatNamesAPartOfAJobWithoutPartsIsUnverified(t *testing.T) {
	asUser(t, func(b *box) {
		work := b.in("job")
		work.with("PBS_JOBID=1.srv", "PBS_JOBCOOKIE=1").start("actor", "hold", "open")
		work.pid("ready")
		b.quench("sweep", "--declare-ended", "pbs:1.srv.undefined", "--yes").exits(1).says("unverified", "pbs:1.srv has processes")
		b.quench("sweep", "--declare-ended", "pbs:1.srv/earlier", "--yes").exits(2).says("a whole job")
		work.wantAlive()
		b.quench("sweep", "--declare-ended", "pbs:1.srv", "--yes").exits(0)
		work.wantGone()
	})
}

func TestAnEpilogLeavesAnotherClustersJobOfTheSameID(t *testing.T) {
	asRoot(t, func(b *box) {
		start := func(cluster string) *box {
			work := b.in(cluster)
			work.with("SLURM_JOB_ID=1", "SLURMD_NODENAME=n1", "SLURM_CLUSTER_NAME="+cluster).start("actor", "hold", "open")
			work.pid("ready")
			return work
		}
		ours, theirs := start("ours"), start("theirs")
		b.with("SLURM_CLUSTER_NAME=ours").quench("sweep", "--declare-ended", "slurm:1", "--yes").exits(0)
		ours.wantGone()
		theirs.wantAlive()
	})
}

func TestTheEpilogKnowsARequeuedAttemptsOutputThroughALink(t *testing.T) {
	onBothSlurms(t, withEpilog, func(b *box) {
		b.smi("")
		work := b.in("real")
		b.must(os.Symlink(work.path(""), b.path("link")))
		script := "cd real; (setsid env -i \"$(command -v actor)\" hold open &); sleep 1000"
		id := strings.TrimSpace(b.run("sbatch", "--parsable", "--requeue", "-o", "link/%j.out", "--wrap", script).exits(0).out)
		leftover := work.pid("ready")
		time.Sleep(2 * time.Second) // Slurm's times are whole seconds.
		b.run("scontrol", "requeuehold", id).exits(0)
		b.until("the leftover to go", func() bool { return !alive(leftover) })
	}, twoGPUs()...)
}

func TestARequeuedSlurmTaskIsFoundAmongTheWaitingOnes(t *testing.T) {
	// Every client prints an error about this line, and works all the same.
	onBothSlurms(t, slurmConf("PartitionName=p Nodes=n1 AllowAccounts=a DenyAccounts=b"), func(b *box) {
		b.smi("")
		script := "(setsid env -i \"$(command -v actor)\" hold open &); sleep 1000"
		array := strings.TrimSpace(b.run("sbatch", "--parsable", "--requeue", "--array=1-5%1", "--wrap", script).exits(0).out)
		b.pid("ready")
		time.Sleep(2 * time.Second) // Slurm's times are whole seconds.
		b.run("scontrol", "hold", array)
		b.run("scontrol", "requeuehold", array+"_1").exits(0)
		b.until("every task to wait", func() bool {
			return b.run("squeue", "-h", "--array", "-o", "%T%N").out == strings.Repeat("PENDING\n", 5)
		})
		b.quench("cancel", "--grace", "200ms", "slurm:"+array+"_3").exits(0)
		b.wantAlive()
		b.quench("cancel", "--grace", "200ms", "slurm:"+array+"_1").exits(0)
		b.wantGone()
	}, twoGPUs()...)
}

func TestASweepAsksSlurmAboutAHolderWithoutLabels(t *testing.T) {
	onBothSlurms(t, slurmConf(), func(b *box) {
		b.smi("")
		stranger := b.in("stranger")
		stranger.sh(`setpriv --reuid=4242 env -i setsid -f "$(command -v sleep)" 1000 > log 2>&1`).exits(0)
		script := "(setsid env -i \"$(command -v actor)\" hold open nvidia0 &); sleep 1000"
		id := strings.TrimSpace(b.run("sbatch", "--parsable", "--wrap", script).exits(0).out)
		b.pid("ready")
		time.Sleep(2 * time.Second) // Slurm's times are whole seconds.
		b.run("scancel", id).exits(0)
		b.untilSlurmSays(id, "CANCELLED")

		b.program("squeue", "echo 'squeue: error: Socket timed out' >&2; exit 1")
		b.sweepNow().exits(0).says("could not say whether an ended job has left it")
		// This node has lost its directory service, but the controller has not.
		b.program("squeue", `case $* in *--user=*) echo 'squeue: error: Invalid user: 0' >&2 ;; *) exec /usr/bin/squeue "$@" ;; esac`)
		b.quench("sweep", "--dry-run", "--settle", "0").exits(0).says("would stop")
		b.must(os.Remove(b.path("bin/squeue")))
		b.sweepNow().exits(0)
		b.wantGone()
	}, twoGPUs()...)
}

func TestASweepNamesAJobThatIsRequeuedWhileItWaits(t *testing.T) {
	onSlurm(t, 2, slurmConf(), func(b *box) {
		id, leftover := b.sbatch("--requeue")
		time.Sleep(2 * time.Second) // Slurm's times are whole seconds.
		b.run("scancel", id).exits(0)
		b.untilSlurmSays(id, "CANCELLED")
		// The job is requeued just before the second question, which a sweep asks once it has waited.
		b.program("squeue", `[ ! -e "$HOME/asked" ] || scontrol requeuehold `+id+`; touch "$HOME/asked"; exec /usr/bin/squeue "$@"`)
		b.sweepNow().exits(1).says("requeued meanwhile")
		leftover.wantAlive()
		b.sweepNow().exits(0)
		leftover.wantGone()
	})
}

func TestCancelOnAJobsNodesLetsSrunsTasksSave(t *testing.T) {
	onBothSlurms(t, slurmConf(), func(b *box) {
		b.write("task.sh", "trap 'sleep 2; echo saved > saved; exit' TERM; sleep 1001 & wait")
		id := strings.TrimSpace(b.run("sbatch", "--parsable", "--wrap", "timeout 1h srun sh task.sh").exits(0).out)
		b.await("sleep 1001")
		b.quench("cancel", "--hostfile", b.write("hosts", sandbox.Host+"\n"), "slurm:"+id).exits(0)
		equal(b, "the checkpoint", b.read("saved"), "saved\n")
	})
}

func TestCancelTakesASlurmTaskThatHasWipedItsVariables(t *testing.T) {
	onBothSlurms(t, slurmConf("KillWait=300"), func(b *box) {
		for folder, start := range map[string]string{"script": "exec", "step": "srun"} {
			work := b.in(folder)
			task := work.write("task.sh", "#!/bin/sh\ntrap '' TERM\nexec env -i \"$(command -v actor)\" hold open"+silenced)
			id := strings.TrimSpace(work.run("sbatch", "--parsable", "--wrap", start+" "+task).exits(0).out)
			pid := work.pid("ready")
			b.quench("cancel", "--dry-run", "slurm:"+id).exits(0).says(fmt.Sprint(pid))
			b.quench("cancel", "--grace", "200ms", "slurm:"+id).exits(0)
			work.wantGone()
		}
	})
}

func TestATrainerThatIsTypedIntoAJobsTmuxIsNotGone(t *testing.T) {
	need(t, "tmux")
	asUser(t, func(b *box) {
		inJob := b.with("SHELL=/bin/bash", "PBS_JOBID=1.srv", "PBS_JOBCOOKIE=1")
		inJob.sh(`tmux -S socket new -d; tmux -S socket send-keys "nohup $(command -v actor) hold open neuron0 &" Enter`).exits(0)
		b.pid("ready")
		// Another job keeps the server from being taken for the first one's own.
		b.with("PBS_JOBID=2.srv", "PBS_JOBCOOKIE=2").hold("second", "open")
		epilog := []string{"sweep", "--declare-ended", "pbs:1.srv", "--grace", "200ms", "--yes"}
		b.quench(epilog...).exits(1).says("gpu-held")
		b.wantAlive()
		b.quench(append(epilog, "--include-shared")...).exits(0)
		b.wantGone()
	}, "neuron0")
}

func TestTheCancelOfOnePartOfAHeterogeneousJobLeavesTheOther(t *testing.T) {
	need(t, "slurmctld", "slurmd", "munged", "sbatch", "sshd", "ssh")
	asRoot(t, func(b *box) {
		head, err := sandbox.SlurmCluster(b.dir, 2)
		b.must(err)
		b.prefix = head
		first, second := b.in("n1"), b.in("n2")
		step := `sh -c 'cd $SLURMD_NODENAME; setsid -f actor hold open` + silenced + `; exec sleep 1000' &`
		b.write("job.sh", "#!/bin/sh\nsrun --het-group=0 "+step+"\nsrun --het-group=1 "+step+"\nwait\n")
		id := strings.TrimSpace(b.run("sbatch", "--parsable", "-w", "n1", ":", "-w", "n2", "job.sh").exits(0).out)
		first.pid("ready")
		second.pid("ready")

		b.quench("cancel", "--json", "--grace", "200ms", "slurm:"+id+"+1").exits(0).receipt(job.Gone)
		second.wantGone()
		first.wantAlive()
		b.wantNothingSuspended()
		b.quench("cancel", "--json", "--grace", "200ms", "slurm:"+id).exits(0).receipt(job.Gone)
		first.wantGone()
	})
}

func TestANodeWithNoMarkedProcessNamesTheJobsLikelyHolder(t *testing.T) {
	need(t, "slurmctld", "slurmd", "munged", "sbatch", "sshd", "ssh")
	asRoot(t, func(b *box) {
		b.smi("")
		head, err := sandbox.SlurmCluster(b.dir, 2)
		b.must(err)
		b.prefix = head
		holder := "env -i setsid -f " + os.Getenv(binVar) + "/actor hold open nvidia0" + silenced
		// Slurm kills the script's group at its end, which the holder must have left by then.
		const awaitHolder = "; until [ -e ready ]; do sleep 0.05; done\n"
		b.write("job.sh", "#!/bin/sh\ncd "+b.in("n1").dir+"; "+holder+awaitHolder)
		id := strings.TrimSpace(b.run("sbatch", "--parsable", "--wait", "-w", "n1", "job.sh").exits(0).out)
		b.in("n1").pid("ready")
		b.quench("cancel", "--grace", "200ms", "slurm:"+id).exits(1).says("no mark ties it", "gpu-held")
		b.in("n1").wantAlive()
	}, twoGPUs()...)
}

func TestNoPendingSlurmJobOrTaskStartsDuringItsCancel(t *testing.T) {
	need(t, "slurmctld", "slurmd", "munged", "sbatch", "sshd", "ssh")
	asRoot(t, func(b *box) {
		head, err := sandbox.SlurmCluster(b.dir, 2)
		b.must(err)
		b.prefix = head
		b.write("job.sh", "#!/bin/sh\nsetsid -f actor count got$SLURM_ARRAY_TASK_ID"+silenced+"\nsleep 1000\n")
		id := strings.TrimSpace(b.run("sbatch", "--parsable", "--array=0-3%1", "-w", "n1", "job.sh").exits(0).out)
		trainer := b.pid("got0.ready")
		next := strings.TrimSpace(b.run("sbatch", "--parsable", "--dependency=afterany:"+id, "job.sh").exits(0).out)
		cancel := b.start("quench", "cancel", "--json", "--grace", "1h", "slurm:"+id, "slurm:"+next)
		b.untilHas("got0", "TERM")
		equal(b, "pending in the grace", b.run("squeue", "-h", "--states=PENDING").exits(0).out, "")
		b.run("ssh", "n1", "kill -9 "+strconv.Itoa(trainer))
		cancel.wait().exits(0).receipt(job.Gone)
		b.wantGone()
	})
}

func TestTheCancelOfOnePendingSlurmTaskLeavesTheOthers(t *testing.T) {
	need(t, "slurmctld", "slurmd", "munged", "sbatch", "sshd", "ssh")
	asRoot(t, func(b *box) {
		head, err := sandbox.SlurmCluster(b.dir, 2)
		b.must(err)
		b.prefix = head
		running, _, _ := b.spread("running")
		array := strings.TrimSpace(b.run("sbatch", "--parsable", "--hold", "--array=0-3", "--wrap=true").exits(0).out)
		b.quench("cancel", "--grace", "200ms", "slurm:"+running, "slurm:"+array+"_2").exits(0)
		equal(b, "pending", b.run("squeue", "-h", "-r", "--states=PENDING", "-o", "%K").out, "0\n1\n3\n")
	})
}
