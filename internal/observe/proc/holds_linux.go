package proc

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// descriptors is what a process's descriptors and mappings show.
type descriptors struct {
	holds  []job.Hold
	opaque bool
	// ends are the pipes of which it has only one end, and nulls the descriptors of /dev/null.
	// Neither counts the standard three.
	ends  []openPipe
	nulls []string
}

// openPipe is the path of a descriptor, and the pipe that it leads to.
type openPipe struct{ path, pipe string }

func (f *descriptors) count(path, target string) {
	switch other := slices.IndexFunc(f.ends, func(end openPipe) bool { return end.pipe == target }); {
	case other >= 0:
		f.ends = slices.Delete(f.ends, other, other+1)
	case job.IsPipe(target):
		f.ends = append(f.ends, openPipe{path, target})
	case target == os.DevNull:
		f.nulls = append(f.nulls, path)
	}
}

// holds returns the accelerator nodes that pid has open or mapped.
func (r *reader) holds(pid int, blocked bool) (f descriptors) {
	dir := at(pid, "")
	fds, err := r.numbered(dir + "fd")
	if err != nil || len(fds) == 0 {
		s, ok := r.stat(pid)
		if !ok || !s.alive() || s.flags&flagKernel != 0 {
			return f
		}
		if s.state == 'Z' {
			dir = r.liveThread(pid)
			fds, err = r.numbered(dir + "fd")
		}
		if errors.Is(err, fs.ErrPermission) && s.flags&flagExiting == 0 {
			return descriptors{opaque: true}
		}
	}
	for _, fd := range fds {
		path := dir + "fd/" + strconv.Itoa(fd)
		target, err := r.readLink(path)
		// The kernel lets a user list the descriptors of their own process that has
		// another group or more capabilities, but not read them.
		if errors.Is(err, fs.ErrPermission) && r.runsOn(pid) {
			return descriptors{opaque: true}
		}
		node := strings.TrimSuffix(target, " (deleted)")
		if fd > 2 {
			f.count(path, node)
		}
		if !r.table.devices.IsDevice(node) {
			continue
		}
		hold := r.table.devices.Hold(node, func() []byte {
			info, _ := r.whole(dir + "fdinfo/" + strconv.Itoa(fd))
			return info
		})
		if !slices.Contains(f.holds, hold) {
			f.holds = append(f.holds, hold)
		}
	}
	if blocked {
		return f
	}
	maps, _ := r.paged(dir + "maps")
	for _, node := range mappedDevices(maps, r.table.devices.IsDevice) {
		if !slices.ContainsFunc(f.holds, func(h job.Hold) bool { return h.Node == node }) {
			f.holds = append(f.holds, job.Hold{Node: node, Mapped: true})
		}
	}
	return f
}

// runsOn reports whether a process is alive, and has not begun to exit.
func (r *reader) runsOn(pid int) bool {
	s, ok := r.stat(pid)
	return ok && s.alive() && s.flags&flagExiting == 0
}

func mappedDevices(maps []byte, isDevice func(string) bool) (nodes []string) {
	if !bytes.Contains(maps, []byte(" /dev/")) {
		return nil
	}
	for line := range bytes.SplitSeq(maps, []byte{'\n'}) {
		if path := parseMappedPath(line); bytes.HasPrefix(path, []byte("/dev/")) && isDevice(string(path)) {
			nodes = append(nodes, string(path))
		}
	}
	return nodes
}
