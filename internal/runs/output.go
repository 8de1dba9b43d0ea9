package runs

import (
	"io"
	"os"
	"time"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/host"
	"github.com/quench-run/quench/internal/job"
)

// shelterOutput gives the teardown the run's log if its output has no reader, or
// may be about to lose it: Ctrl-C on `quench run … | tee log` ends tee too.
func (c *conclusion) shelterOutput() (restore func()) {
	output, ending := c.Output, c.Run.Ending
	signalled := ending.Reason == job.ReasonSignalled || ending.Reason == job.ReasonExited && ending.ExitCode > 128
	doomed := c.keeper && signalled && isPipe(output)
	if !doomed && !host.Unread(output) {
		return func() {}
	}
	log, err := c.store.OpenLog(c.Run.ID)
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
		_ = log.Close()
	}
}

func isPipe(file *os.File) bool {
	info, err := file.Stat()
	return err == nil && info.Mode()&os.ModeNamedPipe != 0
}

// relay copies what is appended to a log to an output, for as long as that takes it.
func relay(log, to *os.File) (stop func()) {
	const pause, limit = 100 * time.Millisecond, time.Second
	from, err := bounded.Call(new(bounded.Gate), limit, func() (*os.File, error) {
		file, err := os.Open(log.Name())
		if err == nil {
			_, _ = file.Seek(0, io.SeekEnd) // at worst, earlier lines are repeated
		}
		return file, err
	})
	if err != nil {
		return func() {}
	}
	stopped, finished := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(finished)
		defer from.Close()
		for last := false; !last; {
			select {
			case <-stopped:
				last = true
			case <-time.After(pause):
			}
			if _, err := io.Copy(to, from); err != nil {
				return
			}
		}
	}()
	return func() {
		close(stopped)
		select {
		case <-finished:
		case <-time.After(limit):
		}
	}
}
