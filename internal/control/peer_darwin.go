package control

import (
	"errors"
	"net"
)

func peerUID(*net.UnixConn) (int, error) { return 0, errors.ErrUnsupported }

func peerPID(*net.UnixConn) int { return 0 }
