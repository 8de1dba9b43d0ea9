package attribute

import (
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestOnlyALauncherThatRetriesStandsForItsScript(t *testing.T) {
	for command, want := range map[string]bool{
		"python /env/bin/torchrun --max-restarts 3 src/train.py --run-id 5": true,
		"python -m torch.distributed.run train.py":                          true,
		"python /env/bin/accelerate launch train.py":                        true,
		"python /env/bin/torchrun plot.py --source train.py":                false,
		"python /env/bin/torchrun --help":                                   false,
		"mpirun python train.py":                                            false,
		"vim train.py":                                                      false,
	} {
		if got := Relaunches(&job.Process{Args: strings.Fields(command)}, "train.py"); got != want {
			t.Errorf("%s: got %v", command, got)
		}
	}
}
