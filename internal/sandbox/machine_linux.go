package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// This file makes a sandbox in which container engines can do as they like.

const cgroupRoot = "/sys/fs/cgroup"

// hierarchy is one tree of cgroups. The unified one has no controllers.
type hierarchy struct{ controllers, mount, own string }

func hierarchies() (all []hierarchy, err error) {
	text, err := os.ReadFile("/proc/self/cgroup")
	for line := range strings.Lines(string(text)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		h := hierarchy{controllers: fields[1], own: fields[2]}
		h.mount = filepath.Join(cgroupRoot, strings.TrimPrefix(h.controllers, "name="))
		if h.controllers == "" && strings.Count(string(text), "\n") > 1 {
			h.mount = cgroupRoot + "/unified"
		}
		all = append(all, h)
	}
	return all, err
}

// makeCgroups makes a cgroup of this name beneath the caller's own, in every hierarchy.
func makeCgroups(name string) (dirs []string, err error) {
	all, err := hierarchies()
	for _, h := range all {
		dir := filepath.Join(h.mount, h.own, name)
		dirs = append(dirs, dir)
		err = errors.Join(err, os.Mkdir(dir, 0o755))
		if h.controllers != "cpuset" {
			continue
		}
		// A new cpuset takes no process until it has been given somewhere to run.
		for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
			inherited, readErr := os.ReadFile(filepath.Join(dir, "..", file))
			err = errors.Join(err, readErr, os.WriteFile(filepath.Join(dir, file), inherited, 0))
		}
	}
	return dirs, err
}

// removeCgroups gives the kernel a few seconds to finish with the processes that were in them.
func removeCgroups(roots []string) {
	var dirs []string
	for _, root := range roots {
		_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return nil
		})
	}
	deadline := time.Now().Add(10 * time.Second)
	for _, dir := range slices.Backward(dirs) {
		for errors.Is(unix.Rmdir(dir), unix.EBUSY) && time.Now().Before(deadline) {
			time.Sleep(50 * time.Millisecond)
		}
	}
}

// confineCgroups makes these cgroups the roots of all that this thread and its children can see.
func confineCgroups(dirs []string) (err error) {
	for _, dir := range dirs {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0))
	}
	all, readErr := hierarchies()
	if err = errors.Join(err, readErr); err != nil {
		return err
	}
	if err := errors.Join(unix.Unshare(unix.CLONE_NEWCGROUP), unix.Unmount(cgroupRoot, unix.MNT_DETACH)); err != nil {
		return err
	}
	if len(all) == 1 { // Only a cgroup with no process of its own may hand controllers down.
		return errors.Join(
			unix.Mount("cgroup2", cgroupRoot, "cgroup2", 0, ""),
			os.Mkdir(cgroupRoot+"/tests", 0o755),
			os.WriteFile(cgroupRoot+"/tests/cgroup.procs", []byte("0"), 0),
		)
	}
	err = unix.Mount("tmpfs", cgroupRoot, "tmpfs", 0, "mode=755")
	for _, h := range all {
		kind, options := "cgroup", h.controllers
		if options == "" {
			kind = "cgroup2"
		} else if strings.HasPrefix(options, "name=") {
			options = "none," + options
		}
		err = errors.Join(err, os.Mkdir(h.mount, 0o755), unix.Mount(kind, h.mount, kind, 0, options))
	}
	return err
}

func readOnly(dir string) error {
	return errors.Join(
		unix.Mount(dir, dir, "", unix.MS_BIND|unix.MS_REC, ""),
		unix.Mount("", dir, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""),
	)
}

// scratchOver lays a folder over dir that takes all writes, and shows the files of below too.
func scratchOver(dir string, below ...string) error {
	upper, work := "/run/scratch"+dir+"/upper", "/run/scratch"+dir+"/work"
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", strings.Join(append(below, dir), ":"), upper, work)
	return errors.Join(
		os.MkdirAll(upper, 0o755),
		os.MkdirAll(work, 0o755),
		unix.Mount("overlay", dir, "overlay", 0, options),
	)
}

// privateTmp empties /tmp, but for these folders. Relays and rootless Podman keep files there.
func privateTmp(keep []string) error {
	old, err := os.Open("/tmp")
	if err != nil {
		return err
	}
	defer old.Close()
	err = unix.Mount("tmpfs", "/tmp", "tmpfs", 0, "")
	for _, dir := range keep {
		if within, isInside := strings.CutPrefix(dir, "/tmp/"); isInside {
			source := fmt.Sprintf("/proc/self/fd/%d/%s", old.Fd(), within)
			err = errors.Join(err, os.MkdirAll(dir, 0o755), unix.Mount(source, dir, "", unix.MS_BIND, ""))
		}
	}
	return err
}

// furnishForEngines shows the packages that are unpacked in a folder as if they were
// installed, and keeps the engines from the machine's files, sysctls, modules and cgroups.
func furnishForEngines(o Options) error {
	if err := confineCgroups(o.Cgroups); err != nil {
		return fmt.Errorf("confine the cgroups: %w", err)
	}
	var err error
	for _, dir := range []string{"/run", "/var/lib", "/var/log"} {
		err = errors.Join(err, unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=755"))
	}
	if err = errors.Join(err, privateTmp(o.Keep)); err != nil {
		return err
	}
	err = errors.Join(
		// The kernel lets rootless Podman mount a /proc only while one is visible whole.
		os.Mkdir("/run/whole", 0o700), os.Mkdir("/run/whole/proc", 0o755),
		unix.Mount("proc", "/run/whole/proc", "proc", 0, ""),
		readOnly("/proc/sys"), readOnly("/sys"),
		scratchOver("/usr", o.Engines+"/usr"), scratchOver("/etc", o.Engines+"/etc"), scratchOver("/opt"),
	)
	if err != nil { // What follows would change the machine's own files.
		return fmt.Errorf("cover the machine's files with those of %s: %w", o.Engines, err)
	}
	return errors.Join(
		os.RemoveAll("/usr/sbin/modprobe"), os.Symlink("/usr/bin/false", "/usr/sbin/modprobe"),
		os.WriteFile("/etc/hosts", []byte("127.0.0.1 localhost "+Host+"\n"), 0o644),
		os.RemoveAll("/etc/resolv.conf"), os.WriteFile("/etc/resolv.conf", []byte("nameserver 127.0.0.1\n"), 0o644),
		unix.Mknod("/dev/full", unix.S_IFCHR, int(unix.Mkdev(1, 7))), os.Chmod("/dev/full", 0o666),
		unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""),
	)
}
