package stop

import (
	"context"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// patience lets the user cut short the wait that follows KILL.
type patience struct {
	steering job.Steering
	ctx      context.Context
	cancel   context.CancelFunc
}

func (p *patience) check(climbs []*climb, now time.Time) {
	// Most processes die of KILL at once, and an impatient user must not make survivors of those.
	inGrace := func(c *climb) bool { return !c.killing(now.Add(-firstLook)) }
	if p.ctx == nil && !slices.ContainsFunc(climbs, inGrace) {
		p.ctx, p.cancel = p.steering.Interruptible(context.Background())
	}
	for _, c := range climbs {
		c.cutShort = p.ctx != nil && p.ctx.Err() != nil
	}
}

func (p *patience) end() {
	if p.cancel != nil {
		p.cancel()
	}
}
