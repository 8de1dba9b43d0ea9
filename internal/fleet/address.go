package fleet

import (
	"net"
	"strings"
)

// sshScheme starts a host that has a port. Records and receipts hold a host as
// one string, and OpenSSH takes this form as a destination, so it can be pasted.
const sshScheme = "ssh://"

// address is where ssh finds a node. The user and the port may be empty.
type address struct{ user, name, port string }

// parseAddress is the inverse of String.
func parseAddress(host string) address {
	rest, isURI := strings.CutPrefix(host, sshScheme)
	user, name := splitUser(rest)
	if bare, port, err := net.SplitHostPort(name); err == nil && isURI {
		return address{user: user, name: bare, port: port}
	}
	return address{user: user, name: name}
}

// String returns [USER@]NAME, or ssh://[USER@]NAME:PORT.
func (a address) String() string {
	if a.port == "" {
		return a.login()
	}
	return sshScheme + address{user: a.user, name: net.JoinHostPort(a.name, a.port)}.login()
}

func (a address) login() string {
	if a.user == "" {
		return a.name
	}
	return a.user + "@" + a.name
}

// sshArgs returns the destination in a form that every version of ssh takes.
func (a address) sshArgs() []string {
	if a.port == "" {
		return []string{"--", a.login()}
	}
	return []string{"-p", a.port, "--", a.login()}
}

// needsSSH reports whether srun would arrive somewhere else: it knows neither users nor ports.
func needsSSH(host string) bool {
	a := parseAddress(host)
	return a.user != "" || a.port != ""
}
