package proc

import (
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// openFiles is what one process has open, of the things that it may serve others through.
type openFiles struct {
	sockets []uint32
	fuse    bool
	// input is the pipe on descriptor 0, if it is one, and pipes are all others.
	input string
	pipes []string
	// opaque means that it may not be read.
	opaque bool
}

func readOpenFiles(r *reader, pid int) (open openFiles) {
	fds, err := r.numbered(at(pid, "fd"))
	open.opaque = err != nil && exists(pid) && !exited(pid)
	for _, fd := range fds {
		target := r.link(at(pid, "fd/"+strconv.Itoa(fd)))
		if inode, isSocket := strings.CutPrefix(target, "socket:["); isSocket {
			open.sockets = append(open.sockets, uint32(digits([]byte(inode))))
		}
		open.fuse = open.fuse || target == "/dev/fuse"
		if job.IsPipe(target) && fd == 0 {
			open.input = target
		} else if job.IsPipe(target) {
			open.pipes = append(open.pipes, target)
		}
	}
	return open
}

// Serving says whom some processes serve. inside returns all PIDs of their job.
func (t *Table) Serving(pids []int, inside func() []int) map[int]job.Service {
	services := map[int]job.Service{}
	open, _ := each(t, pids, readOpenFiles)
	sockets := map[int][]uint32{}
	for i, pid := range pids {
		if open[i].fuse {
			services[pid] = job.ServesFiles
		}
		if len(open[i].sockets) > 0 {
			sockets[pid] = open[i].sockets
		}
	}
	for _, pid := range slices.Concat(t.proxies(pids, open), t.joinedInstances(pids, inside)) {
		services[pid] = job.ServesOutsiders
	}
	clients := clientsOf(sockets)
	if len(clients) == 0 {
		return services
	}
	outside := t.outsideOf(inside())
	// A client of the job's own that has exited meanwhile would look like an outsider, so the list is taken again.
	for pid, still := range clientsOf(sockets) {
		stayed := func(client unixSocket) bool { return outside(client) && slices.Contains(clients[pid], client) }
		if slices.ContainsFunc(still, stayed) {
			services[pid] = job.ServesOutsiders
		}
	}
	return services
}

// outsideOf returns the test of whether a socket is held by none of these processes.
func (t *Table) outsideOf(pids []int) func(unixSocket) bool {
	own, opaque := t.socketsOf(pids)
	if !opaque {
		return func(s unixSocket) bool { return !own[s.inode] }
	}
	// One of them may hold any socket, so it takes another holder, or another user, to show that it does not.
	everyone, _ := t.list() // Without the list, no holder is found.
	held, _ := t.socketsOf(everyone)
	return func(s unixSocket) bool {
		return !own[s.inode] && (held[s.inode] || s.uid != job.NoUID && s.uid != t.uid)
	}
}

func (t *Table) socketsOf(pids []int) (held map[uint32]bool, opaque bool) {
	held = map[uint32]bool{}
	all, stuck := each(t, pids, readOpenFiles)
	for _, open := range all {
		opaque = opaque || open.opaque
		for _, inode := range open.sockets {
			held[inode] = true
		}
	}
	return held, opaque || len(stuck) > 0
}

// clientsOf returns the clients of each process that listens. A server may have passed a connection to a child.
func clientsOf(sockets map[int][]uint32) map[int][]unixSocket {
	if len(sockets) == 0 {
		return nil
	}
	all := unixSockets()
	// An accepted socket has the name of its listener.
	byName := map[string][]unixSocket{}
	for _, inodes := range sockets {
		for _, inode := range inodes {
			if client, connected := all[all[inode].peer]; connected && all[inode].name != "" {
				byName[all[inode].name] = append(byName[all[inode].name], client)
			}
		}
	}
	clients := map[int][]unixSocket{}
	for pid, inodes := range sockets {
		for _, inode := range inodes {
			if s := all[inode]; s.listens && len(byName[s.name]) > 0 {
				clients[pid] = append(clients[pid], byName[s.name]...)
			}
		}
	}
	return clients
}
