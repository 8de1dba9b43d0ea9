//go:build linux

package e2e

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
	"github.com/quench-run/quench/internal/skips"
)

func (b *box) why(pid int, want job.Cause) (d job.Diagnosis) {
	b.Helper()
	b.until(fmt.Sprint("pid ", pid, " to be ", want), func() bool {
		d = decode[report.Diagnoses](b.quench("why", "--json", strconv.Itoa(pid)).exits(0)).Processes[0]
		return d.Cause == want
	})
	if len(d.Evidence) == 0 || len(d.NextSteps) == 0 {
		b.Fatalf("no evidence, or nothing to try: %+v", d)
	}
	return d
}

func withFUSE(t *testing.T, body func(*box)) {
	if _, err := os.Stat("/dev/fuse"); err != nil {
		skips.Because(t, "there is no /dev/fuse")
	}
	asRoot(t, body)
}

// hungMount mounts the folder "mnt" of a new box. Killing the server frees all who wait.
func (b *box) hungMount(how string) (server *proc, mount string) {
	dir := b.in(how)
	server = dir.start("actor", "fuse", how, dir.in("mnt").dir)
	dir.pid("mounted")
	return server, dir.path("mnt")
}

func TestWhyNamesEachCause(t *testing.T) {
	asRoot(t, func(b *box) {
		escaper := func(kind string) int {
			b.in(kind).start("actor", "launch", kind)
			return b.in(kind).pid("ready")
		}
		plain := escaper("plain")
		b.why(plain, job.CauseNone)
		b.nobody().why(plain, job.CauseNotPermitted)
		b.why(escaper("ignores-term"), job.CauseIgnoresSignals)
		b.why(b.start("env", "--block-signal=TERM", "sleep", "1000").pid, job.CauseIgnoresSignals)
		container := b.start("unshare", "--pid", "--fork", "sleep", "1000")
		b.why(b.pid(fmt.Sprintf("/proc/%d/task/%[1]d/children", container.pid)), job.CauseIgnoresSignals)
		b.why(escaper("stopped"), job.CauseStopped)
		b.why(escaper("main-thread-exits"), job.CauseDefunct)

		parent := b.start("sh", "-c", "sleep 0.2 & echo $! > child; exec sleep 1000")
		equal(b, "names the parent", strings.Contains(b.why(b.pid("child"), job.CauseZombie).Summary, fmt.Sprint("pid ", parent.pid)), true)
		b.wedge(parent.pid)
		equal(b, "names the tracer", strings.Contains(b.why(parent.pid, job.CauseTraced).Summary, "debugger, pid "), true)

		b.in("job").supervise("t", "actor", "launch", "stopped")
		b.in("job").pid("ready")
		if detail := b.show("t"); hasCgroup() {
			own, err := cgroup.Own()
			b.must(err)
			freeze := own + "/quench-" + detail.ID + "/cgroup.freeze"
			b.must(os.WriteFile(freeze, []byte("1"), 0))
			equal(b, "names the cgroup", b.why(detail.PIDs[0], job.CauseFrozen).Evidence[0], freeze+" has frozen it")
		}
		equal(b, "processes of a job", len(decode[report.Diagnoses](b.quench("why", "--json", "t")).Processes), 2)
		b.quench("cancel", "t").exits(0)
		b.quench("why", "31999").exits(3)
		b.quench("why", "nope").exits(3)
	})
}

func TestASurvivorIsExplainedAndItsRunCompletesWhenItGoes(t *testing.T) {
	withFUSE(t, func(b *box) {
		for _, keepers := range []string{"alive", "dead"} {
			b := b.in(keepers)
			server, mount := b.hungMount("stuck")
			run := b.supervise(keepers, "--timeout", "1s", "cat", mount+"/f")
			b.pid("stuck/asked")
			if keepers == "dead" {
				b.killKeepers(keepers)
			}
			survivor := b.quench("cancel", "--json", keepers).exits(1).receipt(job.Survivors).Survivors[0]
			equal(b, "diagnosis", fmt.Sprint(survivor.Cause, " ", *survivor.Diagnosis.StuckIn), "uninterruptible fuse")
			run.wait()
			b.quench("why", keepers).exits(0).says("FUSE", "KILL is pending").omits("GPU")
			b.nobody().quench("why", strconv.Itoa(survivor.PID)).says("root would also see")
			b.quench("doctor").exits(1).says("unkillable", "leftover")
			b.quench("kill", "--timeout", "1s", "--now", mount+"/f").exits(1).says("failed to kill", "uninterruptible")
			b.quench("run", "--name", keepers, "true").exits(125)
			equal(b, "teardown while it lives", b.read("teardown"), "")

			server.kill()
			b.untilHas("teardown", keepers)
			b.untilNoQuench()
			b.quench("cancel", keepers).exits(0)
			equal(b, "teardown", b.read("teardown"), keepers+" cancelled 143\n")
			equal(b, "the record", b.show(keepers).Receipt.Outcome, job.Gone)
		}
	})
}

// everyCommandReturns runs each command, which would time the test out if it hung.
func (b *box) everyCommandReturns() {
	b = b.with("QUENCH_DRIVER_TIMEOUT=1s")
	run := b.supervise("t", "actor", "launch", "setsid", "needle.py")
	b.pid("ready")
	var all []*proc
	for _, command := range []string{"ls -a", "show t", "gpu", "why t", "doctor", "sweep --yes", "recover --gpu 0", "kill --dry-run needle.py", "cancel --env X --yes"} {
		all = append(all, b.start(append([]string{"quench"}, strings.Fields(command)...)...))
	}
	for _, p := range all {
		p.wait()
	}
	all[0].wait().exits(0).says("wanted")
	b.quench("cancel", "t").exits(0)
	run.wait().exits(143)
	b.wantGone()
	equal(b, "teardown", b.read("teardown"), "t cancelled 143\n")
}

func TestNoCommandHangs(t *testing.T) {
	t.Parallel()
	t.Run("on a dead state folder", func(t *testing.T) {
		withFUSE(t, func(b *box) {
			_, mount := b.hungMount("dead")
			b.with("QUENCH_STATE_DIR="+mount+"/state", "XDG_CONFIG_HOME="+mount).everyCommandReturns()
		})
	})
	t.Run("on a dead folder of PATH, of followed files or of a hostfile", func(t *testing.T) {
		withFUSE(t, func(b *box) {
			_, mount := b.hungMount("stuck")
			b.must(os.Setenv("PATH", os.Getenv("PATH")+":"+mount+"/bin"))
			b.everyCommandReturns()
			b.quench("kill", "--all-nodes", "x.py").exits(0)
			b.quench("kill", "--hostfile", mount+"/hosts", "x.py").exits(2).says("not answering")
			b.watched("for i in $(seq 60); do sleep 0.1; touch beat; done", "--stall", "4s", "--follow", mount+"/*.log", "--follow", "beat").
				wait().exits(0).says("not answering")
		})
	})
	t.Run("on a blocked read of proc", func(t *testing.T) {
		asRoot(t, func(b *box) {
			// Opening a FIFO blocks as reading a process with locked memory does.
			b.must(syscall.Mkfifo(b.path("fifo"), 0o666))
			stuck := b.start("sleep", "1000")
			for _, name := range []string{"cmdline", "environ", "maps"} {
				b.must(syscall.Mount(b.path("fifo"), fmt.Sprint("/proc/", stuck.pid, "/", name), "", syscall.MS_BIND, ""))
			}
			b.everyCommandReturns()
			b.quench("kill", "x.py").exits(1).says(fmt.Sprint("quench why ", stuck.pid))
			b.quench("cancel", "--pid", strconv.Itoa(stuck.pid)).exits(0).says("[sleep]")
		}, "neuron0")
	})
	t.Run("on a hung driver", func(t *testing.T) {
		asRoot(t, func(b *box) {
			b.smi("exec sleep 1000")
			b.hold("holder", "open", "nvidia0")
			b.everyCommandReturns()
			b.quench("doctor", "--driver-timeout", "200ms").exits(1).says("no answer in time")
		}, twoGPUs()...)
	})
}

func TestDoctor(t *testing.T) {
	asUser(t, func(b *box) {
		doctor := func(log, smi string) result {
			b.program("dmesg", "echo '"+log+"'")
			b.smi(`case $1 in *driver_version*) echo "GPU-aaaa, ${version:-550.54.15}, Disabled"; exit ;; *recovery*) echo "GPU-aaaa, $action"; exit ;; *reset_*) exit 2 ;; esac; ` + smi)
			return b.quench("doctor", "-v")
		}
		doctor("", "").exits(0).says("healthy", "550.54.15", "persistence", "layer tag: works", "as root")
		equal(b, "it wrote something", b.exists("state"), false)
		doctor("NVRM: Xid (PCI:0000:07:00): 31, pid=1, MMU Fault", "").exits(0).says("page fault", "restart the application")
		doctor("NVRM: Xid (PCI:0000:0f:00): 119, pid=1, Timeout", "").exits(1).says("GSP", "recover --gpu 1")
		doctor("", "used1='[GPU requires reset]'").exits(1).says("gpu 1: GPU requires reset")
		doctor("", "used0=9000").exits(1).says("9000 MiB unexplained")
		doctor("", "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18").exits(1).says("upgraded")
		doctor("", "")
		b.with("version=352.63").quench("doctor").exits(0).says("reported", "352.99", "515")
		b.with("action=Reset", "SECRET=hunter2").quench("doctor", "--json").exits(1).says("needs recovery").omits("hunter2")
	}, twoGPUs()...)
}

// hardware stands in for every command that could touch the real machine, and
// returns a box that can run no other. Each appends itself to the file "did".
// The GPU holds stray memory until a command that starts with cure has run.
func (b *box) hardware(cure string) *box {
	b.must(syscall.Mount("tmpfs", "/sys/fs/cgroup", "tmpfs", 0, ""))
	trigger := b.write("trigger", "")
	if b.exists("/proc/sysrq-trigger") {
		b.must(syscall.Mount(trigger, "/proc/sysrq-trigger", "", syscall.MS_BIND, ""))
	}
	const record = `PATH=/usr/bin:/bin; line="${0##*/} $*"; echo "$line" >> "$HOME/did"; grep -qF -- "$line" "$HOME"/state/*/recover.jsonl || echo unjournalled >> "$HOME/did"`
	for _, name := range []string{"modprobe", "reboot", "amd-smi"} {
		b.program(name, record)
	}
	b.program("systemctl", `[ "$1" = is-active ] && { [ "$3" = nvidia-persistenced ]; exit; }
[ "$1" = reboot ] && /usr/bin/pgrep -f ^@quench > "$HOME/armed"
`+record)
	b.program("flock", `exec /usr/bin/flock "$@"`)
	b.smi(`PATH=/usr/bin:/bin; [ "$1" = -r ] && { ` + record + `; exit; }
grep -qs '^` + cure + `' did || used0=9000
for d in leftover wanted; do [ -e $d/ready ] && lives $d && apps="${apps}GPU-aaaa, $(cat $d/ready), 10\n"; done`)
	b.write("did", "")
	return b.with("PATH="+b.path("bin")+":"+os.Getenv(binVar), "QUENCH_SYSRQ_TRIGGER="+trigger)
}

func TestRecover(t *testing.T) {
	asRoot(t, func(b *box) {
		const reset = "systemctl stop nvidia-persistenced\nnvidia-smi -r -i GPU-aaaa\nsystemctl start nvidia-persistenced\n"
		const reload = "systemctl stop nvidia-persistenced\nmodprobe -r nvidia\nmodprobe nvidia\nsystemctl start nvidia-persistenced\n"
		recoverGPU := func(cure string, args ...string) result {
			return b.hardware(cure).quench(append([]string{"recover", "--gpu", "0", "--now", "--timeout", "1s"}, args...)...)
		}
		b.hardware("never")
		leftover, wanted, neighbour := b.in("leftover"), b.in("wanted"), b.in("neighbour")
		for name, node := range map[string]string{"leftover": "nvidia0", "wanted": "nvidia0", "neighbour": "nvidia1"} {
			b.in(name).supervise(name, "actor", "hold", "open", node)
			b.in(name).pid("ready")
		}
		b.killKeepers("leftover")
		b.in("cpu").supervise("cpu", "actor", "launch", "plain")
		b.in("cpu").pid("ready")

		recoverGPU("nvidia-smi", "-v", "--up-to", "sysrq").exits(0).says("stop leftover@", "would be refused", "SysRq", "/sys/bus/pci/devices/0000:07:00.0/remove", "--yes")
		leftover.wantAlive()
		recoverGPU("nvidia-smi", "--yes").exits(1).says("refused: it would hit wanted@")
		leftover.wantGone()
		wanted.wantAlive()
		equal(b, "a refused reset", b.read("did"), "")

		recoverGPU("nvidia-smi", "--yes", "--sacrifice", "wanted", "--up-to", "reboot").exits(0).says("back")
		wanted.wantGone()
		equal(b, "a reset that works", b.read("did"), reset)
		recoverGPU("never", "--yes").exits(1).says("--up-to reload")
		recoverGPU("modprobe nvidia", "--yes", "--up-to", "reload").exits(1).says("would hit neighbour@")
		neighbour.wantAlive()
		recoverGPU("modprobe nvidia", "--yes", "--up-to", "sysrq", "--sacrifice", "neighbour").exits(0)
		equal(b, "a reload that works", b.read("did"), reset+reload)

		recoverGPU("never", "--yes", "--up-to", "sysrq").exits(1).says("would hit cpu@")
		recoverGPU("never", "--yes", "--up-to", "reboot", "--sacrifice", "cpu").exits(1).says("rebooting")
		equal(b, "an orderly reboot", b.read("did")+b.read("armed"), reset+reload+"systemctl reboot\n")
		recoverGPU("never", "--yes", "--up-to", "sysrq", "--sysrq-after", "1s").exits(1).says("rebooting")
		b.must(syscall.Kill(b.pid("armed"), syscall.SIGTERM))
		b.untilHas("trigger", "sub")

		recoverGPU("never", "--sacrifice", "nope").exits(3)
		recoverGPU("never", "--up-to", "moon").exits(2)
	}, twoGPUs()...)
}

func TestRecoverTreatsALoggedFaultAndFinishesARungThatItHasBegun(t *testing.T) {
	asRoot(t, func(b *box) {
		machine := b.hardware("")
		b.write("did", "\n")
		machine.quench("recover", "--gpu", "0").exits(0).says("back")
		b.program("dmesg", "echo 'NVRM: Xid (PCI:0000:07:00): 119, pid=1, Timeout'")
		machine.quench("recover", "--gpu", "1").exits(0).says("back")
		machine.quench("recover", "--gpu", "0", "--yes", "--up-to", "reboot").exits(0).says("nvidia-smi -r", "back").omits("modprobe")

		machine = b.hardware("never")
		b.write("bin/smi", b.read("bin/nvidia-smi"))
		b.program("nvidia-smi", `[ "$1" = -r ] && kill -TERM $PPID && /usr/bin/sleep 0.5; exec smi "$@"`)
		machine.quench("recover", "--gpu", "0", "--yes", "--up-to", "reboot").exits(1).says("interrupted")
		equal(b, "the last step", strings.HasSuffix(b.read("did"), "systemctl start nvidia-persistenced\n"), true)

		for _, user := range []*box{b, b.nobody()} {
			dir := b.in(fmt.Sprint("run", len(user.prefix)))
			user.start("quench", "run", "--name", "train", "sh", "-c", "cd "+dir.dir+"; exec actor launch plain")
			dir.pid("ready")
		}
		machine.quench("recover", "--gpu", "0", "--sacrifice", "train").exits(2).says("of root", "of nobody")
		b.quench("cancel", "--user", "all", "train").exits(0)
	}, twoGPUs()...)
}

func TestTheCleanExitExamples(t *testing.T) {
	need(t, "gcc", "python3")
	asUser(t, func(b *box) {
		examples := os.Getenv(binVar) + "/examples/clean-exit/"
		b.run("gcc", "-Wall", "-Wextra", "-Werror", "-o", "clean_exit", examples+"clean_exit.c").exits(0)
		for _, command := range [][]string{{"./clean_exit"}, {"python3", examples + "clean_exit.py"}} {
			run := b.start(append([]string{"quench", "run", "--name", "t", "--"}, command...)...)
			b.untilHas(run.out, "training")
			b.quench("cancel", "t").exits(0).says("(TERM)")
			run.wait().exits(143).says("saved a checkpoint")
		}
	})
}
