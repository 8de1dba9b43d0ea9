package attribute

import (
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestOnlyALauncherThatRetriesStandsForItsWorker(t *testing.T) {
	const torchrun = "python /env/bin/torchrun train.py"
	for name, c := range map[string]struct {
		above    []string
		restarts string
		want     bool
	}{
		"torchrun":          {[]string{torchrun}, "3", true},
		"its module":        {[]string{"python -m torch.distributed.run train.py"}, "3", true},
		"accelerate":        {[]string{"python /env/bin/accelerate launch train.py"}, "1", true},
		"through a script":  {[]string{torchrun, "bash run.sh"}, "3", true},
		"by its flag alone": {[]string{"python /env/bin/torchrun --max-restarts=3 run.py", "driver"}, "", true},
		"without restarts":  {[]string{torchrun}, "0", false},
		"through a timeout": {[]string{torchrun, "bash run.sh", "timeout 1h python train.py"}, "3", true},
		"another launcher":  {[]string{"mpirun python train.py"}, "3", false},
	} {
		var chain []*job.Process
		for i, command := range append(c.above, "python train.py") {
			id := job.ID{PID: 10 + i, Start: uint64(1 + i)}
			chain = append(chain, &job.Process{ID: id, PPID: id.PID - 1, Args: strings.Fields(command)})
		}
		worker := chain[len(chain)-1]
		// Only the launcher's own child is sure to have its variables.
		chain[1].Env = job.Environ(restartsVar + "=" + c.restarts + "\x00")
		if got := Relauncher(worker, job.NewSnapshot(chain)); (got == chain[0]) != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
