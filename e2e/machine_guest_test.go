//go:build linux && machine

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
)

// guest is a box inside the guest, with the ways to break and inspect that machine.
type guest struct{ *box }

func runInGuest(t *testing.T, bodies []func(*guest)) {
	kernelArgs, _ := os.ReadFile("/proc/cmdline")
	if !slices.Contains(strings.Fields(string(kernelArgs)), guestMark) {
		t.Fatal("this is not the guest, and these tests would wreck it")
	}
	boots, err := strconv.Atoi(os.Getenv("E2E_BOOT"))
	if err != nil || boots >= len(bodies) {
		t.Fatalf("the guest has rebooted %d time(s), which is too often: %v", boots, err)
	}
	// Emulation is slow, so only the tests of a hung driver keep a short limit on it.
	top := &box{T: t, dir: "/work", env: []string{"QUENCH_DRIVER_TIMEOUT=30s"}}
	g := &guest{top.in(t.Name())}
	bodies[boots](g)
	if boots < len(bodies)-1 && !t.Failed() {
		time.Sleep(bootLimit)
		t.Fatal("the guest did not reboot")
	}
}

// wantEnding checks how the last boot ended.
func (g *guest) wantEnding(want string) {
	g.Helper()
	equal(g.box, "how the last boot ended", os.Getenv("E2E_ENDING"), want)
}

// await is like until, but asks less often, since the guest has one slow CPU.
func (g *guest) await(what string, done func() bool) {
	g.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(100 * time.Millisecond) {
		if time.Now().After(deadline) {
			processes := g.run("ps", "-N", "--ppid", "2", "-o", "pid,ppid,user,stat,wchan:20,args").out
			g.Fatalf("gave up waiting for %s\n%s", what, processes)
		}
	}
}

func (g *guest) awaitText(name, text string) {
	g.Helper()
	g.await(fmt.Sprintf("%q in %s", text, name), func() bool { return strings.Contains(g.read(name), text) })
}

// asAlice runs commands as an ordinary user who has no login session, and so no cgroup to write to.
func (g *guest) asAlice() *guest {
	b := g.with("HOME=/home/alice", "USER=alice", "LOGNAME=alice")
	b.prefix = []string{"setpriv", "--reuid=alice", "--regid=alice", "--init-groups"}
	return &guest{b}
}

// as is the guest for "root" or for "alice".
func (g *guest) as(user string) *guest {
	if user == "alice" {
		return g.asAlice()
	}
	return g
}

// sshArgs is the command that runs a script in a login session of alice's, in this folder.
func (g *guest) sshArgs(script string, flags ...string) []string {
	remote := fmt.Sprintf("cd %s; export QUENCH_DRIVER_TIMEOUT=30s; %s", g.dir, script)
	return slices.Concat([]string{"ssh"}, flags, []string{"alice@127.0.0.1", remote})
}

func (g *guest) ssh(script string) result {
	g.Helper()
	return g.run(g.sshArgs(script)...)
}

func (g *guest) systemctl(args ...string) {
	g.Helper()
	g.run(append([]string{"systemctl"}, args...)...).exits(0)
}

func (g *guest) property(unit, name string) string {
	g.Helper()
	return strings.TrimSpace(g.run("systemctl", "show", "--value", "--property", name, unit).exits(0).out)
}

// install writes a file that is removed when the test ends.
func (g *guest) install(path, content string) {
	g.Helper()
	g.write(path, content)
	g.must(os.Chmod(path, 0o644))
	g.Cleanup(func() { g.must(os.Remove(path)) })
}

const logindSettings = "/run/systemd/logind.conf.d/test.conf"

// configureLogind changes logind's settings until the next boot.
func (g *guest) configureLogind(settings ...string) {
	g.write(logindSettings, "[Login]\n"+strings.Join(settings, "\n")+"\n")
	g.must(os.Chmod(logindSettings, 0o644))
	g.restartLogind()
}

// configureLogindForNow changes them until the test ends.
func (g *guest) configureLogindForNow(settings ...string) {
	g.configureLogind(settings...)
	g.Cleanup(func() {
		g.must(os.Remove(logindSettings))
		g.restartLogind()
	})
}

func (g *guest) restartLogind() {
	// The tests restart it more often than its limit allows.
	g.systemctl("reset-failed", "systemd-logind")
	g.systemctl("restart", "systemd-logind")
}

// shortenShutdown shortens each of systemd's four waits for an unkillable process from 90 s.
func (g *guest) shortenShutdown() {
	g.write("/run/systemd/system.conf.d/short.conf", "[Manager]\nDefaultTimeoutStopSec=2s\n")
	g.write("/run/systemd/system/user@.service.d/short.conf", "[Service]\nTimeoutStopSec=2s\n")
	g.systemctl("daemon-reload")
}

const persistenced = "nvidia-persistenced"

func (g *guest) startPersistenced() {
	g.Cleanup(func() { g.systemctl("stop", persistenced) })
	g.systemctl("start", persistenced)
	g.awaitPersistenced()
}

func (g *guest) awaitPersistenced() {
	g.Helper()
	g.await("the persistence daemon to hold the GPU", func() bool {
		node, _ := os.Readlink("/proc/" + g.property(persistenced, "MainPID") + "/fd/4")
		return node == "/dev/nvidia0"
	})
}

// withAndWithoutPersistenced runs a case twice, as the daemon changes the verdict on leaked memory.
func (bed *testbed) withAndWithoutPersistenced(name string, body func(*guest)) {
	bed.run(name, body)
	bed.run(name+"-persistenced", func(g *guest) {
		g.startPersistenced()
		body(g)
		g.awaitPersistenced()
	})
}

const driverParameters = "/sys/module/nvidia/parameters/"

// setFault switches one of the driver's faults on or off.
func (g *guest) setFault(name string, on bool) {
	g.Helper()
	value := map[bool]string{true: "1", false: "0"}[on]
	g.must(os.WriteFile(driverParameters+name, []byte(value), 0))
}

// control tells the driver to "reset GPU", to "leak GPU MIB" or to log an "xid GPU CODE PID".
func (g *guest) control(command string) {
	g.Helper()
	g.must(os.WriteFile("/proc/driver/nvidia/control", []byte(command), 0))
}

// count returns the driver's count of "resets" or of "resets_begun" for GPU 0.
func (g *guest) count(name string) int {
	g.Helper()
	first, _, _ := strings.Cut(g.read(driverParameters+name), ",")
	n, err := strconv.Atoi(first)
	g.must(err)
	return n
}

// clients returns the PIDs that have memory on a GPU, by the driver's own account. PID 0 is leaked memory.
func (g *guest) clients(gpu int) (pids []int) {
	for line := range strings.Lines(g.read("/proc/driver/nvidia/memory")) {
		var index, pid int
		_, err := fmt.Sscan(line, &index, &pid)
		g.must(err)
		if index == gpu {
			pids = append(pids, pid)
		}
	}
	return pids
}

// awaitClient waits until a GPU has just one client, and returns its PID.
func (g *guest) awaitClient(gpu int) int {
	g.Helper()
	g.await("a client of the GPU", func() bool { return len(g.clients(gpu)) == 1 })
	return g.clients(gpu)[0]
}

func (g *guest) awaitFree(gpu int) {
	g.Helper()
	g.await("the GPU's memory to be free", func() bool { return len(g.clients(gpu)) == 0 })
}

// wantFree checks that GPU 0 has no memory in use.
func (g *guest) wantFree() {
	g.Helper()
	equal(g.box, "clients of GPU 0", len(g.clients(0)), 0)
}

func (g *guest) kill(pid int, sig syscall.Signal) {
	g.Helper()
	g.must(syscall.Kill(pid, sig))
}

// inDriver reports whether a thread of the process sleeps or spins in the stand-in driver.
func (g *guest) inDriver(pid int) bool {
	stacks, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stack", pid))
	return slices.ContainsFunc(stacks, func(path string) bool { return strings.Contains(g.read(path), "[nvidia]") })
}

func (g *guest) awaitInDriver(pid int) {
	g.Helper()
	g.await(fmt.Sprint("pid ", pid, " to be in the driver"), func() bool { return g.inDriver(pid) })
}

func (g *guest) health(flags ...string) (report.Health, result) {
	g.Helper()
	r := g.quench(append([]string{"doctor", "--json"}, flags...)...)
	return decode[report.Health](r), r
}

func (g *guest) wantHealthy() {
	g.Helper()
	g.quench("doctor").exits(0)
}

// recover runs `quench recover` on GPU 0, and checks its outcome and its exit code.
func (g *guest) recover(want job.RecoveryOutcome, flags ...string) job.Recovery {
	g.Helper()
	command := []string{"recover", "--json", "--gpu", "0", "--grace", "1s", "--timeout", "2s"}
	return g.quench(append(command, flags...)...).recovery(want)
}

func (r result) recovery(want job.RecoveryOutcome) job.Recovery {
	r.b.Helper()
	recovery := decode[job.Recovery](r)
	if recovery.Outcome != want {
		r.b.Fatalf("%q: outcome %s, want %s\n%s%s", r.args, recovery.Outcome, want, r.out, r.err)
	}
	if want == job.RecoveryBack || want == job.RecoveryPlanned {
		r.exits(0)
	} else {
		r.exits(1)
	}
	return recovery
}

// expect is a check after which the test goes on, so that one slow boot shows every disagreement.
func (r result) expect(holds bool, what string) {
	r.b.Helper()
	if !holds {
		r.b.Errorf("%q: want %s\n%s%s", r.args, what, r.out, r.err)
	}
}
