package proc

import (
	"bytes"
	"errors"
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// holds returns the accelerator nodes that pid has open or mapped.
func (r *reader) holds(pid int, blocked bool) (all []job.Hold, opaque bool) {
	dir := at(pid, "")
	fds, err := r.numbered(dir + "fd")
	if err != nil || len(fds) == 0 {
		s, ok := r.stat(pid)
		if !ok || !s.alive() || s.flags&flagKernel != 0 {
			return nil, false
		}
		if s.state == 'Z' {
			dir = r.liveThread(pid)
			fds, err = r.numbered(dir + "fd")
		}
		if errors.Is(err, fs.ErrPermission) && s.flags&flagExiting == 0 {
			return nil, true
		}
	}
	for _, fd := range fds {
		node := strings.TrimSuffix(r.link(dir+"fd/"+strconv.Itoa(fd)), " (deleted)")
		if !r.table.devices.IsDevice(node) {
			continue
		}
		hold := r.table.devices.Hold(node, func() []byte {
			info, _ := r.whole(dir + "fdinfo/" + strconv.Itoa(fd))
			return info
		})
		if !slices.Contains(all, hold) {
			all = append(all, hold)
		}
	}
	if blocked {
		return all, false
	}
	maps, _ := r.paged(dir + "maps")
	for _, node := range mappedDevices(maps, r.table.devices.IsDevice) {
		if !slices.ContainsFunc(all, func(h job.Hold) bool { return h.Node == node }) {
			all = append(all, job.Hold{Node: node, Mapped: true})
		}
	}
	return all, false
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
