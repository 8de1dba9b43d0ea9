package attribute

import (
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// Bears reports whether p's open files confirm a driver's report that it uses d. The
// driver's PID may be from another namespace, and so belong to an unrelated process here.
// A node that reaches all devices counts only if p holds no node of another device.
func Bears(p *job.Process, d *job.Device, all []job.Device) bool {
	if p == nil {
		return false
	}
	holds := func(nodes []string) bool {
		return slices.ContainsFunc(p.Holds, func(h job.Hold) bool { return slices.Contains(nodes, h.Node) })
	}
	elsewhere := len(d.Nodes) > 0 && slices.ContainsFunc(all, func(other job.Device) bool {
		return other.Vendor == d.Vendor && holds(other.Nodes)
	})
	// An exit drops the descriptors first, and only then has the driver release their memory.
	releasing := p.Dying && len(p.Holds) == 0
	return p.Opaque || releasing || holds(d.Nodes) || holds(d.Common) && !elsewhere
}

// WithHolders completes the devices of a reading with what these processes' own files show:
// the clients that only a descriptor accounts for, and whether a device drives a screen.
func WithHolders(reading job.Reading, processes []*job.Process) job.Reading {
	reading.Devices = slices.Clone(reading.Devices)
	for i := range reading.Devices {
		d := &reading.Devices[i]
		d.Clients = slices.Clone(d.Clients)
		// A descriptor goes to the process that the driver lists, and not to a fork of that.
		for _, listed := range []bool{true, false} {
			for _, p := range processes {
				if slices.ContainsFunc(d.Clients, heldBy(p)) == listed {
					addDescriptors(d, p)
				}
			}
		}
		shows := func(p *job.Process) bool { return displayServer(p) && slices.ContainsFunc(d.Clients, heldBy(p)) }
		drawsOutside := func(c job.Client) bool { return c.Graphics && !c.Compute && c.Holder.PID == 0 }
		if slices.ContainsFunc(processes, shows) || slices.ContainsFunc(d.Clients, drawsOutside) {
			d.DrivesScreen()
		}
	}
	return reading
}

func heldBy(p *job.Process) func(job.Client) bool {
	return func(c job.Client) bool { return c.Holder == p.ID }
}

// addDescriptors counts each of p's descriptors once. KFD and fdinfo both tell of a ROCm program's memory.
func addDescriptors(d *job.Device, p *job.Process) {
	for _, hold := range p.Holds {
		counted := slices.ContainsFunc(d.Clients, func(c job.Client) bool { return c.Descriptor == hold.Client })
		if hold.Client == "" || counted || !slices.Contains(d.Nodes, hold.Node) {
			continue
		}
		// KFD names a process by its PID on the host, so in a container only the figure can match.
		same := func(c job.Client) bool {
			itsOwn := c.Holder == p.ID || c.Ghost() && near(c, hold.Bytes)
			return itsOwn && c.Descriptor == "" && hold.Bytes >= job.Trace
		}
		i := slices.IndexFunc(d.Clients, same)
		if i < 0 {
			i = len(d.Clients)
			d.Clients = append(d.Clients, job.Client{PID: p.PID, Graphics: true})
		}
		c := &d.Clients[i]
		c.Descriptor = hold.Client
		c.Bytes = new(max(job.OrZero(c.Bytes), hold.Bytes))
		c.Holder = p.ID
		c.Name = p.Comm
	}
}

func near(c job.Client, bytes int64) bool {
	difference := job.OrZero(c.Bytes) - bytes
	return max(difference, -difference) <= job.Trace+bytes/50
}
