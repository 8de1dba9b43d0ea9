package judge

import (
	"fmt"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

const (
	// A job is quiet if it uses under a hundredth of a core, and under mostCPU in all.
	// Without that bound, a short computation would vanish in a long time between observations.
	quietShare = 100
	mostCPU    = uint64(5 * time.Second / job.Tick)
	// roundingCPU allows for the kernel's counting in whole ticks.
	roundingCPU = 3
	// leastSpan keeps frequent listings from each allowing for that anew.
	leastSpan = uint64(10 * time.Second / job.Tick)
)

// GPUWork is whether a job is making a GPU work at the moment.
type GPUWork int

// The answers, of which the greatest counts where a job has several GPUs.
const (
	GPUQuiet GPUWork = iota
	GPUUnknown
	GPUBusy
)

// WorkOn says what the processes of a job are making one device do.
func WorkOn(d *job.Device, ofJob func(job.ID) bool) GPUWork {
	uses, shared, ownShare, othersShare := false, false, 0, 0
	throughServer := false
	for _, client := range d.Clients {
		if ofJob(client.Holder) {
			uses = true
			ownShare += client.Utilisation
		} else if client.InUse() {
			shared = true
			othersShare += client.Utilisation
			// An MPS server may be credited with its clients' work.
			throughServer = throughServer || client.Utilisation > 0 && strings.Contains(client.Name, job.MPS)
		}
	}
	switch {
	case d.Problem != "" || d.Utilisation == nil:
		return GPUUnknown
	case ownShare > 0 || *d.Utilisation > 0 && uses && !shared:
		return GPUBusy
	// Figures for each process count only if the driver has shown that it has them.
	case *d.Utilisation == 0 || uses && othersShare > 0 && !throughServer:
		return GPUQuiet
	}
	return GPUUnknown
}

// Quiet reports whether a job has used next to no CPU time from one observation to a later one.
func Quiet(before, now job.Observation) bool {
	allowed := roundingCPU + min((now.At-before.At)/quietShare, mostCPU)
	return now.Members == before.Members && now.CPU >= before.CPU && now.CPU-before.CPU <= allowed
}

// Idleness sets a job against its last observation, if it has one. It returns the observation to keep too.
func Idleness(before *job.Observation, now job.Observation, work GPUWork) (a job.Activity, keep job.Observation) {
	now.AtWork = work != GPUQuiet
	a.Now = now
	if before == nil || before.At > now.At {
		a.Unknown = "it has not been observed before"
		return a, now
	}
	if span := now.At - before.At; span > 0 && now.CPU >= before.CPU {
		a.CPU = new(int((now.CPU - before.CPU) * 100 / span))
	}
	switch {
	case !Quiet(*before, now) || now.GPUBytes != before.GPUBytes || work == GPUBusy:
		a.Idle = new(time.Duration(0))
	case work == GPUUnknown:
		a.Unknown = "the driver does not say whether it is using its GPU"
	case now.Uncounted:
		a.Unknown = "it ignores CHLD, which hides the CPU time of its children"
	case before.AtWork:
		a.Unknown = "its GPU was at work when it was last observed"
	default:
		a.Idle = new(time.Duration(now.At-before.Since) * job.Tick)
		keep = *before
		if now.At-before.At >= leastSpan {
			keep.At = now.At
			keep.CPU = now.CPU
		}
		return a, keep
	}
	return a, now
}

const (
	ofManyNodes  = "a part of it may be at work on another machine"
	inAContainer = "a part of it may be at work in a container"
	amongRanks   = "its other ranks are not a part of it"
)

// OfOneNode returns what is known of a job's activity if only this machine's part of it has been observed.
func OfOneNode(a job.Activity) job.Activity { return ofAPart(a, ofManyNodes) }

// OutsideContainers is the same for a job that has a container which has not been observed.
func OutsideContainers(a job.Activity) job.Activity { return ofAPart(a, inAContainer) }

// OfSomeRanks is the same for a job whose other ranks are jobs of their own.
func OfSomeRanks(a job.Activity) job.Activity { return ofAPart(a, amongRanks) }

func ofAPart(a job.Activity, unknown string) job.Activity {
	if a.Idle == nil || *a.Idle > 0 {
		a.Idle = nil
		a.Unknown = unknown
	}
	return a
}

// Passes reports whether a narrowing keeps a job. If only time can tell, it also says when to ask again.
func Passes(n job.Narrowing, age time.Duration, a job.Activity) (passes bool, later string) {
	var idle time.Duration
	if a.Idle != nil {
		idle = *a.Idle
	}
	again := (n.Idle - idle + time.Second - 1).Truncate(time.Second)
	switch {
	case age < n.OlderThan:
		return false, ""
	case n.Idle == 0 || idle >= n.Idle:
		return true, ""
	case a.Unknown == ofManyNodes || a.Unknown == inAContainer || a.Unknown == amongRanks:
		return false, "is not known to be idle, since " + a.Unknown
	case a.Idle == nil && a.Unknown == "":
		return false, "has no process here whose idleness could be measured"
	case a.Idle == nil:
		return false, fmt.Sprintf("is not known to be idle, since %s; ask again in %v", a.Unknown, again)
	case idle > 0 || a.CPU == nil:
		return false, fmt.Sprintf("has been seen idle for only %v; ask again in %v", idle.Round(time.Second), again)
	}
	return false, ""
}
