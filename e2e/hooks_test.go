//go:build linux

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
)

func TestAWatchRunsItsHooksAfterAnotherQuenchsCancel(t *testing.T) {
	asRoot(t, func(root *box) {
		b := root.nobody()
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'running', NULL), (2, 'running', NULL), (3, 'running', NULL)")
		b.must(os.Chmod(b.path("runs.db"), 0o666))
		table := []string{"--db", b.path("runs.db"), "--table", "runs", "--match", "env:RUN_ID"}
		teardown := "echo $QUENCH_RUN_NAME >> " + b.write("teardowns", "")
		b.must(os.Chmod(b.path("teardowns"), 0o666))
		jobs := map[string]*proc{}
		for _, id := range []string{"1", "2", "3"} {
			jobs[id] = b.with("RUN_ID="+id).start("sleep", "100"+id)
			b.await("sleep 100" + id)
		}
		w := root.start(slices.Concat([]string{"quench", "watch", "--user", "all", "--interval", "100ms", "--teardown", teardown}, table)...)
		root.untilHas(w.err, "jobs=3")
		w.signal(syscall.SIGSTOP)
		b.quench(slices.Concat([]string{"cancel", "1", "--teardown", teardown}, table)...).exits(0)
		jobs["3"].kill()
		b.quench(append([]string{"cancel", "2"}, table...)...).exits(0)
		w.signal(syscall.SIGCONT)
		b.untilHas("teardowns", "2\n")
		w.stop()
		equal(b, "teardowns", b.read("teardowns"), "1\n2\n")
	})
}

func TestATeardownWaitsForAStrayWhoeverStopsTheJob(t *testing.T) {
	asUser(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'running', NULL)")
		table := []string{"--db", "runs.db", "--table", "runs", "--match", "env:RUN_ID"}
		b.with("RUN_ID=1").start("sh", "-c", "sh -c 'env -i sleep 1001 & until [ -e go ]; do sleep 0.01; done'; sleep 1002")
		stray := b.await("sleep 1001")
		watch := slices.Concat([]string{"quench", "watch", "--interval", "100ms", "--announce", "--teardown", "echo $QUENCH_OUTCOME >> teardowns"}, table)
		w := b.start(watch...)
		b.untilHas(w.err, "jobs=1")
		b.write("go", "")
		b.untilHas(w.err, "no longer matches")

		cancel := slices.Concat([]string{"cancel", "1"}, table)
		b.quench(cancel...).exits(1).says(fmt.Sprint("--pid ", stray))
		b.until("the failed stop", func() bool { return strings.Contains(b.quench("fleet", "--db", "runs.db").out, "unverified") })
		b.quench(append([]string{"sweep", "--yes"}, table...)...).exits(1)
		equal(b, "a teardown has run", b.exists("teardowns"), false)

		w.stop()
		w = b.start(watch...)
		b.untilHas(w.err, "following a table")
		b.quench("cancel", "--pid", fmt.Sprint(stray)).exits(0)
		b.untilHas("teardowns", "gone")
		b.until("the receipt to be revised", func() bool { return b.quench(cancel...).code == 0 })
		w.stop()
		equal(b, "teardowns", b.read("teardowns"), "gone\n")
	})
}

func TestAWatchTearsDownARowWhoseRunIsSlowToEnd(t *testing.T) {
	asUser(t, func(b *box) {
		b.sqlite("runs.db", "INSERT INTO runs VALUES (1, 'running', NULL)")
		table := []string{"--db", "runs.db", "--table", "runs", "--match", "env:RUN_ID"}
		b.with("RUN_ID=1").start("sh", "-c", "quench run --teardown 'echo began > slow; until [ -e go ]; do sleep 0.01; done' sleep 1001; :")
		b.await("sleep 1001")
		w := b.start(slices.Concat([]string{"quench", "watch", "--interval", "100ms", "--teardown", "echo row >> teardowns"}, table)...)
		b.untilHas(w.err, "jobs=1")
		w.signal(syscall.SIGSTOP)
		cancel := b.start(slices.Concat([]string{"quench", "cancel", "1"}, table)...)
		b.untilHas("slow", "began")
		w.signal(syscall.SIGCONT)
		b.untilHas(w.err, "msg=stopping")
		b.write("go", "")
		cancel.wait().exits(0)
		b.untilHas("teardowns", "row")
		w.stop()
	})
}
