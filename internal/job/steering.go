package job

import (
	"context"
	"time"
)

// TheTeardown starts the text of each wait for a teardown.
const TheTeardown = "the teardown"

// reportEvery is how often a wait is reported.
const reportEvery = 250 * time.Millisecond

// Steering connects a stop in progress to whoever asked for it. Every field
// may be left out.
type Steering struct {
	// Selected, if set, is called once a node has found the processes that another has asked it to stop.
	Selected func()
	// KillBy returns a time at which to cut the grace short, or the zero time.
	KillBy func() time.Time
	// Interrupted is a process group that has had Ctrl-C from the terminal.
	Interrupted int
	// Forward is a signal that was meant for the job. It replaces the policy's
	// for every member that does not ignore it.
	Forward Signal
	// Progress hears what the stop is waiting for.
	Progress func(Progress)
	// OnInterrupt returns a context that the user can cancel with Ctrl-C.
	OnInterrupt func(context.Context) (context.Context, context.CancelFunc)
}

// Report passes p on, if anybody listens.
func (s Steering) Report(p Progress) {
	if s.Progress != nil {
		s.Progress(p)
	}
}

// Interruptible returns the context of a wait that the user may cut short.
func (s Steering) Interruptible(ctx context.Context) (context.Context, context.CancelFunc) {
	if s.OnInterrupt == nil {
		return context.WithCancel(ctx)
	}
	return s.OnInterrupt(ctx)
}

// Await is Interruptible, and reports the wait until it is over.
func (s Steering) Await(ctx context.Context, p Progress) (_ context.Context, over func()) {
	ctx, cancel := s.Interruptible(ctx)
	silent := make(chan struct{})
	go func() {
		defer close(silent)
		for ctx.Err() == nil {
			s.Report(p)
			select {
			case <-ctx.Done():
			case <-time.After(reportEvery):
			}
		}
	}()
	return ctx, func() {
		cancel()
		<-silent
	}
}

// Progress says what a stop is waiting for, or carries a warning.
type Progress struct {
	Job     string    `json:"job,omitempty"`
	Waiting string    `json:"waiting,omitempty"`
	Until   time.Time `json:"until,omitzero"`
	Warning string    `json:"warning,omitempty"`
}
