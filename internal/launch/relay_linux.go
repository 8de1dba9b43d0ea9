package launch

import (
	"fmt"

	"github.com/quench-run/quench/internal/job"
)

// witness implements engines.Witness.
type witness struct{ *keeper }

func (w witness) Current() job.Run { return w.current() }

func (w witness) Has(pid int) (bool, error) { return w.IsMember(w.current(), pid) }

func (w witness) Note(change func(*job.Run)) {
	w.mu.Lock()
	if !w.settled() {
		change(&w.run)
		w.publish()
	}
	w.mu.Unlock()
	w.saver.wait(recordWait)
}

// startRelay puts a relay between the job and Docker, where there is one.
func (s *supervisor) startRelay() {
	if s.spec.NoContainers {
		return
	}
	var err error
	s.relay, err = s.Relay(witness{s.keeper}, s.spec.As)
	if err != nil {
		s.Console.Warn(fmt.Errorf("the containers that this run starts will not be stopped with it: %w", err))
	}
	if s.relay != nil {
		s.run.Relay = job.Relay{Path: s.relay.Path, Socket: s.relay.Socket()}
	}
}
