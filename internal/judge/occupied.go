package judge

import (
	"fmt"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// Occupied says why a device is not known to be free of jobs, or returns "".
func Occupied(o job.Occupancy) string {
	// Where the account cannot show that a holder has nothing, an open node is busy.
	unknown := o.Accounting == job.ByDriver && o.Unexplained == nil && !o.Listed
	for _, h := range o.Holders {
		unaccounted := h.Bytes == nil && (o.Dirty || unknown || o.Accounting == job.ByDescriptor)
		if h.Works() && (h.Proven || h.Listed || unaccounted) {
			return "held by " + h.Describe()
		}
	}
	for _, client := range o.Clients {
		if client.Hidden && (client.Compute || job.OrZero(client.Bytes) > o.Level()) {
			return fmt.Sprintf("held by pid %d, which /proc hides", client.PID)
		}
	}
	switch {
	case o.Problem != "":
		return o.Problem
	case o.Dirty:
		return "memory in use by no visible process"
	}
	return ""
}

// Leaked reports whether a device has memory in use that no process can be keeping.
func Leaked(o job.Occupancy) bool {
	mayKeepIt := func(h job.Holder) bool { return h.Works() && !h.Listed && h.Bytes == nil }
	return o.Dirty && !slices.ContainsFunc(o.Holders, mayKeepIt)
}
