//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/sandbox"
	"github.com/quench-run/quench/internal/skips"
)

const (
	// deaf is a first process with no handler, as Python is: TERM does nothing to it.
	deaf = sandbox.Image + " sleep 1000"
	// polite exits at a TERM.
	polite = sandbox.Image + ` sh -c 'trap exit TERM; sleep 1000 & wait'`
)

// withEngines runs body as root on a machine where the container engines are installed, and none is started.
func withEngines(t *testing.T, body func(*box), devices ...string) {
	t.Helper()
	if os.Geteuid() != 0 {
		skips.Because(t, "needs root")
	}
	need(t, "engines/usr/bin/podman")
	packages := installed("engines/")
	isolate(t, sandbox.Options{Engines: packages, Devices: append([]string{}, devices...)}, func(b *box) {
		bin := os.Getenv(binVar)
		b.must(sandbox.MakeRootfs(packages, bin+"/actor", bin+"/quench"))
		body(b)
	})
}

// The outer sandbox stands in for the machine, since its /etc and /usr take writes only as scratch.
func TestASandboxThatCannotCoverTheMachinesFilesLeavesThem(t *testing.T) {
	withEngines(t, func(b *box) {
		const mine = "nameserver 127.0.0.53\n"
		b.must(os.WriteFile("/etc/resolv.conf", []byte(mine), 0o644))
		out, err := enter(t.Context(), sandbox.Options{Engines: b.path("missing"), Devices: []string{}}, "nothing", b.dir)
		if err == nil || !strings.Contains(string(out), "cover the machine's files") {
			b.Errorf("the sandbox has not refused: %v %s", err, out)
		}
		after, err := os.ReadFile("/etc/resolv.conf")
		b.must(err)
		equal(b, "resolv.conf", string(after), mine)
	})
}

// ordinary returns the box of a user who is in these groups, and has a home of their own.
func (b *box) ordinary(groups ...int) *box {
	user := b.in("user")
	b.must(os.Chown(user.dir, sandbox.Nobody, sandbox.Nobody))
	user = user.with("HOME="+user.dir, "SHELL=/bin/sh", "XDG_RUNTIME_DIR="+user.dir, "QUENCH_STATE_DIR="+user.dir+"/state")
	list := strings.ReplaceAll(strings.Trim(fmt.Sprint(append(groups, sandbox.Nobody)), "[]"), " ", ",")
	user.prefix = []string{"setpriv", "--reuid=nobody", "--regid=nogroup", "--groups=" + list}
	return user
}

// docker is a box beside a running dockerd, in which a twin of every test's container must stay alive.
type docker struct {
	*box
	root    *box
	dockerd *sandbox.Daemon
}

// withDocker runs body as root, and as a user in Docker's group.
func withDocker(t *testing.T, body func(docker), devices ...string) {
	t.Helper()
	t.Parallel()
	for _, who := range []string{"root", "user"} {
		t.Run(who, func(t *testing.T) {
			need(t, "docker/bin/docker-compose")
			withEngines(t, func(b *box) {
				dockerd, err := sandbox.Docker()
				b.must(err)
				b.must(os.MkdirAll("/usr/libexec/docker/cli-plugins", 0o755))
				b.must(os.Symlink(installed("docker/bin/docker-compose"), "/usr/libexec/docker/cli-plugins/docker-compose"))
				b.program("docker", `exec `+installed("docker/bin/docker")+` "$@"`)
				d := docker{box: b, root: b, dockerd: dockerd}
				if who == "user" {
					d.box = b.ordinary(sandbox.DockerGroup)
				}
				twin := d.begin("docker", "twin", deaf)
				body(d)
				if !alive(twin) {
					b.Error("the bystander's container was stopped")
				}
			}, devices...)
		})
	}
}

// begin starts a container, and returns its first process.
func (b *box) begin(engine, name, rest string) int {
	b.Helper()
	b.sh(engine + " run --detach --network none --name " + name + " " + rest).exits(0)
	return b.first(engine, name)
}

func (b *box) inspect(engine, name, field string) string {
	return strings.TrimSpace(b.run(engine, "container", "inspect", "--format", "{{."+field+"}}", name).out)
}

// first waits for a container to run, and returns its first process.
func (b *box) first(engine, name string) (pid int) {
	b.Helper()
	b.until("the container "+name, func() bool {
		pid, _ = strconv.Atoi(b.inspect(engine, name, "State.Pid"))
		return pid > 0 && !strings.HasPrefix(b.read(fmt.Sprintf("/proc/%d/comm", pid)), "runc")
	})
	return pid
}

// wantStopped fails unless the first process of the container "ours" is dead, and its engine has no plan to restart it.
func (b *box) wantStopped(engine string, first int) {
	const name = "ours"
	b.Helper()
	if alive(first) || b.inspect(engine, name, "State.Running") == "true" {
		b.Fatalf("the container %s runs on\n%s", name, b.run("ps", "axf").out)
	}
}

// named returns the live processes with this very command line.
func named(command string) (pids []int) {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range paths {
		text, _ := os.ReadFile(path)
		if strings.ReplaceAll(string(text), "\x00", " ") == command+" " {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			pids = append(pids, pid)
		}
	}
	return pids
}

func (b *box) await(command string) int {
	b.Helper()
	b.until(command, func() bool { return len(named(command)) > 0 })
	return named(command)[0]
}
