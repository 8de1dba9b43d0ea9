package stop

import (
	"time"

	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/host"
)

// paceEvery is how often a pacer tries its lock. A stop that is over at once never does.
const paceEvery = 100 * time.Millisecond

// pacer keeps two stops of one job in step. Only the first sends polite signals. If the second has a shorter grace, its KILL
// may come before the first has asked every member. So it takes a lock when it is halfway, and the first looks for that.
type pacer struct {
	locks host.Locks
	lock  control.Address
	// asks means that this is the stop which sends the polite signals.
	asks    bool
	release func()
	// tried is when the lock was last tried, or else when the stop began.
	tried time.Time
}

// keepPace is told whether this stop is halfway. It reports whether another stop is, and waits for this one to ask everyone.
func (p *pacer) keepPace(halfway bool) (behind bool) {
	if p.lock == (control.Address{}) || time.Since(p.tried) < paceEvery {
		return false
	}
	p.tried = time.Now()
	switch {
	case p.asks && !halfway:
		release, free := p.locks.TryLock(p.lock)
		release()
		return !free
	case !p.asks && halfway && p.release == nil:
		if release, won := p.locks.TryLock(p.lock); won {
			p.release = release
		}
	}
	return false
}

func (p *pacer) end() {
	if p.release != nil {
		p.release()
	}
}
