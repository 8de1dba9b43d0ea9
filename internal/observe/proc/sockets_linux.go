package proc

import (
	"encoding/binary"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// /proc/net/unix does not say who is connected to whom, so the kernel is asked as `ss` asks it.
// The layouts are those of sock_diag(7).
const (
	stateEstablished, stateListen              = 1, 10
	showName, showPeer, showUID                = 1, 4, 0x40
	attributeName, attributePeer, attributeUID = 0, 2, 7
	// A unix_diag_msg has the state at byte 2 and the inode at byte 4. Its attributes follow it.
	messageSize = 16
)

// diagRequest is a unix_diag_req, with its header.
type diagRequest struct {
	Header              unix.NlMsghdr
	Family, Protocol    uint8
	_                   uint16
	States, Inode, Show uint32
	Cookie              [2]uint32
}

type unixSocket struct {
	name        string
	inode, peer uint32
	// uid is job.NoUID before Linux 5.3.
	uid     int
	listens bool
}

// unixSockets returns the listening and connected Unix sockets of this network namespace,
// by inode. A kernel that cannot list them seems to have none.
func unixSockets() map[uint32]unixSocket {
	all := map[uint32]unixSocket{}
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return all
	}
	defer unix.Close(fd)
	request := diagRequest{
		Family: unix.AF_UNIX, States: 1<<stateEstablished | 1<<stateListen, Show: showName | showPeer | showUID,
	}
	request.Header = unix.NlMsghdr{
		Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST | unix.NLM_F_DUMP,
	}
	encoded, _ := binary.Append(nil, binary.NativeEndian, request) // Its size is fixed.
	if unix.Sendto(fd, encoded, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}) != nil {
		return all
	}
	// The kernel makes each part of its answer as the last is read, so no read has to wait.
	for buffer := make([]byte, 64<<10); ; {
		n, _, err := unix.Recvfrom(fd, buffer, unix.MSG_DONTWAIT)
		if err != nil {
			return all
		}
		messages, _ := syscall.ParseNetlinkMessage(buffer[:n]) // A malformed part has none.
		for _, m := range messages {
			if m.Header.Type != unix.SOCK_DIAG_BY_FAMILY || len(m.Data) < messageSize {
				return all
			}
			s := parseSocket(m.Data)
			all[s.inode] = s
		}
	}
}

func parseSocket(message []byte) unixSocket {
	s := unixSocket{inode: binary.NativeEndian.Uint32(message[4:]), uid: job.NoUID, listens: message[2] == stateListen}
	for rest := message[messageSize:]; len(rest) >= unix.SizeofRtAttr; {
		size := int(binary.NativeEndian.Uint16(rest))
		if size < unix.SizeofRtAttr || size > len(rest) {
			break
		}
		switch value := rest[unix.SizeofRtAttr:size]; binary.NativeEndian.Uint16(rest[2:]) {
		case attributeName:
			s.name = string(value)
		case attributeUID:
			s.uid = int(binary.NativeEndian.Uint32(value))
		case attributePeer:
			s.peer = binary.NativeEndian.Uint32(value)
		}
		rest = rest[min((size+3)&^3, len(rest)):]
	}
	return s
}
