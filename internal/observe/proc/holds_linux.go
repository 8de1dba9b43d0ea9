package proc

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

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

// ofPoolWorker reports whether these are as multiprocessing leaves a forked worker's. It gives it an end
// of a pipe from its parent and of one to it, and opens /dev/null to read. A daemon opens that to write too.
func (r *reader) ofPoolWorker(f descriptors) bool {
	if len(f.ends) < 2 || len(f.nulls) == 0 {
		return false
	}
	for _, path := range f.nulls {
		if flags, known := r.flags(path); !known || flags&unix.O_ACCMODE != unix.O_RDONLY {
			return false
		}
	}
	var writes []bool
	for _, end := range f.ends {
		// Python closes its own pipes on exec. Any other has come from what started the program.
		if flags, _ := r.flags(end.path); flags&unix.O_CLOEXEC != 0 {
			writes = append(writes, flags&unix.O_ACCMODE != unix.O_RDONLY)
		}
	}
	return len(writes) >= 2 && hasWorkersEnd(writes)
}

// flags returns how the descriptor at a path is open.
func (r *reader) flags(path string) (flags int, known bool) {
	info, _ := r.whole(strings.Replace(path, "/fd/", "/fdinfo/", 1))
	_, rest, _ := strings.Cut(string(info), "flags:")
	_, err := fmt.Sscanf(rest, "%o", &flags)
	return flags, err == nil
}

// hasWorkersEnd takes, in the order of their numbers, which ends are for writing. The parent of a pool keeps two
// ends for each worker too, even after its death. But its reading end comes before its writing end, and a worker's after.
func hasWorkersEnd(writes []bool) bool {
	unpaired := 0
	for _, isWriting := range writes {
		if isWriting {
			unpaired = max(0, unpaired-1)
		} else {
			unpaired++
		}
	}
	return unpaired > 0
}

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
