package launch

import (
	"math"
	"strconv"
	"time"
)

// torchrunGrace is how long torchrun waits for its ranks before it kills them, unless it is told otherwise.
const torchrunGrace = 30 * time.Second

// defaults returns the variables that a job gets unless its user has set them.
func defaults(spec Spec) map[string]string {
	// Python's setproctitle would otherwise overwrite the marker.
	variables := map[string]string{"SPT_NOENV": "1"}
	// Python holds its output back when that is not a terminal.
	if spec.Watch.Wanted() {
		variables["PYTHONUNBUFFERED"] = "1"
	}
	if grace := spec.Policy.Grace; grace > torchrunGrace {
		variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = strconv.Itoa(int(math.Ceil(grace.Seconds())))
	}
	return variables
}
