package diagnose

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// unplaced stands in advice for a GPU that is not known yet.
const unplaced = "--gpu N"

// Place completes the diagnosis of a stuck process with the GPU that it is on, and the command that gets that back.
func Place(d job.Diagnosis, devices []job.Occupancy) job.Diagnosis {
	if !MayBeOnGPU(d) {
		return d
	}
	device, found := deviceOf(d, devices)
	if !found {
		return d
	}
	vague := func(step string) bool { return strings.Contains(step, unplaced) || slices.Contains(remedy(""), step) }
	d.NextSteps = slices.DeleteFunc(slices.Clone(d.NextSteps), vague)
	d.NextSteps = append(d.NextSteps, recoverCommand(device)+"   # prints a plan")
	return d
}

// MayBeOnGPU reports whether a process is stuck in the kernel, and nothing but a GPU's driver is known to hold it.
func MayBeOnGPU(d job.Diagnosis) bool {
	inKernel := d.Cause == job.CauseUninterruptible || d.Cause == job.CauseKernelSpin
	return inKernel && (d.StuckIn == nil || d.In(job.CulpritGPU))
}

// deviceOf goes by the best evidence that there is. A driver that hangs lists nobody, and an exit has no open files.
func deviceOf(d job.Diagnosis, devices []job.Occupancy) (job.Occupancy, bool) {
	tests := []func(job.Occupancy) bool{
		func(o job.Occupancy) bool { return o.Lists(d.PID) },
		func(o job.Occupancy) bool {
			return slices.ContainsFunc(o.Holders, func(h job.Holder) bool { return h.PID == d.PID })
		},
		func(o job.Occupancy) bool { return d.In(job.CulpritGPU) && o.Problem != "" && !o.Unasked },
	}
	for _, test := range tests {
		if i := slices.IndexFunc(devices, test); i >= 0 {
			return devices[i], true
		}
	}
	return job.Occupancy{}, false
}

func recoverCommand(o job.Occupancy) string { return fmt.Sprint("sudo quench recover --gpu ", o.Index) }
