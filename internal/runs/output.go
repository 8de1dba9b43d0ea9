package runs

import (
	"io"
	"os"
	"syscall"
	"time"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
)

// shelterOutput gives the teardown the run's log if its output has no reader, or
// may be about to lose it: Ctrl-C on `quench run … | tee log` ends tee too. A user's
// teardown never gets root's output, where it could forge lines or drive the terminal.
func (c *conclusion) shelterOutput() (restore func()) {
	output, ending := c.Output, c.Run.Ending
	signalled := ending.Reason == job.ReasonSignalled || ending.Reason == job.ReasonExited && ending.ExitCode > 128
	doomed := c.keeper && signalled && host.IsPipe(output)
	forUser := c.store.Account() != nil
	if !doomed && !forUser && !host.Unread(output) {
		return func() {}
	}
	log, err := c.store.OpenLog(c.Run)
	if err != nil && forUser {
		c.Output, _ = os.OpenFile(os.DevNull, os.O_WRONLY, 0) // Without it, the output is read and dropped.
		return func() { _ = c.Output.Close() }
	}
	if err != nil {
		return func() {}
	}
	c.Output = log
	c.Run.Log = log.Name()
	stopRelay := func() {}
	if doomed {
		stopRelay = relay(log, output)
	}
	return func() {
		stopRelay()
		go log.Close() // A close waits for the file's server.
	}
}

// relay copies what is appended to a log to an output, for as long as that takes it.
func relay(log, to *os.File) (stop func()) {
	from, err := bounded.Call(new(bounded.Gate), time.Second, func() (*os.File, error) {
		file, err := os.OpenFile(log.Name(), os.O_RDONLY|syscall.O_NOFOLLOW, 0)
		if err == nil {
			_, _ = file.Seek(0, io.SeekEnd) // At worst, earlier lines are repeated.
		}
		return file, err
	})
	if err != nil {
		return func() {}
	}
	return host.Relay(from, to)
}
