package engine

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/observe/gpu/nvidia"
	"github.com/quench-run/quench/internal/stop"
)

// readingWait is the longest that a first signal waits for the driver.
const readingWait = 450 * time.Millisecond

// readDevices asks the drivers of these nodes, or all, and checks each PID
// that they name against that process's own descriptors.
func (e *Engine) readDevices(ctx context.Context, nodes []string) job.Reading {
	reading := e.gpus.Read(ctx, nodes)
	leaders := map[int]int{}
	var pids []int
	for _, d := range reading.Devices {
		for _, client := range d.Clients {
			leaders[client.PID] = e.table.Leader(client.PID)
			pids = append(pids, leaders[client.PID])
		}
	}
	processes := e.table.ReadAll(pids, job.Interest{Holds: true})
	for _, d := range reading.Devices {
		for i, client := range d.Clients {
			if p := processes[leaders[client.PID]]; attribute.Bears(p, &d, reading.Devices) {
				d.Clients[i].Holder = p.ID
			}
		}
	}
	return reading
}

// readClaimed reads the drivers that the jobs of this stop have used.
func (s *stopping) readClaimed(ctx context.Context) job.Reading {
	s.mu.Lock()
	nodes := s.nodes
	s.mu.Unlock()
	return s.readDevices(ctx, nodes)
}

// claim notes the devices that a hunt's members hold. It runs before they are
// signalled, since MPS must let go of a client first.
func (s *stopping) claim(h *hunt) {
	before := h.gpu
	if h.gpu = stop.Claim(before, h.last.Members); h.gpu == nil {
		return
	}
	s.takeLateReading(h)
	s.mu.Lock()
	s.nodes = job.Union(s.nodes, h.gpu.Nodes)
	s.mu.Unlock()
	for _, m := range h.last.Members {
		if !h.detached[m.ID] && slices.ContainsFunc(m.Holds, func(hold job.Hold) bool { return s.gpus.NVIDIA.Owns(hold.Node) }) {
			h.detached[m.ID] = true
			s.mpsCandidates = append(s.mpsCandidates, m.PID)
		}
	}
}

func (s *stopping) detachMPS() {
	byDaemon := map[string][]int{}
	for pid, p := range s.table.ReadAll(s.mpsCandidates, job.Interest{Full: true}) {
		dir := p.Env.Get(nvidia.MPSPipeVar)
		byDaemon[dir] = append(byDaemon[dir], pid)
	}
	s.mpsCandidates = nil
	for dir, pids := range byDaemon {
		if err := s.gpus.NVIDIA.DetachMPS(dir, pids, func(pid int) bool { return s.table.Leader(pid) != 0 }); err != nil {
			s.steering.Report(job.Progress{Warning: err.Error()})
		}
	}
}

// readBefore takes the reading that verification compares with. Jobs that
// hold no device cause none, and a stop that is in a hurry waits for none.
func (s *stopping) readBefore() {
	holding := slices.DeleteFunc(slices.Clone(s.hunts), func(h *hunt) bool { return stop.Claim(nil, h.last.Members) == nil })
	if len(holding) == 0 || slices.ContainsFunc(holding, func(h *hunt) bool { return h.plan.Immediate() }) {
		return
	}
	reading, ok := s.gauge.Since(time.Time{}, time.Now().Add(readingWait))
	for _, h := range holding {
		if h.awaitsReading = !ok; ok {
			h.gpu = stop.Before(*h.gpu, reading)
		}
	}
}

// takeLateReading uses a slow driver's answer if the job still held its
// devices when that came.
func (s *stopping) takeLateReading(h *hunt) {
	if reading, ok := s.gauge.Finished(); ok && h.awaitsReading {
		if h.awaitsReading = false; slices.ContainsFunc(h.gpu.Holders, s.table.Alive) {
			h.gpu = stop.Before(*h.gpu, reading)
		}
	}
}

// verifyGPU adds to a receipt whether the job's GPU memory came back.
func (s *stopping) verifyGPU(r *job.Receipt, h *hunt, deadline time.Time) {
	for _, spared := range sortedExempt(h.spared) {
		if (spared.Why == job.Shared || spared.Why == job.Caller) && len(spared.Holds) > 0 {
			r.Lower(job.GPUHeld, fmt.Sprintf("%s was spared, and holds %s; to stop it: quench cancel --pid %d", describe(spared.Process), spared.Holds[0].Node, spared.PID))
		}
	}
	if h.gpu == nil {
		return
	}
	if len(r.Survivors) > 0 {
		r.GPUFreed, r.Unreleased = nil, h.gpu
		return
	}
	release, claim := s.gauge.Verify(*h.gpu, deadline, s.steering)
	r.GPUFreed = release.Freed
	switch {
	case release.Outcome == job.Gone:
	case release.Outcome == job.GPUHeld && len(claim.Nodes)+len(claim.Shares) > 0:
		r.Unreleased = &claim
		r.Lower(job.GPUHeld, fmt.Sprintf("%s. See who holds it with `quench gpu`, and how to get it back with `quench recover --gpu %d`", release.Why, release.Index))
	default:
		r.Unreleased = &claim
		r.Lower(job.Unverified, fmt.Sprintf("the processes are gone, but their GPU memory could not be verified: %s. Check with `quench gpu` and `quench doctor`", release.Why))
	}
}

// SampleGPU implements launch.Services. Without it a main process that exits by
// itself would take all knowledge of its devices with it.
func (s services) SampleGPU(ctx context.Context, run job.Run, note func(*job.GPUClaim)) {
	members, _ := s.e.membersOf(run, job.Interest{Holds: true}) // the next sample may work
	claim := stop.Claim(nil, members)
	switch known := run.GPU; {
	case claim == nil || len(claim.Nodes) == 0:
		return
	case known == nil:
		note(claim) // the driver may never answer
	case len(known.Shares) > 0 && slices.Equal(known.Holders, claim.Holders):
		return
	default:
		claim.Shares = known.Shares
	}
	ctx, cancel := context.WithTimeout(ctx, s.e.DriverTimeout)
	defer cancel()
	note(stop.Before(*claim, s.e.readDevices(ctx, claim.Nodes)))
}

// HasGPUs implements launch.Services.
func (s services) HasGPUs() bool { return s.e.gpus.Present() }

// GPUsBusy implements launch.Services.
func (s services) GPUsBusy(lookup func(string) (string, bool)) string {
	view, err := s.e.survey(surveying{devices: true, unjudged: true})
	if err != nil {
		return err.Error()
	}
	for _, o := range attribute.Visible(view.devices, lookup) {
		if why := occupied(o); why != "" {
			return fmt.Sprintf("GPU %d (%s)", o.Index, why)
		}
	}
	return ""
}

// occupied says why a device is not known to be free of jobs, or returns "".
func occupied(o job.Occupancy) string {
	stray := len(o.Ghosts()) > 0 || o.Stray != nil && *o.Stray > 0
	unknown := o.Accounting == job.ByDriver && (!o.Listed || o.Used == nil)
	system := false
	for _, h := range o.Holders {
		if system = system || h.System; !h.System && (h.Proven || h.Opaque || stray || unknown) {
			return "held by " + describe(h.Process)
		}
	}
	switch {
	case o.Problem != "":
		return o.Problem
	case len(o.Ghosts()) > 0 || stray && !system:
		return "memory in use by no visible process"
	case o.Accounting == job.ByDriver && !o.Listed && o.Used == nil:
		return "the driver cannot tell who uses it"
	}
	return ""
}
