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
	// pipes and nulls count the descriptors beyond the standard three that are pipes, and /dev/null.
	pipes, nulls int
}

// ofPoolWorker reports whether these are as multiprocessing leaves a forked worker's. It
// opens /dev/null to be the worker's input, and gives it a pipe from its parent and one to it.
func (f descriptors) ofPoolWorker() bool { return f.pipes >= 2 && f.nulls >= 1 }

func (f *descriptors) count(fd int, target string) {
	switch {
	case fd <= 2:
	case job.IsPipe(target):
		f.pipes++
	case target == os.DevNull:
		f.nulls++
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
		node := strings.TrimSuffix(r.link(dir+"fd/"+strconv.Itoa(fd)), " (deleted)")
		f.count(fd, node)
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
