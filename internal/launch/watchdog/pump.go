package watchdog

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

const (
	chunkSize = 128 << 10
	// maxBuffered limits how much is read while catching up, since a spared daemon
	// could keep writing for ever. It is more than a pipe holds.
	maxBuffered = 4 << 20
)

// pump passes one stream on, unchanged, and shows it to the watchdog.
type pump struct {
	w *Watchdog
	// from is quench's end of the pipe or pty, and theirs is the job's end.
	// to is where the output would have gone without the watchdog.
	from, theirs, to *os.File
	terminal         bool
	// writing is set while the reader of quench's own output holds it up.
	writing atomic.Bool
	// caughtUp receives whenever the pump has been interrupted and has read all that was waiting.
	caughtUp, finished chan struct{}

	mu    sync.Mutex
	lines *lines
}

func (w *Watchdog) interpose(stdout, stderr *os.File) (streams [2]*os.File, err error) {
	out, err := w.newPump("stdout", stdout)
	if err != nil {
		return streams, err
	}
	// After 2>&1, two channels would lose the order between the streams.
	a, aErr := stdout.Stat()
	b, bErr := stderr.Stat()
	if aErr == nil && bErr == nil {
		w.outputs = []os.FileInfo{a, b}
	}
	if w.outputs != nil && os.SameFile(a, b) {
		out.lines = w.newLines("output")
		return [2]*os.File{out.theirs, out.theirs}, nil
	}
	errs, err := w.newPump("stderr", stderr)
	if err != nil {
		return streams, err
	}
	return [2]*os.File{out.theirs, errs.theirs}, nil
}

func (w *Watchdog) newPump(name string, to *os.File) (p *pump, err error) {
	p = &pump{
		w:        w,
		to:       to,
		terminal: term.IsTerminal(int(to.Fd())),
		lines:    w.newLines(name),
		caughtUp: make(chan struct{}, 1),
		finished: make(chan struct{}),
	}
	if p.terminal {
		p.from, p.theirs, err = openTerminal()
	} else {
		p.from, p.theirs, err = os.Pipe()
	}
	if err != nil {
		return nil, fmt.Errorf("watch the job's %s: %w", name, err)
	}
	if p.terminal {
		p.resize()
	} else {
		widen(p.theirs)
	}
	w.pumps = append(w.pumps, p)
	return p, nil
}

// openTerminal returns a pty that leaves newlines for the real terminal to
// translate, and whose reads can be interrupted.
func openTerminal() (ours, theirs *os.File, err error) {
	blocking, theirs, err := pty.Open()
	if err != nil {
		return nil, nil, err
	}
	defer blocking.Close()
	_, rawErr := term.MakeRaw(int(theirs.Fd()))
	fd, err := unix.FcntlInt(blocking.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	err = errors.Join(rawErr, err)
	if err == nil {
		err = unix.SetNonblock(fd, true)
	}
	return os.NewFile(uintptr(fd), "pty"), theirs, err
}

func (p *pump) resize() (changed bool) {
	size, err := unix.IoctlGetWinsize(int(p.to.Fd()), unix.TIOCGWINSZ)
	if p.terminal && err == nil {
		p.control(func(fd int) {
			old, err := unix.IoctlGetWinsize(fd, unix.TIOCGWINSZ)
			changed = err == nil && *old != *size && unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, size) == nil
		})
	}
	return changed
}

// control calls f with the descriptor of quench's end, unless that end is closed.
// It avoids File.Fd, which would put the descriptor in blocking mode.
func (p *pump) control(f func(fd int)) {
	if raw, err := p.from.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { f(int(fd)) })
	}
}

func (p *pump) run() {
	defer close(p.finished)
	// When our reader has gone, closing this gives the job its own SIGPIPE.
	defer p.from.Close()
	defer p.search((*lines).flush)
	buf := make([]byte, chunkSize)
	for {
		n, err := p.from.Read(buf)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			// This cannot fail: the read has just timed out, so the file is open.
			_ = p.from.SetReadDeadline(time.Time{})
			if !p.takeBuffered(buf) {
				return
			}
		} else if err != nil || !p.pass(buf[:n]) { // a pty ends with EIO
			return
		}
	}
}

// takeBuffered passes on what has been written already, and reports whether to go on.
func (p *pump) takeBuffered(buf []byte) bool {
	for n, total := 1, 0; n > 0 && total < maxBuffered; total += n {
		p.control(func(fd int) { n, _ = unix.Read(fd, buf) })
		if n > 0 && !p.pass(buf[:n]) {
			return false
		}
	}
	select {
	case <-p.w.done:
		return false
	case p.caughtUp <- struct{}{}:
	default:
	}
	return true
}

func (p *pump) search(f func(*lines)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	f(p.lines)
}

func (p *pump) pass(chunk []byte) (readerLives bool) {
	p.w.keep(chunk)
	p.w.activity()
	if p.w.searches() {
		p.search(func(l *lines) { l.write(chunk) })
	}
	p.writing.Store(true)
	defer p.writing.Store(false)
	// A full disk loses output, as it would without quench, but it must not end the job.
	_, err := p.to.Write(chunk)
	return !errors.Is(err, syscall.EPIPE)
}

// settle reports whether the job may be waiting on quench's own reader.
func (p *pump) settle() (blocked bool) {
	p.search((*lines).settle)
	return p.writing.Load()
}

func (p *pump) interrupt() {
	// This fails only if the file is closed, in which case the pump has finished.
	_ = p.from.SetReadDeadline(time.Now())
}

func (p *pump) catchUp() {
	p.interrupt()
	select {
	case <-p.caughtUp:
	case <-p.finished:
	case <-time.After(catchUpLimit):
	}
}
