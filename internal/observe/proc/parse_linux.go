package proc

import (
	"bytes"
	"strconv"

	"github.com/quench-run/quench/internal/job"
)

// Bits of the flags field of /proc/PID/stat.
const (
	flagExiting = 0x4
	flagForked  = 0x40
	// flagSignalled is set from when a thread takes a fatal signal, and so also while it dumps core.
	flagSignalled = 0x400
	flagKernel    = 0x200000
)

// stat is the part of /proc/PID/stat that quench uses.
type stat struct {
	// comm lies in the buffer of the line, and is lost with the next read.
	comm               []byte
	state              byte
	ppid, pgid, sid    int
	terminal           bool
	flags              uint64
	threads            int
	start, kernelTicks uint64
	// cpu includes the time of the children that it has reaped.
	cpu uint64
	// pending is the mask of the signals that are pending for this thread alone.
	pending, ignored uint64
	// hidden means that this comes from hiddenStat.
	hidden bool
}

// alive reports whether any thread still runs. The leader of a process whose
// main thread has exited shows as a zombie, and still counts as one thread.
func (s stat) alive() bool { return s.state != 'Z' && s.state != 'X' || s.threads > 1 }

// exiting reports whether the thread is on its way out.
func (s stat) exiting() bool { return s.flags&(flagExiting|flagSignalled) != 0 }

// parseStat reads a stat line. The name may hold any byte but NUL, so the
// fields start after the last closing parenthesis.
func parseStat(line []byte) (s stat, ok bool) {
	open, end := bytes.IndexByte(line, '('), bytes.LastIndexByte(line, ')')
	if open < 0 || end < open || len(line) < end+3 {
		return s, false
	}
	s.comm = line[open+1 : end]
	s.state = line[end+2]
	rest := line[end+2:]
	// Fields are numbered as in proc(5), where the state is the third.
	for field := 3; len(rest) > 0; field++ {
		var text []byte
		text, rest, _ = bytes.Cut(rest, []byte{' '})
		switch field {
		case 4:
			s.ppid = int(digits(text))
		case 5:
			s.pgid = int(digits(text))
		case 6:
			s.sid = int(digits(text))
		case 7:
			s.terminal = string(text) != "0"
		case 9:
			s.flags = digits(text)
		case 14, 16, 17:
			s.cpu += digits(text)
		case 15:
			s.kernelTicks = digits(text)
			s.cpu += s.kernelTicks
		case 20:
			s.threads = int(digits(text))
		case 22:
			s.start = digits(text)
		case 31:
			s.pending = digits(text)
		case 33:
			s.ignored = digits(text)
			return s, true
		}
	}
	return s, false
}

// digits reads the decimal number that text starts with, or 0.
func digits(text []byte) (n uint64) {
	for _, c := range text {
		if c < '0' || c > '9' {
			break
		}
		n = n*10 + uint64(c-'0')
	}
	return n
}

// field returns the rest of the line that starts with key. It never matches
// the first line, which in a status file holds the process's own name.
func field(text []byte, key string) []byte {
	_, rest, _ := bytes.Cut(text, []byte("\n"+key))
	line, _, _ := bytes.Cut(rest, []byte{'\n'})
	return bytes.TrimSpace(line)
}

func numbers(text []byte) (all []int) {
	for word := range bytes.FieldsSeq(text) {
		if n, err := strconv.Atoi(string(word)); err == nil {
			all = append(all, n)
		}
	}
	return all
}

// parseOwner returns the real UID and every GID in a status file.
func parseOwner(status []byte) (uid int, groups []int) {
	uids := numbers(field(status, "Uid:"))
	if len(uids) == 0 {
		return job.NoUID, nil
	}
	return uids[0], append(numbers(field(status, "Gid:")), numbers(field(status, "Groups:"))...)
}

// parseTag returns the tag in a limits file.
func parseTag(limits []byte) job.Tag {
	return job.TagOf(digits(field(limits, "Max file locks")))
}

// parseMappedPath returns the file that one line of a maps file maps.
func parseMappedPath(line []byte) []byte {
	if i := bytes.IndexByte(line, '/'); i >= 0 {
		return bytes.TrimSuffix(line[i:], []byte(" (deleted)"))
	}
	return nil
}
