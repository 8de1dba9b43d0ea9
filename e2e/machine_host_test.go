//go:build linux && machine

package e2e

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/skips"
)

// This file is the host's side of the machine tests. It boots the guest, and asks it to run the same test binary.
// testdata/guest/files/usr/bin/testbed describes what the two say to each other.

const (
	// guestMark is on the guest kernel's command line. No test's body runs on a machine that lacks it.
	guestMark = "quench.testbed"
	// bootLimit is how long a boot may take, together with the part of a test that runs in it.
	bootLimit = 6 * time.Minute
)

// How a boot ended, by the kernel's console.
const (
	endedInOrder = "orderly"
	endedBySysRq = "sysrq"
	// endedAfterHang means that the orderly reboot hung in the driver, and SysRq ended it.
	endedAfterHang = "hung-then-sysrq"
)

// testbed runs cases in a guest, one after another. They share it for as long as it stays clean.
type testbed struct {
	t  *testing.T
	vm *emulator
	// names are those of all the cases, whether they ran or not.
	names []string
}

func newTestbed(t *testing.T) *testbed {
	bed := &testbed{t: t}
	if os.Getenv(insideVar) != "" {
		return bed
	}
	need(t, "qemu-system-x86_64", "mmdebstrap", "mkfs.ext4", "make", "gcc")
	release, _ := os.ReadFile("/etc/debian_version")
	if os.Geteuid() != 0 || runtime.GOARCH != "amd64" || !strings.HasPrefix(string(release), "12.") {
		skips.Because(t, "the guest is built by root, on Debian 12 for amd64")
	}
	t.Cleanup(bed.discard)
	return bed
}

// run runs one case in the guest. Each body but the last must cause a reboot, and the next runs after that.
func (bed *testbed) run(name string, bodies ...func(*guest)) {
	bed.names = append(bed.names, name)
	if testing.Short() && !slices.Contains(shortCases(), name) {
		return
	}
	bed.t.Run(name, func(t *testing.T) {
		if os.Getenv(insideVar) != "" {
			runInGuest(t, bodies)
			return
		}
		if bed.vm == nil {
			bed.vm = boot(t)
		}
		clean := false
		defer func() {
			if t.Failed() || !clean {
				bed.discard()
			}
		}()
		clean = bed.vm.runCase(t)
	})
}

func (bed *testbed) discard() {
	if bed.vm != nil {
		bed.vm.stop()
		bed.vm = nil
	}
}

// emulator is a running QEMU.
type emulator struct {
	args []string
	cmd  *exec.Cmd
	// requests and lines are the two directions of the second serial port.
	requests io.Writer
	lines    chan string
	// console is the file that the kernel's console goes to.
	console string
}

func onHost(t *testing.T, args ...string) string {
	t.Helper()
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	var problems strings.Builder
	cmd.Stderr = &problems
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%q: %v\n%s%s", args, err, out, &problems)
	}
	return strings.TrimSpace(string(out))
}

// buildGuest returns the folder that has the guest's kernel and disk.
func buildGuest(t *testing.T) string {
	cache := os.Getenv("QUENCH_TEST_PROGRAMS")
	if cache == "" {
		own, err := os.UserCacheDir()
		if err != nil {
			t.Fatal(err)
		}
		cache = filepath.Join(own, "quench-tests")
	}
	return onHost(t, "testdata/guest/build.sh", filepath.Join(cache, "guest"))
}

// buildPayload returns a disk with quench, the actor, the shipped files and these tests. It is made once.
func buildPayload(t *testing.T) string {
	bin := os.Getenv(binVar)
	image := filepath.Join(bin, "payload.img")
	if _, err := os.Stat(image); err == nil {
		return image
	}
	onHost(t, "go", "test", "-c", "-vet=off", "-tags=machine", "-ldflags=-s -w", "-o", bin+"/e2e.test", ".")
	unfinished := filepath.Join(t.TempDir(), "payload.img")
	onHost(t, installed("mkfs.ext4"), "-q", "-O", "^has_journal", "-d", bin, unfinished, "256M")
	onHost(t, "mv", unfinished, image)
	return image
}

// boot starts a guest on a fresh copy of the disk.
func boot(t *testing.T) *emulator {
	built := buildGuest(t)
	payload := buildPayload(t)
	root := filepath.Join(os.Getenv(binVar), "root.img")
	onHost(t, "cp", "--sparse=always", "--reflink=auto", built+"/root.img", root)
	vm := &emulator{console: filepath.Join(os.Getenv(binVar), "console.log")}
	_ = os.Remove(vm.console) // The first guest has none to remove.
	kernelArgs := "root=/dev/nvme0n1 rw console=ttyS0 quiet mitigations=off no_timer_check cryptomgr.notests " +
		"systemd.show_status=auto " + guestMark
	const disk = "if=none,format=raw,cache=unsafe,"
	// A guest does not always come back from QEMU's own reset, so a reboot ends QEMU, and it is started again.
	vm.args = []string{
		"-accel", "tcg", "-smp", "1", "-m", "1024", "-nic", "none", "-nodefaults", "-display", "none", "-no-reboot",
		"-kernel", built + "/vmlinuz", "-append", kernelArgs, "-device", "nvme,serial=testbed",
		"-drive", disk + "id=root,file=" + root, "-device", "nvme-ns,drive=root,nsid=1",
		"-drive", disk + "id=payload,file=" + payload, "-device", "nvme-ns,drive=payload,nsid=2",
		"-chardev", "file,id=console,append=on,path=" + vm.console, "-serial", "chardev:console", "-serial", "stdio",
	}
	vm.powerOn(t)
	return vm
}

// powerOn starts QEMU, and waits until the guest is ready.
func (vm *emulator) powerOn(t *testing.T) {
	began := time.Now()
	if err := vm.start(); err != nil {
		t.Fatal(err)
	}
	if output, message := vm.await(t); message != "ready" {
		vm.stop()
		t.Fatalf("the guest did not boot\n%s\n%s", output, vm.readConsole())
	}
	t.Logf("the guest booted in %.0f s", time.Since(began).Seconds())
}

func (vm *emulator) start() error {
	vm.cmd = exec.Command(installed("qemu-system-x86_64"), vm.args...)
	vm.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	vm.lines = make(chan string)
	output, err := vm.cmd.StdoutPipe()
	if err != nil {
		return err
	}
	vm.cmd.Stderr = vm.cmd.Stdout
	vm.requests, err = vm.cmd.StdinPipe()
	if err != nil {
		return err
	}
	if err := vm.cmd.Start(); err != nil {
		return err
	}
	go func() {
		defer close(vm.lines)
		scanner := bufio.NewScanner(output)
		scanner.Buffer(nil, 1<<20)
		for scanner.Scan() {
			vm.lines <- scanner.Text()
		}
	}()
	return nil
}

// stop pulls the plug, since an orderly shutdown would wait for whatever is stuck.
func (vm *emulator) stop() {
	_ = vm.cmd.Process.Kill()
	for range vm.lines {
		continue
	}
	_ = vm.cmd.Wait()
}

// exited stands in for a message when QEMU has exited, as it does at a reboot.
const exited = "exited"

// await returns the guest's next message, and the output that came before it. If none comes, the test has failed.
func (vm *emulator) await(t *testing.T) (output, message string) {
	limit := time.After(bootLimit)
	for {
		select {
		case line, open := <-vm.lines:
			if !open {
				return output, exited
			}
			if _, message, found := strings.Cut(line, "testbed: "); found {
				return output, message
			}
			output += line + "\n"
		case <-limit:
			t.Errorf("the guest did not finish in %v\n%s\n%s", bootLimit, output, vm.readConsole())
			return output, ""
		}
	}
}

// runCase runs the current test in the guest, again after each reboot, and reports whether the guest is left clean.
func (vm *emulator) runCase(t *testing.T) (clean bool) {
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	ending := "none"
	for boots := 0; ; boots++ {
		seen := len(vm.readConsole())
		fmt.Fprintln(vm.requests, t.Name(), pattern, boots, ending)
		output, message := vm.await(t)
		if message == "" {
			return false
		}
		// The prefix keeps the go tool from taking the guest's results for the host's.
		t.Log("| " + strings.ReplaceAll(strings.TrimSpace(output), "\n", "\n| "))
		if message == exited {
			vm.stop()
			ending = endingOf(vm.readConsole()[seen:])
			vm.powerOn(t)
			continue
		}
		if !strings.HasPrefix(message, "exit 0 ") || !strings.Contains(output, "--- PASS: "+t.Name()+" ") {
			t.Errorf("in the guest: %s\n%s", message, vm.readConsole()[seen:])
		}
		return strings.HasSuffix(message, " clean")
	}
}

func (vm *emulator) readConsole() string {
	text, _ := os.ReadFile(vm.console)
	return string(text)
}

func endingOf(console string) string {
	forced := strings.Contains(console, "sysrq: Resetting")
	switch {
	case forced && strings.Contains(console, "NVRM: shutdown hangs"):
		return endedAfterHang
	case forced:
		return endedBySysRq
	case strings.Contains(console, "reboot: Restarting system"):
		return endedInOrder
	}
	return "unknown"
}
