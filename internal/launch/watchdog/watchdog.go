// Package watchdog notices that a job has stopped making progress, or has
// printed an error and carried on. It watches the job's output and its files.
package watchdog

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// tailSize is how much of the latest output is kept for a stall's receipt.
	tailSize  = 4 << 10
	tailLines = 20
	// catchUpLimit bounds a wait for the output or the files to be read.
	catchUpLimit = 2 * time.Second
)

// Warning is how the warning of a stall must begin.
const Warning = "no progress for "

// printedWarning is how it begins in a file that gets quench's output.
const printedWarning = "quench: " + Warning

// Spec says what to watch for.
type Spec struct {
	// Stall is how long there may be no progress, and StartWithin the same
	// before the first. Zero is no limit.
	Stall, StartWithin time.Duration
	Progress           []*regexp.Regexp
	FailOn, DoneOn     []*regexp.Regexp
	// Follow holds globs.
	Follow []string
	// Reachable says whether the mount of a path answers.
	Reachable func(path string) error
}

// Wanted reports whether there is anything to watch for.
func (s Spec) Wanted() bool {
	return s.Stall > 0 || s.StartWithin > 0 || len(s.FailOn)+len(s.DoneOn) > 0
}

// Alarms are how a watchdog reports. None may block.
type Alarms struct {
	Matched func(source, line string)
	// Done hears that the job has said that its work is done.
	Done func(source, line string)
	// Quiet warns of a stall that is near.
	Quiet   func(quiet, limit time.Duration)
	Stalled func(quiet time.Duration)
	// Warn says that some files are not being watched.
	Warn func(error)
	// Suspended reports whether the job has been stopped by a signal.
	Suspended func() bool
}

// Watchdog watches one attempt at a job.
type Watchdog struct {
	Spec
	alarms   Alarms
	patterns *patterns
	// progress counts the signs of progress.
	progress atomic.Uint64
	// started means that one of those has shown the start-up to be over.
	started atomic.Bool
	// foundFile means that a followed file or folder has been seen.
	foundFile atomic.Bool
	pumps     []*pump
	// warnedAt is the time of the last warning of a stall, and echoes has the inodes of the files that have been seen to get one.
	warnedAt    atomic.Pointer[time.Time]
	echoes      sync.Map
	echoesFound atomic.Uint64
	// outputs are where quench's own streams go.
	outputs   []os.FileInfo
	followers []*follower
	done      chan struct{}

	mu   sync.Mutex
	tail []byte
}

// New notes what the followed files hold already, and returns the streams to
// give the job in place of stdout and stderr.
func New(spec Spec, alarms Alarms, stdout, stderr *os.File) (w *Watchdog, streams [2]*os.File, err error) {
	w = &Watchdog{
		Spec:     spec,
		alarms:   alarms,
		patterns: newPatterns(spec),
		done:     make(chan struct{}),
	}
	streams, err = w.interpose(stdout, stderr)
	if err != nil {
		return nil, streams, err
	}
	byFolder := map[string][]string{}
	for _, glob := range spec.Follow {
		byFolder[filepath.Dir(glob)] = append(byFolder[filepath.Dir(glob)], glob)
	}
	for _, globs := range byFolder {
		w.followers = append(w.followers, newFollower(w, globs))
	}
	w.catchUpFiles()
	return w, streams, nil
}

func (w *Watchdog) catchUpFiles() {
	var all sync.WaitGroup
	for _, f := range w.followers {
		all.Go(f.catchUp)
	}
	all.Wait()
}

// isOutput reports whether quench itself writes to a file, in which case a change may not be the job's.
func (w *Watchdog) isOutput(info os.FileInfo) bool {
	return slices.ContainsFunc(w.outputs, func(own os.FileInfo) bool { return os.SameFile(own, info) })
}

// Start is called once the job has its copies of the streams.
func (w *Watchdog) Start() {
	for _, p := range w.pumps {
		_ = p.theirs.Close()
		go p.run()
	}
	if w.Stall > 0 || w.StartWithin > 0 {
		go w.clock()
	}
}

func (w *Watchdog) newLines(source string) *lines {
	failed := func(line string) { w.alarms.Matched(source, line) }
	done := func(line string) { w.alarms.Done(source, line) }
	return &lines{patterns: w.patterns, failed: failed, done: done, progressed: w.progressed}
}

func (w *Watchdog) progressed() {
	w.started.Store(true)
	w.progress.Add(1)
}

// stirred counts a sign of life that is no step, such as a new folder. Where a pattern
// says what a step is, the job may still be starting.
func (w *Watchdog) stirred() {
	w.activity()
	w.progress.Add(1)
}

// activity counts any output or change as progress, unless a pattern says what progress is.
func (w *Watchdog) activity() {
	if len(w.Progress) == 0 {
		w.progressed()
	}
}

func (w *Watchdog) searches() bool { return len(w.Progress)+len(w.FailOn)+len(w.DoneOn) > 0 }

func (w *Watchdog) keep(output []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.tail = append(w.tail, output[max(len(output)-tailSize, 0):]...)
	if extra := len(w.tail) - tailSize; extra > 0 {
		w.tail = w.tail[:copy(w.tail, w.tail[extra:])]
	}
}

// LastLines returns the end of the job's output and followed files.
func (w *Watchdog) LastLines() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	all := strings.FieldsFunc(string(new(lines).strip(w.tail)), func(r rune) bool { return r == '\n' || r == '\r' })
	return all[max(len(all)-tailLines, 0):]
}

// clock adds up the time without progress in ticks. A tick that comes late, as
// after Ctrl-Z, counts no more than a short delay would.
func (w *Watchdog) clock() {
	limit := w.StartWithin
	if limit == 0 {
		limit = w.Stall
	}
	shortest := limit
	if w.Stall > 0 {
		shortest = min(limit, w.Stall)
	}
	period := min(max(shortest/20, 5*time.Millisecond), 10*time.Second)
	tick := time.NewTicker(period)
	defer tick.Stop()
	var quiet time.Duration
	var seen uint64
	warned := false
	last := time.Now()
	for limit > 0 {
		select {
		case <-w.done:
			return
		case <-tick.C:
		}
		blocked := false
		for _, p := range w.pumps {
			blocked = p.settle() || blocked
		}
		if !blocked && !w.alarms.Suspended() {
			quiet += min(time.Since(last), 2*period)
		}
		last = time.Now()
		if quiet >= limit && w.progress.Load() == seen {
			w.catchUpFiles()
		}
		switch now := w.progress.Load(); {
		case now != seen:
			seen = now
			quiet = 0
			warned = false
			if w.started.Load() || w.Stall == 0 || w.Stall > limit {
				limit = w.Stall
			}
		case quiet >= limit*3/4 && !warned:
			warned = true
			w.warnedAt.Store(new(time.Now()))
			w.alarms.Quiet(quiet, limit)
			if len(w.Follow) > 0 && !w.foundFile.Load() {
				w.alarms.Warn(errors.New("--follow has matched no file so far"))
			}
		case quiet >= limit:
			w.alarms.Stalled(quiet)
			return
		}
	}
}

// CatchUp searches all that the job has written so far.
func (w *Watchdog) CatchUp() {
	for _, p := range w.pumps {
		p.catchUp()
	}
	w.catchUpFiles()
}

// Resize gives the job's terminals the size of the real ones, and reports
// whether that has changed.
func (w *Watchdog) Resize() (changed bool) {
	for _, p := range w.pumps {
		changed = p.resize() || changed
	}
	return changed
}

// Close ends the watch, once the job is gone. The channel is closed when the
// last of its output has been passed on.
func (w *Watchdog) Close() <-chan struct{} {
	close(w.done)
	passed := make(chan struct{})
	go func() {
		for _, p := range w.pumps {
			p.interrupt()
			<-p.finished
		}
		close(passed)
	}()
	return passed
}
