package proc

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// reader reads files beneath /proc into one buffer, so what it returns is
// valid only until its next call. os.ReadFile would cost three more system
// calls and several allocations for each of thousands of files.
type reader struct {
	table *Table
	buf   []byte
	// denied is set when a read of memory is refused.
	denied bool
	// failure is the first error that said nothing about its process, such as a
	// lack of descriptors or memory. What was read since cannot be relied on.
	failure error
}

// note remembers an error, unless it only means that a process or a file is
// gone, or is closed to this user.
func (r *reader) note(path string, err error) {
	ordinary := []error{nil, unix.ENOENT, unix.ESRCH, unix.EACCES, unix.EPERM, unix.ENAMETOOLONG}
	if r.failure == nil && !slices.Contains(ordinary, err) {
		r.failure = fmt.Errorf("read /proc/%s: %w", path, err)
	}
}

func (t *Table) reader() *reader {
	if r, ok := t.readers.Get().(*reader); ok {
		r.failure = nil
		return r
	}
	return &reader{table: t, buf: make([]byte, 16<<10)}
}

func (r *reader) release() { r.table.readers.Put(r) }

func at(pid int, name string) string { return strconv.Itoa(pid) + "/" + name }

// whole reads a file that the kernel hands over in one piece.
func (r *reader) whole(path string) ([]byte, error) { return r.read(path, false) }

// paged reads a file that the kernel hands over a page at a time.
func (r *reader) paged(path string) ([]byte, error) { return r.read(path, true) }

func (r *reader) read(path string, toEOF bool) ([]byte, error) {
	fd, err := unix.Openat(r.table.root, path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		r.note(path, err)
		return nil, err
	}
	defer unix.Close(fd)
	for size := 0; ; {
		n, err := unix.Read(fd, r.buf[size:])
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			r.note(path, err)
			return nil, err
		}
		size += n
		if size == len(r.buf) {
			r.buf = append(r.buf, make([]byte, size)...)
		} else if n == 0 || !toEOF {
			return r.buf[:size], nil
		}
	}
}

// link reads a symbolic link. Unlike stat, that never reaches the file system
// behind it, which may be a dead mount.
func (r *reader) link(path string) string {
	target, _ := r.readLink(path)
	return target
}

func (r *reader) readLink(path string) (string, error) {
	n, err := unix.Readlinkat(r.table.root, path, r.buf)
	if err != nil {
		r.note(path, err)
		return "", err
	}
	return string(r.buf[:n]), nil
}

// numbered lists the entries of a folder whose names are numbers.
func (r *reader) numbered(path string) (all []int, err error) {
	fd, err := unix.Openat(r.table.root, path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		r.note(path, err)
		return nil, err
	}
	defer unix.Close(fd)
	const lengthAt, nameAt = 16, 19 // offsets in struct linux_dirent64
	for {
		n, err := unix.Getdents(fd, r.buf)
		if n <= 0 {
			r.note(path, err)
			return all, err
		}
		for rest := r.buf[:n]; len(rest) > 0; rest = rest[binary.NativeEndian.Uint16(rest[lengthAt:]):] {
			if c := rest[nameAt]; c >= '0' && c <= '9' {
				all = append(all, int(digits(rest[nameAt:])))
			}
		}
	}
}

func (r *reader) stat(pid int) (stat, bool) {
	line, err := r.whole(at(pid, "stat"))
	if err != nil {
		return r.table.hiddenStat(pid)
	}
	s, ok := parseStat(line)
	if !ok {
		r.note(at(pid, "stat"), errors.New("it is malformed"))
	}
	if s.state == 'Z' && s.threads > 1 {
		s.comm = bytes.Clone(s.comm)
		if r.onlyZombieThreads(pid) {
			s.threads = 1
		}
	}
	return s, ok
}

// onlyZombieThreads reports whether every thread of a process has been seen to be dead.
// A thread that is traced goes on being counted until its debugger has waited for it.
func (r *reader) onlyZombieThreads(pid int) bool {
	tids, err := r.numbered(at(pid, "task"))
	mayLive := func(tid int) bool {
		line, _ := r.whole(at(pid, "task/"+strconv.Itoa(tid)+"/stat"))
		s, ok := parseStat(line)
		return !ok || s.state != 'Z'
	}
	if err != nil || slices.ContainsFunc(tids, mayLive) {
		return false
	}
	// One of them may have started another before it died.
	again, err := r.numbered(at(pid, "task"))
	return err == nil && slices.Equal(again, tids)
}

// isOurs reports, with one system call, whether a process runs as this user and can be read by it.
func (r *reader) isOurs(pid int) bool {
	var folder unix.Stat_t
	return unix.Fstatat(r.table.root, strconv.Itoa(pid), &folder, 0) == nil && int(folder.Uid) == r.table.uid
}

// ownTag reads the tag of a process that this user could have tagged.
func ownTag(pid int) job.Tag {
	var limit unix.Rlimit
	_ = unix.Prlimit(pid, unix.RLIMIT_LOCKS, nil, &limit) // A refusal leaves the limit zero, which is no tag.
	return job.TagOf(limit.Cur)
}

// tag reads the soft RLIMIT_LOCKS. The system call is several times cheaper
// than the file, but is refused for other users' processes.
func (r *reader) tag(pid int) job.Tag {
	var limit unix.Rlimit
	switch err := unix.Prlimit(pid, unix.RLIMIT_LOCKS, nil, &limit); {
	case err == nil:
		return job.TagOf(limit.Cur)
	case errors.Is(err, unix.ESRCH):
		return 0
	}
	limits, _ := r.whole(at(pid, "limits"))
	return parseTag(limits)
}

// liveThread returns the folder of a thread other than the leader. When the
// main thread has exited, only those still show the memory and descriptors.
func (r *reader) liveThread(pid int) string {
	tids, _ := r.numbered(at(pid, "task"))
	if i := slices.IndexFunc(tids, func(tid int) bool { return tid != pid }); i >= 0 {
		return at(pid, "task/"+strconv.Itoa(tids[i])+"/")
	}
	return at(pid, "")
}

// memory reads cmdline or environ, which live in the process's own memory.
// The read blocks for as long as that memory is locked.
func (r *reader) memory(pid int, name string) []byte {
	const execRetries = 20
	for range execRetries {
		data, err := r.whole(at(pid, name))
		if len(data) > 0 {
			return data
		}
		// Signal 0 sends nothing. It is allowed for the user's own ssh-agent too, which has another group.
		if errors.Is(err, unix.EACCES) && unix.Tgkill(pid, pid, 0) != nil {
			return nil // another user's
		}
		s, ok := r.stat(pid)
		switch {
		case !ok || !s.alive() || s.hidden || s.flags&flagKernel != 0:
			return nil
		case s.state == 'Z':
			data, _ = r.whole(r.liveThread(pid) + name)
			return data
		case s.flags&flagExiting != 0:
			return nil
		case errors.Is(err, unix.EACCES):
			r.denied = true
			return nil
		}
		// In the middle of exec both files are empty for a moment.
		if args, err := r.whole(at(pid, "cmdline")); err != nil || len(args) > 0 {
			data, _ = r.whole(at(pid, name))
			return data
		}
		time.Sleep(100 * time.Microsecond)
	}
	return nil
}

// children lists the children of every thread of p.
func (r *reader) children(p *job.Process) (all []int) {
	tids := []int{p.PID}
	if p.Threads > 1 {
		tids, _ = r.numbered(at(p.PID, "task"))
	}
	for _, tid := range tids {
		// The kernel may skip a child when another is reaped during the read.
		var previous []byte
		for range 3 {
			list, _ := r.paged(at(p.PID, "task/"+strconv.Itoa(tid)+"/children"))
			if bytes.Equal(list, previous) {
				break
			}
			all = append(all, numbers(list)...)
			previous = bytes.Clone(list)
		}
	}
	return all
}

// leader returns the process of a thread. Threads take their ids from the same
// counter as processes, and answer in /proc if asked.
func (r *reader) leader(tid int) int {
	status, err := r.whole(at(tid, "status"))
	if err != nil {
		if _, ok := r.table.hiddenStat(tid); ok || r.failure != nil {
			return tid
		}
	}
	return int(digits(field(status, "Tgid:")))
}

// lastPID returns the PID that this namespace handed out last, or 0. The load
// average has it too, but containers may fake that file.
func (r *reader) lastPID() int {
	if text, err := r.whole("sys/kernel/ns_last_pid"); err == nil {
		return int(digits(text))
	}
	text, _ := r.whole("loadavg")
	return int(digits(text[bytes.LastIndexByte(text, ' ')+1:]))
}

// exists is a cheap test for a process or thread with this id.
func exists(pid int) bool {
	_, err := unix.Getpgid(pid)
	return !errors.Is(err, unix.ESRCH)
}
