package attribute

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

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
	return p.Opaque || holds(d.Nodes) || holds(d.Common) && !elsewhere
}

// Occupancy says who is on each device. The snapshot must hold every holder,
// and every process that the reading names.
func Occupancy(reading job.Reading, snapshot *job.Snapshot, seesAll bool) []job.Occupancy {
	all := make([]job.Occupancy, len(reading.Devices))
	for i, d := range reading.Devices {
		o := job.Occupancy{Device: d}
		counted := map[string]bool{}
		for _, p := range snapshot.Processes {
			if h, ok := holder(p, &d, reading.Devices, counted); ok {
				h.System = GPUDaemon(p)
				o.Holders = append(o.Holders, h)
			}
		}
		explain(&o, snapshot, seesAll)
		all[i] = o
	}
	return all
}

func holder(p *job.Process, d *job.Device, devices []job.Device, counted map[string]bool) (h job.Holder, ok bool) {
	h.Process = p
	for _, client := range d.Clients {
		if client.Holder == p.ID && !ok {
			h.Bytes = client.Bytes
			ok = true
		} else if client.Holder == p.ID {
			h.Bytes = job.Sum(h.Bytes, client.Bytes)
		}
	}
	if ok && p.Opaque {
		h.How = "listed by the driver; its open files are not readable"
		return h, true
	}
	if ok {
		h.Proven = true
		h.How = "listed by the driver"
		return defunct(h), true
	}
	holds := holdsOn(p, d, devices)
	if len(holds) == 0 {
		return h, false
	}
	h.How = "has " + holds[0].Node + " open"
	if holds[0].Mapped {
		h.How = "maps " + holds[0].Node
	}
	h.Proven = d.Accounting == job.ByNode
	for _, hold := range holds {
		if hold.Client == "" {
			continue
		}
		if hold.Bytes > 0 {
			h.Proven = true
		}
		if h.Bytes == nil {
			h.Bytes = new(int64)
		}
		if !counted[hold.Client] {
			counted[hold.Client] = true
			*h.Bytes += hold.Bytes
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
	sameProcess := func(c job.Client) bool { return c.Holder == p.ID }
	uses := func(other job.Device) bool {
		return other.Vendor == d.Vendor && (len(on(other.Nodes)) > 0 || slices.ContainsFunc(other.Clients, sameProcess))
	}
	if slices.ContainsFunc(devices, uses) {
		return nil
	}
	return on(d.Common)
}

// explain works out the memory that no holder accounts for, and its likely cause.
func explain(o *job.Occupancy, snapshot *job.Snapshot, seesAll bool) {
	ghosts := o.Ghosts()
	o.Stray = o.Unexplained()
	if o.Stray == nil && len(ghosts) > 0 {
		o.Stray = new(int64)
		for _, ghost := range ghosts {
			o.Stray = job.Sum(o.Stray, ghost.Bytes)
		}
	}
	var heirs []string
	system, unmeasured := false, false
	for _, h := range o.Holders {
		listed := slices.ContainsFunc(o.Clients, func(c job.Client) bool { return c.Holder == h.ID })
		if !listed && h.Bytes != nil && o.Stray != nil {
			o.Stray = new(max(*o.Stray-*h.Bytes, 0))
		}
		if !h.Proven && !listed && !h.System {
			heirs = append(heirs, fmt.Sprint(h.PID))
		}
		system = system || h.System
		unmeasured = unmeasured || listed && h.Bytes == nil
	}
	switch {
	case len(ghosts) == 0 && (o.Stray == nil || unmeasured):
		o.Stray = nil
	case len(ghosts) == 0 && *o.Stray <= o.Noise():
		o.Stray = new(int64)
	case len(ghosts) > 0:
		o.Likely = ghostReason(ghosts[0].PID, snapshot.Get(ghosts[0].PID), heirs)
	case len(heirs) > 0:
		o.Likely = "the unproven holders: workers that keep a dead parent's memory, graphics, or a container's PIDs"
	case system:
		o.Likely = "the display or another system daemon"
	case !seesAll:
		o.Likely = "another user's process, which root can see; another container; or a stuck exit"
	default:
		o.Likely = "another container, a stuck exit, or the driver's own reserve"
	}
}

func ghostReason(pid int, p *job.Process, heirs []string) string {
	const shown = 5
	switch {
	case p != nil && len(p.Args) == 0 && !p.Kernel:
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

// Visible returns the devices that a job with this environment would use.
// Where a variable cannot be mapped to devices for sure, that is all of them.
func Visible(devices []job.Occupancy, lookup func(string) (string, bool)) []job.Occupancy {
	if len(devices) == 0 {
		return nil
	}
	// The first vendor is the one that computes; a later one drives the screen.
	otherVendor := func(o job.Occupancy) bool { return o.Vendor != devices[0].Vendor }
	devices = slices.DeleteFunc(slices.Clone(devices), otherVendor)
	keys := map[string][]string{
		"nvidia": {"CUDA_VISIBLE_DEVICES"}, "intel": {"ZE_AFFINITY_MASK"}, "tpu": {"TPU_VISIBLE_CHIPS"},
		"amd": {"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"}, "gaudi": {"HABANA_VISIBLE_DEVICES"},
	}
	order, _ := lookup("CUDA_DEVICE_ORDER")
	otherModel := func(o job.Occupancy) bool { return o.Name != devices[0].Name }
	// CUDA numbers the fastest GPU first, unless told otherwise.
	numbered := order == "PCI_BUS_ID" || !slices.ContainsFunc(devices, otherModel)
	for _, key := range keys[devices[0].Vendor] {
		list, set := lookup(key)
		if !set {
			continue
		}
		devices = pick(devices, list, numbered)
		if len(devices) == 0 {
			break
		}
	}
	return devices
}

func pick(devices []job.Occupancy, list string, numbered bool) (picked []job.Occupancy) {
	for item := range strings.SplitSeq(list, ",") {
		item = strings.TrimSpace(item)
		i := slices.IndexFunc(devices, func(o job.Occupancy) bool {
			return strings.HasPrefix(item, "GPU-") && strings.HasPrefix(o.UUID, item)
		})
		ordinal, _, _ := strings.Cut(item, ".") // Intel adds the tile
		if n, err := strconv.Atoi(ordinal); err == nil && n >= 0 && n < len(devices) {
			if !numbered {
				return devices
			}
			i = n
		}
		switch {
		case item == "all" || strings.HasPrefix(item, "MIG-") || i < 0 && devices[0].UUID == "":
			return devices
		case i < 0: // the list ends at its first invalid entry
			return picked
		}
		picked = append(picked, devices[i])
	}
	return picked
}
