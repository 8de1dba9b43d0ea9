package consult

import (
	"sync"

	"github.com/quench-run/quench/internal/job"
)

// together joins the stops of the runs that have one row's name. The row has one record, and its hooks speak for all.
type together struct {
	mu    sync.Mutex
	byRow map[job.Key]*rowStops
}

type rowStops struct {
	unfinished int
	receipts   []job.Receipt
	finished   chan struct{}
}

// join notes that the stop of a run has begun. finish takes its receipt, and waits for those of all of the row's runs.
func (t *together) join(row job.Key) (finish func(job.Receipt) []job.Receipt) {
	t.mu.Lock()
	defer t.mu.Unlock()
	stops := t.byRow[row]
	if stops == nil {
		stops = &rowStops{finished: make(chan struct{})}
		t.byRow[row] = stops
	}
	stops.unfinished++
	return func(r job.Receipt) []job.Receipt {
		t.mu.Lock()
		stops.receipts = append(stops.receipts, r)
		stops.unfinished--
		if stops.unfinished == 0 {
			delete(t.byRow, row)
			close(stops.finished)
		}
		t.mu.Unlock()
		<-stops.finished
		return stops.receipts
	}
}
