package stop

import (
	"context"
	"slices"
	"sync"

	"github.com/quench-run/quench/internal/job"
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
	receipt := make(chan job.Receipt, 1)
	p.innerReceipts = append(p.innerReceipts, receipt)
	override := p.innerOverride()
	go func() { receipt <- s.Nested.CancelInner(s.ctx, process, override, s.steering) }()
}

// innerAtWork reports whether a run inside the job is still being stopped.
func (p *pursuit) innerAtWork() bool {
	return slices.ContainsFunc(p.innerReceipts, func(receipt chan job.Receipt) bool { return len(receipt) == 0 })
}
