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
)

// scheduler is what the behaviour suite needs of a running scheduler. Its ids have no kind in front.
type scheduler interface {
	// submit queues the file job.sh of a folder, as that box's user.
	submit(folder *box) (id string)
	// remove is the scheduler's own cancel.
	remove(id string)
	// cancelled reports whether the scheduler has recorded that the job was ended early.
	cancelled(id string) bool
	// crash ends the server that answers questions, for good.
	crash()
}

// owner is a scheduler under test, seen by the user who submits to it.
type owner struct {
	*box
	scheduler
	kind string
	// escape is how `actor hold` outlives this scheduler's cancel while it has the job's variables.
	escape string
	// unmark goes before a command to shed those marks of the job that are not variables or files.
	unmark string
	// judgesAlone is whether a job's end shows on its node, so that it needs no server to confirm it.
	judgesAlone bool
	// needsVariables is whether quench knows this scheduler's processes by their variables alone.
	needsVariables bool
	// own are the behaviours of this scheduler alone, and last those that come after its crash.
	own, last []behaviour
}

type behaviour struct {
	name string
	test func(owner)
}

func TestEveryOwnerBehavesAlike(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T, func(owner)){
		"HTCondor": condorOwner, "Slurm-22.05": slurmOwner(onSlurm), "Slurm-24.11": slurmOwner(onNewSlurm),
		"GridEngine": gridEngineOwner, "PBS": pbsOwner, "Ray": rayOwner,
	} {
		t.Run(name, func(t *testing.T) { start(t, behaves) })
	}
}

// behaves runs every behaviour on one scheduler, beside a live job that none of them may touch.
func behaves(o owner) {
	behaviours := []behaviour{
		{"sweep takes what the scheduler leaves", sweepTakesWhatTheSchedulerLeaves},
		{"cancel records and stops", cancelRecordsAndStops},
	}
	if o.kind != "ray" { // Its jobs have no user.
		behaviours = append(behaviours, behaviour{"cancel keeps to the user named", cancelKeepsToTheUserNamed})
	}
	if !o.needsVariables {
		behaviours = append(behaviours,
			behaviour{"sweep knows a process by its output alone", sweepKnowsAProcessByItsOutputAlone},
			behaviour{"watch remembers a member with no mark", watchRemembersAMemberWithNoMark},
		)
	}
	behaviours = append(behaviours, o.own...)
	behaviours = append(behaviours, behaviour{"nothing is stopped while it is down", nothingIsStoppedWhileItIsDown})

	live := o.launchJob("live", o.marked(), writer())
	for _, each := range behaviours {
		o.subtest(each.name, func(o owner) {
			each.test(o)
			live.during(o.T).wantAll((*box).wantAlive)
		})
	}
	for _, each := range o.last {
		o.subtest(each.name, each.test)
	}
}

func (o owner) subtest(name string, test func(owner)) {
	o.Run(name, func(t *testing.T) {
		o.box = o.reportingTo(t)
		test(o)
	})
}

// reportingTo returns the same box for use in a subtest.
func (b *box) reportingTo(t *testing.T) *box {
	sub := *b
	sub.T = t
	return &sub
}

// during returns the same job for use in a subtest.
func (j batchJob) during(t *testing.T) batchJob {
	j.box = j.reportingTo(t)
	return j
}

func sweepTakesWhatTheSchedulerLeaves(o owner) {
	j := o.launchJob("swept", o.leftovers()...)
	reader := j.follow()
	o.end(j)

	name := j.name
	if o.judgesAlone { // The id has gone with the job.
		name = "actor hold " + o.escape
	}
	o.sweepNow("--dry-run").exits(0).says(name)
	j.wantSurvivors((*box).wantAlive)
	o.sweepNow().exits(0).says(name)
	j.wantSurvivors((*box).wantGone)
	equal(o.box, "the reader of its output lives", reader.running(), true)
	o.sweepNow().exits(0).says("no process to stop")
}

func cancelKeepsToTheUserNamed(o owner) {
	j := o.launchJob("anothers", o.marked())
	o.quench("cancel", "--user", "daemon", j.name).exits(3).says("--user leaves out")
	equal(o.box, "the cancel is recorded", o.cancelled(j.id), false)
	j.wantAll((*box).wantAlive)
	o.quench("cancel", "--now", j.name).exits(0)
}

func cancelRecordsAndStops(o owner) {
	j := o.launchJob("cancelled", o.leftovers()...)
	reader := j.follow()
	o.quench("cancel", "--dry-run", j.name).exits(0)
	equal(o.box, "a dry run is recorded", o.cancelled(j.id), false)
	j.wantAll((*box).wantAlive)

	o.quench("cancel", "--json", "--grace", "2s", j.name).exits(0).receipt(job.Gone)
	j.wantAll((*box).wantGone)
	o.until("the record of the cancel", func() bool { return o.cancelled(j.id) })
	equal(o.box, "the reader of its output lives", reader.running(), true)
}

func sweepKnowsAProcessByItsOutputAlone(o owner) {
	j := o.launchJob("written", writer())
	reader := j.follow()
	o.end(j)
	o.sweepNow().exits(0)
	j.wantSurvivors((*box).wantGone)
	equal(o.box, "the reader of its output lives", reader.running(), true)
}

func watchRemembersAMemberWithNoMark(o owner) {
	// The first is the job's only by descent. Its twin is an orphan before watch starts, and shows that no mark is left.
	child := o.unmark + "env -i setsid " + actorPath() + " hold open" + silenced + " & echo $$ >parent; wait"
	j := o.launchJob("watched", survivor{"seen", "sh -c '" + child + "' &"}, survivor{"unseen", o.unmark + cleared() + silenced})
	w := o.start("quench", "watch", "--interval", "100ms", "--scheduler-interval", "100ms", "--settle", "0",
		"--metrics", "127.0.0.1:9477")
	o.Cleanup(func() { _ = w.cmd.Process.Kill() })
	o.untilHas(w.err, "watching")
	o.awaitPasses(2)

	w.signal(syscall.SIGSTOP)
	parent := j.in("seen").pid("parent")
	o.must(syscall.Kill(parent, syscall.SIGKILL))
	o.until("the parent to go", func() bool { return !alive(parent) })
	o.end(j)
	w.signal(syscall.SIGCONT)

	// A job's absence must be seen twice, and its stop may take several passes more.
	limit := o.passes() + 50
	o.until("watch to stop it", func() bool { return !j.in("seen").locked() || o.passes() > limit })
	log := w.stop()
	if j.in("seen").locked() {
		o.Fatalf("watch left the process that it had seen in the job\n%s%s", log.out, log.err)
	}
	j.in("unseen").wantAlive()
}

// passes is how often the running watch has looked at this scheduler's jobs.
func (o owner) passes() int {
	_, metrics := get(o.box, "/metrics")
	_, rest, _ := strings.Cut(metrics, `quench_passes_total{authority="`+o.kind+`"} `)
	count, _, _ := strings.Cut(rest, "\n")
	passes, _ := strconv.Atoi(count)
	return passes
}

func (o owner) awaitPasses(more int) {
	o.Helper()
	want := o.passes() + more
	o.until("passes over "+o.kind, func() bool { return o.passes() >= want })
}

func nothingIsStoppedWhileItIsDown(o owner) {
	j := o.launchJob("unknown", o.marked())
	if !o.judgesAlone {
		o.end(j)
	}
	o.crash()
	o.sweepNow().exits(1).says(j.name + " is unknown")
	j.wantSurvivors((*box).wantAlive)
}

// survivor is a command that starts an actor, and the subfolder of the job in which it does.
type survivor struct{ folder, command string }

const silenced = " </dev/null >/dev/null 2>&1"

func actorPath() string { return os.Getenv(binVar) + "/actor" }

// cleared starts an orphan with no variables, in a session of its own.
func cleared() string { return "env -i setsid -f " + actorPath() + " hold open" }

// marked has the job's variables and output.
func (o owner) marked() survivor { return survivor{"marked", "setsid -f actor hold " + o.escape} }

// writer has the job's output, and no variables.
func writer() survivor { return survivor{"writer", cleared()} }

// leftovers are the survivors that quench must stop when their job ends.
func (o owner) leftovers() []survivor {
	if o.needsVariables {
		return []survivor{o.marked()}
	}
	return []survivor{o.marked(), writer()}
}

// batchJob is a job and its folder. Its main process and each survivor have a subfolder.
type batchJob struct {
	*box
	id, name  string
	survivors []survivor
}

// prepareJob writes a job that starts these survivors and then runs last, in the subfolder "main".
func (b *box) prepareJob(folder, last string, survivors ...survivor) batchJob {
	j := batchJob{box: b.in(folder), survivors: survivors}
	script := fmt.Sprintf("#!/bin/sh\nexport PATH=%s\n(echo \"$(readlink /proc/$$/fd/1)\" >%s)\n", os.Getenv("PATH"), j.path("output"))
	for _, s := range survivors {
		script += fmt.Sprintf("(cd %s; %s)\n", j.in(s.folder).dir, s.command)
	}
	j.write("job.sh", script+"cd "+j.in("main").dir+"\n"+last+"\n")
	return j
}

// idles is the main process of most jobs.
const idles = "exec actor hold open"

// awaitActor returns when the folder's actor runs. It ends with the test, so that no later sweep meets it.
func (b *box) awaitActor() {
	b.Helper()
	pid := b.pid("ready")
	b.Cleanup(func() {
		if b.locked() {
			_ = syscall.Kill(pid, syscall.SIGKILL)
			b.until("the actor to die", func() bool { return !hasThreads(pid) })
		}
	})
}

// awaitStart returns when all of the job runs.
func (j batchJob) awaitStart() {
	j.Helper()
	j.wantAll((*box).awaitActor)
	for _, s := range j.survivors {
		if pid := j.in(s.folder).pid("ready"); strings.Contains(s.command, "defunct") {
			j.until("the main thread to exit", func() bool { return state(pid) == "Z" })
		}
	}
}

func (o owner) launchJob(folder string, survivors ...survivor) batchJob {
	o.Helper()
	j := o.prepareJob(folder, idles, survivors...)
	j.id = o.submit(j.box)
	j.name = o.kind + ":" + j.id
	j.awaitStart()
	return j
}

// end has the scheduler alone cancel a job, and shows that it leaves the survivors running.
func (o owner) end(j batchJob) {
	o.Helper()
	o.remove(j.id)
	o.until("the end of "+j.name, func() bool { return !j.in("main").locked() && o.cancelled(j.id) })
	j.wantSurvivors((*box).wantAlive)
}

func (j batchJob) wantSurvivors(check func(*box)) {
	j.Helper()
	for _, s := range j.survivors {
		check(j.in(s.folder))
	}
}

func (j batchJob) wantAll(check func(*box)) {
	j.Helper()
	j.wantSurvivors(check)
	check(j.in("main"))
}

// follow starts a `tail -f` of the job's output, as the job's user.
func (j batchJob) follow() *proc {
	j.Helper()
	output := strings.TrimSpace(j.read("output"))
	tail := j.start("tail", "-f", output)
	j.Cleanup(func() { _ = tail.cmd.Process.Kill() })
	j.until("tail to open "+output, func() bool {
		file, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/3", tail.pid))
		return file == output
	})
	return tail
}

// pidOf returns the oldest process of a name. In a sandbox, that is one that the test started.
func (b *box) pidOf(name string) int {
	b.Helper()
	pid, err := strconv.Atoi(strings.TrimSpace(b.run("pgrep", "-o", "-x", name).exits(0).out))
	b.must(err)
	return pid
}

// crashServer kills a process, and waits until its ports are closed.
func (b *box) crashServer(pid int) {
	b.Helper()
	b.must(syscall.Kill(pid, syscall.SIGKILL))
	b.until("the server to die", func() bool { return !hasThreads(pid) })
}

func (p *proc) kill() {
	p.signal(syscall.SIGKILL)
	p.wait()
}
