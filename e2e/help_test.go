//go:build linux

package e2e

import (
	"fmt"
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestHelpIsGroupedAndOtherToolsWordsAreAnswered(t *testing.T) {
	asUser(t, func(b *box) {
		b.quench("--help").exits(0).says("Stop something:\n  free", "When something will not die:\n  why")
		b.quench("cancel", "--help").exits(0).says("Which jobs:\n      --pid", "Other nodes:", "--db").omits("Flags:")
		b.quench("why", "--help").exits(0).omits("--db")
		b.quench("why", "--help", "-v").exits(0).says("--db")
		b.quench("-v").exits(0).says("quench version")
		b.quench("-v", "run", "true").exits(2).says("after the command")
		for word, command := range map[string]string{"ps": "ls", "stop": "cancel", "rm": "cancel", "clean": "free"} {
			b.quench(word, "x").exits(2).says("`quench " + command)
		}
	})
}

func TestTextIsPlainUnlessMoreIsAskedFor(t *testing.T) {
	asUser(t, func(b *box) {
		b.quench("sweep", "--yes").exits(0).says("gone: no leftovers found")
		b.quench("run", "-d", "-n", "t", "sleep", "1000").exits(0)
		b.quench("cancel", "--dry-run", "t").says("planned: t: ").omits("marker")
		b.quench("cancel", "--dry-run", "-v", "t").says("planned: t@", "marker")
		b.quench("cancel", "t").exits(0).omits("\x1b")
		b.quench("show", job.PIDJob(b.start("sleep", "1000").pid)).exits(0).omits("owner")

		b.with("TERM=xterm").terminal("quench", "cancel", "t").shows("\x1b[1;32mgone\x1b[0m: t")
		b.with("TERM=xterm", "NO_COLOR=1").terminal("quench", "cancel", "t").shows("gone: t")
	})
}

func TestNobodyIsToldToSudoAColleaguesJobAway(t *testing.T) {
	asRoot(t, func(b *box) {
		b.nameAccounts()
		theirs := b.user(colleague).start("actor", "idle")
		b.until("it to be theirs", func() bool { return b.read(fmt.Sprintf("/proc/%d/comm", theirs.pid)) == "actor\n" })
		b.user(me).quench("why", fmt.Sprint(theirs.pid)).says("ask colleague").omits("sudo")
		b.user(me).quench("cancel", "--pid", fmt.Sprint(theirs.pid)).exits(1).omits("sudo")
	})
}
