package judge

import (
	"fmt"
	"maps"
	"slices"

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
		// A process whose open files cannot be read counts too, because the driver may list it.
		if (len(m.Holds) > 0 || m.Opaque) && !slices.Contains(c.Holders, m.ID) {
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
	if len(c.Holders) == 0 {
		return nil
	}
	return &c
}

// Before adds to a claim what a reading says while the job is still alive.
func Before(c job.GPUClaim, reading job.Reading) *job.GPUClaim {
	var shares []job.Share
	var baselines []job.Baseline
	for _, d := range reading.Devices {
		for _, client := range d.Clients {
			if owns(c, client) {
				shares = append(shares, job.Share{Device: d.Key(), PID: client.PID, Bytes: client.Bytes})
			}
		}
		if d.Problem == "" && opened(c, reading, &d) {
			baseline := job.Baseline{Device: d.Key(), Unexplained: d.Unexplained()}
			for _, ghost := range d.Ghosts() {
				share := job.Share{Device: d.Key(), PID: ghost.PID, Bytes: ghost.Bytes}
				baseline.Ghosts = append(baseline.Ghosts, share)
			}
			baselines = append(baselines, baseline)
		}
	}
	// A driver that has stopped listing a live job may have lost sight of it, as
	// when workers keep a dead parent's memory. Its later silence proves nothing.
	complete := len(baselines) > 0 && !slices.ContainsFunc(reading.Devices, func(d job.Device) bool {
		return !d.Listed && slices.ContainsFunc(c.Shares, func(s job.Share) bool { return s.Device == d.Key() })
	})
	if len(shares) > 0 || complete {
		c.Shares = shares
	}
	if len(baselines) > 0 {
		c.Baselines = baselines
		c.Late = false
	}
	return &c
}

// Late fills in, from a reading after the job's death, what no reading before it
// has told. A late release can then still be measured from here.
func Late(c job.GPUClaim, reading job.Reading) job.GPUClaim {
	learnt := Before(c, reading)
	if len(c.Shares) == 0 {
		c.Shares = learnt.Shares
	}
	if len(c.Baselines) == 0 {
		c.Baselines = learnt.Baselines
		c.Late = true
	}
	return c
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

// Release is what one reading says about a claim, after the job has gone.
type Release struct {
	// Outcome is Gone, GPUHeld or Unverified.
	Outcome job.Outcome
	// Freed is nil if the amount is unknown.
	Freed *int64
	// Why explains any other outcome than Gone, about the device at Index.
	Why   string
	Index int
	// Failed means that the driver gave no answer, so waiting will not help.
	Failed bool
	// Settled is false for a Gone that rests on memory that may still be falling.
	Settled bool
}

// Final reports whether the memory is back, and has stopped falling since the previous reading.
func (r Release) Final(previous Release) bool {
	falling := r.Freed != nil && (previous.Freed == nil || *r.Freed > *previous.Freed)
	return r.Outcome == job.Gone && (r.Settled || previous.Outcome == job.Gone && !falling)
}

// Released judges by the job's own share, never by a total of zero or by
// utilisation: others may be using the same device.
func Released(c job.GPUClaim, now job.Reading) Release {
	var aliases []int
	if len(c.Shares) == 0 {
		aliases = departed(c, now)
	}
	ofJob := func(client job.Client) bool { return owns(c, client) || slices.Contains(aliases, client.PID) }
	for _, d := range now.Devices {
		if i := slices.IndexFunc(d.Clients, ofJob); i >= 0 {
			why := fmt.Sprintf("the driver still lists pid %d on GPU %d", d.Clients[i].PID, d.Index)
			return Release{Outcome: job.GPUHeld, Index: d.Index, Why: why}
		}
	}
	if len(c.Shares) > 0 {
		return byShares(c, now)
	}
	return byMemory(c, now)
}

func silent(d *job.Device) Release {
	why := d.Problem
	if why == "" {
		why = "the driver cannot list its processes"
	}
	return Release{Outcome: job.Unverified, Failed: true, Index: d.Index, Why: fmt.Sprintf("GPU %d: %s", d.Index, why)}
}

// byShares is for a job that the driver has listed, and lists no more.
func byShares(c job.GPUClaim, now job.Reading) Release {
	freed := new(int64)
	for _, share := range c.Shares {
		i := slices.IndexFunc(now.Devices, func(d job.Device) bool { return d.Key() == share.Device })
		if i < 0 { // a failed driver does not know its devices' names
			i = slices.IndexFunc(now.Devices, func(d job.Device) bool { return d.Problem != "" })
		}
		if i < 0 {
			why := share.Device + " has vanished from the driver's list"
			return Release{Outcome: job.Unverified, Failed: true, Why: why}
		}
		if !now.Devices[i].Listed {
			return silent(&now.Devices[i])
		}
		freed = job.Sum(freed, share.Bytes)
	}
	return Release{Outcome: job.Gone, Freed: freed, Settled: true}
}

// byMemory is for a job that the driver has never listed, so that its absence from the list proves
// nothing. The driver may know it by its PIDs on the host, or count its memory as a dead parent's.
func byMemory(c job.GPUClaim, now job.Reading) Release {
	result := Release{Outcome: job.Gone, Freed: new(int64), Settled: true}
	for _, bytes := range c.Described {
		*result.Freed += bytes
	}
	fell := false
	var doubt *Release
	claimed := func(node string) bool { return slices.Contains(c.Nodes, node) }
	for _, d := range now.Devices {
		described := len(c.Described) > 0 && !slices.ContainsFunc(d.Common, claimed)
		switch {
		case !opened(c, now, &d) || d.Accounting == job.ByDescriptor || described:
		case d.Accounting == job.ByNode:
			result.Freed = nil
		case d.Problem != "":
			return silent(&d)
		default:
			if one := compare(c, &d); one.Outcome == job.Gone {
				fell = fell || !one.Settled || one.Freed != nil && *one.Freed > d.Noise()
				result.Freed = job.Sum(result.Freed, one.Freed)
				result.Settled = result.Settled && one.Settled
			} else if doubt == nil {
				doubt = &one
			}
		}
	}
	// A job opens every GPU and uses some. Once its memory has been seen to go
	// from one, what stays on the others is taken to be somebody else's.
	if doubt != nil && !fell {
		return *doubt
	}
	if doubt != nil {
		result.Settled = false
	}
	if c.Late && len(c.Baselines) > 0 && len(c.Described) == 0 {
		result.Freed = nil // some may have gone before the first reading
	}
	return result
}

// compare sets one device against its baseline.
func compare(c job.GPUClaim, d *job.Device) Release {
	var before job.Baseline
	if i := slices.IndexFunc(c.Baselines, func(b job.Baseline) bool { return b.Device == d.Key() }); i >= 0 {
		before = c.Baselines[i]
	}
	rest, ghosts := d.Unexplained(), d.Ghosts()
	var freed *int64
	if rest != nil && before.Unexplained != nil {
		// A client that is still listed has not been released, however it has shrunk.
		fall := *before.Unexplained - *rest
		for _, ghost := range ghosts {
			fall += orZero(ghost.Bytes)
		}
		for _, ghost := range before.Ghosts {
			if lists(d, ghost.PID) {
				fall -= orZero(ghost.Bytes)
			}
		}
		freed = new(max(fall, 0))
	}
	unlisted := func(ghost job.Share) bool { return !lists(d, ghost.PID) }
	ghostLeft := d.Listed && slices.ContainsFunc(before.Ghosts, unlisted)
	switch {
	case rest != nil && *rest <= d.Noise() && len(ghosts) == 0:
		return Release{Outcome: job.Gone, Freed: freed, Settled: true}
	case freed != nil && *freed > d.Noise() || ghostLeft:
		return Release{Outcome: job.Gone, Freed: freed}
	case rest == nil:
		why := fmt.Sprintf("the driver never listed the job, and gives no memory figure for GPU %d", d.Index)
		return Release{Outcome: job.Unverified, Failed: len(ghosts) == 0, Index: d.Index, Why: why}
	case freed == nil || c.Late:
		why := fmt.Sprintf("GPU %d has %d MiB that no process explains, "+
			"and there was no reading before the stop to compare with", d.Index, *rest>>20)
		return Release{Outcome: job.Unverified, Index: d.Index, Why: why}
	}
	why := fmt.Sprintf("GPU %d still has the %d MiB that no process explained while the job had it open",
		d.Index, *rest>>20)
	return Release{Outcome: job.GPUHeld, Index: d.Index, Why: why}
}

func lists(d *job.Device, pid int) bool {
	return slices.ContainsFunc(d.Clients, func(client job.Client) bool { return client.PID == pid })
}

func orZero(n *int64) int64 {
	if n == nil {
		return 0
	}
	return *n
}

// departed returns the ghosts that a device has stopped listing. They were the
// job's, under their PIDs on the host.
func departed(c job.GPUClaim, now job.Reading) (pids []int) {
	for _, before := range c.Baselines {
		i := slices.IndexFunc(now.Devices, func(d job.Device) bool { return d.Key() == before.Device && d.Listed })
		for _, ghost := range before.Ghosts {
			if i >= 0 && !lists(&now.Devices[i], ghost.PID) {
				pids = append(pids, ghost.PID)
			}
		}
	}
	return pids
}
