package host

import (
	"context"
	"maps"
	"slices"

	"github.com/quench-run/quench/internal/attribute"
	"github.com/quench-run/quench/internal/job"
)

// hostPIDNamespace is the number that Linux gives to the first PID namespace.
const hostPIDNamespace = 0xEFFFFFFC

// ReadDevices asks all drivers, for a caller that looks for the holders itself.
// With confirm, the reading is fit to choose processes by.
func (h *Host) ReadDevices(ctx context.Context, confirm bool) job.Reading {
	reading := h.Devices.Read(ctx, nil)
	if confirm {
		reading = h.Devices.Confirm(ctx, reading)
	}
	reading, _ = h.withClients(reading)
	return reading
}

// MeasureDevices asks the drivers of these nodes, or with none given all, for a whole account of their memory.
func (h *Host) MeasureDevices(ctx context.Context, nodes []string) job.Reading {
	reading, processes := h.withClients(h.Devices.Read(ctx, nodes))
	if slices.ContainsFunc(reading.Devices, func(d job.Device) bool { return d.Descriptors }) {
		// What a failed scan misses is unexplained, which is no ground for calling a job gone.
		if snapshot, err := h.Processes.Scan(ctx, job.Interest{Holders: true}); err == nil {
			processes = snapshot.Processes
		}
	}
	return attribute.WithHolders(reading, processes)
}

// withClients checks each PID that the drivers name against that process's own descriptors.
func (h *Host) withClients(reading job.Reading) (job.Reading, []*job.Process) {
	leaders := map[int]int{}
	for _, d := range reading.Devices {
		for _, client := range d.Clients {
			leaders[client.PID] = h.Processes.Leader(client.PID)
		}
	}
	processes, err := h.Processes.ReadAll(slices.Collect(maps.Values(leaders)), job.Interest{Holds: true})
	if err != nil {
		reading.Errors = append(reading.Errors, err)
	}
	reading.OurPIDs = h.Place.PIDNamespace == hostPIDNamespace
	for n := range reading.Devices {
		d := &reading.Devices[n]
		for i := range d.Clients {
			client := &d.Clients[i]
			switch p := processes[leaders[client.PID]]; {
			case attribute.Bears(p, d, reading.Devices):
				client.Holder = p.ID
				client.Name = p.Comm
				reading.OurPIDs = true
			case p == nil:
				client.Hidden = h.Processes.Hidden(client.PID)
			}
		}
		// A client that could not be read would pass for another container's.
		if err != nil && d.Problem == "" {
			d.Problem = err.Error()
			d.Listed = false
		}
	}
	return reading, slices.Collect(maps.Values(processes))
}
