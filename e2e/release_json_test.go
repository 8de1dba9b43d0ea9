//go:build linux

package e2e

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// jsonFields maps a path, such as "ls: .jobs[].name", to the JSON types that were seen there.
type jsonFields map[string][]string

func (f jsonFields) add(path string, value any) {
	kind := "null"
	switch value := value.(type) {
	case map[string]any:
		kind = "object"
		for key, field := range value {
			f.add(path+"."+key, field)
		}
	case []any:
		kind = "array"
		for _, element := range value {
			f.add(path+"[]", element)
		}
	case string:
		kind = "string"
	case float64:
		kind = "number"
	case bool:
		kind = "boolean"
	}
	if !slices.Contains(f[path], kind) {
		f[path] = append(f[path], kind)
	}
}

// jsonTour takes one build of quench through scenarios, and keeps the fields that it prints.
type jsonTour struct {
	*box
	build  string
	fields jsonFields
}

func (b *box) tourJSON(name, build string) jsonFields {
	dir := b.in(name)
	tour := jsonTour{box: dir.with("QUENCH_STATE_DIR=" + dir.path("state")), build: build, fields: jsonFields{}}
	tour.runOnAGPU()
	tour.orphanedRun()
	tour.watchedRuns()
	tour.rows()
	tour.strayProcesses()
	tour.untilNoQuench()
	return tour.fields
}

// record runs a command with --json, and files what it prints under the name of this step.
func (t jsonTour) record(step string, code int, args ...string) {
	t.Helper()
	printed := t.run(slices.Concat([]string{t.build}, args, []string{"--json"})...).exits(code)
	t.fields.add(step+": ", decode[any](printed))
}

// startWithDaemon starts a run whose main process holds GPU 0, beside a shared daemon that a stop spares.
func (t jsonTour) startWithDaemon(name string) {
	dir := t.in(name)
	t.program("sccache", "echo $$ > daemon; sleep 1000")
	dir.superviseWith(t.build, name, "sh", "-c", "sccache & exec actor hold deaf nvidia0")
	dir.pid("daemon")
	t.smi(fmt.Sprintf(`lives %s && used0=4000 apps='GPU-aaaa, %d, 4000\n'`, dir.dir, dir.pid("ready")))
}

// stopDaemon ends the daemon of such a run, so that no later step sees it.
func (t jsonTour) stopDaemon(name string) {
	t.run(t.build, "cancel", "--now", "--pid", strconv.Itoa(t.in(name).pid("daemon"))).exits(0)
}

func (t jsonTour) runOnAGPU() {
	t.startWithDaemon("live")
	t.record("ls", 0, "ls")
	t.record("show", 0, "show", "live")
	t.record("gpu", 0, "gpu")
	t.record("why", 0, "why", strconv.Itoa(t.in("live").pid("ready")))
	t.record("cancel --dry-run", 0, "cancel", "--dry-run", "live")
	t.record("cancel", 0, "cancel", "live")
	t.stopDaemon("live")
	t.record("ls -a", 0, "ls", "-a")
	t.record("show of an ended run", 0, "show", "live")
}

func (t jsonTour) orphanedRun() {
	t.startWithDaemon("orphan")
	t.killKeepers("orphan")
	t.record("ls of a leftover", 0, "ls")
	t.record("gpu with a leftover", 0, "gpu")
	t.record("sweep --dry-run", 0, "sweep", "--dry-run")
	t.record("sweep", 0, "sweep", "--yes")
	t.stopDaemon("orphan")

	t.program("dmesg", "true")
	t.smi("used0=9000 used1='[GPU requires reset]'")
	t.record("gpu with faults", 0, "gpu")
	t.record("doctor", 1, "doctor")
	t.smi("")
}

func (t jsonTour) watchedRuns() {
	const script = "echo NaN; exec sleep 1000"
	t.superviseWith(t.build, "matched", "--fail-on", "NaN", "sh", "-c", script).wait().exits(124)
	t.record("show of a matched run", 0, "show", "matched")
	stalled := t.superviseWith(t.build, "stalled", "--stall", "100ms", "--start-within", "1m", "sh", "-c", script)
	stalled.wait().exits(124)
	t.record("show of a stalled run", 0, "show", "stalled")
	t.run(t.build, "run", "--detach", "--restart", "1", "--name", "detached", "sleep", "1000").exits(0)
	t.record("show of a detached run", 0, "show", "detached")
	t.run(t.build, "cancel", "detached").exits(0)
}

func (t jsonTour) rows() {
	t.sqlite("r.db", "INSERT INTO runs (id, status) VALUES (7, 'cancelled')")
	t.simulator("7")
	sweep := []string{"sweep", "--yes", "--now", "--db", "r.db", "--table", "runs", "--match", "env:RUN_ID"}
	t.record("sweep of a settling row", 0, slices.Concat(sweep, []string{"--settle", "1h"})...)
	t.record("sweep of a row", 0, slices.Concat(sweep, []string{"--teardown", "true"})...)
}

func (t jsonTour) strayProcesses() {
	dir := t.in("stray")
	trainer := dir.start("actor", "count", "got", "train.py")
	dir.pid("got.ready")
	pager := t.start("tail", "-f", t.write("train.py.log", ""))
	defer pager.kill()

	outsider := jsonTour{box: t.nobody(), build: t.build, fields: t.fields}
	outsider.record("cancel that is refused", 1, "cancel", "--pid", strconv.Itoa(trainer.pid))
	t.record("kill --dry-run", 0, "kill", "--dry-run", "train.py")
	t.program("ssh", "exit 255")
	hosts := t.write("hosts", "n1\n")
	t.record("ls with a node down", 1, "ls", "--hostfile", hosts)
	t.record("kill with a node down", 1, "kill", "--now", "--hostfile", hosts, "train.py")
	t.start("actor", "idle", "train.py")
	t.record("kill", 0, "kill", "train.py")
}

func TestAReleasesJSONFieldsAreStillPrinted(t *testing.T) {
	forEachRelease(t, func(t *testing.T, old string) {
		asRoot(t, func(b *box) {
			before := b.tourJSON("old", old)
			for _, optional := range []string{
				"cancel: .jobs[].teardown.exit_code", "cancel: .spared[].reason", "sweep: .jobs[].teardown.state",
				"kill: .spared[].pid", "gpu: .gpus[].holders[].memory_bytes", "doctor: .checks[].advice",
				"cancel that is refused: .survivors[].reason", "kill with a node down: .nodes[].error",
				"sweep of a settling row: .settling[]", "show of a stalled run: .receipt.alarm.processes[].state",
			} {
				equal(b, "the release printed "+optional, len(before[optional]) > 0, true)
			}

			now := b.tourJSON("new", currentBuild())
			for _, path := range slices.Sorted(maps.Keys(before)) {
				if len(now[path]) == 0 {
					b.Errorf("%s is no longer printed", path)
					continue
				}
				for _, kind := range before[path] {
					// A null stands for a value that was not known, and has no type to keep.
					if kind != "null" && !slices.Contains(now[path], kind) {
						b.Errorf("%s: the type was %s, and is %s", path, kind, strings.Join(now[path], " or "))
					}
				}
			}
		}, twoGPUs()...)
	})
}
