package sandbox

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// The functions here need a sandbox with Options.Engines.

const (
	// Image is the one image that each engine is given.
	Image = "test.invalid/box"
	// Rootfs has its files: busybox, and the programs asked for.
	Rootfs    = "/run/rootfs"
	rootfsTar = Rootfs + ".tar"
	// DockerGroup may use Docker's socket.
	DockerGroup = 4242
)

func appendLine(path, line string) error {
	text, _ := os.ReadFile(path) // It may be new.
	return os.WriteFile(path, append(text, line+"\n"...), 0o644)
}

// MakeRootfs makes the files of the image, with these static programs in its /bin.
func MakeRootfs(packages string, programs ...string) error {
	busybox, _ := filepath.Glob(packages + "/bin/busybox")
	inUsr, _ := filepath.Glob(packages + "/usr/bin/busybox")
	var err error
	for _, dir := range []string{"bin", "dev", "etc", "proc", "sys", "tmp", "var/tmp"} {
		err = errors.Join(err, os.MkdirAll(filepath.Join(Rootfs, dir), 0o755))
	}
	copyAll := append(append(append([]string{"cp"}, busybox...), inUsr...), append(programs, Rootfs+"/bin")...)
	return errors.Join(
		err, os.Chmod(Rootfs+"/tmp", 0o777|os.ModeSticky),
		appendLine(Rootfs+"/etc/passwd", "root:x:0:0::/:/bin/sh"), appendLine(Rootfs+"/etc/group", "root:x:0:"),
		run("/", copyAll...),
		run("/", "chroot", Rootfs, "/bin/busybox", "--install", "-s", "/bin"),
		run("/", "tar", "-C", Rootfs, "-cf", rootfsTar, "."),
	)
}

// Daemon is a server that a test may kill, and start again.
type Daemon struct {
	PID     int
	command []string
	// ready is a command that succeeds once it serves.
	ready []string
}

// Start returns when the daemon serves.
func (d *Daemon) Start() error {
	path := "/var/log/" + filepath.Base(d.command[0]) + ".log"
	log, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(d.command[0], d.command[1:]...)
	cmd.Stdout = log
	cmd.Stderr = log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return err
	}
	d.PID = cmd.Process.Pid
	go func() { _ = cmd.Wait() }() // It ends only by being killed.
	if err := eventually(d.ready...); err != nil {
		text, _ := os.ReadFile(path)
		return fmt.Errorf("%w\n%s", err, text[max(len(text)-2000, 0):])
	}
	return nil
}

func eventually(command ...string) error {
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(100 * time.Millisecond) {
		if err := run("/", command...); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

// Docker starts dockerd on its usual socket, with no network of its own.
func Docker() (*Daemon, error) {
	d := &Daemon{ready: []string{"docker", "version"}, command: strings.Fields(
		"dockerd --storage-driver=vfs --bridge=none --iptables=false --ip-forward=false --ip-masq=false " +
			"--exec-opt=native.cgroupdriver=cgroupfs --oom-score-adjust=0")}
	group := fmt.Sprintf("docker:x:%d:nobody", DockerGroup)
	if err := errors.Join(appendLine("/etc/group", group), d.Start()); err != nil {
		return nil, err
	}
	return d, run("/", "docker", "import", "--change", "ENV PATH=/bin", rootfsTar, Image)
}

// Podman sets Podman up for root, and for Nobody without root. Each then runs ImportIntoPodman.
func Podman() error {
	const settings = `[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
pull_policy = "never"
[containers]
netns = "none"
log_driver = "none"
pids_limit = 0
default_sysctls = []
default_ulimits = ["nofile=1024:1024", "nproc=2048:2048"]
`
	const storage = `[storage]
driver = "vfs"
graphroot = "/var/lib/containers/storage"
runroot = "/run/containers/storage"
`
	return errors.Join(
		os.RemoveAll("/etc/containers/registries.conf.d"), os.RemoveAll("/etc/containers/registries.conf"),
		os.WriteFile("/etc/containers/containers.conf", []byte(settings), 0o644),
		os.WriteFile("/etc/containers/storage.conf", []byte(storage), 0o644),
		appendLine("/etc/subuid", "nobody:300000:65536"), appendLine("/etc/subgid", "nobody:300000:65536"),
	)
}

// ImportIntoPodman is the command that gives a user's Podman the image.
func ImportIntoPodman() []string {
	return []string{"podman", "import", "--change", "ENV PATH=/bin", rootfsTar, Image}
}
