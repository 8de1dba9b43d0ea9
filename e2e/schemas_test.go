//go:build linux

package e2e

import (
	"slices"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

// stage gives a schema a cancelled row 7 with a job, and returns the flags that name them.
func (d *database) stage(schema, parameter string) (sim *box, flags []string) {
	d.exec("CREATE SCHEMA IF NOT EXISTS "+schema,
		"CREATE TABLE IF NOT EXISTS "+schema+".runs (id INTEGER, status TEXT)",
		"INSERT INTO "+schema+".runs VALUES (7, 'cancelled')")
	variable := "ID_IN_" + schema
	flags = []string{
		"--db", d.URL + parameter, "--table", "runs", "--match", "env:" + variable,
		"--teardown", "echo " + schema + " >> " + d.path("teardown"), "--yes",
	}
	return d.with(variable + "=7").simulator(""), flags
}

// leaveUnfinished has a quench begin to stop a job, and die.
func (d *database) leaveUnfinished(quench string, sim *box, flags []string) {
	sweep := d.start(slices.Concat([]string{quench, "sweep", "--grace", "1h"}, flags)...)
	sim.untilHas("got", "TERM")
	d.until("the intent", func() bool { return d.sh(`grep -q members state/box/owed/*.json`).code == 0 })
	sweep.kill()
}

func TestTheLikeNamedTablesOfTwoSchemasShareNoStop(t *testing.T) {
	onDatabase(t, "postgres", func(d *database) {
		kept, keptFlags := d.stage("public", "")
		d.leaveUnfinished("quench", kept, keptFlags)
		for _, c := range [][2]string{
			{"a", "?schema=a"}, {"b", "?currentSchema=b"}, {"c", "?search_path=c,public"},
			{"d", "?options=-c%20search_path%3Dd"}, {"e", "?schema=e&pgbouncer=true"},
		} {
			sim, flags := d.stage(c[0], c[1])
			d.quench(append([]string{"cancel", "7", "--now", "--json"}, flags...)...).exits(0).receipt(job.Gone)
			sim.wantGone()
			kept.wantAlive()
		}
		d.quench(append([]string{"sweep", "--now"}, keptFlags...)...).exits(0)
		kept.wantGone()
		equal(d.box, "teardowns", d.read("teardown"), "a\nb\nc\nd\ne\npublic\n")
	})
}

func TestAReleasesStopsInASchemaAreTakenOver(t *testing.T) {
	forEachRelease(t, func(t *testing.T, old string) {
		onDatabase(t, "postgres", func(d *database) {
			sim, flags := d.stage("dev", "?schema=dev")
			d.leaveUnfinished(old, sim, flags)
			// Only the release's record now says that the row is owed its teardown.
			d.must(syscall.Kill(sim.pid("got.ready"), syscall.SIGKILL))
			sim.untilGone()
			for range 2 {
				d.quench(append([]string{"sweep"}, flags...)...).exits(0)
				equal(d.box, "teardowns", d.read("teardown"), "dev\n")
			}

			// A stop that the release has finished still protects what has started since.
			d.exec("INSERT INTO dev.runs VALUES (8, 'cancelled')")
			d.with("ID_IN_dev=8").simulator("")
			d.run(slices.Concat([]string{old, "sweep", "--grace", "200ms"}, flags)...).exits(0)
			d.untilNextTick()
			plot := d.with("ID_IN_dev=8").simulator("")
			d.quench(append([]string{"sweep"}, flags...)...).exits(0).says("started after its job was stopped")
			plot.wantAlive()
		})
	})
}
