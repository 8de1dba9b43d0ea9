package launch

import (
	"fmt"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

const (
	// The main process is looked at ever more rarely, so that a long run costs next to nothing.
	firstStuckPoll = 2 * time.Second
	// The longest pause is shorter on a machine with a GPU, where sticking is likeliest.
	lastStuckPoll, rareStuckPoll = 15 * time.Second, 5 * time.Minute
	// stuckPatience is how long its exit may take before the rest of the job is stopped.
	stuckPatience = 5 * time.Second
)

// watchForStuckMain ends an attempt whose main process is dying and gets no further, for which no wait would return.
func (s *supervisor) watchForStuckMain(ended <-chan struct{}) {
	main, began := s.current().Main, time.Now()
	for pause := firstStuckPoll; ; {
		select {
		case <-ended:
			return
		case <-time.After(pause):
		}
		if d, stuck := s.Stuck(main, stuckPatience); stuck {
			s.endStuck(ended, d)
			return
		}
		pause = rareStuckPoll
		if s.HasGPUs() {
			pause = min(max(time.Since(began)/10, firstStuckPoll), lastStuckPoll)
		}
	}
}

func (s *supervisor) endStuck(ended <-chan struct{}, d job.Diagnosis) {
	select {
	case <-ended: // The attempt has been given another reason meanwhile.
		return
	default:
	}
	s.Console.Warn(fmt.Errorf("the main process, pid %d, has ended but does not go away: %s", d.PID, d.Summary))
	s.end(cause{reason: job.ReasonExited, exitCode: job.ExitFailed, provisional: true})
}

// settleExitCode replaces the code of an attempt that was ended as stuck, if its main process has got through since.
func (s *supervisor) settleExitCode(facts judge.Facts) {
	if !s.provisional || !judge.Cleared(facts) {
		return
	}
	select {
	case <-s.main.Load().Done():
	case <-time.After(simultaneous):
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	ending := *s.run.Ending
	ending.ExitCode = s.main.Load().ExitCode()
	s.run.Ending = &ending
}
