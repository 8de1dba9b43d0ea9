package runs

import (
	"context"
	"slices"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/judge"
)

// SampleGPU keeps a main process that exits by itself from taking all knowledge of its devices with it.
func (s services) SampleGPU(ctx context.Context, run job.Run, due bool, note func(*job.GPUClaim)) (opened bool) {
	members, err := s.members(ctx, run, job.Interest{Holds: true})
	held := judge.Claim(nil, members)
	if err != nil || run.GPU == nil && (held == nil || len(held.Nodes) == 0) { // The next sample may work.
		return false
	}
	opened = judge.NewHolder(run.GPU, members)
	if !opened && !due {
		return false
	}
	claim := judge.Claim(run.GPU, members)
	if opened {
		note(claim) // The driver may never answer.
	}
	ctx, cancel := context.WithTimeout(ctx, s.host.DriverTimeout)
	defer cancel()
	reading := s.host.MeasureDevices(ctx, claim.Nodes)
	died := func(m job.Member) bool { return s.host.IsDead(m.ID) }
	if held != nil && judge.Claim(nil, slices.DeleteFunc(slices.Clone(members), died)) == nil {
		return opened // The reading may be from after the job's end.
	}
	note(judge.Sampled(*claim, members, reading))
	return opened
}
