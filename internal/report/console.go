package report

import (
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/job"
)

const (
	// quietFor is how long a wait lasts before it is worth showing.
	quietFor = 500 * time.Millisecond
	// quietInLog is the same where a line cannot be taken back.
	quietInLog = 2 * time.Second
	// backlog is how many messages may wait on a stderr that nobody reads.
	backlog   = 1024
	flushWait = time.Second
	clearLine = "\r\x1b[K"
)

// Console writes progress and warnings to stderr. A full pipe or a paused
// terminal never holds up its caller, who may be in the middle of a stop.
type Console struct {
	out, err io.Writer
	// width is the terminal's width, or 0 if stderr is not a terminal.
	width int
	// Style is that of what goes to stderr.
	Style Style
	// Shared means that a job writes to the same terminal, so that lines must
	// not be redrawn.
	Shared bool

	mu       sync.Mutex
	queue    chan string
	written  chan struct{}
	warned   map[string]bool
	since    time.Time
	status   string
	deadline time.Time
	// waits holds when each wait of each job began, until that has been told.
	waits map[wait]time.Time
}

// wait is one stage of one job's stop. Who is being waited for changes as members die, so that is left out.
type wait struct {
	job   string
	until int64
}

// NewConsole returns a console. width is that of stderr, or 0 off a terminal.
func NewConsole(out, err io.Writer, width int) *Console {
	return &Console{out: out, err: err, width: width, warned: map[string]bool{}, waits: map[wait]time.Time{}}
}

func (c *Console) write(text string) {
	if c.queue == nil {
		queue := make(chan string, backlog)
		written := make(chan struct{})
		c.queue = queue
		c.written = written
		go func() {
			defer close(written)
			for text := range queue {
				_, _ = io.WriteString(c.err, text) // there is nowhere to report it
			}
		}()
	}
	select {
	case c.queue <- text:
	default:
	}
}

// Print writes whole lines of text that is already escaped.
func (c *Console) Print(text string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.clear()
	c.write(text)
}

// Write is Print, for a logger.
func (c *Console) Write(p []byte) (int, error) {
	c.Print(string(p))
	return len(p), nil
}

func (c *Console) clear() {
	if c.status != "" && !c.Shared {
		c.write(clearLine)
	}
	c.status = ""
}

// Warn writes a warning, unless it has been given already.
func (c *Console) Warn(err error) {
	// A bad state folder fails many operations, each on another file name, so those count as one warning.
	key, _, _ := strings.Cut(err.Error(), ": ")
	if !strings.HasPrefix(key, "state folder") {
		key = err.Error()
	}
	c.mu.Lock()
	repeated := c.warned[key]
	c.warned[key] = true
	c.mu.Unlock()
	if !repeated {
		c.Print("quench: " + Cut(err.Error(), 1000) + "\n")
	}
}

// Progress shows, on a terminal, what is being waited for and for how long.
func (c *Console) Progress(p job.Progress) {
	if p.Warning != "" {
		c.Print("quench: " + Escape(p.Warning) + "\n")
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.since.IsZero() {
		c.since = time.Now()
	}
	if c.width == 0 && !c.Shared && p.Waiting != "" {
		c.noteWait(p)
	}
	if c.width == 0 || p.Waiting == "" || time.Since(c.since) < quietFor {
		return
	}
	status := "waiting for " + p.Waiting
	if !p.Until.IsZero() {
		status += ", " + Age(time.Until(p.Until)+time.Second-1) + " left"
	}
	switch {
	case c.Shared && p.Until.Sub(c.deadline).Abs() > time.Second:
		c.write("quench: " + Escape(status) + "\n")
		c.deadline = p.Until
	case !c.Shared && status != c.status:
		c.write(clearLine + Cut(status, c.width-1))
		c.status = status
	}
}

// noteWait says once, where there is no terminal, that a stage of a stop is taking its time.
func (c *Console) noteWait(p job.Progress) {
	key, quiet := wait{p.Job, p.Until.Round(time.Second).Unix()}, quietInLog
	if p.Waiting == job.TheTeardown {
		quiet = quietFor
	}
	switch since, known := c.waits[key]; {
	case !known:
		c.waits[key] = time.Now()
	case !since.IsZero() && time.Since(since) >= quiet:
		c.write("quench: waiting for " + Escape(waitedFor(p)) + "\n")
		c.waits[key] = time.Time{}
	}
}

func waitedFor(p job.Progress) string {
	if p.Waiting == job.TheTeardown {
		return p.Waiting + " of " + p.Job
	}
	return p.Waiting
}

// Ended reports the end of a run, unless it left nothing to speak of.
func (c *Console) Ended(run job.Run) {
	r := *run.Receipt
	byItself := run.Ending.Reason == job.ReasonExited || run.Ending.Reason == job.ReasonDone
	if byItself && len(r.Stopped)+len(r.Spared) == 0 && r.OK() {
		return
	}
	var text strings.Builder
	fmt.Fprintf(&text, "quench: %s; %s\n", run.Ending.Reason, Summary(c.Style, r))
	Remarks(Page{&text, c.Style}, r)
	c.Print(text.String())
}

// Detached prints the run's name as the result, and where its output goes.
func (c *Console) Detached(id job.RunID, log string) {
	fmt.Fprintln(c.out, id.Name())
	c.Print("quench: output goes to " + Escape(log) + "\n")
	const next = "quench: follow it with `quench logs -f %s`, and stop it with `quench cancel %[1]s`\n"
	c.Print(fmt.Sprintf(next, id.Name()))
}

// Flush clears the progress line, and waits a moment for stderr to take the rest.
func (c *Console) Flush() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.clear()
	if c.queue == nil {
		return
	}
	close(c.queue)
	c.queue = nil
	select {
	case <-c.written:
	case <-time.After(flushWait):
	}
}
