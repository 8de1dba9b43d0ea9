package judge

import "github.com/quench-run/quench/internal/job"

// StillStarted reports whether a container runs, and by the start that made it a job's. Once it has
// ended, anyone may start it again. A restart by its policy counts up, and one by hand resets the count.
func StillStarted(start job.Started, now job.ContainerState) bool {
	sameStart := start.Named || start.At == "" || start.At == now.StartedAt || now.Restarts > 0
	return now.Running && !now.Missing && sameStart
}

// Unanswered reports whether a start that a relay has passed on may yet take effect.
func Unanswered(start job.Started, now job.ContainerState) bool {
	return start.At == "" && !start.Named && now.Err == nil && !now.Missing && !now.Running
}
