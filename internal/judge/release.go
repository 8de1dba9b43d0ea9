package judge

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// Release is what one reading says about a claim, after the job has gone.
type Release struct {
	// Outcome is Gone, GPUHeld or Unverified.
	Outcome job.Outcome
	// Freed is nil if the amount is unknown. Falls has it for each device.
	Freed *int64
	Falls []job.Fall
	// Why explains any other outcome than Gone, about the device at Index.
	Why   string
	Index int
	// Failed means that the driver gave no answer, so waiting will not help.
	Failed bool
	// Notes name the neighbours that may have inherited memory.
	Notes []string
}

// Released judges each device by itself, and gives the worst of the verdicts. It goes by
// the account, never by a total of zero or by utilisation: others may use the same device.
func Released(c job.GPUClaim, now job.Reading) Release {
	result := Release{Outcome: job.Gone, Freed: new(int64)}
	verdicts := vanished(c, now)
	for i := range now.Devices {
		s := newSettlement(c, now, &now.Devices[i])
		if !s.concernsJob() {
			verdicts = append(verdicts, s.byFirstUse())
			continue
		}
		verdicts = append(verdicts, s.verdict())
		freed := s.freed()
		result.Freed = job.Sum(result.Freed, freed)
		result.Notes = append(result.Notes, s.heirs()...)
		if freed != nil {
			result.Falls = append(result.Falls, job.Fall{
				Index: s.Index, Device: s.Key(), Freed: *freed, Before: s.usedBefore(), Used: s.Used, Total: s.Total,
			})
		}
	}
	for _, v := range verdicts {
		if result.Outcome.Worse(v.Outcome) != result.Outcome {
			result.Outcome = v.Outcome
			result.Why = v.Why
			result.Index = v.Index
			result.Failed = v.Failed
		}
	}
	if result.Outcome != job.Gone && job.OrZero(result.Freed) == 0 {
		result.Freed = nil
	}
	return result
}

// vanished returns a verdict for each device that had the job's memory, and that the reading lacks.
func vanished(c job.GPUClaim, now job.Reading) (verdicts []Release) {
	keys := []string{}
	for _, share := range c.Shares {
		keys = append(keys, share.Device)
	}
	for _, b := range c.Baselines {
		if len(c.Shares) == 0 || b.Owed > 0 {
			keys = append(keys, b.Device)
		}
	}
	for _, key := range keys {
		if slices.ContainsFunc(now.Devices, func(d job.Device) bool { return d.Key() == key }) {
			continue
		}
		// A driver that has failed does not know its devices' names.
		if i := slices.IndexFunc(now.Devices, func(d job.Device) bool { return d.Problem != "" }); i >= 0 {
			verdicts = append(verdicts, unanswered(&now.Devices[i]))
		} else {
			why := key + " has vanished from the driver's list"
			verdicts = append(verdicts, Release{Outcome: job.Unverified, Failed: true, Why: why})
		}
	}
	return verdicts
}

func unanswered(d *job.Device) Release {
	why := fmt.Sprintf("GPU %d: %s", d.Index, cmp.Or(d.Problem, "the driver cannot list its processes"))
	return Release{Outcome: job.Unverified, Failed: true, Index: d.Index, Why: why}
}

// settlement sets one device, as it is now, against what a claim has of it.
type settlement struct {
	*job.Device
	claim  job.GPUClaim
	now    job.Reading
	before earlier
	// named means that the driver listed all of the job's memory under the job's own PIDs.
	// Otherwise it may have known the job by its PIDs on the host, or as a dead parent.
	named bool
}

func newSettlement(c job.GPUClaim, now job.Reading, d *job.Device) settlement {
	owed := slices.ContainsFunc(c.Baselines, func(b job.Baseline) bool { return b.Owed > 0 })
	named := !c.Late && (len(c.Shares) > 0 && !c.Loose || len(c.Shares) == 0 && owed)
	return settlement{Device: d, claim: c, now: now, before: recall(c, d), named: named}
}

// listedClient returns a client of the job's that the device still has.
func (s settlement) listedClient() (pid int, found bool) {
	i := slices.IndexFunc(s.Clients, func(client job.Client) bool {
		return owns(s.claim, client) || !s.named && client.Ghost() && s.leftAnotherDevice(client.PID)
	})
	if i < 0 {
		return 0, false
	}
	return s.Clients[i].PID, true
}

// leftAnotherDevice reports whether a ghost has left some list as the job died, and so was the job.
func (s settlement) leftAnotherDevice(pid int) bool {
	return slices.ContainsFunc(s.now.Devices, func(d job.Device) bool {
		wasThere := slices.ContainsFunc(recall(s.claim, &d).Ghosts, func(g job.Share) bool { return g.PID == pid })
		return wasThere && d.Listed && !d.Lists(pid)
	})
}

// concernsJob reports whether the job may have had memory on the device. A job opens every GPU, and uses some.
func (s settlement) concernsJob() bool {
	shares := s.before.shares
	_, listed := s.listedClient()
	switch {
	case listed || s.before.Owed+s.before.Doubted > 0:
		return true
	case len(shares) > 0:
		onlyLooked := s.Descriptors && measured(shares) && total(shares) < job.Trace
		return !onlyLooked
	}
	return !s.named && opened(s.claim, s.now, s.Device)
}

// byFirstUse judges a device that the job had only opened when it was last read. It may have used it since.
// Where other containers were at work already, a change is taken to be theirs.
func (s settlement) byFirstUse() Release {
	floor, measured := s.before.floor(s.Device)
	rest, exact := s.Unlisted()
	if measured && exact && floor <= s.Level() && *rest > s.Level() && s.byGrowth(*rest-floor).Outcome == job.GPUHeld {
		return s.doubt(unexplained, *rest>>20)
	}
	return Release{Outcome: job.Gone}
}

const unexplained = "GPU %d has %d MiB that no process explains, and that may be the job's or another container's"

func (s settlement) held(format string, amount int64) Release {
	return Release{Outcome: job.GPUHeld, Index: s.Index, Why: fmt.Sprintf(format, s.Index, amount)}
}

func (s settlement) doubt(format string, amount int64) Release {
	return Release{Outcome: job.Unverified, Index: s.Index, Why: fmt.Sprintf(format, s.Index, amount)}
}

func (s settlement) verdict() Release {
	gone := Release{Outcome: job.Gone}
	if pid, listed := s.listedClient(); listed {
		return s.held("the driver still lists pid %[2]d on GPU %[1]d", int64(pid))
	}
	switch {
	// An engine passes a node into a container by its number, whether or not a driver is behind it.
	case s.Driverless && s.claim.Contained && len(s.claim.Shares) == 0:
		return gone
	case s.Problem != "":
		return unanswered(s.Device)
	case s.Accounting != job.ByDriver: // The kernel frees such memory with the last descriptor.
		return gone
	}
	if v := s.byUnlisted(); v.Outcome != job.Gone {
		return v
	}
	if i := slices.IndexFunc(s.Clients, s.mayBeTheJobs); i >= 0 {
		const text = "on GPU %d the driver lists pid %d, which is no process here and may be the job's: " +
			"its PID on the host, or a dead parent"
		return s.doubt(text, int64(s.Clients[i].PID))
	}
	return gone
}

// mayBeTheJobs reports whether a client may be the job under another PID.
func (s settlement) mayBeTheJobs(client job.Client) bool {
	switch {
	case !client.Ghost():
		return false
	case s.named: // It may be a child that came and died after the last reading.
		return s.growthOf(client.PID) > s.Slack(0)
	}
	// Once the job's own row has gone, the programs of a desktop outside its container are nobody's leak.
	someLeft := len(stillListed(s.before.Ghosts, s.Device)) < len(s.before.Ghosts)
	return !someLeft || s.Balance().Dirty
}

// byUnlisted judges the memory that no client's figure explains.
func (s settlement) byUnlisted() Release {
	gone := Release{Outcome: job.Gone}
	rest, exact := s.Unlisted()
	floor, hasFloor := s.before.floor(s.Device)
	// A driver that listed ghosts was naming processes, if by other PIDs.
	hasFloor = hasFloor && (s.named || !s.claim.Late && len(s.before.Ghosts) > 0)
	switch {
	case exact && hasFloor:
		return s.byGrowth(*rest - floor)
	case rest != nil && *rest <= s.Level():
		return gone
	case !s.Listed && (rest == nil || s.named):
		return unanswered(s.Device)
	case rest == nil && (len(s.before.shares) > 0 || s.now.OurPIDs): // Unified memory has only the list.
		return gone
	case rest == nil:
		why := fmt.Sprintf("the driver never listed the job, and gives no memory figure for GPU %d", s.Index)
		return Release{Outcome: job.Unverified, Failed: true, Index: s.Index, Why: why}
	case s.named && s.fellByShares():
		return gone
	case s.claim.Late:
		return s.doubt("GPU %d has %d MiB that no process explains, "+
			"and there was no reading before the stop to compare with", *rest>>20)
	}
	return s.doubt(unexplained, *rest>>20)
}

// byGrowth judges a device whose unlisted memory has grown by so much since the job lived.
func (s settlement) byGrowth(growth int64) Release {
	others := s.others()
	newcomers := 0
	for _, client := range s.Clients {
		if !slices.ContainsFunc(others, func(other job.Share) bool { return other.PID == client.PID }) {
			newcomers++
		}
	}
	departed := total(others) - total(stillListed(others, s.Device))
	switch slack := s.Slack(newcomers); {
	case growth <= slack:
		return Release{Outcome: job.Gone}
	case growth <= departed+slack:
		return s.doubt("GPU %d has %d MiB more that no process explains, "+
			"of the job or of a neighbour that ended with it", growth>>20)
	case growth <= s.before.Doubted+slack || s.amongContainers() && growth+slack < total(s.before.shares):
		return s.doubt(unexplained, growth>>20)
	}
	return s.held("GPU %d still has %d MiB of the job's, which the driver no longer lists", growth>>20)
}

// amongContainers reports whether the device had users that no list showed, who may grow at any time.
func (s settlement) amongContainers() bool {
	floor, _ := s.before.floor(s.Device)
	return floor > s.Level()
}

// fellByShares is for a driver that gives some clients no figure, as under WSL2.
func (s settlement) fellByShares() bool {
	if s.before.Used == nil {
		return false
	}
	fall := *s.before.Used - *s.Used
	return fall > s.Slack(0) && fall+s.Slack(0) >= total(s.before.shares)
}

// others are the clients beside the job that the device had.
func (s settlement) others() []job.Share {
	if s.named {
		return slices.Concat(s.before.Neighbours, s.before.Ghosts)
	}
	return s.before.Neighbours
}

// growthOf returns how much more the driver lists for a PID than it did.
func (s settlement) growthOf(pid int) (growth int64) {
	for _, client := range s.Clients {
		if client.PID == pid {
			growth += job.OrZero(client.Bytes)
		}
	}
	for _, share := range slices.Concat(s.before.Neighbours, s.before.Ghosts) {
		if share.PID == pid {
			growth -= job.OrZero(share.Bytes)
		}
	}
	return growth
}

// grown returns the neighbours that have more than they had.
func (s settlement) grown() (clients []job.Client) {
	if s.claim.Late || s.before.Device == "" || s.before.Used == nil && s.Used != nil {
		return nil // There is no list of them from before, as in the record of an earlier release.
	}
	for _, client := range s.Clients {
		counted := slices.ContainsFunc(clients, func(other job.Client) bool { return other.PID == client.PID })
		if !counted && !owns(s.claim, client) && s.growthOf(client.PID) > 0 {
			clients = append(clients, client)
		}
	}
	return clients
}

// usedBefore is nil unless the device was read while the job lived.
func (s settlement) usedBefore() *int64 {
	if s.claim.Late {
		return nil
	}
	return s.before.Used
}

// freed is what the device has lost, less what its other clients have given back. It is nil if that is unknown.
func (s settlement) freed() *int64 {
	shares := s.before.shares
	if before := s.usedBefore(); before != nil && s.Used != nil {
		fall := *before - *s.Used
		counted := map[int]bool{}
		for _, other := range s.others() {
			if !counted[other.PID] {
				fall += min(s.growthOf(other.PID), 0)
			}
			counted[other.PID] = true
		}
		return new(max(fall, 0))
	}
	if len(s.claim.Shares) == 0 || !measured(shares) || s.verdict().Outcome != job.Gone {
		return nil
	}
	fall := total(shares)
	for _, client := range s.grown() {
		fall -= s.growthOf(client.PID)
	}
	return new(max(fall, 0))
}

// heirs names the neighbours that grew as the job went. The driver lists memory
// that was shared by CUDA IPC under whoever still has it mapped.
func (s settlement) heirs() (notes []string) {
	if len(s.before.shares) == 0 {
		return nil
	}
	for _, client := range s.grown() {
		if growth := s.growthOf(client.PID); growth > s.Slack(0) && !client.Ghost() {
			heir := job.Process{ID: job.ID{PID: cmp.Or(client.Holder.PID, client.PID)}, Comm: client.Name}
			const text = "%s has grown by %d MiB on GPU %d, and may have inherited the job's memory"
			notes = append(notes, fmt.Sprintf(text, heir.Describe(), growth>>20, s.Index))
		}
	}
	return notes
}
