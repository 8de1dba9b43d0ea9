package proc

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// openFiles is what one process has open, of the things that it may serve others through.
type openFiles struct {
	sockets []uint32
	fuse    bool
}

func readOpenFiles(r *reader, pid int) (open openFiles) {
	fds, _ := r.numbered(at(pid, "fd")) // A process that cannot be read is not known to serve anyone.
	for _, fd := range fds {
		target := r.link(at(pid, "fd/"+strconv.Itoa(fd)))
		if inode, isSocket := strings.CutPrefix(target, "socket:["); isSocket {
			open.sockets = append(open.sockets, uint32(digits([]byte(inode))))
		}
		open.fuse = open.fuse || target == "/dev/fuse"
	}
	return open
}

// Serving says whom some processes serve. inside returns all PIDs of their job.
func (t *Table) Serving(pids []int, inside func() []int) map[int]job.Service {
	services := map[int]job.Service{}
	open, _ := each(t, pids, readOpenFiles)
	// A server has a socket to listen on, and another for each client.
	sockets := map[int][]uint32{}
	for i, pid := range pids {
		if open[i].fuse {
			services[pid] = job.ServesFiles
		}
		if len(open[i].sockets) >= 2 {
			sockets[pid] = open[i].sockets
		}
	}
	clients := clientsOf(sockets)
	if len(clients) == 0 {
		return services
	}
	own := map[uint32]bool{}
	ofJob, _ := each(t, inside(), readOpenFiles)
	for _, open := range ofJob {
		for _, inode := range open.sockets {
			own[inode] = true
		}
	}
	// A client of the job's own that has exited meanwhile would look like an outsider, so the list is taken again.
	for pid, still := range clientsOf(sockets) {
		outside := func(inode uint32) bool { return !own[inode] && slices.Contains(clients[pid], inode) }
		if slices.ContainsFunc(still, outside) {
			services[pid] = job.ServesOutsiders
		}
	}
	return services
}

// clientsOf returns, by PID, the other ends of the connections that processes with these sockets have accepted.
func clientsOf(sockets map[int][]uint32) map[int][]uint32 {
	if len(sockets) == 0 {
		return nil
	}
	all := unixSockets()
	clients := map[int][]uint32{}
	for _, pid := range slices.Sorted(maps.Keys(sockets)) {
		listening := map[string]bool{}
		for _, inode := range sockets[pid] {
			if s := all[inode]; s.listens {
				listening[s.name] = true
			}
		}
		// An accepted socket has the name of its listener.
		for _, inode := range sockets[pid] {
			if s := all[inode]; s.peer != 0 && s.name != "" && listening[s.name] {
				clients[pid] = append(clients[pid], s.peer)
			}
		}
	}
	return clients
}
