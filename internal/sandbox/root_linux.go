package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// The ordinary users of a sandbox with Options.Root. HTCondor takes no job from root or from nobody.
const (
	Andy = 1000
	Bea  = 1001
)

// changeRoot makes an overlay on o.Root the root of the whole sandbox. All that is written to
// it stays in memory. It has no cgroups, and its sysctls are read-only.
func changeRoot(o Options) error {
	scratch, err := os.MkdirTemp(".", "root")
	if err == nil {
		scratch, err = filepath.Abs(scratch)
	}
	if err != nil {
		return err
	}
	root := scratch + "/root"
	layers := fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%[2]s/work", o.Root, scratch)
	err = errors.Join(
		unix.Mount("tmpfs", scratch, "tmpfs", 0, "mode=755"),
		os.Mkdir(scratch+"/upper", 0o755), os.Mkdir(scratch+"/work", 0o755), os.Mkdir(root, 0o755),
		unix.Mount("overlay", root, "overlay", 0, layers),
	)
	if err != nil {
		return fmt.Errorf("lay an overlay on %s: %w", o.Root, err)
	}
	for inside, outside := range o.Binds {
		target := filepath.Join(root, inside)
		err = errors.Join(err, os.MkdirAll(target, 0o755), unix.Mount(outside, target, "", unix.MS_BIND, ""))
	}
	err = errors.Join(
		err,
		unix.Mount("/proc", root+"/proc", "", unix.MS_BIND, ""),
		unix.Mount("/dev", root+"/dev", "", unix.MS_BIND|unix.MS_REC, ""),
		readOnly(root+"/proc/sys"),
		os.Chdir(root),
	)
	if err != nil {
		return err
	}
	// The old root ends up on top of the new one, from where it can be detached.
	if err := unix.PivotRoot(".", "."); err != nil {
		return fmt.Errorf("change the root: %w", err)
	}
	if err := errors.Join(unix.Unmount(".", unix.MNT_DETACH), os.Chdir(os.Getenv("HOME"))); err != nil {
		return fmt.Errorf("detach the old root: %w", err)
	}
	return furnishRoot()
}

// furnishRoot gives the new root its users, and keeps it from asking any name server.
func furnishRoot() error {
	err := errors.Join(
		os.MkdirAll("/sys/fs/cgroup", 0o755),
		os.WriteFile("/etc/resolv.conf", []byte("nameserver 127.0.0.1\n"), 0o644),
		os.WriteFile("/etc/nsswitch.conf", []byte("passwd: files\ngroup: files\nhosts: files\n"), 0o644),
		ownHosts(0),
	)
	for name, uid := range map[string]int{"andy": Andy, "bea": Bea} {
		home := "/home/" + name
		err = errors.Join(
			err,
			appendLine("/etc/passwd", fmt.Sprintf("%s:x:%d:%[2]d::%s:/bin/sh", name, uid, home)),
			appendLine("/etc/group", fmt.Sprintf("%s:x:%d:", name, uid)),
			os.MkdirAll(home, 0o755), os.Chown(home, uid, uid),
		)
	}
	return err
}
