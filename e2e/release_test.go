//go:build linux

package e2e

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
	"github.com/quench-run/quench/internal/skips"
)

// releases are the commits that this quench must stay compatible with.
func releases() []string { return []string{"17af689"} }

// currentBuild is the path of the quench under test.
func currentBuild() string { return filepath.Join(os.Getenv(binVar), "quench") }

// releaseBuild is the path of a release's quench. TestMain removes it with the other programs.
func releaseBuild(commit string) string { return filepath.Join(os.Getenv(binVar), commit, "quench") }

// forEachRelease runs body as a subtest for each release, with the path of its quench.
func forEachRelease(t *testing.T, body func(t *testing.T, old string)) {
	t.Helper()
	// Tests take turns until they call Parallel, so no two of them build at once.
	if os.Getenv(insideVar) == "" {
		for _, commit := range releases() {
			buildRelease(t, commit)
		}
	}
	t.Parallel()
	for _, commit := range releases() {
		t.Run(commit, func(t *testing.T) { body(t, releaseBuild(commit)) })
	}
}

// buildRelease builds a release, unless an earlier test has.
func buildRelease(t *testing.T, commit string) {
	t.Helper()
	if _, err := os.Stat(releaseBuild(commit)); err == nil {
		return
	}
	unpack := exec.Command("tar", "-x")
	unpack.Stdin = bytes.NewReader(skips.Archive(t, commit))
	build := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s -w",
		"-o", releaseBuild(commit), "./cmd/quench")
	build.Env = append(os.Environ(), "CGO_ENABLED=0", "GOWORK=off")
	source := t.TempDir()
	for _, cmd := range []*exec.Cmd{unpack, build} {
		cmd.Dir = source
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("build release %s: %s: %v\n%s", commit, cmd.Args[0], err, out)
		}
	}
}

// superviseWith is supervise, with another build of quench.
func (b *box) superviseWith(quench, name string, args ...string) *proc {
	run := []string{quench, "run", "--name", name, "--grace", "300ms", "--teardown", logTeardown}
	return b.start(slices.Concat(run, args)...)
}

// commandsOf returns the commands that a release lists in its help.
func (b *box) commandsOf(quench string) (commands []string) {
	b.Helper()
	_, section, _ := strings.Cut(b.run(quench, "--help").exits(0).out, "\nCommands:\n")
	section, _, _ = strings.Cut(section, "\n\n")
	for line := range strings.Lines(section) {
		commands = append(commands, strings.Fields(line)[0])
	}
	return commands
}

// flagsOf maps each flag in the help of a command to its shorthand, or to "".
func (b *box) flagsOf(command ...string) map[string]string {
	b.Helper()
	command = append(command, "--help")
	if command[0] == currentBuild() {
		command = append(command, "-v")
	}
	section := b.run(command...).exits(0).out
	flags := map[string]string{}
	for _, match := range regexp.MustCompile(`(?m)^  (?:(-\w), |    )(--[\w-]+)`).FindAllStringSubmatch(section, -1) {
		flags[match[2]] = match[1]
	}
	equal(b, fmt.Sprint("the shorthand of --help in ", command), flags["--help"], "-h")
	return flags
}

func TestAReleasesCommandsAndFlagsStillExist(t *testing.T) {
	forEachRelease(t, func(t *testing.T, old string) {
		asUser(t, func(b *box) {
			compare := func(command ...string) {
				current := b.flagsOf(append([]string{currentBuild()}, command...)...)
				for flag, shorthand := range b.flagsOf(append([]string{old}, command...)...) {
					now, exists := current[flag]
					switch {
					case !exists:
						b.Errorf("quench %v has lost %s", command, flag)
					case shorthand != "" && now != shorthand:
						b.Errorf("quench %v: the shorthand of %s was %s, and is %q", command, flag, shorthand, now)
					}
				}
			}
			compare()
			commands := b.commandsOf(old)
			equal(b, "the release lists cancel", slices.Contains(commands, "cancel"), true)
			for _, command := range commands {
				b.run(currentBuild(), "--help").says("\n  " + command + " ")
				compare(command)
			}
		})
	})
}

// inBothDirections runs body with the release as the first quench, and then with the current build as the first.
func inBothDirections(t *testing.T, body func(t *testing.T, first, second string)) {
	t.Helper()
	forEachRelease(t, func(t *testing.T, old string) {
		t.Parallel()
		t.Run("old then new", func(t *testing.T) { body(t, old, currentBuild()) })
		t.Run("new then old", func(t *testing.T) { body(t, currentBuild(), old) })
	})
}

func TestRecordsOpenAcrossReleases(t *testing.T) {
	inBothDirections(t, func(t *testing.T, writer, reader string) {
		asUser(t, func(b *box) {
			b.superviseWith(writer, "exited", "sh", "-c", "exit 3").wait().exits(3)
			b.superviseWith(writer, "matched", "--fail-on", "NaN", "sh", "-c", "echo NaN; sleep 1000").wait().exits(124)
			run := b.superviseWith(writer, "cancelled", "actor", "count", "got")
			b.pid("got.ready")
			b.run(writer, "cancel", "cancelled").exits(0)
			run.wait().exits(143)
			b.untilNoQuench()
			teardowns := b.read("teardown")

			listing := b.run(reader, "ls", "-a", "--json").exits(0)
			equal(b, "warnings", listing.err, "")
			var endings []string
			for _, row := range decode[report.JobList](listing).Jobs {
				equal(b, "the verdict on "+row.Name, row.Verdict, job.Ended)
				endings = append(endings, fmt.Sprintf("%s %s %d\n", row.Name, *row.Reason, *row.ExitCode))
			}
			equal(b, "the endings", strings.Join(endings, ""), teardowns)

			for name, stopped := range map[string]bool{"exited": false, "matched": true, "cancelled": true} {
				detail := decode[report.JobDetail](b.run(reader, "show", "--json", name).exits(0))
				equal(b, "the outcome of "+name, detail.Receipt.Outcome, job.Gone)
				equal(b, "the receipt of "+name+" lists a process", len(detail.Receipt.Stopped) > 0, stopped)
				equal(b, "the teardown of "+name, detail.Teardown.Command, logTeardown)
				equal(b, "the exit code of that teardown", *detail.Teardown.ExitCode, 0)
				b.run(reader, "cancel", name).exits(0)
			}
			b.run(reader, "sweep", "--yes").exits(0)
			equal(b, "teardowns", b.read("teardown"), teardowns)
		})
	})
}

func TestALiveRunIsCancelledAcrossReleases(t *testing.T) {
	inBothDirections(t, func(t *testing.T, supervisor, canceller string) {
		asUser(t, func(b *box) {
			run := b.superviseWith(supervisor, "t", "actor", "launch", "env-i")
			b.pid("ready")
			b.run(canceller, "sweep", "--yes").exits(0)
			b.wantAlive()
			detail := decode[report.JobDetail](b.run(canceller, "show", "--json", "t").exits(0))
			equal(b, "verdict", detail.Verdict, job.Wanted)

			receipt := b.run(canceller, "cancel", "--json", "t").exits(0).receipt(job.Gone)
			equal(b, "processes stopped", len(receipt.Stopped), 2)
			b.wantGone()
			run.wait().exits(143)
			b.untilNoQuench()
			equal(b, "teardown", b.read("teardown"), "t cancelled 143\n")
		})
	})
}

func TestAReleasesOrphanedRunIsCancelled(t *testing.T) {
	forEachRelease(t, func(t *testing.T, old string) {
		asBoth(t, func(b *box) {
			b.superviseWith(old, "t", "actor", "launch", "env-i")
			b.pid("ready")
			b.killKeepers("t")
			b.wantAlive()
			equal(b, "a leftover", b.show("t").Leftover, true)

			b.quench("cancel", "--json", "t").exits(0).receipt(job.Gone)
			b.wantGone()
			b.quench("cancel", "t").exits(0)
			b.run(old, "sweep", "--yes").exits(0)
			equal(b, "teardown", b.read("teardown"), "t cancelled 143\n")
		})
	})
}

func TestAStopThatAReleaseLeftUnfinishedIsFinished(t *testing.T) {
	forEachRelease(t, func(t *testing.T, old string) {
		onDatabase(t, "sqlite", func(d *database) {
			d.exec("CREATE TABLE log (id, outcome)")
			d.set(1, "'cancelled'")
			d.set(2, "'cancelled'")
			survives, dies := d.simulator("1"), d.simulator("2")
			hooks := []string{"--teardown", logTeardown, "--on-stopped", "INSERT INTO log VALUES (:id, :outcome)"}
			sweep := d.start(slices.Concat([]string{old}, d.args("sweep", "--yes", "--grace", "1h"), hooks)...)
			survives.untilHas("got", "TERM")
			dies.untilHas("got", "TERM")
			d.until("both intents", func() bool {
				return strings.Count(d.sh("cat state/box/owed/*.json").out, `"members"`) == 2
			})
			sweep.kill()
			// Only the release's record now says that row 2 is owed its hooks.
			d.must(syscall.Kill(dies.pid("got.ready"), syscall.SIGKILL))
			dies.untilGone()

			for range 2 {
				d.sweep(hooks...).exits(0)
				survives.wantGone()
				equal(d.box, "teardowns", d.sh("sort teardown").out, "1 cancelled 143\n2 cancelled 143\n")
				reports := d.cell("SELECT group_concat(id || ' ' || outcome, ', ' ORDER BY id) FROM log")
				equal(d.box, "reports", reports, "1 gone, 2 gone")
			}
		})
	})
}

func TestNodesTalkAcrossReleases(t *testing.T) {
	need(t, "sshd", "ssh")
	inBothDirections(t, func(t *testing.T, head, node string) {
		asRoot(t, func(b *box) {
			b.cluster(1)
			// A node falls back to the head's own build, so each step checks that this one answered.
			b.program("remote", fmt.Sprintf(`touch %s; exec %s "$@"`, b.path("answered"), node))
			b = b.with("QUENCH_REMOTE_BIN=" + b.path("bin/remote"))
			onNodes := func(args ...string) []string {
				return slices.Concat([]string{head}, args, []string{"--hostfile", "hosts"})
			}
			ask := func(args ...string) result {
				b.Helper()
				r := b.run(onNodes(args...)...).exits(0)
				b.must(os.Remove(b.path("answered")))
				return r
			}
			confirm := func(args ...string) {
				b.Helper()
				term := b.terminal(onNodes(args...)...)
				term.shows("[y/N]")
				b.must(os.Remove(b.path("answered")))
				term.press("y\n")
				if code := term.wait().code; code != 0 {
					b.Fatalf("%q exited with %d\n%s", args, code, b.read(term.screen))
				}
				b.must(os.Remove(b.path("answered")))
			}
			// start runs a job on n1, in a folder of its own.
			start := func(name, launcher string) *box {
				dir := b.in(name)
				dir.on("n1", launcher+" actor launch setsid").pid("ready")
				return dir.in("n1")
			}
			bystander := start("bystander", "RUN_ID=9")

			run := start("run", node+" run --name far --teardown "+job.ShellQuote(logTeardown))
			listed := decode[report.JobList](ask("ls", "--json")).Jobs
			equal(b, "jobs listed", len(listed), 1)
			equal(b, "the job", listed[0].Name+" on "+listed[0].Host, "far on n1")
			ask("cancel", "--json", "--dry-run", "far").receipt(job.Planned)
			run.wantAlive()
			equal(b, "nodes", len(ask("cancel", "--json", "far").receipt(job.Gone).Nodes), 2)
			run.wantGone()
			equal(b, "teardown", run.read("teardown"), "far cancelled 143\n")

			here, there := b.in("here"), start("there", "RUN_ID=1")
			here.with("RUN_ID=1").start("actor", "launch", "setsid")
			here.pid("ready")
			confirm("cancel", "--env", "RUN_ID=1")
			here.wantGone()
			there.wantGone()

			b.sqlite("r.db", "INSERT INTO runs (id, status) VALUES (2, 'cancelled'), (3, 'cancelled'), (9, 'running')")
			sweep := []string{"sweep", "--db", "r.db", "--table", "runs", "--match", "env:RUN_ID"}
			unasked := start("unasked", "RUN_ID=2")
			ask(slices.Concat(sweep, []string{"--yes", "--json"})...).receipt(job.Gone)
			unasked.wantGone()
			confirmed := start("confirmed", "RUN_ID=3")
			confirm(sweep...)
			confirmed.wantGone()
			bystander.wantAlive()
		})
	})
}
