package cli

import (
	"slices"
	"testing"

	"github.com/spf13/pflag"

	"github.com/quench-run/quench/internal/attribute"
)

// `kill` has a reader of its own for a supervisor's command line, which must know every flag.
func TestKillFindsARunsCommandAfterAnyFlag(t *testing.T) {
	root := new(app).root([]string{"run"})
	run, _, err := root.Find([]string{"run"})
	if err != nil {
		t.Fatal(err)
	}
	run.Flags().AddFlagSet(root.PersistentFlags())
	want := []string{"python", "--size", "nano"}
	run.Flags().VisitAll(func(flag *pflag.Flag) {
		for _, spelling := range []string{"--" + flag.Name, "-" + flag.Shorthand} {
			args := []string{"quench", "run", spelling}
			if flag.NoOptDefVal == "" {
				args = append(args, "tail")
			}
			if _, got := attribute.SplitRun(append(args, want...)); spelling != "-" && !slices.Equal(got, want) {
				t.Errorf("after %s, the command is %q", spelling, got)
			}
		}
	})
}
