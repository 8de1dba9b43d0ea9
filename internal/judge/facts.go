// Package judge turns what is known about a job into a verdict or an outcome.
// It does no I/O. Only a positive sign ends a job or makes it gone: whatever is
// missing or has failed is unknown, and unverified.
package judge

import (
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// Scan is how the last look for a job's processes went.
type Scan int

// The ways in which a look can go. Only the last two can prove anything.
const (
	NoScan Scan = iota
	ScanFailed
	// ScanUnsettled means that processes were born faster than the scan could follow.
	ScanUnsettled
	ScanComplete
	// ScanByParts means that the job has no processes but those of its Parts.
	ScanByParts
)

// Member is a process that was found to be the job's, and what became of it.
type Member struct {
	job.Member
	// Signal is the last one that it was sent.
	Signal   job.Signal
	Liveness job.Liveness
	// Reason and Diagnosis say why one that is alive still is.
	Reason    string
	Diagnosis *job.Diagnosis
}

// Facts is all that is known after a stop, or after the look that plans one.
// The zero Facts knows nothing, and is judged Unverified.
type Facts struct {
	// Preview means that nothing was signalled, on purpose.
	Preview  bool
	LastScan Scan
	// ScanError is why the last scan failed.
	ScanError error
	Members   []Member
	Spared    []job.Exempt
	Gaps      []job.Gap

	// Claim is what the job held on a GPU, if anything, and GPU what a reading
	// that was begun after its death says about that.
	Claim *job.GPUClaim
	GPU   Release

	// Parts are the receipts of nested runs, of the jobs of one command, or of nodes.
	Parts []job.Receipt
	// Ranks are the receipts of the other nodes of a run that began on Host.
	Ranks []job.Receipt
	Host  string
	// RanksUnasked means that the run has other nodes, to which this quench may not log in.
	RanksUnasked bool
	// Suspects are the gaps about processes on those nodes that may be ranks too.
	Suspects []job.Gap
	// Released, if set, is the reason for which Parts spare the processes that their owner has since ended.
	Released string
	// Withdrawn, if set, is a reason for which Parts spare processes that a later part has dealt with.
	Withdrawn string
	// Supervisors are the PIDs of the runs that are cancelled by themselves, though a part has spared them.
	Supervisors []int

	// Earlier are the processes that an earlier stop of the job has ended.
	Earlier  []job.Stopped
	Teardown *job.Teardown
	Alarm    *job.Alarm
	// BeganOn is as in job.Result.
	BeganOn string
	// Left are the processes of the ended jobs that a sweep has left alone.
	Left []job.Spared
	// Settling are the leftovers that a sweep has left to a later one.
	Settling []string
	// Handover is what the next stop of the job must know about the daemons that this one spared.
	Handover job.Handover
}

// OfParts returns the facts of a whole that consists of these parts.
func OfParts(preview bool, parts []job.Receipt, gaps ...job.Gap) Facts {
	return Facts{Preview: preview, LastScan: ScanByParts, Parts: parts, Gaps: gaps}
}

// Recorded returns the facts of a job that an earlier stop has cleared, with this outcome.
func Recorded(outcome job.Outcome) Facts {
	return OfParts(false, []job.Receipt{{Outcome: outcome, GPUFreed: new(int64)}})
}

// With returns the facts with more gaps.
func (f Facts) With(gaps ...job.Gap) Facts {
	f.Gaps = slices.Concat(f.Gaps, gaps)
	return f
}

// After returns the facts of a stop, with those of the one that it has followed at once.
func (f Facts) After(first Facts) Facts {
	dead := slices.DeleteFunc(slices.Clone(first.Members), func(m Member) bool { return m.Liveness != job.Dead })
	listed := map[job.ID]bool{}
	for _, m := range dead {
		listed[m.ID] = true
	}
	f.Members = slices.Concat(dead, slices.DeleteFunc(f.Members, func(m Member) bool { return listed[m.ID] }))
	f.Parts = slices.Concat(first.Parts, f.Parts)
	if f.Claim == nil || first.Unreleased() != nil {
		f.Claim = first.Claim
		f.GPU = first.GPU
	}
	return f.With(first.Gaps...)
}

// Unreleased returns the job's claim on GPUs, unless that was seen to be released.
func (f Facts) Unreleased() *job.GPUClaim {
	if f.GPU.Outcome == job.Gone {
		return nil
	}
	return f.Claim
}

func (f Facts) looked() bool { return f.LastScan == ScanComplete || f.LastScan == ScanByParts }

func (f Facts) anyMember(liveness job.Liveness) bool {
	return slices.ContainsFunc(f.Members, func(m Member) bool { return m.Liveness == liveness })
}
