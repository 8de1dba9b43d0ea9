package attribute

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Occupancy says who is on each device. The snapshot must hold every holder,
// and every process that the reading names.
func Occupancy(reading job.Reading, snapshot *job.Snapshot, seesAll bool) []job.Occupancy {
	reading = WithHolders(reading, snapshot.Processes)
	all := make([]job.Occupancy, len(reading.Devices))
	for i, d := range reading.Devices {
		all[i] = job.Occupancy{Device: d, Balance: d.Balance()}
		for _, p := range snapshot.Processes {
			if h, ok := holder(p, &d, reading.Devices); ok {
				h.System = GPUDaemon(p) || OpensGPUsIdly(p) && !h.Listed
				all[i].Holders = append(all[i].Holders, h)
			}
		}
	}
	markDesktop(all, snapshot)
	for i := range all {
		all[i].Likely = likely(all[i], snapshot, seesAll)
	}
	return all
}

func holder(p *job.Process, d *job.Device, devices []job.Device) (h job.Holder, ok bool) {
	h.Process = p
	own := slices.DeleteFunc(slices.Clone(d.Clients), func(c job.Client) bool { return c.Holder != p.ID })
	if bytes, exact := job.SumClients(own); exact && len(own) > 0 {
		h.Bytes = &bytes
	}
	holds := holdsOn(p, d, devices)
	named := slices.ContainsFunc(own, func(c job.Client) bool { return c.Compute || c.Descriptor == "" })
	h.Listed = slices.ContainsFunc(own, job.Client.InUse)
	h.Proven = h.Listed && !p.Opaque || d.Accounting == job.ByNode
	switch {
	case named && p.Dying:
		h.How = "listed by the driver, and dying"
	case named && p.Opaque:
		h.How = "listed by the driver; its open files are not readable"
	case named && !h.Listed:
		h.How = "listed by the driver, with next to no memory"
	case named:
		h.How = "listed by the driver"
	case len(holds) == 0:
		return h, false
	case holds[0].Mapped:
		h.How = "maps " + holds[0].Node
	default:
		h.How = "has " + holds[0].Node + " open"
	}
	// A fork shares a descriptor whose memory is counted for another process.
	for _, hold := range holds {
		h.Proven = h.Proven || hold.Bytes >= job.Trace
		if hold.Client != "" && h.Bytes == nil {
			h.Bytes = new(int64)
		}
	}
	return defunct(h), true
}

func defunct(h job.Holder) job.Holder {
	if h.State == 'Z' {
		h.How += "; defunct, with live threads"
	}
	return h
}

// holdsOn returns p's holds on d's own nodes; or, if it has no device's own
// node and no driver lists it, those on the nodes that reach them all.
func holdsOn(p *job.Process, d *job.Device, devices []job.Device) []job.Hold {
	on := func(nodes []string) []job.Hold {
		elsewhere := func(h job.Hold) bool { return !slices.Contains(nodes, h.Node) }
		return slices.DeleteFunc(slices.Clone(p.Holds), elsewhere)
	}
	if own := on(d.Nodes); len(own) > 0 || len(p.Holds) == 0 {
		return own
	}
	uses := func(other job.Device) bool {
		return other.Vendor == d.Vendor && (len(on(other.Nodes)) > 0 || slices.ContainsFunc(other.Clients, heldBy(p)))
	}
	if slices.ContainsFunc(devices, uses) {
		return nil
	}
	return on(d.Common)
}

// likely returns the likely reason for the memory on a device that no live process explains.
func likely(o job.Occupancy, snapshot *job.Snapshot, seesAll bool) string {
	var heirs []string
	for _, h := range o.Holders {
		if h.Works() && !h.Proven && !h.Listed && h.Bytes == nil {
			heirs = append(heirs, fmt.Sprint(h.PID))
		}
	}
	switch ghosts := o.Ghosts(); {
	case !o.Dirty:
		return ""
	case len(ghosts) > 0:
		return ghostReason(ghosts[0].PID, snapshot.Get(ghosts[0].PID), heirs)
	case len(heirs) > 0:
		return "the unproven holders: workers that keep a dead parent's memory, or a container's PIDs"
	case !seesAll:
		return "another user's process, which root can see; another container; or a stuck exit"
	}
	return "another container, a stuck exit, or memory that the driver has not released"
}

func ghostReason(pid int, p *job.Process, heirs []string) string {
	const shown = 5
	switch {
	case p != nil && (p.Dying || len(p.Args) == 0) && !p.Kernel:
		return fmt.Sprintf("a stuck exit of pid %d; see: quench why %[1]d", pid)
	case p != nil:
		return fmt.Sprintf("another container: the driver names pid %d, which here holds no GPU", pid)
	case len(heirs) > 0:
		pids := strings.Join(heirs[:min(shown, len(heirs))], ", ")
		return fmt.Sprintf("a dead parent, pid %d, whose memory is kept by pid %s; or that is a PID on the host",
			pid, pids)
	}
	return fmt.Sprintf("another container, a hidden user or a stuck exit: the driver names pid %d, which is not here",
		pid)
}
