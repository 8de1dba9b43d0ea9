package watchdog

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"
	"unicode"
)

const (
	// Files are polled, since NFS reports no changes. The pause is pollDuty times as long as the last
	// poll took, within these bounds, so that polling uses a fraction of a percent of a core.
	minPoll, maxPoll = 250 * time.Millisecond, 5 * time.Second
	pollDuty         = 250
	// eventPause gathers a burst of change events into one read.
	eventPause = 10 * time.Millisecond
	// maxRead is how much of one file is searched before the others have a turn.
	maxRead = 64 << 20
	// markSize is how many bytes show that a file has been rewritten. They cover the whole of a status file.
	markSize = 4 << 10
	// distinctSize is the size from which a file with the same content is taken for a copy,
	// whatever its name. A shorter one could be a new file that happens to say the same.
	distinctSize = 1 << 10
	// clockLag is how far file times may be behind the clock.
	clockLag = 20 * time.Millisecond
)

// inode identifies a file under any name.
type inode struct{ device, number uint64 }

func inodeOf(info os.FileInfo) inode {
	stat, _ := info.Sys().(*syscall.Stat_t)
	return inode{uint64(stat.Dev), stat.Ino} //nolint:unconvert // Dev is narrower on macOS
}

// followed is one file. It stays open, so that what was written just before a
// rotation can still be read, and its inode cannot be reused.
type followed struct {
	file     *os.File
	lines    *lines
	offset   int64
	modified time.Time
	// mark is the bytes just before offset.
	mark []byte
	seen bool
	// path is where it was first seen, and born means that it was made during the attempt.
	path string
	born bool
	// copyOf is the path of the file whose beginning it has been seen to repeat.
	copyOf string
	// skimmed searches that beginning.
	skimmed *lines
	// output means that quench's own output goes there.
	output bool
}

// inherited is what a file held before the attempt.
type inherited struct {
	size int64
	mark []byte
	// file can still be read after a rename.
	file *followed
}

// follower reads the followed files of one folder. It has a goroutine of its own,
// because the folder may be on a mount that hangs.
type follower struct {
	w     *Watchdog
	globs []string
	began time.Time
	// contents is the fingerprint of the folders that the globs match.
	contents uint64
	files    map[inode]*followed
	byPath   map[string]*followed
	// before is nil until the first poll has noted what the files held.
	before   map[string]inherited
	events   *notifier
	requests chan chan struct{}
	buf      []byte
}

func newFollower(w *Watchdog, globs []string) *follower {
	f := &follower{
		w:        w,
		globs:    globs,
		began:    time.Now().Add(-clockLag),
		files:    map[inode]*followed{},
		byPath:   map[string]*followed{},
		events:   newNotifier(),
		requests: make(chan chan struct{}),
		buf:      make([]byte, chunkSize),
	}
	go f.run()
	return f
}

func (f *follower) run() {
	defer f.events.close()
	poll := time.NewTimer(minPoll)
	for {
		select {
		case <-f.w.done:
			for _, file := range f.files {
				_ = file.file.Close()
			}
			return
		case done := <-f.requests:
			f.poll(true)
			close(done)
		case paths := <-f.events.changed:
			f.changed(paths)
			time.Sleep(eventPause)
		case <-poll.C:
			began := time.Now()
			f.poll(false)
			poll.Reset(min(max(time.Since(began)*pollDuty, minPoll), maxPoll))
		}
	}
}

// catchUp reads every file, and gives up on a mount that does not answer.
func (f *follower) catchUp() {
	done := make(chan struct{})
	limit := time.After(catchUpLimit)
	select {
	case f.requests <- done:
		select {
		case <-done:
		case <-limit:
			f.unreadable()
		}
	case <-limit:
		f.unreadable()
	case <-f.w.done:
	}
}

func (f *follower) unreadable() {
	f.w.alarms.Warn(fmt.Errorf("--follow %s: its mount is not answering", f.globs[0]))
}

func (f *follower) changed(paths []string) {
	for _, path := range paths {
		for _, glob := range f.globs {
			if matches, _ := filepath.Match(filepath.Clean(glob), path); matches { // globs were checked at the start
				f.visit(path, false)
			}
		}
	}
}

// poll visits every file. With fresh, it does not trust NFS's cache of sizes.
func (f *follower) poll(fresh bool) {
	if f.w.Reachable(f.globs[0]) != nil {
		f.unreadable()
		return
	}
	for _, file := range f.files {
		file.seen = false
	}
	clear(f.byPath)
	dirs := map[string]bool{}
	var contents uint64
	echoes := f.w.echoesFound.Load()
	for _, glob := range f.globs {
		paths, _ := filepath.Glob(glob)
		for _, path := range paths {
			dirs[filepath.Dir(path)] = true
			isFolder := f.visit(path, fresh)
			if isFolder {
				contents += f.w.fingerprint(path)
			}
		}
		dirs[filepath.Dir(glob)] = true
	}
	switch {
	case contents == f.contents || f.before == nil:
	case f.w.echoesFound.Load() != echoes: // Leaving a file out changes the fingerprint, but is no first progress.
		f.w.progress.Add(1)
	default:
		f.w.stirred()
	}
	f.contents = contents
	for dir := range dirs {
		f.events.add(dir)
	}
	for id, file := range f.files {
		file.lines.settle()
		if file.skimmed != nil {
			file.skimmed.settle()
		}
		if !file.seen {
			f.read(file)
			file.lines.flush()
			_ = file.file.Close()
			delete(f.files, id)
		}
	}
	if f.before == nil {
		f.before = map[string]inherited{}
		for path, file := range f.byPath {
			f.before[filepath.Clean(path)] = inherited{file.offset, file.mark, file}
		}
	}
}

// visit reads what is new in a file, and reports whether it is a folder.
func (f *follower) visit(path string, fresh bool) (folder bool) {
	if fresh {
		if file, err := open(path); err == nil {
			_ = file.Close()
		}
	}
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() && !info.IsDir() {
		return false
	}
	file := f.files[inodeOf(info)]
	if file == nil {
		file = f.adopt(path)
	}
	if file == nil {
		return false
	}
	f.w.foundFile.Store(true)
	file.seen = true
	f.byPath[path] = file
	if !info.ModTime().Equal(file.modified) || !info.IsDir() && info.Size() != file.offset {
		if !file.gainedOnlyAWarning(info.Size()) {
			f.w.activity()
		}
		file.modified = info.ModTime()
		f.read(file)
	}
	return info.IsDir()
}

// gainedOnlyAWarning recognises quench's own warning of a stall, which `| tee`
// or a redirection may bring into a followed file.
func (file *followed) gainedOnlyAWarning(size int64) bool {
	const longest = 200
	if gained := size - file.offset; gained <= 0 || gained > longest {
		return false
	}
	text := make([]byte, size-file.offset)
	n, _ := file.file.ReadAt(text, file.offset)
	return bytes.Contains(text[:n], []byte(printedWarning)) && bytes.Count(text[:n], []byte{'\n'}) <= 1
}

func open(path string) (*os.File, error) { return os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) }

// adopt starts following a file, after whatever it held before the attempt.
func (f *follower) adopt(path string) *followed {
	handle, err := open(path)
	if err != nil {
		return nil
	}
	info, err := handle.Stat()
	if err != nil || f.files[inodeOf(info)] != nil {
		_ = handle.Close()
		return nil
	}
	file := &followed{file: handle, path: filepath.Clean(path), lines: f.w.newLines(path)}
	// A file that takes quench's own output is still followed, since the job may also write to it directly.
	// Failures are not matched in it, because quench reports a match there and would match its own report.
	file.output = f.w.isOutput(info)
	if file.output {
		file.lines.ignoreEndings()
	}
	f.files[inodeOf(info)] = file
	born := birth(handle)
	predatesAttempt := f.before == nil || info.ModTime().Before(f.began) || !born.IsZero() && born.Before(f.began)
	if predatesAttempt {
		file.offset = info.Size()
		file.modified = info.ModTime()
		file.mark = file.markAt(file.offset)
	} else {
		file.born = true
	}
	return file
}

// skipCopied passes over the old lines that a rotation by copying puts in another file,
// such as log.1. It reports whether the copy is still being made, so that more of them will come.
func (f *follower) skipCopied(file *followed, size int64) (unfinished bool) {
	for original, old := range f.before {
		namedAfter := file.path != original && strings.HasPrefix(file.path, original)
		untold := file.born && file.offset < distinctSize && !siblings(file.path, original)
		likely := namedAfter || file.copyOf == original || old.size >= distinctSize && untold
		switch {
		case !likely || file.offset >= old.size:
		case old.size <= size && bytes.Equal(file.markAt(old.size), old.mark):
			if file.copyOf == original {
				f.skim(file, old.size, namedAfter)
			}
			file.offset = old.size
			file.mark = old.mark
		case size == 0:
			unfinished = true
		case file.path == original:
		case size < old.size && (namedAfter || size >= distinctSize) && bytes.Equal(file.markAt(size), old.file.markAt(size)):
			f.skim(file, size, namedAfter)
			file.offset = size
			file.mark = file.markAt(size)
			file.copyOf = original
			unfinished = true
		}
	}
	return unfinished
}

// skim looks only for progress in what seems to be a copy. It may as well be the log of a rerun
// that has said the same so far, unless it is named as a rotation names it.
func (f *follower) skim(file *followed, size int64, rotated bool) {
	if file.skimmed == nil {
		file.skimmed = f.w.newLines(file.path)
		file.skimmed.ignoreEndings()
		if rotated {
			file.skimmed.progressed = f.w.stirred
		}
	}
	for from := max(file.offset, size-maxRead); from < size; from += int64(len(f.buf)) {
		n, _ := file.file.ReadAt(f.buf[:min(size-from, int64(len(f.buf)))], from)
		if bytes.IndexByte(f.buf[:n], 0) >= 0 {
			f.w.stirred()
		}
		file.skimmed.write(f.buf[:n])
	}
}

// siblings reports whether two names differ only in numbers, as the logs of two
// workers do. The later one may well repeat the earlier one's error word for word.
func siblings(a, b string) bool {
	skeleton := func(name string) string {
		return strings.Map(func(r rune) rune {
			if unicode.Is(unicode.ASCII_Hex_Digit, r) {
				return -1
			}
			return r
		}, name)
	}
	return a != b && skeleton(a) == skeleton(b) && strings.ContainsAny(filepath.Base(b), "0123456789")
}

func (file *followed) markAt(offset int64) []byte {
	mark := make([]byte, min(offset, markSize))
	// A failed or short read gives a different mark, which rightly says that the file has changed.
	n, _ := file.file.ReadAt(mark, offset-int64(len(mark)))
	return mark[:n]
}

func (f *follower) read(file *followed) {
	info, err := file.file.Stat()
	if err != nil || info.IsDir() {
		return
	}
	if info.Size() < file.offset || !bytes.Equal(file.markAt(file.offset), file.mark) {
		file.lines.flush() // it has been truncated
		file.offset = 0
		file.mark = nil
	}
	if f.skipCopied(file, info.Size()) {
		return
	}
	if !f.w.searches() { // only the end is wanted, for a receipt
		file.offset = max(file.offset, info.Size()-tailSize)
	}
	for stop := file.offset + maxRead; file.offset < stop; {
		n, _ := file.file.ReadAt(f.buf, file.offset)
		if n == 0 {
			break
		}
		file.offset += int64(n)
		// Binary data, such as a checkpoint, is a sign of life in itself, and is kept out of the job's last lines.
		if bytes.IndexByte(f.buf[:n], 0) >= 0 {
			f.w.stirred()
		} else if !file.output {
			f.w.keep(f.buf[:n])
		}
		// The line in which a rerun first differs has begun in what was skimmed.
		if file.skimmed != nil {
			file.lines.goOnFrom(file.skimmed)
			file.skimmed = nil
		}
		if f.w.searches() {
			file.lines.write(f.buf[:n])
		}
	}
	file.mark = file.markAt(file.offset)
}
