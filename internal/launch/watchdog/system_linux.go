package watchdog

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// widen makes a pipe hold more, which halves the context switches between the job and quench.
func widen(pipe *os.File) {
	// The kernel refuses once the user is past a quota. The pipe then keeps its size.
	_, _ = unix.FcntlInt(pipe.Fd(), unix.F_SETPIPE_SZ, 1<<20)
}

// birth returns when a file was created, or the zero time if the file system does not say.
func birth(file *os.File) time.Time {
	var stat unix.Statx_t
	err := unix.Statx(int(file.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_BTIME, &stat)
	if err != nil || stat.Mask&unix.STATX_BTIME == 0 {
		return time.Time{}
	}
	return time.Unix(stat.Btime.Sec, int64(stat.Btime.Nsec))
}

// notifier hears of changes to local files at once. It only speeds polling
// up, so whatever it fails at or misses is found by the next poll.
type notifier struct {
	changed chan []string
	fd      int
	file    *os.File
	dirs    sync.Map
	done    chan struct{}
}

func newNotifier() *notifier {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return &notifier{}
	}
	n := &notifier{
		changed: make(chan []string),
		fd:      fd,
		file:    os.NewFile(uintptr(fd), "inotify"),
		done:    make(chan struct{}),
	}
	go n.run()
	return n
}

func (n *notifier) add(dir string) {
	if n.file == nil {
		return
	}
	const events = unix.IN_MODIFY | unix.IN_CREATE | unix.IN_MOVED_TO | unix.IN_ATTRIB
	if watch, err := unix.InotifyAddWatch(n.fd, dir, events); err == nil {
		n.dirs.Store(uint32(watch), dir)
	}
}

func (n *notifier) run() {
	buf := make([]byte, 64<<10)
	for {
		size, err := n.file.Read(buf)
		if err != nil {
			return
		}
		var paths []string
		seen := map[string]bool{}
		for rest := buf[:size]; len(rest) >= unix.SizeofInotifyEvent; {
			end := unix.SizeofInotifyEvent + binary.NativeEndian.Uint32(rest[12:])
			watched, _ := n.dirs.Load(binary.NativeEndian.Uint32(rest))
			dir, _ := watched.(string)
			if path := filepath.Join(dir, unix.ByteSliceToString(rest[unix.SizeofInotifyEvent:end])); !seen[path] {
				seen[path] = true
				paths = append(paths, path)
			}
			rest = rest[end:]
		}
		select {
		case n.changed <- paths:
		case <-n.done:
			return
		}
	}
}

func (n *notifier) close() {
	if n.file != nil {
		close(n.done)
		_ = n.file.Close()
	}
}
