// Package bounded puts a deadline on calls that have none, such as file
// operations on a dead network mount.
package bounded

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

// ErrHung means that a call was abandoned, or was not made because an earlier
// one is still outstanding.
var ErrHung = errors.New("not answering")

// Gate guards one resource. While an abandoned call is outstanding, further
// calls fail at once: they would only hang too, each on a thread of its own.
type Gate struct {
	outstanding atomic.Int32
}

// Call runs f, and gives up on it after limit.
func Call[T any](g *Gate, limit time.Duration, f func() (T, error)) (value T, err error) {
	if g.outstanding.Load() > 0 {
		return value, ErrHung
	}
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	go func() {
		value, err := f()
		done <- result{value, err}
	}()
	// The limit is spent in slices, so that time during which this process was
	// suspended does not use it up.
	const slices = 4
	tick := time.NewTicker(max(limit/slices, time.Millisecond))
	defer tick.Stop()
	for range slices {
		select {
		case r := <-done:
			return r.value, r.err
		case <-tick.C:
		}
	}
	g.outstanding.Add(1)
	go func() {
		<-done
		g.outstanding.Add(-1)
	}()
	return value, fmt.Errorf("%w after %v", ErrHung, limit)
}

// Do is Call for a function that returns only an error.
func Do(g *Gate, limit time.Duration, f func() error) error {
	_, err := Call(g, limit, func() (struct{}, error) { return struct{}{}, f() })
	return err
}
