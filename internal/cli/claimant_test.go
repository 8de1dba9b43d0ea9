package cli

import (
	"slices"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestWhichShellsOnlyPassAClaimOn(t *testing.T) {
	for text, want := range map[string]bool{
		"quench claim 7": true,
		"'/opt/my tools/quench' claim 'a;b' 2>&1 || true": true,
		"timeout -k 1 5 quench claim --release":           true,
		"QUENCH_STATE_DIR=$HOME/s quench claim --release": true,
		"cd /work && quench claim $(cat id) || exit 1":    true,
		"quench claim 7 || echo failed":                   true,
		"quench claim 7; python train.py":                 false,
		"quench claim 7 && exec python train.py":          false,
		"quench claim 7; quench claim --release":          false,
		"quench claim 7; echo $(python train.py)":         false,
		". ./worker.sh":      false,
		"quench claim 'open": false,
	} {
		for _, flags := range [][]string{{"-c"}, {"-ec"}, {"-o", "pipefail", "-l", "-c", "--"}} {
			shell := &job.Process{Comm: "bash", Args: slices.Concat([]string{"bash"}, flags, []string{text})}
			if got := shellLineOf(shell).onlyClaims(); got != want {
				t.Errorf("%s %s: got %v", flags, text, got)
			}
		}
	}
}
