package launch

import (
	"math"
	"strconv"
	"time"
)

// torchrunGrace is how long torchrun waits for its ranks before it kills them, unless it is told otherwise.
const torchrunGrace = 30 * time.Second

const (
	torchrunGraceVar = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
	// passedGraceVar has the same value if quench has set that one,
	// so that an inner run does not take it for the user's.
	passedGraceVar = "QUENCH_PASSED_GRACE"
)

// defaults returns, as KEY=VALUE, the variables that a job gets because its user has not set them.
func defaults(spec Spec, lookup func(string) (string, bool)) (entries []string) {
	// Python's setproctitle would otherwise overwrite the marker.
	if _, set := lookup("SPT_NOENV"); !set {
		entries = append(entries, "SPT_NOENV=1")
	}
	// Python holds its output back when that is not a terminal.
	redirected := spec.Watch.Wanted() || spec.Detach || spec.Log != ""
	if _, set := lookup("PYTHONUNBUFFERED"); !set && redirected {
		entries = append(entries, "PYTHONUNBUFFERED=1")
	}
	inherited, _ := lookup(torchrunGraceVar)
	passed, _ := lookup(passedGraceVar)
	if grace := spec.Policy.Grace; grace > torchrunGrace && (inherited == "" || inherited == passed) {
		seconds := strconv.Itoa(int(math.Ceil(grace.Seconds())))
		entries = append(entries, torchrunGraceVar+"="+seconds, passedGraceVar+"="+seconds)
	}
	return entries
}
