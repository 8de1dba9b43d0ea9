package main

import (
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"
)

// The parts of the FUSE protocol that it takes to be mounted.
const (
	fuseInit      = 26
	fuseAccess    = 34
	fuseHeader    = 16
	fuseInitReply = 64
)

// serveFUSE mounts a file system that hangs. Killing the server frees all who wait.
//
//	dead:  reads no request, like a dead NFS server; KILL still works
//	open:  like dead, once it has let everyone enter its root
//	stuck: reads each request and never replies; KILL does not
func serveFUSE(how, dir string) {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR, 0)
	must(err)
	must(unix.Mount("actor", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", fd)))
	request := make([]byte, 1<<20)
	order := binary.NativeEndian
	for {
		if _, err := unix.Read(fd, request); err != nil {
			continue
		}
		if how == "open" && order.Uint32(request[4:]) == fuseAccess {
			// A server that has no such check is not asked again.
			reply := order.AppendUint32(order.AppendUint32(nil, fuseHeader), ^uint32(unix.ENOSYS)+1)
			_, err = unix.Write(fd, append(reply, request[8:16]...))
			must(err)
			idle()
		}
		if order.Uint32(request[4:]) != fuseInit {
			announce("asked")
			continue
		}
		reply := make([]byte, fuseHeader+fuseInitReply)
		order.PutUint32(reply, uint32(len(reply)))
		copy(reply[8:], request[8:16])
		order.PutUint32(reply[fuseHeader:], 7) // the protocol's version
		order.PutUint32(reply[fuseHeader+4:], 26)
		_, err = unix.Write(fd, reply)
		must(err)
		announce("mounted")
		if how == "dead" {
			idle()
		}
	}
}
