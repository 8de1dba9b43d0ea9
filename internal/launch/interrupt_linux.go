package launch

import (
	"context"
	"sync"
)

// waits are those of a keeper that Ctrl-C can cut short: for the verification, and for the teardown.
type waits struct {
	mu      sync.Mutex
	cancels map[context.Context]context.CancelFunc
}

// begin implements job.Steering's OnInterrupt.
func (w *waits) begin(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.cancels == nil {
		w.cancels = map[context.Context]context.CancelFunc{}
	}
	w.cancels[ctx] = cancel
	return ctx, func() {
		cancel()
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.cancels, ctx)
	}
}

func (w *waits) any() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.cancels) > 0
}

func (w *waits) cutShort() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, cancel := range w.cancels {
		cancel()
	}
}
