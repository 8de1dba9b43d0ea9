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
	return s.Host.MeasureDevices(ctx, nodes)
}

func (s *session) measureToo(nodes []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.nodes = job.Union(s.nodes, nodes)
}

// noteClaim notes the devices that a job's members hold. It runs before they are
// signalled, since a server that they share a device through must let go of them first.
func (s *session) noteClaim(p *pursuit) {
	p.claim = judge.Claim(p.claim, p.answersFor())
	if p.claim == nil {
		return
	}
	s.takeLateReading(p)
	s.measureToo(p.claim.Nodes)
	for _, m := range p.last.Members {
		if !p.detached[m.ID] && len(m.Holds) > 0 && !p.onUsersWord(m) {
			p.detached[m.ID] = true
			s.toDetach = append(s.toDetach, m.Process)
		}
	}
}

// answersFor returns the processes whose memory a stop verifies. The keeper of an enclosed
// run may end the runs inside it before their own stops have seen what they hold.
func (p *pursuit) answersFor() []job.Member {
	if p.Enclosed == nil {
		return p.last.Members
	}
	return withInside(p.last.Members, p.last.Inside)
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

// claimDeparted notes the devices of the members that have died since the job was
// chosen, as they do when their scheduler is told first.
// It does the same for a run that has ended meanwhile, since that will give no receipt.
func (s *session) claimDeparted(p *pursuit) {
	for _, m := range p.Seen {
		if len(m.Holds) > 0 && s.Host.IsDead(m.ID) {
			p.departed = append(p.departed, m)
		}
	}
	for _, inner := range p.Inside {
		keepsIt := func(m job.Member) bool { return m.Tag.Keeper() && m.Label() == inner.Run && s.Host.MayLive(m.ID) }
		switch {
		case len(inner.Holds) == 0:
		case s.Host.IsDead(inner.ID) && !slices.ContainsFunc(p.Seen, keepsIt):
			p.departed = append(p.departed, job.Member{Process: inner.Process})
		case p.measuredInside: // Its run will answer for it.
			p.claim = judge.Without(p.claim, inner.ID)
		}
	}
	p.claim = judge.Claim(p.claim, p.departed)
	if p.claim != nil {
		s.measureToo(p.claim.Nodes)
	}
}

// readBefore takes the reading that verification compares with. Jobs that
// hold no device cause none, and a stop that is in a hurry waits for none.
func (s *session) readBefore() {
	holding := slices.DeleteFunc(slices.Clone(s.pursuits), func(p *pursuit) bool {
		return p.claim == nil || judge.Claim(nil, p.answersFor()) == nil
	})
	if len(holding) == 0 || slices.ContainsFunc(holding, func(p *pursuit) bool { return p.Policy.Immediate() }) {
		return
	}
	reading, answered := s.gauge.After(s.ctx, time.Now().Add(readingWait))
	for _, p := range holding {
		p.measuring = slices.Concat(p.departed, p.answersFor())
		if answered {
			s.useReading(p, reading)
		}
	}
}

// Measure is readBefore for jobs that their scheduler is about to signal. They may be dead by the stop's first look.
func (s Stopper) Measure(ctx context.Context, targets []*Target) {
	var holding []*Target
	var nodes []string
	for _, t := range targets {
		if claim := judge.Claim(nil, withInside(t.Seen, t.Inside)); claim != nil && !t.Policy.Immediate() {
			holding = append(holding, t)
			nodes = job.Union(nodes, claim.Nodes)
		}
	}
	if len(nodes) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, readingWait)
	defer cancel()
	reading := s.Host.MeasureDevices(ctx, nodes)
	if len(reading.Errors) > 0 {
		return
	}
	holds := func(m job.Member) bool { return len(m.Holds) > 0 && s.Host.Processes.Probe(m.ID) == job.Alive }
	for _, t := range holding {
		if everyone := withInside(t.Seen, t.Inside); slices.ContainsFunc(everyone, holds) {
			t.Claim = judge.Listed(everyone, nil, reading)
			t.measuredInside = true
		}
	}
}

// withInside returns a job's members, and the processes of its runs.
func withInside(members []job.Member, inside []job.InRun) []job.Member {
	all := slices.Clone(members)
	for _, inner := range inside {
		all = append(all, job.Member{Process: inner.Process})
	}
	return all
}

// takeLateReading uses a slow driver's answer, once that has come.
func (s *session) takeLateReading(p *pursuit) {
	if reading, finished := s.gauge.Finished(); finished && p.measuring != nil {
		s.useReading(p, reading)
	}
}

// useReading makes a reading the job's baseline, if the job still held its devices when that came.
func (s *session) useReading(p *pursuit, reading job.Reading) {
	members := p.measuring
	p.measuring = nil
	anyAlive, listedHasDied := false, false
	for _, id := range p.claim.Holders {
		alive := s.Host.Processes.Probe(id) == job.Alive
		listed := slices.ContainsFunc(p.claim.Shares, func(share job.Share) bool { return share.PID == id.PID })
		anyAlive = anyAlive || alive
		listedHasDied = listedHasDied || listed && !alive
	}
	// An earlier reading is from when the job was whole, which it is not after Ctrl-C.
	if anyAlive && !listedHasDied {
		p.claim = judge.Before(*p.claim, members, reading)
	}
}
