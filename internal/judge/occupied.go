package judge

import "github.com/quench-run/quench/internal/job"

// Occupied says why a device is not known to be free of jobs, or returns "".
func Occupied(o job.Occupancy) string {
	stray := len(o.Ghosts()) > 0 || o.Stray != nil && *o.Stray > 0
	unknown := o.Accounting == job.ByDriver && (!o.Listed || o.Used == nil)
	system := false
	for _, h := range o.Holders {
		system = system || h.System
		if !h.System && (h.Proven || h.Opaque || stray || unknown) {
			return "held by " + h.Describe()
		}
	}
	switch {
	case o.Problem != "":
		return o.Problem
	case len(o.Ghosts()) > 0 || stray && !system:
		return "memory in use by no visible process"
	case o.Accounting == job.ByDriver && !o.Listed && o.Used == nil:
		return "the driver cannot tell who uses it"
	}
	return ""
}
