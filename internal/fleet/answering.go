package fleet

import (
	"fmt"
	"time"

	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/job"
)

// One command on many nodes may end a run, whose keeper then asks the same nodes about its ranks.
// The keeper's request must not name, as left over, what that command is in the middle of stopping.

const (
	// arrivalTime is how much later than the keeper's the command's own request may reach a node.
	arrivalTime = time.Second
	answerPoll  = 20 * time.Millisecond
)

// Answering shows, until done is called, that this node is stopping what a user on another has selected.
func (c *Client) Answering(request Request) (done func()) {
	if request.Cancel.RanksOnly || request.Cancel.DryRun {
		return func() {}
	}
	// If another stop has the lock, that shows as much. But a quench that only tests it has it for a moment too.
	done, won := c.Host.Locks.TryLock(c.answerLock(request))
	if !won {
		time.Sleep(answerPoll / 2)
		done, _ = c.Host.Locks.TryLock(c.answerLock(request))
	}
	return done
}

func (c *Client) answerLock(request Request) control.Address {
	return c.Host.Address(c.Host.UID, job.NameHash(fmt.Sprint("answering ", request.From)))
}

// awaitOtherAnswer waits for a stop that Answering shows, for as long as one may take.
func (c *Client) awaitOtherAnswer(request Request) {
	time.Sleep(arrivalTime)
	policy := c.Host.Policy.With(request.Cancel.Override)
	for deadline := time.Now().Add(policy.Grace + policy.Timeout); time.Now().Before(deadline); time.Sleep(answerPoll) {
		release, free := c.Host.Locks.TryLock(c.answerLock(request))
		release()
		if free {
			return
		}
	}
}
