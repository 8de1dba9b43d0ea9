package control

import (
	"errors"
	"net"

	"golang.org/x/sys/unix"
)

func peer(conn *net.UnixConn) (*unix.Ucred, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	var cred *unix.Ucred
	controlErr := raw.Control(func(fd uintptr) {
		cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	return cred, errors.Join(err, controlErr)
}

func peerUID(conn *net.UnixConn) (int, error) {
	cred, err := peer(conn)
	if err != nil {
		return 0, err
	}
	return int(cred.Uid), nil
}

// PeerPID returns the process that has made a connection, or 0.
func PeerPID(conn *net.UnixConn) int {
	cred, err := peer(conn)
	if err != nil {
		return 0
	}
	return int(cred.Pid)
}
