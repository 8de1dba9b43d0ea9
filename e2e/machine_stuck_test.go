//go:build linux && machine

package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
)

func stuckCases(bed *testbed) {
	bed.withAndWithoutPersistenced("stuck/asleep", func(g *guest) {
		stuckUntilReset(g, "release=reset", "thread release=reset", "ioctl=reset", "thread ioctl=reset")
	})
	// A real spin has a core to itself, so only a few share the guest's.
	bed.run("stuck/spinning-in-release", func(g *guest) { spinUntilReset(g, "release=spin") })
	bed.run("stuck/spinning-in-a-call", func(g *guest) { spinUntilReset(g, "ioctl=spin") })
	bed.run("stuck/spinning-in-a-thread", func(g *guest) { spinUntilReset(g, "thread ioctl=spin") })
	bed.withAndWithoutPersistenced("stuck/slow", aSlowReleaseIsWaitedFor)
	bed.run("stuck/main-process-of-root", func(g *guest) {
		aRunWhoseMainProcessSticksEnds(g, "root", "release=reset", "release=spin")
	})
	bed.run("stuck/main-process-of-alice", func(g *guest) {
		aRunWhoseMainProcessSticksEnds(g, "alice", "release=reset", "thread ioctl=reset")
	})
	bed.withAndWithoutPersistenced("stuck/nvidia-smi", aHungQueryIsNoJob)
	bed.run("stuck/forever", stuckForever)
}

// fatalSignals leave different traces: only KILL shows as pending in a process that sticks in its exit.
func fatalSignals() []syscall.Signal {
	return []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGKILL}
}

// victim is a process that sticks in the driver when it gets its signal.
type victim struct {
	pid    int
	way    string
	signal syscall.Signal
}

func (v victim) String() string {
	return fmt.Sprintf("pid %d (%s, after %s)", v.pid, v.way, unix.SignalName(v.signal))
}

func (v victim) spins() bool { return strings.HasSuffix(v.way, "spin") }

// gpujob is the command of a job that sticks in this way. It is niced, as spinning would take the only CPU.
func gpujob(way string) []string {
	return append([]string{"nice", "-n", "7", "gpujob", "0", "1000"}, strings.Fields(way)...)
}

// strike waits until each victim is ready, signals it, and waits until it is stuck.
func (g *guest) strike(victims []victim) {
	for _, v := range victims {
		g.await(v.String()+" to allocate", func() bool { return slices.Contains(g.clients(0), v.pid) })
		if strings.Contains(v.way, "ioctl") {
			g.awaitInDriver(v.pid)
		}
	}
	for _, v := range victims {
		g.kill(v.pid, v.signal)
	}
	for _, v := range victims {
		g.awaitInDriver(v.pid)
	}
}

// stick leaves a process of alice's stuck for each of these ways and each fatal signal.
func (g *guest) stick(ways ...string) (victims []victim) {
	for _, way := range ways {
		for _, signal := range fatalSignals() {
			victims = append(victims, victim{g.asAlice().start(gpujob(way)...).pid, way, signal})
		}
	}
	g.strike(victims)
	return victims
}

func mentions(text string, pid int) bool {
	return regexp.MustCompile(`\b` + strconv.Itoa(pid) + `\b`).MatchString(text)
}

// wantAgreement checks that every command calls each victim unkillable.
// The owner sees less than root does. To save time, she looks only where there is no persistence daemon.
func (g *guest) wantAgreement(victims []victim) {
	users := []string{"root", "alice"}
	if g.property(persistenced, "ActiveState") == "active" {
		users = users[:1]
	}
	for _, user := range users {
		g.Log("as", user)
		g.as(user).wantDoctorToName(victims)
		g.as(user).wantWhyToExplain(victims, user)
		g.as(user).wantGPUToList(victims)
		g.as(user).wantLsToList(victims)
		g.as(user).wantNoRungBlocked()
	}
}

func (g *guest) wantDoctorToName(victims []victim) {
	health, r := g.health()
	r.expect(r.code == 1 && !health.Healthy, "an unhealthy machine")
	r.expect(!strings.Contains(r.out, "container"), "no word of containers")
	r.expectOfEach(victims, "as unkillable", func(v victim) bool {
		return slices.ContainsFunc(health.Checks, func(c job.Check) bool {
			return c.Name == "unkillable" && c.Status == job.StatusAttention && mentions(c.Detail, v.pid)
		})
	})
}

func (g *guest) wantWhyToExplain(victims []victim, user string) {
	for _, v := range victims {
		r := g.quench("why", "--json", strconv.Itoa(v.pid)).exits(0)
		all := decode[report.Diagnoses](r).Processes
		equal(g.box, "diagnoses", len(all), 1)
		r.expectDiagnosis(all[0], v, user)
	}
}

func (r result) expectDiagnosis(d job.Diagnosis, v victim, user string) {
	r.b.Helper()
	cause := job.CauseUninterruptible
	if v.spins() {
		cause = job.CauseKernelSpin
	}
	r.expect(d.Cause == cause, fmt.Sprintf("%v to be %s", v, cause))
	// A running thread has no wait channel, and only root can read its stack.
	if user == "root" || !v.spins() {
		r.expect(d.StuckIn != nil && *d.StuckIn == job.CulpritGPU, fmt.Sprintf("%v to be stuck in the driver", v))
	}
}

func (g *guest) wantGPUToList(victims []victim) {
	r := g.quench("gpu", "--json")
	device := decode[report.GPUList](r).GPUs[0]
	r.expect(job.OrZero(device.Unexplained) == 0, "no unexplained memory")
	r.expect(!strings.Contains(r.out, "container"), "no word of containers")
	r.expectOfEach(victims, "as an unkillable holder", func(v victim) bool {
		isIt := func(h report.HolderRow) bool { return h.PID == v.pid && h.Unkillable }
		return slices.ContainsFunc(device.Holders, isIt)
	})
}

func (g *guest) wantLsToList(victims []victim) {
	r := g.quench("ls", "--json").exits(0)
	jobs := decode[report.JobList](r).Jobs
	r.expectOfEach(victims, "in an unkillable job", func(v victim) bool {
		hasIt := func(j report.JobRow) bool { return slices.Contains(j.PIDs, v.pid) && j.Unkillable }
		return slices.ContainsFunc(jobs, hasIt)
	})
}

func (g *guest) wantNoRungBlocked() {
	r := g.quench("recover", "--json", "--gpu", "0", "--up-to", "sysrq")
	plan := r.recovery(job.RecoveryPlanned)
	blocked := func(step job.Step) bool { return len(step.BlockedBy) > 0 }
	r.expect(len(plan.Steps) == len(job.Rungs()), "a plan with every rung")
	r.expect(!slices.ContainsFunc(plan.Steps, blocked), "no rung blocked")
	r.expect(!strings.Contains(r.out, "container"), "no word of containers")
}

func (r result) expectOfEach(victims []victim, what string, holds func(victim) bool) {
	r.b.Helper()
	missing := slices.DeleteFunc(slices.Clone(victims), holds)
	r.expect(len(missing) == 0, fmt.Sprint(missing, " ", what))
}

func stuckUntilReset(g *guest, ways ...string) {
	g.wantAgreement(g.stick(ways...))
	g.wantOneResetToCure()
}

func spinUntilReset(g *guest, way string) {
	victims := g.stick(way)
	g.wantAgreement(victims)
	g.startPersistenced()
	g.wantAgreement(victims)
	g.wantOneResetToCure()
}

func (g *guest) wantOneResetToCure() {
	resets := g.count("resets")
	g.recover(job.RecoveryBack, "--yes", "--timeout", "10s")
	equal(g.box, "resets", g.count("resets"), resets+1)
	g.wantFree()
	g.wantHealthy()
	equal(g.box, "jobs after the reset", len(g.jobs()), 0)
}

// Only a reboot frees these processes, so the same ones serve with and without the daemon.
func stuckForever(g *guest) {
	victims := g.stick("release=forever", "thread ioctl=forever")
	g.wantAgreement(victims)
	g.startPersistenced()
	g.wantAgreement(victims)
	g.recover(job.RecoveryFailed, "--up-to", "reload", "--yes")
	g.awaitPersistenced()
	g.wantDoctorToName(victims)
}

func aSlowReleaseIsWaitedFor(g *guest) {
	g.stick("release=slow")
	r := g.asAlice().quench("cancel", "--json", "--gpu", "0", "--yes", "--timeout", "1m").exits(0)
	r.receipt(job.Gone)
	r.expect(len(g.clients(0)) == 0, "the memory to be free by then")
	g.wantHealthy()
}

func aRunWhoseMainProcessSticksEnds(g *guest, user string, ways ...string) {
	owner := g.as(user)
	var victims []victim
	var runs []*proc
	for _, way := range ways {
		for _, signal := range fatalSignals() {
			name := fmt.Sprint("run", len(runs))
			announced := []string{"--timeout", "2s", "--", "sh", "-c", `echo $$ >$0; exec "$@"`, name}
			runs = append(runs, owner.supervise(name, append(announced, gpujob(way)...)...))
			victims = append(victims, victim{g.pid(name), way, signal})
		}
	}
	g.strike(victims)
	for i, v := range victims {
		g.await("the run of "+v.String()+" to end", func() bool { return !runs[i].running() })
	}
	for i, v := range victims {
		r := runs[i].wait()
		r.expect(r.code == 125, fmt.Sprint("exit code 125, and not ", r.code))
		r.expect(mentions(r.err, v.pid), "the PID of the stuck process")
		r.expect(strings.Contains(r.err, "driver"), "the driver to be named")
		r = owner.quench("show", "--json", fmt.Sprint("run", i)).exits(0)
		receipt := decode[report.JobDetail](r).Receipt
		if receipt == nil || len(receipt.Survivors) != 1 || receipt.Survivors[0].Diagnosis == nil {
			r.expect(false, v.String()+" as the one survivor, with a diagnosis")
			continue
		}
		r.expectDiagnosis(*receipt.Survivors[0].Diagnosis, v, user)
	}
	equal(g.box, "teardowns before the processes are gone", g.read("teardown"), "")
	g.recover(job.RecoveryBack, "--yes", "--timeout", "10s")
	g.await("every teardown", func() bool { return strings.Count(g.read("teardown"), "\n") >= len(runs) })
	g.await("the runs to be over", func() bool { return len(owner.jobs()) == 0 })
	equal(g.box, "teardowns", strings.Count(g.read("teardown"), "\n"), len(runs))
}

func aHungQueryIsNoJob(g *guest) {
	g.setFault("query_hangs", true)
	g.awaitInDriver(g.asAlice().start("nvidia-smi").pid)
	// Each of these commands leaves queries of its own stuck, which the next one must not take for jobs either.
	hasty := &guest{g.with("QUENCH_DRIVER_TIMEOUT=2s")}
	r := hasty.quench("gpu", "--json").exits(1)
	isJob := func(h report.HolderRow) bool { return h.Job != nil }
	r.expect(!slices.ContainsFunc(decode[report.GPUList](r).GPUs[0].Holders, isJob), "no job on the GPU")
	r = hasty.quench("ls", "--json")
	r.expect(len(decode[report.JobList](r).Jobs) == 0, "no job")
	hasty.quench("doctor").exits(1)
	hasty.wantNoRungBlocked()
	g.recover(job.RecoveryBack, "--yes", "--driver-timeout", "5s")
	g.wantHealthy()
}
