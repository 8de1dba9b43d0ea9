package judge

import (
	"maps"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Claim adds to what a job is known to hold the devices that these members
// have open. It returns nil while there is nothing. The claim given is not changed.
func Claim(known *job.GPUClaim, members []job.Member) *job.GPUClaim {
	var c job.GPUClaim
	if known != nil {
		c = *known
		c.Holders = slices.Clone(c.Holders)
		c.Nodes = slices.Clone(c.Nodes)
		c.Described = maps.Clone(c.Described)
	}
	for _, m := range members {
		if mayHold(m) && !slices.Contains(c.Holders, m.ID) {
			c.Contained = m.Container.ID != "" && (c.Contained || len(c.Holders) == 0)
			c.Holders = append(c.Holders, m.ID)
		}
		c.Blind = c.Blind || m.Opaque
		for _, hold := range m.Holds {
			if !slices.Contains(c.Nodes, hold.Node) {
				c.Nodes = append(c.Nodes, hold.Node)
			}
			if hold.Client != "" && c.Described == nil {
				c.Described = map[string]int64{}
			}
			if hold.Client != "" {
				c.Described[hold.Client] = hold.Bytes
			}
		}
	}
	if len(c.Holders)+len(c.Shares) == 0 {
		return nil
	}
	return &c
}

// Without returns a claim in which one holder has become a neighbour, or nil if nothing is left of it.
func Without(known *job.GPUClaim, holder job.ID) *job.GPUClaim {
	if known == nil {
		return nil
	}
	c := *known
	c.Holders = slices.DeleteFunc(slices.Clone(c.Holders), func(id job.ID) bool { return id == holder })
	c.Shares = slices.DeleteFunc(slices.Clone(c.Shares), func(s job.Share) bool { return s.PID == holder.PID })
	c.Baselines = slices.Clone(c.Baselines)
	for i, b := range c.Baselines {
		others := func(s job.Share) bool { return s.PID != holder.PID || s.Device != b.Device }
		c.Baselines[i].Neighbours = slices.Concat(b.Neighbours, slices.DeleteFunc(slices.Clone(known.Shares), others))
	}
	return Claim(&c, nil)
}

// Listed returns the claim of a job as a listing has seen it, or nil if it holds nothing.
// keeps are the rows of dead PIDs that its memory is listed in.
func Listed(members []job.Member, keeps []job.Share, reading job.Reading) *job.GPUClaim {
	c := Claim(&job.GPUClaim{Shares: keeps}, members)
	if c == nil {
		return nil
	}
	return Before(*c, members, reading)
}

// mayHold counts a process whose open files cannot be read too, because the driver may list it.
func mayHold(m job.Member) bool { return len(m.Holds) > 0 || m.Opaque }

// NewHolder reports whether a member has opened a device since a claim was made. A fork of a holder has not.
func NewHolder(known *job.GPUClaim, members []job.Member) bool {
	if known == nil {
		known = &job.GPUClaim{}
	}
	holders := map[int]bool{}
	for _, m := range members {
		holders[m.PID] = len(m.Holds) > 0
	}
	return slices.ContainsFunc(members, func(m job.Member) bool {
		newNode := slices.ContainsFunc(m.Holds, func(h job.Hold) bool { return !slices.Contains(known.Nodes, h.Node) })
		return newNode || holders[m.PID] && !holders[m.PPID] && !slices.Contains(known.Holders, m.ID)
	})
}

// Sampled is Before for a job that goes on. It forgets the holders that have gone and
// left nothing, and returns nil if there is then no claim at all.
func Sampled(c job.GPUClaim, members []job.Member, reading job.Reading) *job.GPUClaim {
	held := Claim(nil, members)
	switch {
	case held == nil && Released(c, reading).Outcome == job.Gone:
		return nil
	case held == nil:
		return &c
	}
	next := Before(c, members, reading)
	if len(reading.Errors) == 0 {
		next.Holders = held.Holders
		next.Described = held.Described
	}
	return next
}

// Before adds to a claim what a reading says while these members of the job are alive.
// A device that the reading fails to describe keeps what was known of it.
func Before(c job.GPUClaim, members []job.Member, reading job.Reading) *job.GPUClaim {
	next := c
	for i := range reading.Devices {
		d := &reading.Devices[i]
		known := recall(c, d)
		listed := slices.ContainsFunc(d.Clients, func(client job.Client) bool { return owns(c, client) })
		involved := listed || len(known.shares) > 0 || opened(c, reading, d)
		if !involved || d.Problem != "" || !d.Listed && len(known.shares) > 0 {
			continue
		}
		shares, baseline := measure(c, d, known)
		next.Shares = slices.Concat(withoutDevice(next.Shares, d), shares)
		isIt := func(b job.Baseline) bool { return b.Device == d.Key() }
		next.Baselines = append(slices.DeleteFunc(slices.Clone(next.Baselines), isIt), baseline)
		next.Loose = anyLoose(members, reading) && !ownsGhost(c, reading)
		next.Late = false
	}
	return &next
}

func withoutDevice(shares []job.Share, d *job.Device) []job.Share {
	return slices.DeleteFunc(slices.Clone(shares), func(s job.Share) bool { return s.Device == d.Key() })
}

// measure sorts a device's clients into the job's and the rest.
func measure(c job.GPUClaim, d *job.Device, known earlier) (shares []job.Share, b job.Baseline) {
	b = job.Baseline{Device: d.Key(), Used: d.Used}
	for _, client := range d.Clients {
		share := job.Share{Device: d.Key(), PID: client.PID, Bytes: client.Bytes}
		switch {
		case owns(c, client):
			shares = append(shares, share)
		case client.Ghost():
			b.Ghosts = append(b.Ghosts, share)
		default:
			b.Neighbours = append(b.Neighbours, share)
		}
	}
	rest, exact := d.Unlisted()
	if !exact {
		return shares, b
	}
	b.Unexplained = new(*rest + total(b.Ghosts))
	// The driver stops listing a dead parent whose workers keep its memory. That stays the job's.
	if floor, sure := known.floor(d); sure && *rest-floor > d.Slack(0) {
		unlisted := total(known.shares) - total(stillListed(known.shares, d))
		b.Owed = min(*rest-floor, known.Owed+unlisted)
		others := slices.Concat(known.Neighbours, known.Ghosts)
		departed := total(others) - total(stillListed(others, d))
		if len(shares) > 0 && floor <= d.Level() {
			b.Doubted = max(*rest-floor-b.Owed-departed, 0)
		}
	}
	return shares, b
}

// ownsGhost reports whether the job is known to keep a dead PID's memory, which explains its unlisted holders.
func ownsGhost(c job.GPUClaim, reading job.Reading) bool {
	return slices.ContainsFunc(reading.Devices, func(d job.Device) bool {
		return slices.ContainsFunc(d.Ghosts(), func(ghost job.Client) bool { return owns(c, ghost) })
	})
}

// anyLoose is as Loose in job.GPUClaim. A launcher opens the devices that its ranks
// use, and a worker has its parent's open, so neither of those is loose.
func anyLoose(members []job.Member, reading job.Reading) bool {
	parents, listed := map[int]int{}, map[int]bool{}
	for _, m := range members {
		parents[m.PID] = m.PPID
	}
	for _, d := range reading.Devices {
		for _, client := range d.Clients {
			listed[client.Holder.PID] = !client.Ghost()
		}
	}
	// line yields a member and its ancestors in the job. A reused PID could close a loop, so it is bounded.
	line := func(pid int) (pids []int) {
		for _, inJob := parents[pid]; inJob && len(pids) < len(members); _, inJob = parents[pid] {
			pids = append(pids, pid)
			pid = parents[pid]
		}
		return pids
	}
	aboveListed := map[int]bool{}
	for _, m := range members {
		if listed[m.PID] {
			for _, pid := range line(m.PID) {
				aboveListed[pid] = true
			}
		}
	}
	return slices.ContainsFunc(members, func(m job.Member) bool {
		isListed := func(pid int) bool { return listed[pid] }
		monitors := m.Comm == "nvidia-smi"
		return len(m.Holds) > 0 && !monitors && !aboveListed[m.PID] && !slices.ContainsFunc(line(m.PID), isListed)
	})
}

// Late fills in, from a reading after the job's death, what no reading before it
// has told. A late release can then still be measured from here.
func Late(c job.GPUClaim, reading job.Reading) job.GPUClaim {
	if len(c.Baselines) > 0 {
		return c
	}
	learnt := *Before(c, nil, reading)
	learnt.Late = true
	if len(c.Shares) > 0 {
		learnt.Shares = c.Shares
	}
	for _, b := range learnt.Baselines {
		i := slices.IndexFunc(reading.Devices, func(d job.Device) bool { return d.Key() == b.Device })
		if d := &reading.Devices[i]; len(recall(learnt, d).shares) == 0 {
			learnt.Shares = slices.Concat(learnt.Shares, closedDescriptors(c, d))
		}
	}
	return learnt
}

// closedDescriptors returns what the job's own descriptors showed on a device, unless others have them open too.
func closedDescriptors(c job.GPUClaim, d *job.Device) (shares []job.Share) {
	for _, name := range slices.Sorted(maps.Keys(c.Described)) {
		open := slices.ContainsFunc(d.Clients, func(client job.Client) bool { return client.Descriptor == name })
		if strings.HasPrefix(name, d.Bus+"#") && !open {
			shares = append(shares, job.Share{Device: d.Key(), Bytes: new(c.Described[name])})
		}
	}
	return shares
}

// owns reports whether a driver's row is the job's.
func owns(c job.GPUClaim, client job.Client) bool {
	if client.Holder.PID != 0 {
		return slices.Contains(c.Holders, client.Holder)
	}
	return slices.ContainsFunc(c.Holders, func(id job.ID) bool { return id.PID == client.PID }) ||
		slices.ContainsFunc(c.Shares, func(s job.Share) bool { return s.PID == client.PID })
}

// opened reports whether the job had d open. A node that serves all of a
// vendor's devices counts only if the job had none of their own.
func opened(c job.GPUClaim, reading job.Reading, d *job.Device) bool {
	own := func(d job.Device) bool {
		return slices.ContainsFunc(d.Nodes, func(node string) bool { return slices.Contains(c.Nodes, node) })
	}
	if c.Blind && d.Accounting == job.ByDriver || own(*d) {
		return true
	}
	ownOfVendor := func(other job.Device) bool { return other.Vendor == d.Vendor && own(other) }
	return slices.ContainsFunc(c.Nodes, d.Reaches) && !slices.ContainsFunc(reading.Devices, ownOfVendor)
}

// earlier is what a claim has of one device.
type earlier struct {
	job.Baseline
	shares []job.Share
}

func recall(c job.GPUClaim, d *job.Device) (known earlier) {
	if i := slices.IndexFunc(c.Baselines, func(b job.Baseline) bool { return b.Device == d.Key() }); i >= 0 {
		known.Baseline = c.Baselines[i]
	}
	known.shares = slices.DeleteFunc(slices.Clone(c.Shares), func(s job.Share) bool { return s.Device != d.Key() })
	return known
}

// floor is how much of a device's unlisted memory was there beside the job's.
func (e earlier) floor(d *job.Device) (floor int64, measured bool) {
	if e.Unexplained == nil {
		return 0, false
	}
	floor = *e.Unexplained - total(e.Ghosts) - e.Owed - e.Doubted
	if floor < 0 { // The clients' figures overlapped, so they have hidden the device's own.
		floor = d.IdleLevel
	}
	return floor, true
}

// total adds up the figures that are known.
func total(shares []job.Share) (sum int64) {
	for _, share := range shares {
		sum += job.OrZero(share.Bytes)
	}
	return sum
}

func measured(shares []job.Share) bool {
	return !slices.ContainsFunc(shares, func(s job.Share) bool { return s.Bytes == nil })
}

func stillListed(shares []job.Share, d *job.Device) []job.Share {
	return slices.DeleteFunc(slices.Clone(shares), func(s job.Share) bool { return !d.Lists(s.PID) })
}
