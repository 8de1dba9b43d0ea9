package control

import (
	"errors"
	"net"
)

func peerUID(*net.UnixConn) (int, error) { return 0, errors.ErrUnsupported }

// PeerPID returns the process that has made a connection, or 0.
func PeerPID(*net.UnixConn) int { return 0 }
