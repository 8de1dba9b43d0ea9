package stop

import (
	"errors"
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/diagnose"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// facts gathers what is known of one job whose ladder has ended.
func (s *session) facts(p *pursuit, result Result) judge.Facts {
	f := judge.Facts{LastScan: judge.ScanComplete, Claim: p.claim}
	for id := range p.context.Departed {
		f.Claim = judge.Without(f.Claim, id)
	}
	if errors.Is(result.Err, errUnsettled) {
		f.LastScan = judge.ScanUnsettled
	} else if result.Err != nil {
		f.LastScan = judge.ScanFailed
		f.ScanError = result.Err
	}
	f.Members = s.members(p, result.Members)
	s.diagnose(f.Members)
	f.Spared = p.sparedInOrder()
	f.Gaps = slices.Concat(p.gaps(f.Members), p.incidents, s.hiddenChildren(p, f.Members), s.stopGaps(p, f.Spared))
	f.Gaps = slices.Concat(f.Gaps, s.blindKills(f.Members), s.untaggedBystanders(p, f.Spared), p.containerGaps(s.ctx))
	// A job that was all in a window has not ended, and so has handed nothing over.
	if len(f.Members) > 0 || !job.OwnWorkSpared.In(f.Gaps) {
		f.Handover = attribute.HandoverOf(f.Spared, p.context.Daemons, s.Host.Processes.Now())
	}
	allDead := !slices.ContainsFunc(f.Members, func(m judge.Member) bool { return m.Liveness != job.Dead })
	if result.CutShort {
		f = f.With(job.Remark.Gap(cutShort))
	} else if f.Claim != nil && f.LastScan == judge.ScanComplete && allDead {
		release, claim := s.gauge.Verify(*f.Claim, result.VerifyBy, s.steering)
		f.GPU = release
		f.Claim = &claim
	}
	// A later try at a job that stays open must still know that such a member may have had a GPU.
	for _, m := range f.Members {
		if s.killedBlind(m) && !judge.Cleared(f) {
			f.Claim = judge.Claim(f.Claim, []job.Member{{Process: &job.Process{ID: m.ID, Opaque: true}}})
		}
	}
	for _, keeper := range p.keepers {
		f.Supervisors = append(f.Supervisors, keeper.PID)
	}
	for _, receipt := range p.innerReceipts {
		f.Parts = append(f.Parts, <-receipt)
	}
	f.Gaps = slices.DeleteFunc(f.Gaps, p.hasEndedAnyway)
	gaps, shared := s.leftByInnerRuns(p, f.Parts)
	f.Gaps = append(f.Gaps, gaps...)
	f.Handover = f.Handover.With(attribute.HandoverOf(shared, p.context.Daemons, s.Host.Processes.Now()))
	f.Handover = p.Handover.Then(f.Handover)
	for _, id := range p.Unfinished { // No look has worked, so the next stop must still know of them.
		f.Parts = append(f.Parts, judge.Receipt(string(id), judge.Facts{}))
	}
	return f
}

// members says what became of each process that was ever the job's.
func (s *session) members(p *pursuit, tracked []*Tracked) (members []judge.Member) {
	found := make(map[job.ID]bool, len(tracked))
	for _, t := range tracked {
		found[t.ID] = true
		m := judge.Member{Member: t.Member, Signal: t.Signal, Liveness: job.Dead, Reason: "still alive after KILL"}
		// One that its scheduler has just ended shows no command line any more.
		if earlier, known := p.context.Known[t.ID]; known && len(m.Args) == 0 && len(earlier.Args) > 0 {
			m.Process = earlier.Process
		}
		if !t.Gone || p.released[t.ID] {
			m.Liveness = s.Host.Processes.Probe(t.ID)
		}
		if p.released[t.ID] && m.Liveness != job.Dead {
			continue
		}
		// Only its engine could have stopped it, and has not said that it has.
		if t.untouchable && m.Liveness == job.Alive && (!t.delegated || p.enginesAtWork() || m.Container.ID == "") {
			m.Liveness = job.Uncertain
		}
		if t.Refused {
			m.Reason = s.refusal(t.PID)
		} else if p.restarter != 0 {
			m.Reason = fmt.Sprintf("restarted by pid %d", p.restarter)
		}
		delete(p.spared, t.ID)
		members = append(members, m)
	}
	// The rest went before the first look, as when their scheduler had been told; or no look has shown them.
	for _, seen := range p.Seen {
		if _, spared := p.spared[seen.ID]; found[seen.ID] || spared || p.released[seen.ID] || seen.Tag.Keeper() {
			continue
		}
		if s.Host.MayLive(seen.ID) {
			members = append(members, judge.Member{Member: seen, Liveness: job.Uncertain})
		} else if len(seen.Args) > 0 {
			members = append(members, judge.Member{Member: seen, Liveness: job.Dead})
		}
	}
	return members
}

// diagnose adds to each member that is alive why it is.
func (s *session) diagnose(members []judge.Member) {
	var pids []int
	for _, m := range members {
		if m.Liveness == job.Alive {
			pids = append(pids, m.PID)
		}
	}
	for _, d := range diagnose.Explain(s.Host, pids, "") {
		i := slices.IndexFunc(members, func(m judge.Member) bool { return m.PID == d.PID && m.Liveness == job.Alive })
		members[i].Diagnosis = &d
	}
}

func (s *session) refusal(pid int) string {
	owner := "another user"
	if p, _ := s.Host.Read(pid); p != nil {
		owner = s.Host.Accounts.Name(p.UID)
	}
	return "belongs to " + owner + ": not permitted to signal it"
}
