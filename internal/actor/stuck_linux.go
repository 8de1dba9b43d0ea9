package main

import (
	"encoding/binary"
	"fmt"
	"runtime/debug"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The parts of the FUSE protocol that a mount with one file needs.
const (
	fuseLookup  = 1
	fuseGetattr = 3
	fuseOpen    = 14
	fuseRead    = 15
	fuseInit    = 26

	fuseHeader = 16
	fileSize   = 4096
)

// serveFUSE mounts a file system that hangs. Killing the server frees all who wait.
//
//	dead:   reads no request, like a dead NFS server; KILL still works
//	stuck:  reads each request and never replies; KILL does not
//	noread: has the file "f", and never replies to a read of it
func serveFUSE(how, dir string) {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR, 0)
	must(err)
	must(unix.Mount("actor", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", fd)))
	request, order := make([]byte, 1<<20), binary.NativeEndian
	for {
		if _, err := unix.Read(fd, request); err != nil {
			continue
		}
		reply := make([]byte, fuseHeader+128)
		body := reply[fuseHeader:]
		attributes := func(at []byte) {
			order.PutUint64(at, 2)
			order.PutUint64(at[8:], fileSize)
			order.PutUint32(at[60:], unix.S_IFREG|0o644)
			order.PutUint32(at[64:], 1)
		}
		switch opcode := order.Uint32(request[4:]); {
		case opcode == fuseInit:
			reply = reply[:fuseHeader+64]
			order.PutUint32(body, 7)
			order.PutUint32(body[4:], 26)
			announce("mounted")
		case how != "noread" || opcode == fuseRead:
			announce("asked")
			continue
		case opcode == fuseLookup:
			order.PutUint64(body, 2)
			attributes(body[40:])
		case opcode == fuseGetattr:
			reply = reply[:fuseHeader+104]
			attributes(body[16:])
		case opcode == fuseOpen:
			reply = reply[:fuseHeader+16]
		default:
			reply = reply[:fuseHeader]
			order.PutUint32(reply[4:], ^uint32(unix.ENOSYS)+1)
		}
		order.PutUint32(reply, uint32(len(reply)))
		copy(reply[8:16], request[8:16])
		_, _ = unix.Write(fd, reply) // some requests take no reply
		if how == "dead" {
			idle()
		}
	}
}

// lockMemory gets its own address space locked, so that its command line and
// environment cannot be read: one thread faults on a file that never answers
// while it holds the lock, and another queues to write.
func lockMemory(path string) {
	debug.SetGCPercent(-1)
	defer takeLock().Close()
	fd, err := unix.Open(path, unix.O_RDONLY, 0)
	must(err)
	page, err := unix.Mmap(fd, 0, fileSize, unix.PROT_READ, unix.MAP_SHARED)
	must(err)
	memory, err := unix.Open("/proc/self/mem", unix.O_RDONLY, 0)
	must(err)
	announce("ready")
	go func() {
		for {
			time.Sleep(20 * time.Millisecond)
			if spare, err := unix.Mmap(-1, 0, fileSize, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANON); err == nil {
				must(unix.Munmap(spare))
			}
		}
	}()
	time.Sleep(50 * time.Millisecond)
	// Unlike an ordinary fault, this one does not drop the lock to wait.
	_, _ = unix.Pread(memory, make([]byte, 1), int64(uintptr(unsafe.Pointer(&page[0]))))
}
