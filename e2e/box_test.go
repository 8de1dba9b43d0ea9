//go:build linux

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
	"github.com/quench-run/quench/internal/sandbox"
)

// patience is how long a test waits for an event before it fails. Nothing is
// timed against it.
const patience = 120 * time.Second

// box is a folder inside a sandbox, and the ways to run things in it.
type box struct {
	*testing.T
	dir string
	env []string
	// prefix goes before every command.
	prefix []string
}

// in returns the box of a subfolder, which has an actors' lock of its own.
func (b *box) in(name string) *box {
	sub := &box{T: b.T, dir: b.path(name), env: b.env, prefix: b.prefix}
	b.must(os.MkdirAll(sub.dir, 0o777))
	b.must(os.Chmod(sub.dir, 0o777))
	return sub
}

func (b *box) with(env ...string) *box {
	return &box{T: b.T, dir: b.dir, env: slices.Concat(b.env, env), prefix: b.prefix}
}

func (b *box) must(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func (b *box) path(name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(b.dir, name)
}

func (b *box) read(name string) string {
	data, _ := os.ReadFile(b.path(name))
	return string(data)
}

func (b *box) exists(name string) bool {
	_, err := os.Lstat(b.path(name))
	return err == nil
}

func (b *box) write(name, content string) string {
	b.Helper()
	path := b.path(name)
	b.must(os.MkdirAll(filepath.Dir(path), 0o755))
	// A fork in between would hold a script open for writing, and its exec fail.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	b.must(os.WriteFile(path+".new", []byte(content), 0o755))
	b.must(os.Rename(path+".new", path))
	return path
}

// program installs a shell script at the front of PATH.
func (b *box) program(name, script string) {
	b.write(filepath.Join(os.Getenv("HOME"), "bin", name), "#!/bin/sh\n"+script+"\n")
}

// alias installs a copy of a real program under another name.
func (b *box) alias(name, program string) {
	b.write(filepath.Join(os.Getenv("HOME"), "bin", name), b.read(installed(program)))
}

func (b *box) until(what string, done func() bool) {
	b.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			b.Fatalf("gave up waiting for %s\n%s", what, b.run("ps", "axf").out)
		}
	}
}

// pid waits for a file with a PID in it.
func (b *box) pid(name string) (pid int) {
	b.Helper()
	b.until(b.path(name), func() bool {
		pid, _ = strconv.Atoi(strings.TrimSpace(b.read(name)))
		return pid > 0
	})
	return pid
}

func (b *box) untilHas(name, text string) {
	b.Helper()
	b.until(text+" in "+name, func() bool { return strings.Contains(b.read(name), text) })
}

// locked reports whether any actor of this folder is alive.
func (b *box) locked() bool {
	// The stand-in nvidia-smi probes these locks too, and its probe would pass for an actor.
	turn, err := os.Open(os.Getenv("HOME"))
	b.must(err)
	defer turn.Close()
	b.must(syscall.Flock(int(turn.Fd()), syscall.LOCK_EX))
	held, err := sandbox.Locked(b.dir)
	b.must(err)
	return held
}

func (b *box) wantGone() {
	b.Helper()
	if b.locked() {
		b.Fatalf("a process of %s is alive\n%s", b.dir, b.run("ps", "axf").out)
	}
}

func (b *box) wantAlive() {
	b.Helper()
	if !b.locked() {
		b.Fatalf("the bystander in %s was killed", b.dir)
	}
}

func state(pid int) string {
	stat, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	if i := strings.LastIndex(string(stat), ") "); i >= 0 {
		return string(stat[i+2])
	}
	return ""
}

func alive(pid int) bool { return state(pid) != "" && state(pid) != "Z" }

// proc is a process that the test started, in a session of its own.
type proc struct {
	b        *box
	cmd      *exec.Cmd
	pid      int
	out, err string // file names, so that a leaked child cannot hold up Wait
	done     chan struct{}
}

func (b *box) command(args ...string) *exec.Cmd {
	args = slices.Concat(b.prefix, args)
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Dir, cmd.Env = b.dir, slices.Concat(os.Environ(), []string{"PWD=" + b.dir}, b.env)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return cmd
}

func (b *box) start(args ...string) *proc { return b.launch(b.command(args...)) }

func (b *box) launch(cmd *exec.Cmd) *proc {
	b.Helper()
	p := &proc{b: b, cmd: cmd, done: make(chan struct{})}
	file := func() *os.File {
		f, err := os.CreateTemp(os.Getenv("HOME"), ".output")
		b.must(err)
		return f
	}
	stdout, stderr := file(), file()
	defer stdout.Close()
	defer stderr.Close()
	p.out, p.err = stdout.Name(), stderr.Name()
	if cmd.Stdout == nil {
		cmd.Stdout = stdout
	}
	if cmd.Stderr == nil {
		cmd.Stderr = stderr
	}
	b.must(cmd.Start())
	p.pid = cmd.Process.Pid
	go func() {
		_ = cmd.Wait()
		close(p.done)
	}()
	return p
}

func (p *proc) signal(sig syscall.Signal) { p.b.must(p.cmd.Process.Signal(sig)) }

func (p *proc) running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

func (p *proc) wait() result {
	p.b.Helper()
	select {
	case <-p.done:
	case <-time.After(patience):
		p.b.Fatalf("%q did not end\n%s%s", p.cmd.Args, p.b.read(p.out), p.b.read(p.err))
	}
	status, _ := p.cmd.ProcessState.Sys().(syscall.WaitStatus)
	return result{b: p.b, args: p.cmd.Args, out: p.b.read(p.out), err: p.b.read(p.err), code: job.ExitCode(status)}
}

func (b *box) run(args ...string) result {
	b.Helper()
	return b.start(args...).wait()
}

func (b *box) sh(script string) result {
	b.Helper()
	return b.run("sh", "-c", script)
}

// reusePID starts a command with the PID of a process that has died. The number stays taken while
// a zombie has it as its group or session, so this tries until it is free.
func (b *box) reusePID(pid int, command string) {
	b.Helper()
	// The kernel keeps this counter for each PID namespace, so only the sandbox's changes.
	const script = `last=/proc/sys/kernel/ns_last_pid
echo %d > $last
([ $BASHPID = %d ] && exec %s) &
echo 1000 > $last
[ $! = %[2]d ]`
	b.until("the PID to be free", func() bool {
		return b.run("bash", "-c", fmt.Sprintf(script, pid-1, pid, command)).code == 0
	})
}

func (b *box) quench(args ...string) result {
	b.Helper()
	return b.run(append([]string{"quench"}, args...)...)
}

type result struct {
	b        *box
	args     []string
	out, err string
	code     int
}

func (r result) exits(code int) result {
	r.b.Helper()
	if r.code != code {
		r.b.Fatalf("%q exited with %d, want %d\n%s%s", r.args, r.code, code, r.out, r.err)
	}
	return r
}

// says checks for texts in either stream.
func (r result) says(texts ...string) result {
	r.b.Helper()
	for _, text := range texts {
		if !strings.Contains(r.out+r.err, text) {
			r.b.Fatalf("%q did not say %q\n%s%s", r.args, text, r.out, r.err)
		}
	}
	return r
}

func (r result) omits(text string) result {
	r.b.Helper()
	if strings.Contains(r.out+r.err, text) {
		r.b.Fatalf("%q said %q\n%s%s", r.args, text, r.out, r.err)
	}
	return r
}

func decode[T any](r result) (value T) {
	r.b.Helper()
	if err := json.Unmarshal([]byte(r.out), &value); err != nil {
		r.b.Fatalf("%q: %v\n%s%s", r.args, err, r.out, r.err)
	}
	return value
}

func (r result) receipt(outcome job.Outcome) job.Receipt {
	r.b.Helper()
	receipt := decode[job.Receipt](r)
	if receipt.Outcome != outcome {
		r.b.Fatalf("%q: outcome %s, want %s\n%s%s", r.args, receipt.Outcome, outcome, r.out, r.err)
	}
	return receipt
}

func equal[T comparable](b *box, what string, got, want T) {
	b.Helper()
	if got != want {
		b.Fatalf("%s: got %#v, want %#v", what, got, want)
	}
}

func (b *box) show(name string) report.JobDetail {
	b.Helper()
	return decode[report.JobDetail](b.quench("show", "--json", name).exits(0))
}

func (b *box) jobs(args ...string) []report.JobRow {
	b.Helper()
	return decode[report.JobList](b.quench(append([]string{"ls", "--json"}, args...)...).exits(0)).Jobs
}

// logTeardown is a teardown that appends what it was told to the file "teardown".
const logTeardown = `echo "$QUENCH_RUN_NAME $QUENCH_REASON $QUENCH_EXIT_CODE" >> teardown`

// supervise starts a run with a short grace and logTeardown.
func (b *box) supervise(name string, args ...string) *proc {
	return b.start(append([]string{"quench", "run", "--name", name, "--grace", "300ms", "--teardown", logTeardown}, args...)...)
}

// killKeepers kills a run's supervisor and guard so that neither can react.
func (b *box) killKeepers(name string) {
	b.Helper()
	detail := b.show(name)
	keepers := []int{*detail.Guard, *detail.Supervisor}
	for _, sig := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} {
		for _, pid := range keepers {
			b.must(syscall.Kill(pid, sig))
		}
	}
	b.until("the keepers to die", func() bool { return !slices.ContainsFunc(keepers, hasThreads) })
}

func hasThreads(pid int) bool {
	threads, _ := os.ReadDir("/proc/" + strconv.Itoa(pid) + "/task")
	return alive(pid) || len(threads) > 1
}

// untilNoQuench waits for every supervisor and guard. They exit only after they have answered a cancel.
func (b *box) untilNoQuench() {
	b.until("every quench to exit", func() bool {
		links, _ := filepath.Glob("/proc/[0-9]*/exe")
		return !slices.ContainsFunc(links, func(link string) bool {
			target, err := os.Readlink(link)
			return !errors.Is(err, os.ErrNotExist) && filepath.Base(target) == "quench"
		})
	})
}
