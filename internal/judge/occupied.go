package judge

import (
	"fmt"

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
	case unknown:
		return "the driver cannot tell who uses it"
	}
	return ""
}
