package stop

import (
	"context"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// readingWait is the longest that a first signal waits for the driver.
const readingWait = 450 * time.Millisecond

// readClaimed reads the drivers that the jobs of this stop have used.
func (s *session) readClaimed(ctx context.Context) job.Reading {
	s.mu.Lock()
	nodes := s.nodes
	s.mu.Unlock()
	return s.Host.ReadDevices(ctx, nodes)
}

// noteClaim notes the devices that a job's members hold. It runs before they are
// signalled, since a server that they share a device through must let go of them first.
func (s *session) noteClaim(p *pursuit) {
	p.claim = judge.Claim(p.claim, p.last.Members)
	if p.claim == nil {
		return
	}
	s.takeLateReading(p)
	s.mu.Lock()
	s.nodes = job.Union(s.nodes, p.claim.Nodes)
	s.mu.Unlock()
	for _, m := range p.last.Members {
		if !p.detached[m.ID] && len(m.Holds) > 0 {
			p.detached[m.ID] = true
			s.toDetach = append(s.toDetach, m.Process)
		}
	}
}

func (s *session) detach() {
	if len(s.toDetach) == 0 {
		return
	}
	if err := s.Host.Devices.Detach(s.toDetach); err != nil {
		s.steering.Report(job.Progress{Warning: err.Error()})
	}
	s.toDetach = nil
}

// readBefore takes the reading that verification compares with. Jobs that
// hold no device cause none, and a stop that is in a hurry waits for none.
func (s *session) readBefore() {
	holding := slices.DeleteFunc(slices.Clone(s.pursuits), func(p *pursuit) bool {
		return p.claim == nil || judge.Claim(nil, p.last.Members) == nil
	})
	if len(holding) == 0 || slices.ContainsFunc(holding, func(p *pursuit) bool { return p.Policy.Immediate() }) {
		return
	}
	reading, answered := s.gauge.After(s.ctx, time.Now().Add(readingWait))
	for _, p := range holding {
		p.awaitsReading = !answered
		if answered {
			p.claim = judge.Before(*p.claim, reading)
		}
	}
}

// takeLateReading uses a slow driver's answer if the job still held its
// devices when that came.
func (s *session) takeLateReading(p *pursuit) {
	reading, finished := s.gauge.Finished()
	if !finished || !p.awaitsReading {
		return
	}
	p.awaitsReading = false
	if slices.ContainsFunc(p.claim.Holders, func(id job.ID) bool { return s.Host.Processes.Probe(id) == job.Alive }) {
		p.claim = judge.Before(*p.claim, reading)
	}
}
