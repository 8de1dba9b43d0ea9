package runs

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
)

// shedGaps names the GPU holders that may have shed every layer of a run. Only a cgroup, or a supervisor
// that has been there to adopt the orphans, keeps hold of a process that went through sudo and setsid.
func (o *Owner) shedGaps(ctx context.Context, run job.Run) (gaps []job.Gap) {
	adopted := run.Supervisor == o.host.Self && slices.Contains(run.Layers, job.LayerSubreaper)
	settled := run.Closed && run.Receipt != nil && run.Receipt.Outcome == job.Gone
	held := adopted || slices.Contains(run.Layers, job.LayerCgroup)
	if held || settled || run.Main.PID == 0 || run.Place != o.host.Place || !o.host.Devices.Present() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, o.host.DriverTimeout)
	defer cancel()
	reading := o.host.ReadDevices(ctx, false)
	snapshot := o.clientsOf(reading)
	devices := attribute.Occupancy(reading, snapshot, o.host.UID == 0)
	unlisted := len(reading.Errors) > 0
	if unlisted { // Any process may be a client then.
		var err error
		snapshot, err = o.host.Processes.Scan(context.WithoutCancel(ctx), everyProcess())
		if err != nil {
			return []job.Gap{job.ReadFailed.Gap(err.Error())}
		}
	}
	stint := job.Stint{From: run.Started}
	if run.Closed {
		stint.To = run.Ending.At.Add(run.Policy.Grace + time.Second)
	}
	for _, p := range snapshot.Processes {
		if p.Dying || !attribute.ThroughSudo(p, run) || !attribute.Ownerless(p, o.Launchers, o.parentOf) {
			continue
		}
		stint.UID = p.UID
		s := attribute.Suspicion{Holder: p, Started: o.host.Processes.Started(p.ID), Devices: devices, By: o.host.UID}
		if gap, suspect := s.Of(run.ID.Name(), stint); suspect {
			gaps = append(gaps, gap)
		} else if unlisted && stint.Covers(p.UID, s.Started) {
			text := "started during " + run.ID.Name() + " and has no owner, and the driver did not say if it holds a GPU"
			gaps = append(gaps, job.Unproven.About(p, text))
		}
	}
	return gaps
}

// clientsOf reads the processes that the drivers list. Another user's open files would not show them.
func (o *Owner) clientsOf(reading job.Reading) *job.Snapshot {
	var pids []int
	for _, d := range reading.Devices {
		for _, client := range d.Clients {
			pids = append(pids, client.Holder.PID)
		}
	}
	// The reading has just read them all, and has a failure among its errors.
	found, _ := o.host.Processes.ReadAll(pids, job.Interest{Full: true, Holds: true, CgroupText: []string{""}})
	return job.NewSnapshot(slices.Collect(maps.Values(found)))
}

// everyProcess selects all, since each has a cgroup.
func everyProcess() job.Interest { return job.Interest{Full: true, CgroupText: []string{""}} }

func (o *Owner) parentOf(p *job.Process) *job.Process {
	parent, _ := o.host.Read(p.PPID) // A parent that cannot be read shows no orphan.
	return parent
}
