package records

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// A run with a teardown has a ticket, made before the job starts. Claiming the
// teardown is renaming the ticket: that is atomic, on NFS too, and needs no
// free space on a disk that the job has filled.
const (
	ticketSuffix = "+teardown"
	claimInfix   = "+claimed-"
)

// Claim is the answer to a request to run a teardown.
type Claim struct {
	// Won means that the caller must run it.
	Won bool
	// By is the process that got there first, unless it has finished.
	By job.ID
	// Finished is the record of a teardown that has had its turn.
	Finished *job.Run
}

// Lost reports that the folder knows nothing of the teardown any more.
func (c Claim) Lost() bool { return !c.Won && c.By == (job.ID{}) && c.Finished == nil }

// IssueTicket makes a run's teardown available to be claimed.
func (s *Store) IssueTicket(id job.RunID) error {
	return s.do(func() error { return s.disk.Write(s.path(id, ticketSuffix), nil) })
}

func (s *Store) claimPath(id job.RunID, by job.ID) string {
	return s.path(id, fmt.Sprintf("%s%d-%d", claimInfix, by.PID, by.Start))
}

// ClaimTeardown lets exactly one caller win a run's teardown.
func (s *Store) ClaimTeardown(id job.RunID, self job.ID) (Claim, error) {
	return call(s, func() (claim Claim, err error) {
		if err := s.disk.Rename(s.path(id, ticketSuffix), s.claimPath(id, self)); !errors.Is(err, fs.ErrNotExist) {
			return Claim{Won: err == nil}, err
		}
		// A winner saves the result before it drops its claim, so looking in
		// the same order cannot miss both.
		names, err := s.names(s.Dir())
		for _, name := range names {
			if rest, ok := strings.CutPrefix(name, string(id)+claimInfix); ok {
				_, _ = fmt.Sscanf(rest, "%d-%d", &claim.By.PID, &claim.By.Start) // a foreign name leaves it zero
			}
		}
		if run, err := s.load(id); err == nil && run.Teardown != nil &&
			run.Teardown.State != job.TeardownPending && run.Teardown.State != job.TeardownRunning {
			return Claim{Finished: &run}, nil
		}
		return claim, err
	})
}

// DropClaim removes the claim of by, once the record holds the result.
func (s *Store) DropClaim(id job.RunID, by job.ID) error {
	return s.do(func() error { return s.remove(s.claimPath(id, by)) })
}
