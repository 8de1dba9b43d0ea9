package stop

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// metKey is the key, in a context, of the inner runs that a stop and all stops within it have met.
type metKey struct{}

// withMet returns a context that has that set. Records may say that two runs are inside each other.
func withMet(ctx context.Context) context.Context {
	if ctx.Value(metKey{}) != nil {
		return ctx
	}
	return context.WithValue(ctx, metKey{}, new(sync.Map))
}

// firstMet reports whether the run whose tag p has is met for the first time.
func firstMet(ctx context.Context, p *job.Process) bool {
	met, _ := ctx.Value(metKey{}).(*sync.Map)
	_, before := met.LoadOrStore(p.Label(), true)
	return !before
}

func (s *session) cancelInner(p *pursuit, process *job.Process) {
	if !firstMet(s.ctx, process) {
		return
	}
	p.keepers = append(p.keepers, process.ID)
	receipt := make(chan job.Receipt, 1)
	p.innerReceipts = append(p.innerReceipts, receipt)
	override := p.innerOverride()
	go func() { receipt <- s.Nested.CancelInner(s.ctx, process, override, s.steering) }()
}

// innerAtWork reports whether a run inside the job is still being stopped.
func (p *pursuit) innerAtWork() bool {
	return slices.ContainsFunc(p.innerReceipts, func(receipt chan job.Receipt) bool { return len(receipt) == 0 })
}

// leftByInnerRuns returns the gaps about what a selection still matches once the runs inside it have
// ended: what those have spared, and what has come to match while only they were being waited for.
// It also returns the daemons and services among the spared, which have the job's labels to hand on.
func (s *session) leftByInnerRuns(p *pursuit, inner []job.Receipt) (gaps []job.Gap, shared []job.Exempt) {
	if p.Run != nil || len(inner) == 0 {
		return nil, nil
	}
	reasons := map[int]string{}
	for _, receipt := range inner {
		for _, process := range receipt.Spared {
			reasons[process.PID] = process.Reason
		}
	}
	target := p.Target
	target.Grant = Named
	target.Unfinished = nil
	target.takeKeepers = true // They answer before they exit, and would hide what is beneath them.
	look := s.Look(s.ctx, []Target{target})[0]
	if look.Err != nil {
		return []job.Gap{job.NotAsked.Gap("what its runs have left could not be looked for: " + look.Err.Error())}, nil
	}
	left := look.Facts
	gaps = s.sparedHolders(p, left.Spared)
	for _, process := range left.Spared {
		if reasons[process.PID] != "" {
			shared = append(shared, process)
		}
	}
	listed := map[int]bool{}
	for _, m := range left.Members {
		listed[m.PID] = true
		reason, spared := reasons[m.PID]
		if attribute.OfService(reason) && !m.Vouched { // With its run gone, it looks like the job itself.
			shared = append(shared, job.Exempt{Process: m.Process, Why: job.Shared, Reason: reason})
		}
		ofInnerRun := slices.ContainsFunc(p.context.Delegated, func(run job.Label) bool { return run.Covers(m.Process) })
		// An owner's job may have been requeued, and its next sweep decides about that.
		isNew := p.Asker == nil && !p.hasPlaced(m.ID) && !ofInnerRun && !listed[m.PPID]
		switch {
		case slices.Contains(p.keepers, m.ID):
		case spared && attribute.OwnAct(m.Evidence):
			gaps = append(gaps, job.Unproven.About(m.Process, "matches, but its run has spared it; to stop it, run this again"))
		case isNew && !spared:
			gaps = append(gaps, job.Unproven.About(m.Process, "has come to match during the stop; to stop it, run this again"))
		}
	}
	return gaps, shared
}

// hasPlaced reports whether the stop has taken a process, or has had a reason of its own to spare it.
func (p *pursuit) hasPlaced(id job.ID) bool {
	_, taken := p.context.Known[id]
	spared, isSpared := p.spared[id]
	return taken || isSpared && spared.Why != job.Bystander
}

// takePretenders stops what is left of a group or an account once the runs inside it have
// answered. Any process can wear a keeper's tag and say that it is gone.
func (s *session) takePretenders(p *pursuit, first judge.Facts) (f judge.Facts) {
	if len(p.keepers) == 0 || p.takeKeepers || !attribute.Inescapable(p.Rule) {
		return first
	}
	deadline := time.Now().Add(minVerify)
	for _, id := range slices.DeleteFunc(p.keepers, func(id job.ID) bool { return id.PID == 0 }) {
		s.Host.Await(id, time.Until(deadline))
	}
	target := p.Target
	target.takeKeepers = true
	for _, facts := range s.Run(s.ctx, []Target{target}, s.steering) {
		f = facts
	}
	return f.After(first)
}
