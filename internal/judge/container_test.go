package judge

import (
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestStillStarted(t *testing.T) {
	ours := job.Started{At: "noon"}
	for name, c := range map[string]struct {
		start job.Started
		now   job.ContainerState
		want  bool
	}{
		"the same start":          {ours, job.ContainerState{Running: true, StartedAt: "noon"}, true},
		"restarted by its policy": {ours, job.ContainerState{Running: true, StartedAt: "later", Restarts: 2}, true},
		"started again by hand":   {ours, job.ContainerState{Running: true, StartedAt: "later"}, false},
		"ended":                   {ours, job.ContainerState{StartedAt: "noon"}, false},
		"removed":                 {ours, job.ContainerState{Missing: true}, false},
		"never answered":          {job.Started{}, job.ContainerState{Running: true, StartedAt: "noon"}, true},
		"named by a user":         {job.Started{At: "noon", Named: true}, job.ContainerState{Running: true}, true},
	} {
		if got := StillStarted(c.start, c.now); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
