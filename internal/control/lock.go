package control

import (
	"crypto/rand"
	"errors"
	mathrand "math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"
)

// Abstract names have no permissions, so anyone can bind the name of a lock. A lock
// therefore counts only if its holder is the address's user, or root. If a stranger
// has its name, it is taken under that name with a random ending. Whoever has
// bound either then looks for the other contenders in the kernel's list of sockets.

const (
	// busyWait is how long a holder whose queue is full gets to show who it is.
	busyWait = 100 * time.Millisecond
	// Two contenders may each see the other. Both then let go, and try again after a random pause.
	lockTries = 5
	lockPause = 4 * time.Millisecond
)

// Lock takes the right to send a job's polite signal and to run its hooks, so that ten
// cancels at once do not send ten. Where there are no abstract sockets, everyone wins.
func Lock(a Address) (release func(), won bool) {
	plain := a.socket("stop").Name
	for range lockTries {
		name := plain
		listener, err := net.Listen("unix", name)
		if errors.Is(err, syscall.EADDRINUSE) {
			if a.holdsAny([]string{plain}) {
				break
			}
			name += "/" + rand.Text()
			listener, err = net.Listen("unix", name)
		}
		if err != nil {
			return func() {}, true
		}
		go hangUpOnAll(listener)
		if !a.holdsAny(contenders(plain, name)) {
			return func() { _ = listener.Close() }, true
		}
		_ = listener.Close()
		time.Sleep(mathrand.N(lockPause))
	}
	return func() {}, false
}

// hangUpOnAll keeps a lock's queue empty, so that its holder can always be identified.
func hangUpOnAll(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		_ = conn.Close()
	}
}

// contenders returns the names of a lock that are bound, other than one's own.
func contenders(plain, own string) []string {
	names := []string{plain}
	table, _ := os.ReadFile("/proc/net/unix") // Without it, only the plain name is seen.
	for word := range strings.FieldsSeq(string(table)) {
		if strings.HasPrefix(word, plain) {
			names = append(names, word)
		}
	}
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == own })
}

// holdsAny reports whether the address's user, or root, listens on one of these names.
func (a Address) holdsAny(names []string) bool {
	for deadline := time.Now().Add(busyWait); len(names) > 0 && time.Now().Before(deadline); {
		var busy []string
		for _, name := range names {
			uid, err := listenerOf(name)
			if err == nil && (uid == a.UID || uid == 0) {
				return true
			}
			if errors.Is(err, syscall.EAGAIN) {
				busy = append(busy, name)
				time.Sleep(busyWait / 100 / time.Duration(len(names)))
			}
		}
		names = busy
	}
	return false
}

func listenerOf(name string) (uid int, err error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: name})
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	return peerUID(conn)
}
