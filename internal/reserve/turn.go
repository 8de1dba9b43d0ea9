package reserve

import (
	"crypto/sha256"
	"encoding/hex"
	"slices"
)

func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:6])
}

// turn is how one waiter stands.
type turn struct {
	// open are the GPUs that it may take if they are clean: nobody has them, and no earlier waiter could.
	open []string
	// locks are on the GPUs that are in its way, and ahead is the last earlier waiter of each view that is.
	locks []string
	ahead []ticket
	// unsure means that an earlier waiter has yet to say which GPUs it could be given.
	unsure bool
}

// turnOf returns how a waiter stands that could be given these GPUs. An earlier waiter keeps all that
// it could be given from the later ones, or a stream of small jobs would starve a large one.
func turnOf(b board, me ticket, keys []string) (t turn) {
	t.open = slices.Clone(keys)
	views := map[string]bool{}
	for _, other := range slices.Backward(b.queue) {
		if other.compare(me) >= 0 || views[other.view] {
			continue
		}
		views[other.view] = true
		theirs, known := b.sees[other.view]
		contested := func(key string) bool { return !known || slices.Contains(theirs, key) }
		if slices.ContainsFunc(keys, contested) {
			t.open = slices.DeleteFunc(t.open, contested)
			t.ahead = append(t.ahead, other)
			t.unsure = t.unsure || !known
		}
	}
	for _, key := range keys {
		if lock, held := b.lockOn(key); held {
			t.open = slices.DeleteFunc(t.open, func(open string) bool { return open == key })
			t.locks = append(t.locks, lock)
		}
	}
	return t
}

// choose returns the first count of the open GPUs that are clean; or, if there are too few, those that are not.
func choose(t turn, gpus []keyed, count int) (chosen, busy []keyed) {
	for _, gpu := range gpus {
		switch {
		case !slices.Contains(t.open, gpu.key):
		case gpu.Busy != "":
			busy = append(busy, gpu)
		case len(chosen) < count:
			chosen = append(chosen, gpu)
		}
	}
	if len(chosen) < count {
		return nil, busy
	}
	return chosen, nil
}
