// Package sandbox runs tests and benchmarks in private PID, mount, network and
// UTS namespaces, where a wrong kill can hit nothing and no server is reachable
// from outside. It is not part of the quench binary.
package sandbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/job"
)

const (
	optionsVar = "SANDBOX_OPTIONS"
	// Nobody is the ordinary user that root's tests run as.
	Nobody = 65534
	// Host is the sandbox's host name.
	Host = "box"
)

// Options shape a sandbox.
type Options struct {
	// Ordinary makes root run the command as Nobody.
	Ordinary bool
	// Devices, if set, get nodes in a private /dev. Each acts like /dev/zero.
	Devices []string
	// Engines, if set, is a folder in which container engines are unpacked. It needs root, and Devices.
	Engines string
	// Keep are the folders that such a sandbox still has of /tmp.
	Keep []string
	// Root, if set, is a Debian 13 tree with the schedulers in it. The sandbox's root is then an overlay
	// on that tree, with a private /dev. It needs root.
	Root string
	// Binds maps folders in that root to the machine's folders that they show.
	Binds map[string]string
	// Cgroup and Cgroups are filled in by Run.
	Cgroup  string
	Cgroups []string
}

// Run runs this same program with cmd's arguments, inside a sandbox. That
// program must call Enter first. All that it leaves behind dies with the sandbox.
func Run(o Options, cmd *exec.Cmd) error {
	// Whatever cgroups quench makes land beneath this one, and go with it.
	name := fmt.Sprintf("sandbox@%p-%d", cmd, os.Getpid())
	if o.Engines != "" {
		var err error
		o.Cgroups, err = makeCgroups(name)
		defer removeCgroups(o.Cgroups)
		if err != nil {
			return err
		}
	} else if dir, err := cgroup.Make(job.RunID(name)); err == nil {
		o.Cgroup = dir
		defer cgroup.Remove(dir)
	}
	encoded, err := json.Marshal(o)
	if err != nil {
		return err
	}
	cmd.Path = "/proc/self/exe"
	cmd.Err = nil
	cmd.Env = append(cmd.Environ(), optionsVar+"="+string(encoded))
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC,
		Pdeathsig:  syscall.SIGKILL, Setsid: true,
	}
	if uid, gid := os.Geteuid(), os.Getegid(); uid != 0 {
		sys := cmd.SysProcAttr
		sys.Cloneflags |= unix.CLONE_NEWUSER
		sys.UidMappings = []syscall.SysProcIDMap{{ContainerID: uid, HostID: uid, Size: 1}}
		sys.GidMappings = []syscall.SysProcIDMap{{ContainerID: gid, HostID: gid, Size: 1}}
		sys.AmbientCaps = []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN}
	}
	return cmd.Run()
}

// Enter does nothing in an ordinary process. In the first process of a
// sandbox, it sets the sandbox up, runs the program again, and exits.
func Enter() {
	encoded, ok := os.LookupEnv(optionsVar)
	if !ok || os.Getpid() != 1 {
		return
	}
	var o Options
	code := 1
	err := errors.Join(os.Unsetenv(optionsVar), json.Unmarshal([]byte(encoded), &o))
	if err == nil {
		err = furnish(o)
	}
	// Capabilities and a cgroup namespace belong to a thread, and this one does the fork.
	runtime.LockOSThread()
	if err == nil && o.Engines != "" {
		err = furnishForEngines(o)
	}
	if err == nil && o.Root != "" {
		err = changeRoot(o)
	}
	if err == nil {
		code, err = reapUntilDone(o)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "sandbox:", err)
	}
	os.Exit(code)
}

func furnish(o Options) error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make the mounts private: %w", err)
	}
	if o.Cgroup != "" {
		// If this fails, quench runs without a cgroup.
		_ = os.WriteFile(filepath.Join(o.Cgroup, "cgroup.procs"), []byte("0"), 0)
	}
	_ = unix.Mount("tmpfs", "/etc/quench", "tmpfs", 0, "") // hide the machine's settings, if it has any
	// Spare records go here. The tests' own folders stay in sight, should they be here too.
	if !strings.HasPrefix(os.Getenv("HOME"), "/var/tmp") {
		_ = unix.Mount("tmpfs", "/var/tmp", "tmpfs", 0, "")
	}
	err := errors.Join(
		unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""),
		unix.Sethostname([]byte(Host)),
		loopbackUp(),
	)
	if err == nil && o.Root == "" {
		err = ownHosts(0)
	}
	if err != nil || o.Devices == nil && o.Root == "" {
		return err
	}
	return privateDev(o.Devices)
}

// ownHosts gives the sandbox a hosts file with itself and nodes n1 to nN.
func ownHosts(nodes int) error {
	hosts := "127.0.0.1 localhost " + Host + "\n"
	for i := 1; i <= nodes; i++ {
		hosts += fmt.Sprintf("%s n%d\n", Address(i), i)
	}
	return setHosts(hosts)
}

func setHosts(hosts string) error {
	file, err := os.CreateTemp("", "hosts")
	if err != nil {
		return err
	}
	_, err = file.WriteString(hosts)
	return errors.Join(
		err,
		file.Chmod(0o644),
		file.Close(),
		unix.Mount(file.Name(), "/etc/hosts", "", unix.MS_BIND, ""),
	)
}

func loopbackUp() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request)
}

// privateDev uses bind mounts, since only real root may make device nodes.
func privateDev(devices []string) error {
	old, err := os.Open("/dev")
	if err != nil {
		return err
	}
	defer old.Close()
	bind := func(from, to string) error {
		return errors.Join(os.MkdirAll(filepath.Dir(to), 0o755), os.WriteFile(to, nil, 0o666),
			unix.Mount(fmt.Sprintf("/proc/self/fd/%d/%s", old.Fd(), from), to, "", unix.MS_BIND, ""))
	}
	if err := unix.Mount("tmpfs", "/dev", "tmpfs", 0, "mode=755"); err != nil {
		return err // What follows would change the machine's own /dev.
	}
	err = errors.Join(
		os.Mkdir("/dev/pts", 0o755), unix.Mount("devpts", "/dev/pts", "devpts", 0, "newinstance,ptmxmode=666"),
		os.Mkdir("/dev/shm", 0o755), unix.Mount("tmpfs", "/dev/shm", "tmpfs", 0, ""),
		os.Symlink("pts/ptmx", "/dev/ptmx"), os.Symlink("/proc/self/fd", "/dev/fd"),
	)
	for _, name := range []string{"null", "zero", "tty", "urandom", "random"} {
		err = errors.Join(err, bind(name, "/dev/"+name))
	}
	for _, name := range devices {
		err = errors.Join(err, bind("zero", "/dev/"+name))
	}
	return err
}

func reapUntilDone(o Options) (int, error) {
	attr := &syscall.ProcAttr{Env: os.Environ(), Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{}}
	if o.Ordinary && os.Geteuid() == 0 {
		attr.Sys.Credential = &syscall.Credential{Uid: Nobody, Gid: Nobody}
	}
	// Under nohup or in a shell's background these signals are ignored, and a child would inherit that.
	// They are caught here, because a caught signal goes back to its default in the child.
	caught := make(chan os.Signal, 1)
	signal.Notify(caught, syscall.SIGHUP, syscall.SIGINT, syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU)
	if err := unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0); err != nil {
		return 1, fmt.Errorf("drop capabilities: %w", err)
	}
	child, err := syscall.ForkExec("/proc/self/exe", os.Args, attr)
	for err == nil || errors.Is(err, syscall.EINTR) {
		var status syscall.WaitStatus
		var pid int
		pid, err = syscall.Wait4(-1, &status, 0, nil)
		if pid == child {
			return job.ExitCode(status), nil
		}
	}
	return 1, err
}
