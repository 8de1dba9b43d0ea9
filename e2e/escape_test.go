//go:build linux

package e2e

import (
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

// ending is one way for a run to end. It returns once quench says it has.
type ending struct {
	name     string
	flags    []string
	teardown string
	end      func(b *box, run *proc, name string)
}

func endings() []ending {
	signalled := func(sig syscall.Signal, code int) func(*box, *proc, string) {
		return func(_ *box, run *proc, _ string) {
			run.signal(sig)
			run.wait().exits(code)
		}
	}
	byGuard := func(sign int) func(*box, *proc, string) {
		return func(b *box, run *proc, name string) {
			b.must(syscall.Kill(sign*run.pid, syscall.SIGKILL))
			b.untilHas("teardown", name)
		}
	}
	return []ending{
		{"main-exits", nil, "exited 0", signalled(syscall.SIGUSR1, 0)},
		{"main-killed", nil, "exited 137", func(b *box, run *proc, _ string) {
			b.must(syscall.Kill(b.pid("main"), syscall.SIGKILL))
			run.wait().exits(137)
		}},
		{"term", nil, "signalled 143", signalled(syscall.SIGTERM, 143)},
		{"hup", nil, "signalled 129", signalled(syscall.SIGHUP, 129)},
		{"int", nil, "signalled 130", signalled(syscall.SIGINT, 130)},
		{"cancel", nil, "cancelled 143", func(b *box, run *proc, name string) {
			b.quench("cancel", "--json", name).exits(0).receipt(job.Gone)
			b.wantGone()
			run.wait().exits(143)
		}},
		{"time-limit", []string{"--time-limit", "2s"}, "time-limit 124", func(_ *box, run *proc, _ string) { run.wait().exits(124) }},
		{"quench-killed", nil, "supervisor-lost 125", byGuard(1)},
		{"group-killed", nil, "supervisor-lost 125", byGuard(-1)},
		{"all-killed-then-cancel", nil, "cancelled 143", func(b *box, _ *proc, name string) {
			b.killKeepers(name)
			b.wantAlive()
			b.quench("cancel", "--json", name).exits(0).receipt(job.Gone)
		}},
	}
}

func (b *box) escapers() []string { return strings.Fields(b.run("actor", "kinds").exits(0).out) }

func TestNothingEscapes(t *testing.T) {
	t.Parallel()
	for _, e := range endings() {
		t.Run(e.name, func(t *testing.T) {
			asBoth(t, func(b *box) {
				equal(b, "kinds of escaper", len(b.escapers()), 14)
				for _, kind := range b.escapers() {
					crossEscaper(b.in(kind), kind, e)
				}
			})
		})
	}
}

func crossEscaper(b *box, kind string, e ending) {
	command := []string{"--", "actor", "launch", kind}
	bystander, sibling := b.in("bystander"), b.in("sibling")
	launcher := bystander.start(command[1:]...)
	sibling.supervise(kind+"2", command...)
	// The teardown itself checks that it runs after the job is gone.
	run := b.supervise(kind, slices.Concat(e.flags, []string{"--teardown", "flock -n lock true && " + logTeardown}, command)...)
	for _, each := range []*box{b, bystander, sibling} {
		each.pid("ready")
		each.pid("main")
	}

	e.end(b, run, kind)
	b.wantGone()
	equal(b, kind+": teardown", b.read("teardown"), kind+" "+e.teardown+"\n")
	bystander.wantAlive()
	sibling.wantAlive()
	equal(b, "the bystander's launcher lives", launcher.running(), true)
	equal(b, "the other run's teardown", sibling.read("teardown"), "")

	b.quench("cancel", "--now", kind+"2").exits(0)
	sibling.wantGone()
	if kind == "fork-and-exit" { // it would slow down the rest
		b.until("the bystander to go", func() bool {
			b.quench("cancel", "--now", "--yes", "--env", "PWD="+bystander.dir)
			return !bystander.locked()
		})
	}
}

func TestEscapersAreFoundWithAllOfQuenchAndItsRecordsLost(t *testing.T) {
	asBoth(t, func(b *box) {
		for _, kind := range b.escapers() {
			b := b.in(kind)
			b.supervise(kind, "--", "actor", "launch", kind)
			b.pid("ready")
			b.killKeepers(kind)
			b.must(syscall.Kill(b.pid("main"), syscall.SIGKILL))
			b.must(os.RemoveAll(os.Getenv("QUENCH_STATE_DIR")))
			b.quench("cancel", "--grace", "200ms", kind).exits(0)
			b.wantGone()
		}
	})
}

func TestEscapersOnAnOldKernel(t *testing.T) {
	asBoth(t, func(b *box) {
		for _, kind := range b.escapers() {
			b := b.in(kind)
			run := b.start("actor", "old-kernel", "quench", "run", "--name", kind, "--grace", "200ms", "--", "actor", "launch", kind)
			b.pid("ready")
			if hasCgroup() && !slices.Contains(b.show(kind).Layers, job.LayerCgroup) {
				b.Fatal("the cgroup was not joined without clone3")
			}
			run.signal(syscall.SIGTERM)
			run.wait().exits(143)
			b.wantGone()
		}
	})
}

func hasCgroup() bool {
	own, _ := os.ReadFile("/proc/self/cgroup")
	return os.Geteuid() == 0 && strings.Contains(string(own), "quench-sandbox")
}

func TestEscapersWhereTheTagCannotBeSet(t *testing.T) {
	asUser(t, func(b *box) {
		for _, kind := range b.escapers() {
			b := b.in(kind)
			run := b.start("prlimit", "--locks=100:100", "quench", "run", "--name", kind, "--grace", "200ms", "--teardown", logTeardown, "--", "actor", "launch", kind)
			b.pid("ready")
			equal(b, "the tag layer is active", slices.Contains(b.show(kind).Layers, job.LayerTag), false)
			b.quench("cancel", "--pid", strconv.Itoa(run.pid)).exits(0)
			b.wantGone()
			equal(b, "teardown", b.read("teardown"), kind+" cancelled 143\n")
			run.wait().exits(143)
		}
	})
}

func TestAChildForkedWhileDyingIsFoundInAJobThatQuenchDidNotStart(t *testing.T) {
	asBoth(t, func(b *box) {
		launcher := b.start("actor", "launch", "forks-on-term")
		b.pid("ready")
		b.quench("cancel", "--pid", strconv.Itoa(launcher.pid)).exits(0)
		b.wantGone()
	})
}

func TestAForkingJobIsNotMissedAmongAThousandProcesses(t *testing.T) {
	asUser(t, func(b *box) {
		crowd := b.in("crowd")
		crowd.start("actor", "crowd", "1000", "sleep", "1000")
		crowd.pid("ready")
		for i := range 5 {
			b := b.in(strconv.Itoa(i))
			b.supervise("hop", "--", "actor", "launch", "fork-and-exit")
			b.pid("ready")
			b.killKeepers("hop")
			b.quench("cancel", "--now", "hop").exits(0)
			b.wantGone()
		}
		crowd.wantAlive()
	})
}
