//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/sandbox"
)

// condorHost is the full name of the pool's one machine, and so of its schedd.
const condorHost = sandbox.Host + ".test"

// The values of JobStatus that tests wait for. A job that has left the queue has none.
const (
	condorAbsent    = ""
	condorRunning   = "2"
	condorRemoved   = "3"
	condorHeld      = "5"
	condorSuspended = "7"
)

// pool is a real HTCondor.
type pool struct{ root *box }

// startPool returns the pool as andy sees it. A job gets its own /tmp and /var/tmp, as is
// the default, unless it has NoMounts.
func startPool(root *box, host string, conf ...string) owner {
	mounts := `MOUNT_UNDER_SCRATCH = ifThenElse(MY.NoMounts =?= true, "", "/tmp,/var/tmp")`
	root.must(sandbox.Condor(host, append(conf, mounts)...))
	// HTCondor loses sight of a process whose main thread has exited.
	return owner{box: root.user(sandbox.Andy), scheduler: pool{root}, kind: "condor", escape: "defunct", judgesAlone: true}
}

func onCondor(t *testing.T, conf []string, body func(o owner, root *box)) {
	onTrixie(t, func(b *box) { body(startPool(b, condorHost, conf...), b) })
}

// describe writes the submit file of a folder's job.sh.
func (b *box) describe(lines ...string) {
	first := []string{"executable = " + b.path("job.sh"), "initialdir = " + b.dir, "should_transfer_files = no"}
	b.write("job.sub", strings.Join(slices.Concat(first, lines, []string{"queue\n"}), "\n"))
}

func (b *box) condorSubmit(lines ...string) (id string) {
	b.Helper()
	b.describe(lines...)
	return strings.Fields(b.run("condor_submit", "-terse", "job.sub").exits(0).out)[0]
}

// submit leaves the job no mounts, so that each of the suite's survivors has only the marks that it is meant to.
func (pool) submit(folder *box) string {
	return folder.condorSubmit("output = out", "+NoMounts = true")
}

func (p pool) remove(id string) { p.root.run("condor_rm", id).exits(0) }

func (p pool) cancelled(id string) bool {
	return p.root.run("condor_history", id, "-af", "JobStatus").out == condorRemoved+"\n" && !p.root.hasStarter(id)
}

func (p pool) crash() {
	// The master would start another schedd.
	p.root.must(syscall.Kill(p.root.pidOf("condor_master"), syscall.SIGSTOP))
	p.root.crashServer(p.root.pidOf("condor_schedd"))
}

// hasStarter reports whether a job still has its scratch folder, which goes after its starter.
func (b *box) hasStarter(id string) bool {
	ads, _ := filepath.Glob("/var/lib/condor/execute/dir_*/.job.ad")
	return slices.ContainsFunc(ads, func(ad string) bool { return strings.Contains(b.read(ad), "#"+id+"#") })
}

func (b *box) condorStatus(id string) string {
	return strings.TrimSpace(b.run("condor_q", "-allusers", id, "-af", "JobStatus").exits(0).out)
}

func (b *box) untilCondorSays(id, status string) {
	b.Helper()
	b.until(fmt.Sprintf("%s to have the status %q", id, status), func() bool { return b.condorStatus(id) == status })
}

// queue submits a prepared job with these lines in its submit file.
func (j batchJob) queue(lines ...string) batchJob {
	j.Helper()
	j.id = j.condorSubmit(lines...)
	j.name = "condor:" + j.id
	return j
}

// execute is queue, and then waits until the job runs.
func (j batchJob) execute(lines ...string) batchJob {
	j.Helper()
	j = j.queue(lines...)
	j.awaitStart()
	return j
}

// starter is the PID of the starter of a job that runs without a wrapper.
func (j batchJob) starter() int {
	j.Helper()
	return j.parentOf(j.in("main").pid("ready"))
}

func (b *box) parentOf(pid int) (parent int) {
	b.Helper()
	_, err := fmt.Sscan(b.run("ps", "-o", "ppid=", "-p", fmt.Sprint(pid)).exits(0).out, &parent)
	b.must(err)
	return parent
}

func condorOwner(t *testing.T, body func(owner)) {
	onCondor(t, nil, func(o owner, _ *box) {
		o.own = []behaviour{
			{"sweep knows a process by its deleted mounts", sweepKnowsAProcessByItsDeletedMounts},
			{"sweep knows a process by its deleted working folder", sweepKnowsAProcessByItsDeletedFolder},
		}
		body(o)
	})
}

func sweepKnowsAProcessByItsDeletedMounts(o owner) {
	bare := survivor{"bare", cleared() + silenced}
	j, live := o.prepareJob("mounted", idles, bare).execute(), o.prepareJob("still-mounted", idles, bare).execute()
	o.end(j)
	o.sweepNow().exits(0)
	j.wantSurvivors((*box).wantGone)
	live.wantAll((*box).wantAlive)
	o.end(live)
}

func sweepKnowsAProcessByItsDeletedFolder(o owner) {
	stay := `sh -c 'exec 3>lock; flock -s 3; here=$PWD; cd "$0"; echo $$ >"$here/ready"; exec sleep 1000' "$_CONDOR_SCRATCH_DIR"`
	j := o.prepareJob("in-scratch", idles, survivor{"inside", "env -i setsid -f " + stay + silenced}).execute("+NoMounts = true")
	o.end(j)
	o.sweepNow().exits(0)
	j.wantSurvivors((*box).wantGone)
}

func TestACancelOfARemovedCondorClusterSucceeds(t *testing.T) {
	onCondor(t, nil, func(o owner, _ *box) {
		j := o.prepareJob("kept", idles).execute("leave_in_queue = true")
		cluster, _, _ := strings.Cut(j.name, ".")
		o.quench("cancel", "--grace", "200ms", cluster).exits(0)
		o.quench("cancel", "--grace", "200ms", cluster).exits(0)
	})
}

func TestCondorHoldsSuspendsAndRunsAgain(t *testing.T) {
	onCondor(t, nil, func(o owner, root *box) {
		held := o.prepareJob("held", idles, o.marked()).execute()
		suspended := o.prepareJob("suspended", idles, o.marked()).execute()
		// Its second attempt moves to another folder.
		rerun := o.prepareJob("rerun", idles, o.marked()).execute()
		second := o.prepareJob("second", idles, o.marked())
		rerun.write("job.sh", second.read("job.sh"))

		o.run("condor_suspend", suspended.id).exits(0)
		o.run("condor_hold", held.id, rerun.id).exits(0)
		o.untilCondorSays(suspended.id, condorSuspended)
		o.until("the holds", func() bool { return !o.hasStarter(held.id) && !o.hasStarter(rerun.id) })
		o.run("condor_release", rerun.id).exits(0)
		second.awaitStart()
		held.wantSurvivors((*box).wantAlive)
		rerun.wantSurvivors((*box).wantAlive)

		root.program("condor_q", `echo >>`+o.path("calls")+`; exec /usr/bin/condor_q "$@"`)
		o.sweepNow().exits(0)
		if calls := strings.Count(o.read("calls"), "\n"); calls < 1 || calls > 3 {
			o.Errorf("%d calls to one schedd", calls)
		}
		held.wantSurvivors((*box).wantGone)
		rerun.wantSurvivors((*box).wantGone)
		second.wantAll((*box).wantAlive)
		suspended.wantAll((*box).wantAlive)
		equal(o.box, "the held job", o.condorStatus(held.id), condorHeld)
	})
}

func TestCondorWithoutItsProcdLeavesAWholeJob(t *testing.T) {
	onCondor(t, nil, func(o owner, root *box) {
		daemon := survivor{"daemon", "setsid -f actor hold open"}
		lost := o.prepareJob("lost", idles, daemon, survivor{"bare", cleared() + silenced}).execute()
		beside := o.prepareJob("beside", idles, daemon).execute()
		starter := lost.starter()
		// The startd dies of it, and its successor removes the folders of the running jobs.
		root.crashServer(root.pidOf("condor_procd"))
		o.until("the startd to restart", func() bool { return !o.hasStarter(lost.id) && !o.hasStarter(beside.id) })
		o.remove(lost.id)
		o.untilCondorSays(lost.id, condorRemoved)
		o.run("condor_rm", "-forcex", lost.id).exits(0)
		o.untilCondorSays(lost.id, condorAbsent)
		lost.wantAll((*box).wantAlive)
		equal(o.box, "its starter lives", alive(starter), true)

		swept := root.sweepNow()
		if lost.in("main").locked() {
			o.Fatalf("sweep left the removed job, and exited with %d\n%s%s", swept.code, swept.out, swept.err)
		}
		lost.wantAll((*box).wantGone)
		equal(o.box, "the job beside it", o.condorStatus(beside.id), condorRunning)
		beside.wantAll((*box).wantAlive)
	})
}

func TestCondorsSchedulerUniverse(t *testing.T) {
	onTrixie(t, func(root *box) {
		root.must(sandbox.Slurm(root.dir, 1))
		o := startPool(root, condorHost)
		o.subtest("a live job is no leftover of the Slurm job that submitted it", func(o owner) {
			j := o.prepareJob("heir", idles, survivor{"daemon", "setsid -f actor hold open"})
			j.describe("universe = scheduler", "getenv = true")
			batch := strings.TrimSpace(j.run("sbatch", "--parsable", "--wrap", "condor_submit job.sub").exits(0).out)
			j.awaitStart()
			o.untilSlurmSays(batch, "COMPLETED")
			inherited := o.read(fmt.Sprintf("/proc/%d/environ", j.in("daemon").pid("ready")))
			equal(o.box, "it has Slurm's variables", strings.Contains(inherited, "SLURM_JOB_ID="+batch), true)
			o.sweepNow().exits(0).says("no process to stop")
			j.wantAll((*box).wantAlive)
		})
		o.subtest("sweep takes its leftover", func(o owner) {
			j := o.prepareJob("left", idles, o.marked()).execute("universe = scheduler")
			live := o.prepareJob("live", idles, o.marked()).execute("universe = scheduler")
			o.end(j)
			o.sweepNow().exits(0).says(j.name)
			j.wantSurvivors((*box).wantGone)
			live.wantAll((*box).wantAlive)
		})
	})
}

// savesOnTerm is a main process that needs until the file "finish" exists to shut down. Its child would die of any TERM.
const savesOnTerm = `trap 'touch saving; sh -c "until [ -e finish ]; do sleep 0.1; done" && touch saved; exit' TERM
actor hold open & wait`

func TestARemovedCondorJobMayFinishShuttingDown(t *testing.T) {
	onCondor(t, nil, func(o owner, _ *box) {
		o.subtest("sweep", func(o owner) {
			j := o.prepareJob("swept", savesOnTerm).execute()
			o.remove(j.id)
			o.until("the save to begin", func() bool { return j.exists("main/saving") })
			equal(o.box, "status", o.condorStatus(j.id), condorRemoved)
			o.sweepNow()
			j.wantAll((*box).wantAlive)
			j.write("main/finish", "")
			o.untilCondorSays(j.id, condorAbsent)
			equal(o.box, "saved", j.exists("main/saved"), true)
		})
		o.subtest("cancel", func(o owner) {
			// The save takes ten times the configured grace.
			slow := strings.Replace(savesOnTerm, "until [ -e finish ]; do sleep 0.1; done", "sleep 2", 1)
			j := o.prepareJob("cancelled", slow).execute()
			cancel := o.with("QUENCH_CONFIG="+o.write("quench.toml", `grace = "200ms"`)).quench("cancel", j.name).exits(0)
			j.wantAll((*box).wantGone)
			equal(o.box, "saved\n"+cancel.out+cancel.err, j.exists("main/saved"), true)
		})
		o.subtest("cancel with a grace of its own", func(o owner) {
			j := o.prepareJob("hurried", savesOnTerm).execute()
			o.quench("cancel", "--grace", "200ms", j.name).exits(0)
			j.wantAll((*box).wantGone)
		})
	})
}

func TestARemovedDAGRunsItsFinalNode(t *testing.T) {
	onCondor(t, nil, func(o owner, _ *box) {
		node := o.prepareJob("node", idles)
		final := o.prepareJob("final", "actor hold open & until [ -e finish ]; do sleep 0.1; done; touch finished")
		node.describe("universe = local")
		final.describe("universe = local")
		o.write("x.dag", "JOB A node/job.sub\nFINAL F final/job.sub\n")
		o.run("condor_submit_dag", "x.dag").exits(0)
		node.awaitStart()
		dag := strings.TrimSpace(o.run("condor_q", "-constraint", "JobUniverse == 7", "-af", "ClusterId").exits(0).out) + ".0"
		o.remove(dag)
		final.awaitStart()
		equal(o.box, "the DAG's status", o.condorStatus(dag), condorRemoved)
		dagman := o.pidOf("condor_dagman")

		swept := o.sweepNow()
		equal(o.box, "DAGMan lives after sweep\n"+swept.out, alive(dagman), true)
		cancel := o.quench("cancel", "--grace", "200ms", "--timeout", "1s", "condor:"+dag).exits(1)
		equal(o.box, "DAGMan lives after cancel\n"+cancel.out, alive(dagman), true)
		final.wantAll((*box).wantAlive)
		final.write("main/finish", "")
		o.untilCondorSays(dag, condorAbsent)
		equal(o.box, "the final node finished", final.exists("main/finished"), true)
	})
}

func TestCancellingADAGCoversItsNodes(t *testing.T) {
	onCondor(t, nil, func(o owner, _ *box) {
		node := o.prepareJob("node", `trap 'sleep 2 && touch saved; exit' TERM; actor hold open & wait`, o.marked())
		node.describe()
		o.write("x.dag", "JOB A node/job.sub\n")
		o.run("condor_submit_dag", "x.dag").exits(0)
		node.awaitStart()
		dag := strings.TrimSpace(o.run("condor_q", "-constraint", "JobUniverse == 7", "-af", "ClusterId").exits(0).out)
		o.quench("cancel", "condor:"+dag).exits(0)
		node.wantAll((*box).wantGone)
		equal(o.box, "saved", node.exists("main/saved"), true)
	})
}

func TestAnIDThatTwoScheddsHaveIsRefused(t *testing.T) {
	second := []string{
		"SCHEDD2 = $(SCHEDD)", "SCHEDD2_ARGS = -local-name schedd2", "SCHEDD2.SCHEDD_NAME = two",
		"SCHEDD2.SCHEDD_LOG = $(LOG)/Sched2Log", "SCHEDD2.SPOOL = /var/spool/condor2",
		"SCHEDD2.SCHEDD_ADDRESS_FILE = /var/spool/condor2/.address", "SCHEDD2.SCHEDD_DAEMON_AD_FILE = /var/spool/condor2/.ad",
		"DAEMON_LIST = $(DAEMON_LIST) SCHEDD2", "DC_DAEMON_LIST = +SCHEDD2",
	}
	onTrixie(t, func(root *box) {
		root.run("install", "-d", "-o", "condor", "-g", "condor", "/var/spool/condor2").exits(0)
		o := startPool(root, condorHost, second...)
		o.until("both schedds", func() bool { return strings.Contains(o.run("condor_status", "-schedd").out, "two@") })
		theirs := o.prepareJob("theirs", idles)
		theirs.describe()
		theirs.run("condor_submit", "-name", "two@"+condorHost, "job.sub").exits(0)
		id := o.prepareJob("queued", idles).condorSubmit("requirements = false")
		theirs.awaitStart()
		o.quench("cancel", "condor:"+id).exits(2).says("two@", "condor_rm -name")
		theirs.wantAll((*box).wantAlive)
	})
}

func TestTheCondorJobWrapper(t *testing.T) {
	onTrixie(t, func(root *box) {
		root.must(os.Symlink(os.Getenv(binVar)+"/quench", "/usr/local/bin/quench"))
		shipped := os.Getenv(binVar) + "/packaging/htcondor/job-wrapper.sh"
		wrapper := root.write("wrapper", "#!/bin/sh\n[ -n \"$NO_WRAPPER\" ] || exec "+shipped+` "$@"; exec "$@"`)
		o := startPool(root, condorHost, "USER_JOB_WRAPPER = "+wrapper)
		bare := survivor{"bare", cleared() + silenced}
		// This save outlasts the default grace of `quench run`, so the other cases run in the meantime.
		slow := o.prepareJob("slow", `trap 'sleep 12 && touch saved; exit' TERM; actor hold open & wait`).execute()
		o.run("condor_hold", slow.id).exits(0)

		o.subtest("keeps how a job ended", func(o owner) {
			for ending, j := range map[string]batchJob{
				"true 11 undefined\n": o.prepareJob("crash", "kill -SEGV $$").queue(),
				"false undefined 5\n": o.prepareJob("pipe", "kill -PIPE $$; exit 5").queue(),
				"false undefined 7\n": o.prepareJob("exit", "exit 7").queue(),
			} {
				var recorded string
				o.until("the history of "+j.name, func() bool {
					recorded = o.run("condor_history", j.id, "-af", "ExitBySignal", "ExitSignal", "ExitCode").out
					return recorded != ""
				})
				equal(o.box, "by signal, signal and code", recorded, ending)
			}
		})
		o.subtest("leaves nothing of a removed job", func(o owner) {
			o.end(o.prepareJob("unwrapped", idles, bare, o.marked()).execute("environment = NO_WRAPPER=1"))
			j := o.prepareJob("removed", idles, bare, o.marked()).execute()
			o.remove(j.id)
			o.until("the removal", func() bool { return o.cancelled(j.id) })
			j.wantAll((*box).wantGone)
		})
		o.subtest("leaves nothing when the starter is killed", func(o owner) {
			j := o.prepareJob("orphaned", idles, bare, o.marked()).execute("periodic_remove = NumJobStarts > 0 && JobStatus == 1")
			starter := j.in("main").pid("ready")
			for o.read(fmt.Sprintf("/proc/%d/comm", starter)) != "condor_starter\n" {
				starter = o.parentOf(starter)
			}
			j.write("job.sh", "#!/bin/sh\n") // HTCondor runs the job again.
			o.crashServer(starter)
			j.wantAll((*box).untilGone)
		})
		o.subtest("lets a slow save finish", func(o owner) {
			o.until("the hold", func() bool { return !o.hasStarter(slow.id) })
			equal(o.box, "saved", slow.exists("main/saved"), true)
		})
	})
}

func TestACondorJobUnderASlotAccount(t *testing.T) {
	conf := []string{"STARTER_ALLOW_RUNAS_OWNER = false", "SLOT1_USER = bea", "SLOT1_1_USER = bea", "DEDICATED_EXECUTE_ACCOUNT_REGEXP = bea"}
	onCondor(t, conf, func(o owner, root *box) {
		j := o.prepareJob("job", idles, unreadable()).execute("+NoMounts = true")
		account := o.run("ps", "-o", "user=", "-p", fmt.Sprint(j.in("odd").pid("ready"))).out
		equal(o.box, "its account", account, "bea\n")

		o.quench("cancel", "--json", "--grace", "200ms", "--timeout", "2s", j.name).exits(1).receipt(job.Unverified)
		o.until("the removal", func() bool { return o.cancelled(j.id) })
		j.wantSurvivors((*box).wantAlive)
		root.sweepNow("--dry-run", "-v").says("[account")
		root.sweepNow().exits(0)
		j.wantSurvivors((*box).wantGone)
	})
}

// unreadable has no mark, and a name that HTCondor cannot parse. So it outlives even a tracking group or a slot account.
func unreadable() survivor {
	rename := `printf ") Z 1 1\n))\n) Z" >/proc/$$/comm; mkfifo idle; exec 3>lock; flock -s 3; echo $$ >ready; read _ <idle`
	return survivor{"odd", "env -i setsid -f sh -c '" + rename + "'" + silenced}
}

func TestCondorsTrackingGroups(t *testing.T) {
	conf := []string{"USE_GID_PROCESS_TRACKING = true", "MIN_TRACKING_GID = 750", "MAX_TRACKING_GID = 759"}
	onCondor(t, conf, func(o owner, root *box) {
		live := o.prepareJob("live", idles, unreadable()).execute("+NoMounts = true")
		j := o.prepareJob("removed", idles, unreadable()).execute("+NoMounts = true")
		o.end(j)
		root.sweepNow("--dry-run", "-v").says("[gid")
		root.sweepNow().exits(0)
		j.wantSurvivors((*box).wantGone)
		live.wantAll((*box).wantAlive)
	})
}

func TestCondorOnAHostWhoseNameHasNoDot(t *testing.T) {
	onTrixie(t, func(root *box) {
		o := startPool(root, sandbox.Host)
		live, j := o.launchJob("live", o.marked()), o.launchJob("cancelled", o.marked())
		o.sweepNow().exits(0).says("no process to stop")
		o.quench("cancel", "--grace", "2s", j.name).exits(0)
		j.wantAll((*box).wantGone)
		o.until("the record of the cancel", func() bool { return o.cancelled(j.id) })
		live.wantAll((*box).wantAlive)
	})
}

// These processes only pose as jobs, with ads of their own. The schedd that is asked about them is real.
func TestCondorsAdsAreBelievedOnlySoFar(t *testing.T) {
	onCondor(t, nil, func(o owner, root *box) {
		live := o.launchJob("live")
		ad := func(id, global string) string {
			return fmt.Sprintf("ClusterId = %s\nProcId = 0\nGlobalJobId = %q\n", strings.TrimSuffix(id, ".0"), global)
		}
		running := ad(live.id, strings.TrimSpace(o.run("condor_q", live.id, "-af", "GlobalJobId").exits(0).out))
		absent := ad("99.0", condorHost+"#99.0#1000")
		// Each has a mount namespace of its own, in which its ad has the same path.
		contained := func(b *box, folder, ad string) *box {
			dir := b.in(folder)
			dir.write(".job.ad", ad)
			dir.with("_CONDOR_JOB_AD=/srv/.job.ad").start("unshare", "--mount", "sh", "-c", "mount --bind . /srv && exec actor hold open")
			dir.awaitActor()
			return dir
		}
		asRootIn := func(o owner) *box { return &box{T: o.T, dir: root.dir} }

		o.subtest("jobs in containers are told apart", func(o owner) {
			b := asRootIn(o)
			ended, wanted := contained(b, "ended", absent), contained(b, "wanted", running)
			reused := contained(b, "reused", ad(live.id, condorHost+"#"+live.id+"#1000"))
			b.sweepNow().exits(0)
			ended.wantGone()
			reused.wantGone()
			wanted.wantAlive()
		})
		o.subtest("another schedd's job has the same id", func(o owner) {
			b := asRootIn(o)
			namesake := contained(b, "namesake", ad(live.id, "other@"+condorHost+"#"+live.id+"#1000"))
			b.sweepNow().exits(1).says(live.name + " is unknown")
			b.quench("cancel", live.name).exits(2).says("ambiguous")
			namesake.wantAlive()
		})
		o.subtest("a forged ad ends only its forger's job", func(o owner) {
			b := asRootIn(o)
			scratch := b.in("dir_1").dir
			b.must(os.Chmod(b.write(scratch+"/secret.ad", absent), 0o600))
			start := func(user *box, ad string) *box {
				user.with("_CONDOR_SCRATCH_DIR="+scratch, "_CONDOR_JOB_AD="+ad).start("actor", "hold", "open")
				user.awaitActor()
				return user
			}
			alice := start(b.user(aliceUID), b.write(scratch+"/forged.ad", absent))
			bob := start(b.user(bobUID), b.write(scratch+"/.job.ad", running))
			// Root does not read on her behalf what she could not.
			prying := start(b.user(aliceUID+100), scratch+"/secret.ad")
			b.sweepNow()
			alice.wantGone()
			bob.wantAlive()
			prying.wantAlive()
		})
		o.subtest("a daemon's ancestor markers are no job's", func(o owner) {
			daemon := asRootIn(o).in("daemon")
			daemon.with("_CONDOR_ANCESTOR_31000=31001:1:1", "_CONDOR_ANCESTOR_31001=31002:1:1").start("actor", "hold", "open")
			daemon.awaitActor()
			daemon.sweepNow().exits(0)
			daemon.wantAlive()
		})
		o.subtest("sweep finds nodes in the history", func(o owner) {
			for i, ranOn := range []string{`"slot1_1@exec7"`, "undefined", `"slot2@exec7"`} {
				j := o.prepareJob(fmt.Sprint("past", i), "").queue("hold = true", "+LastRemoteHost = "+ranOn)
				o.remove(j.id)
				o.until("the removal", func() bool { return o.cancelled(j.id) })
			}
			o.program("ssh", "exit 255")
			o.sweepNow("--all-nodes").exits(1).says("[exec7] FAILED", "1/2 node(s)")
		})
		live.wantAll((*box).wantAlive)
	})
}

func TestWhatOnlyItsOutputTiesToACondorJobIsSweptAfterAHoldAndFromAnEmptyQueue(t *testing.T) {
	onCondor(t, nil, func(o owner, _ *box) {
		held := o.launchJob("held", writer())
		o.run("condor_hold", held.id).exits(0)
		o.until("the hold", func() bool { return !o.hasStarter(held.id) })
		held.wantSurvivors((*box).wantAlive)
		o.sweepNow().exits(0)
		held.wantSurvivors((*box).wantGone)
		o.remove(held.id)

		last := o.launchJob("last", writer())
		o.end(last)
		o.until("an empty queue", func() bool { return strings.Contains(o.run("condor_q", "-global").out, "All queues are empty") })
		o.sweepNow().exits(0)
		last.wantSurvivors((*box).wantGone)
	})
}

func TestWhatACancelHasSparedIsRememberedOnceACondorJobsIDHasGone(t *testing.T) {
	onCondor(t, nil, func(o owner, _ *box) {
		// Debian's base system has Perl, and no Python.
		const socket = `use IO::Socket::UNIX; sub note { open(my $f, ">", shift); print $f "$$\n" }`
		j := o.in("served")
		j.write("service.pl", socket+`
$s = IO::Socket::UNIX->new(Local => "sock", Listen => 1); note("ready"); $c = $s->accept; note("accepted"); sleep 1000`)
		j.write("client.pl", socket+`$c = IO::Socket::UNIX->new(Peer => "sock"); sleep 1000`)
		// HTCondor follows a job's processes by these variables.
		const script = `#!/bin/bash
unset ${!_CONDOR_ANCESTOR*}; sleep 0.05; setsid -f perl service.pl; exec sleep 1000`
		o.must(os.Chmod(j.write("job.sh", script), 0o755))
		id := j.condorSubmit("getenv = PATH")
		service := j.pid("ready")
		client := j.start("perl", "client.pl")
		j.pid("accepted")
		o.quench("cancel", "condor:"+id).exits(0).says("a service")
		client.signal(syscall.SIGKILL)
		client.wait()
		o.until("the scratch folder to go", func() bool { return !o.hasStarter(id) })
		o.sweepNow().exits(0)
		equal(o.box, "the service lives", alive(service), true)
	})
}
