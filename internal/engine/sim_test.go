package engine_test

import (
	"flag"
	"fmt"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/quench-run/quench/internal/job"
)

// maxReports is how many failed seeds each worker prints.
const maxReports = 4

func TestMain(m *testing.M) {
	flag.Int("seeds", 2400, "how many seeds the simulation plays")
	flag.Int("from", 0, "the first of those seeds")
	m.Run()
}

func intFlag(name string) int {
	n, _ := strconv.Atoi(flag.Lookup(name).Value.String())
	return n
}

// eachSeed plays every stride-th seed, each with a clock of its own.
func eachSeed(t *testing.T, stride int, play func(seed uint64) *world) {
	from, workers := intFlag("from"), runtime.GOMAXPROCS(0)
	for worker := range workers {
		t.Run(strconv.Itoa(worker), func(t *testing.T) {
			t.Parallel()
			failures := 0
			for seed := from + worker*stride; seed < from+intFlag("seeds") && failures < maxReports; seed += workers * stride {
				var w *world
				synctest.Test(t, func(*testing.T) { w = play(uint64(seed)) })
				if len(w.violations) > 0 {
					failures++
					t.Errorf("seed %d: %s\nTo play it again: go test ./internal/engine -from %[1]d -seeds 1\n%[3]s",
						seed, strings.Join(w.violations, "; "), w.history)
				}
			}
		})
	}
}

// The real engine keeps its promises on a machine that knows the truth.
func TestSimulation(t *testing.T) { eachSeed(t, 1, play) }

func TestAJobHasOneOutcomeHoweverItIsSelected(t *testing.T) {
	ways := []func(*command, *truth) job.Outcome{
		func(c *command, j *truth) job.Outcome {
			return c.cancel(job.Selection{Env: new(rowVar + "=" + rowID)}, j)
		},
		func(c *command, j *truth) job.Outcome { return c.cancel(job.Selection{Jobs: []string{j.id}}, j) },
		func(c *command, j *truth) job.Outcome {
			c.setStatus(rowID, job.Ended)
			return c.sweep(j)
		},
	}
	eachSeed(t, 8, func(seed uint64) (w *world) {
		var outcomes []job.Outcome
		for _, way := range ways {
			w = newWorld(seed, false)
			j := w.startAttempt()
			w.sleep(commandsFrom)
			outcomes = append(outcomes, way(w.command(alice, "the only", false, false), j))
			if outcomes[0] != outcomes[len(outcomes)-1] {
				w.fail(fmt.Sprint("by --env, by row and by sweep, the outcomes are ", outcomes))
			}
			w.halt()
			if len(w.violations) > 0 {
				break
			}
		}
		return w
	})
}
