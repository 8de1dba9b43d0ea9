//go:build linux

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
	"github.com/quench-run/quench/internal/sandbox"
)

func onSlurm(t *testing.T, nodes int, conf func(*box) []string, body func(*box), devices ...string) {
	need(t, "slurmctld", "slurmd", "munged", "sbatch")
	asRoot(t, func(b *box) {
		b.must(sandbox.Slurm(b.dir, nodes, conf(b)...))
		body(b)
	}, devices...)
}

// onNewSlurm is onSlurm with version 24.11 in place of 22.05.
func onNewSlurm(t *testing.T, nodes int, conf func(*box) []string, body func(*box), devices ...string) {
	onTrixie(t, func(b *box) {
		b.must(sandbox.Slurm(b.dir, nodes, conf(b)...))
		body(b)
	}, devices...)
}

type slurmVersion func(t *testing.T, nodes int, conf func(*box) []string, body func(*box), devices ...string)

func onBothSlurms(t *testing.T, conf func(*box) []string, body func(*box), devices ...string) {
	t.Parallel()
	t.Run("22.05", func(t *testing.T) { onSlurm(t, 1, conf, body, devices...) })
	t.Run("24.11", func(t *testing.T) { onNewSlurm(t, 1, conf, body, devices...) })
}

// slurmCluster is a real Slurm.
type slurmCluster struct{ root *box }

func (slurmCluster) submit(folder *box) string {
	return strings.TrimSpace(folder.run("sbatch", "--parsable", "job.sh").exits(0).out)
}

func (s slurmCluster) remove(id string) { s.root.run("scancel", id).exits(0) }

func (s slurmCluster) cancelled(id string) bool { return s.root.slurmState(id) == "CANCELLED" }

func (s slurmCluster) crash() { s.root.crashServer(s.root.pid("/run/slurmctld.pid")) }

func asSlurmUser(root *box) owner {
	return owner{box: root.nobody(), scheduler: slurmCluster{root}, kind: "slurm", escape: "open"}
}

func slurmOwner(on slurmVersion) func(*testing.T, func(owner)) {
	return func(t *testing.T, body func(owner)) {
		on(t, 1, slurmConf("PrivateData=jobs"), func(root *box) {
			o := asSlurmUser(root)
			o.own = []behaviour{{"sweep spares what only looks like a leftover", func(o owner) {
				sweepSparesWhatOnlyLooksLikeALeftover(&box{T: o.T, dir: root.dir})
			}}}
			body(o)
		})
	}
}

func slurmConf(lines ...string) func(*box) []string { return func(*box) []string { return lines } }

// leak is a job whose child leaves Slurm's process group.
const leak = `mkdir -p -m 777 "$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}" && cd "$_" && exec actor launch double-fork`

// sbatch submits leak, and returns the job's id and the folder of its first attempt.
func (b *box) sbatch(args ...string) (string, *box) {
	b.Helper()
	script := b.write("leak.sh", "#!/bin/bash\n"+leak)
	id := strings.TrimSpace(b.run(slices.Concat([]string{"sbatch", "--parsable", "-o", "/dev/null"}, args, []string{script})...).exits(0).out)
	b.pid(id + ".0/ready")
	return id, &box{T: b.T, dir: b.path(id + ".0"), env: b.env}
}

func (b *box) slurmState(id string) string {
	state, _, _ := strings.Cut(b.run("squeue", "-h", "-a", "-t", "all", "-j", id, "-o", "%T").out, "\n")
	return state
}

func (b *box) untilSlurmSays(id, state string) {
	b.Helper()
	b.until(id+" to be "+state, func() bool { return b.slurmState(id) == state })
}

func (b *box) nobody() *box {
	return &box{T: b.T, dir: b.dir, env: append(slices.Clone(b.env), "QUENCH_STATE_DIR="+b.in("nobody").dir), prefix: asNobody()}
}

func (b *box) sweepNow(args ...string) result {
	b.Helper()
	return b.quench(append([]string{"sweep", "--yes", "--settle", "0", "--grace", "200ms"}, args...)...)
}

func (b *box) verdicts() map[string]job.Verdict {
	verdicts := map[string]job.Verdict{}
	for _, row := range b.jobs() {
		verdicts[row.ID] = row.Verdict
	}
	return verdicts
}

func sweepSparesWhatOnlyLooksLikeALeftover(root *box) {
	b := root.nobody()
	id, cancelled := b.sbatch()
	_, hidden := b.sbatch("-p", "secret")
	suspendedID, suspended := b.sbatch()
	rootsID, roots := root.sbatch()
	root.run("scontrol", "suspend", suspendedID).exits(0)
	root.run("scancel", id, rootsID).exits(0)
	root.untilSlurmSays(id, "CANCELLED")
	root.untilSlurmSays(rootsID, "CANCELLED")
	cancelled.wantAlive()

	// These only look like the job's: a shell from salloc, and a login shell.
	salloc, login := b.in("salloc"), b.in("login")
	salloc.with("SLURM_JOB_ID="+id, "SLURM_CLUSTER_NAME=t").start("actor", "launch", "plain")
	login.with("SLURM_JOB_ID="+id, "SLURM_CLUSTER_NAME=t", "SLURMD_NODENAME=n1").terminal("sh", "-il").press(os.Getenv(binVar) + "/actor launch plain\n")
	salloc.pid("ready")
	login.pid("ready")

	equal(b, "verdict", b.verdicts()["slurm:"+id], job.Ended)
	b.quench("sweep", "--yes").exits(0).says("settling")
	cancelled.wantAlive()
	b.with("SQUEUE_PARTITION=main", "SQUEUE_USERS=root", "SQUEUE_STATES=PD", "SQUEUE_NAMES=x").sweepNow().exits(0).says("slurm:" + id)
	cancelled.wantGone()
	root.sweepNow("--user", "nobody").exits(0)
	for _, kept := range []*box{hidden, suspended, roots, salloc, login} {
		kept.wantAlive()
	}
	root.sweepNow().exits(0)
	roots.wantGone()
}

func TestWhenSlurmHiccupsNothingIsStopped(t *testing.T) {
	onSlurm(t, 1, slurmConf(), func(b *box) {
		pose := func(name string, env ...string) *box {
			b.in(name).with(append(env, "SLURMD_NODENAME=n1")...).start("actor", "launch", "plain")
			b.in(name).pid("ready")
			return b.in(name)
		}
		id, live := b.sbatch()
		forgotten := pose("forgotten", "SLURM_JOB_ID=900", "SLURM_CLUSTER_NAME=t")
		controller := b.pid("/run/slurmctld.pid")
		b.must(syscall.Kill(controller, syscall.SIGSTOP))
		b.sweepNow().exits(1).says("slurm:900 is unknown", "squeue")
		b.must(syscall.Kill(controller, syscall.SIGCONT))
		b.with("PATH=" + os.Getenv(binVar)).sweepNow().exits(1).says("squeue")
		forgotten.wantAlive()

		elsewhere, unplaced := pose("elsewhere", "SLURM_JOB_ID=901", "SLURM_CLUSTER_NAME=other"), pose("unplaced", "SLURM_JOB_ID=902")
		epilog := pose("epilog", "SLURM_JOB_ID=900", "SLURM_CLUSTER_NAME=t", "SLURM_SCRIPT_CONTEXT=epilog_slurmd")
		reused := pose("reused", "SLURM_JOB_ID="+id, "SLURM_CLUSTER_NAME=t", "SLURM_JOB_UID=1234")
		impossible := []*box{pose("zero", "SLURM_JOB_ID=0"), pose("huge", "SLURM_JOB_ID=4294967295"), pose("padded", "SLURM_JOB_ID=0"+id, "SLURM_CLUSTER_NAME=t")}
		b.nobody().quench("cancel", "slurm:"+id).exits(1).says("unverified")
		b.program("squeue", `echo >> "$HOME/calls"; exec /usr/bin/squeue "$@"`)
		b.quench("cancel", "slurm:901").exits(2).says("of the cluster other")
		b.write("calls", "")
		b.sweepNow().exits(1).says("of the cluster other", "which cluster")
		equal(b, "calls: two sightings, and one before signalling", strings.Count(b.read("calls"), "\n"), 3)
		forgotten.wantGone()
		reused.wantGone()
		for _, kept := range append(impossible, live, elsewhere, unplaced, epilog) {
			kept.wantAlive()
		}
	})
}

func TestSlurmRequeuesArraysAndHeterogeneousJobs(t *testing.T) {
	onSlurm(t, 2, slurmConf(), func(b *box) {
		id, first := b.sbatch("--requeue")
		b.run("scontrol", "requeuehold", id).exits(0)
		b.untilSlurmSays(id, "PENDING")
		equal(b, "held", b.verdicts()["slurm:"+id+"/earlier"], job.Ended)
		time.Sleep(time.Second) // slurmd refuses a launch from the second in which it revoked the last
		b.run("scontrol", "release", id).exits(0)
		b.until("the second attempt", func() bool {
			b.run("scontrol", "update", "job="+id, "StartTime=now")
			return b.exists(id + ".1/ready")
		})

		// The last task of an array has the array's own id.
		array, last := b.sbatch("--array=0-1")
		other := b.run("squeue", "-h", "-j", array+"_0", "-o", "%A").out
		task := b.in(strings.TrimSpace(other) + ".0")
		task.pid("ready")
		b.run("scancel", array+"_1").exits(0)
		b.untilSlurmSays(array+"_1", "CANCELLED")
		het, parts := b.sbatch("-n1", ":", "-n1")

		b.sweepNow("--teardown", "echo $QUENCH_RUN_NAME >> teardowns").exits(0)
		equal(b, "teardowns", b.read("teardowns"), array+"\n")
		first.wantGone()
		last.wantGone()
		for _, kept := range []*box{b.in(id + ".1"), task, parts} {
			kept.wantAlive()
		}

		b.quench("cancel", "--grace", "200ms", "slurm:"+array, "slurm:"+het).exits(0)
		task.wantGone()
		parts.wantGone()
		b.untilSlurmSays(het, "CANCELLED")
		b.in(id + ".1").wantAlive()
		b.quench("cancel", "slurm:4242").exits(3)
		b.quench("cancel", "slurm:--me").exits(3)
	})
}

func TestAJobSubmittedFromAnotherSchedulersJobIsNotThatJob(t *testing.T) {
	onSlurm(t, 1, slurmConf(), func(b *box) {
		b.qstat()
		b.write("pbs/1.srv", "finished")
		var submitted []*box
		for _, env := range [][]string{
			{"RAY_RAYLET_PID=31000", "RAY_JOB_ID=01000000"}, {"RAY_RAYLET_PID=31000", "RAY_JOB_ID=ffffffff"}, {"PBS_JOBID=1.srv", "PBS_JOBCOOKIE=1"},
			{"_CONDOR_SCRATCH_DIR=/execute/dir_31000", "_CONDOR_JOB_AD=/execute/dir_31000/.job.ad", "CONDOR_STARTER_PID=31000"},
		} {
			_, dir := b.with(env...).sbatch()
			submitted = append(submitted, dir)
		}
		b.sweepNow().exits(0).says("no process to stop")
		for _, dir := range submitted {
			dir.wantAlive()
		}
	})
}

func TestAShellThatSlurmStartedIsItsJobs(t *testing.T) {
	onSlurm(t, 1, slurmConf(), func(b *box) {
		b.terminal("srun", "--pty", "bash", "--noprofile", "-il").press("echo $SLURM_JOB_ID > id; nohup " + os.Getenv(binVar) + "/actor launch setsid &\n")
		b.pid("ready")
		b.quench("cancel", "--grace", "200ms", fmt.Sprint("slurm:", b.pid("id"))).exits(0).says("actor").omits("other node")
		b.wantGone()
	})
}

func TestTheSlurmEpilog(t *testing.T) {
	onSlurm(t, 1, func(b *box) []string {
		b.must(syscall.Mount(b.in("bin").dir, "/usr/local/bin", "", syscall.MS_BIND, ""))
		b.program("quench", `exec `+os.Getenv(binVar)+`/quench "$@" --timeout 1s --grace 1s`)
		return []string{"Epilog=" + os.Getenv(binVar) + "/packaging/slurm/epilog.sh"}
	}, func(b *box) {
		id, ended := b.sbatch()
		_, live := b.sbatch()
		b.run("scancel", id).exits(0)
		b.untilSlurmSays(id, "CANCELLED")
		ended.wantGone()
		live.wantAlive()
		b.run("sinfo", "-h", "-o", "%T").omits("drain")

		holder := b.in("holder")
		b.smi("HOME=" + b.dir + `; used0=4000 apps="GPU-aaaa, $(cat $HOME/holder/ready), 4000\n"`)
		holder.run("sbatch", "-o", "/dev/null", "--wrap", "setsid -f actor hold deaf nvidia0; until [ -e ready ]; do sleep 0.1; done").exits(0)
		b.until("the node to drain", func() bool { return strings.Contains(b.run("sinfo", "-h", "-o", "%T").out, "drain") })
		holder.wantGone()
	}, twoGPUs()...)
}

func TestViaSrun(t *testing.T) {
	onSlurm(t, 2, slurmConf(), func(b *box) {
		id, _ := b.sbatch("-N2")
		b.program("ssh", "echo refused >&2; exit 255")
		inside := b.with("SLURM_JOB_ID="+id, "SLURM_JOB_NODELIST=n[1-2]")
		for _, via := range [][]string{{"--via", "srun"}, nil} {
			inside.quench(append([]string{"kill", "--all-nodes", "--dry-run", "double-fork"}, via...)...).exits(0).says("[n1]\n  would kill", "[n2]\n  would kill")
		}
		inside.quench("kill", "--all-nodes", "--via", "ssh", "x.py").exits(1).says("refused")
		b.quench("ls", "--hostfile", b.write("hosts", "n1"), "--via", "srun").exits(2).says("SLURM_JOB_ID")

		// The marker reaches the ranks with no flags.
		inside.quench("run", "--name", "t", "srun", "--overlap", "-N2", "sh", "-c", "echo $QUENCH_RUN").exits(0).says("t@")

		receipt := b.quench("cancel", "--all-nodes", "--json", "--grace", "200ms", "slurm:"+id).exits(0).receipt(job.Gone)
		equal(b, fmt.Sprint("n2, and n1 as this machine, in ", receipt.Nodes), len(receipt.Nodes), 2)
		b.in(id + ".0").wantGone()
		b.untilSlurmSays(id, "CANCELLED")
	})
}

func TestWatchAsksASchedulerOnlySoOften(t *testing.T) {
	onSlurm(t, 1, slurmConf(), func(b *box) {
		id, job := b.sbatch()
		b.program("squeue", `echo >> "$HOME/calls"; exec /usr/bin/squeue "$@"`)
		w := b.start("quench", "watch", "--interval", "20ms", "--scheduler-interval", "1h", "--metrics", "127.0.0.1:9477")
		b.untilHas(w.err, "watching")
		b.until("many passes", func() bool {
			_, text := get(b, "/metrics")
			return strings.Contains(text, `quench_passes_total{authority="pbs"} 5`) && b.exists("calls")
		})
		equal(b, "calls", b.read("calls"), "\n")
		w.stop()

		w = b.start("quench", "watch", "--interval", "20ms", "--scheduler-interval", "200ms", "--settle", "1s", "--teardown", "echo $QUENCH_JOB >> teardown")
		b.run("scancel", id).exits(0)
		b.untilHas("teardown", "slurm:"+id+"\n")
		job.wantGone()
		w.stop()
		equal(b, "left", fmt.Sprint(decode[report.JobList](b.quench("ls", "--json")).Jobs), "[]")
	})
}

func TestAJobThatSavesAndRequeuesItselfInATrapIsCancelledForGood(t *testing.T) {
	onBothSlurms(t, slurmConf(), func(b *box) {
		b.write("trap.sh", "#!/bin/bash\nsave() { trap - TERM; wait; sleep 1 && echo saved > saved; scontrol requeue $SLURM_JOB_ID; exit; }\n"+
			"trap save TERM\nsetsid sleep 1001 & sleep 1002 & wait\n")
		id := strings.TrimSpace(b.run("sbatch", "--parsable", "--requeue", "trap.sh").exits(0).out)
		b.await("sleep 1001")
		// The trainer is out of Slurm's reach, and must not have to wait for half of the grace.
		b.quench("cancel", "--local", "--grace", "1h", "slurm:"+id).exits(0)
		equal(b, "the checkpoint", b.read("saved"), "saved\n")
		b.untilSlurmSays(id, "CANCELLED")
	})
}

func TestTheCancelOfAnArrayTakesWhatItsForgottenTasksHaveLeft(t *testing.T) {
	onSlurm(t, 1, slurmConf(), func(b *box) {
		array, last := b.sbatch("--array=0")
		ofArray := b.with("SLURM_ARRAY_JOB_ID="+array, "SLURM_ARRAY_TASK_ID=7")
		// A job that a task has submitted has its variables too.
		_, submitted := ofArray.sbatch()
		forgotten := ofArray.in("forgotten")
		forgotten.with("SLURM_JOB_ID=900", "SLURM_CLUSTER_NAME=t", "SLURMD_NODENAME=n1").start("actor", "launch", "plain")
		forgotten.pid("ready")
		b.quench("cancel", "--dry-run", "slurm:"+array+"_7").exits(0).says("slurm:900")
		b.quench("cancel", "--grace", "200ms", "slurm:"+array).exits(0)
		last.wantGone()
		forgotten.wantGone()
		submitted.wantAlive()
	})
}

func TestASlurmJobIsKnownWhateverItHasInheritedOrSet(t *testing.T) {
	onBothSlurms(t, slurmConf(), func(b *box) {
		resumed := b.in("resumed")
		id := strings.TrimSpace(resumed.run("sbatch", "--parsable", "--wrap", "SLURM_JOB_ID=900 actor hold open; true").exits(0).out)
		resumed.pid("ready")
		b.sweepNow().exits(0)
		resumed.wantAlive()
		b.quench("cancel", "--grace", "200ms", "slurm:"+id).exits(0)
		resumed.wantGone()

		id, resubmitted := b.with("SLURM_SCRIPT_CONTEXT=epilog_slurmctld").sbatch()
		b.quench("cancel", "--grace", "200ms", "slurm:"+id).exits(0)
		resubmitted.wantGone()
	})
}
