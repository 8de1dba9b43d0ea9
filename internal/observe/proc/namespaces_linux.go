package proc

import (
	"bytes"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// namespaceOwner returns the user who has made a process's user namespace, or nil if that is root or
// not known. The kernel lets that user signal it, whichever of their subordinate ids it runs as.
func (r *reader) namespaceOwner(pid int) *int {
	fd, err := unix.Openat(r.table.root, at(pid, "ns/user"), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer unix.Close(fd)
	uid, err := unix.IoctlGetUint32(fd, unix.NS_GET_OWNER_UID)
	if err != nil || uid == 0 {
		return nil
	}
	return new(int(uid))
}

// instanceNamespace returns the PID namespace that a process keeps as an Apptainer instance, or "".
// Whatever has joined an instance is no descendant of it, and yet the kernel kills that with it.
func instanceNamespace(r *reader, pid int) string {
	name, _ := r.whole(at(pid, "comm"))
	if !bytes.HasPrefix(name, []byte("starter")) || !bytes.Contains(r.memory(pid, "cmdline"), []byte(" instance: ")) {
		return ""
	}
	own := r.link(at(pid, "ns/pid"))
	stat, _ := r.stat(pid)
	for _, child := range r.children(&job.Process{ID: job.ID{PID: pid}, Threads: stat.threads}) {
		if namespace := r.link(at(child, "ns/pid")); namespace != own && namespace != "" {
			return namespace
		}
	}
	return ""
}

// joinedInstances returns those of some processes that keep an instance with a process from outside their job in it.
func (t *Table) joinedInstances(pids []int, inside func() []int) (joined []int) {
	kept, _ := each(t, pids, instanceNamespace)
	if !slices.ContainsFunc(kept, func(namespace string) bool { return namespace != "" }) {
		return nil
	}
	own := inside()
	everyone, _ := t.list() // Without the list, no outsider is found.
	visited, _ := each(t, everyone, func(r *reader, pid int) string {
		namespace := r.link(at(pid, "ns/pid"))
		if !slices.Contains(kept, namespace) || !r.isOutside(pid, own) {
			return ""
		}
		return namespace
	})
	for i, pid := range pids {
		if kept[i] != "" && slices.Contains(visited, kept[i]) {
			joined = append(joined, pid)
		}
	}
	return joined
}

// isOutside reports whether a live process is none of own, and no child that one of those has had since they were
// listed. A child in another session may only have been adopted.
func (r *reader) isOutside(pid int, own []int) bool {
	s, ok := r.stat(pid)
	if !ok || !s.alive() || slices.Contains(own, pid) {
		return false
	}
	parent, _ := r.stat(s.ppid)
	return !slices.Contains(own, s.ppid) || parent.sid != s.sid
}
