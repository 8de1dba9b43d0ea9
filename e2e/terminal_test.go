//go:build linux

package e2e

import (
	"io"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/creack/pty"
)

// terminal is a real pty, with all that appears on it kept in a file.
type terminal struct {
	*proc
	keys   *os.File
	screen string
}

func (b *box) terminal(args ...string) *terminal {
	keys, tty, err := pty.Open()
	b.must(err)
	defer tty.Close()
	b.must(pty.Setsize(keys, &pty.Winsize{Rows: 24, Cols: 80}))
	screen, err := os.CreateTemp(b.dir, "screen")
	b.must(err)
	go func() { _, _ = io.Copy(screen, keys) }()
	cmd := b.with("TERM=xterm", "PS1=$ ").command(args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr.Setctty = tty, tty, tty, true
	return &terminal{proc: b.launch(cmd), keys: keys, screen: screen.Name()}
}

func (t *terminal) press(keys string) {
	_, err := t.keys.WriteString(keys)
	t.b.must(err)
}

func (t *terminal) shows(text string) {
	t.b.Helper()
	t.b.untilHas(t.screen, text)
}

const ctrlC, ctrlZ = "\x03", "\x1a"

func TestCtrlCReachesTheJobOnceAndASecondOneKills(t *testing.T) {
	asBoth(t, func(b *box) {
		term := b.terminal("quench", "run", "--grace", "1h", "--", "sh", "-c", "setsid -f actor count apart; exec actor count got")
		b.pid("got.ready")
		b.pid("apart.ready")
		term.press(ctrlC)
		term.shows("waiting for actor")
		term.press(ctrlC)
		term.wait().exits(130)
		b.wantGone()
		// The second press may reach the job just before the KILL does.
		equal(b, "the job's signals", strings.Replace(b.read("got"), "INT\nINT\n", "INT\n", 1), "INT\n")
		equal(b, "signals outside the group", b.read("apart"), "TERM\n")
	})
}

func TestCtrlCStartsTheGrace(t *testing.T) {
	asUser(t, func(b *box) {
		term := b.terminal("quench", "run", "--grace", "1s", "--teardown", logTeardown, "--name", "t", "actor", "count", "got")
		b.pid("got.ready")
		term.press(ctrlC)
		term.wait().exits(130)
		equal(b, "signals", b.read("got"), "INT\n")
		equal(b, "teardown", b.read("teardown"), "t signalled 130\n")
	})
}

func TestInteractiveLeavesCtrlCToTheJob(t *testing.T) {
	asUser(t, func(b *box) {
		term := b.terminal("quench", "run", "--interactive", "--grace", "0", "--name", "t", "actor", "count", "got")
		b.pid("got.ready")
		for n := 1; n <= 3; n++ {
			term.press(ctrlC)
			b.untilHas("got", strings.Repeat("INT\n", n))
		}
		equal(b, "state", b.show("t").Why, "running")
		b.quench("cancel", "t").exits(0)
		equal(b, "signals", b.read("got"), "INT\nINT\nINT\n")
	})
}

func TestJobControl(t *testing.T) {
	need(t, "bash")
	asUser(t, func(b *box) {
		term := b.terminal("bash", "--norc", "-i")
		term.press(`quench run --name t -- sh -c 'echo $$ > ready; test -t 0 && while read x; do echo "got-$x"; done'` + "\n")
		main := b.pid("ready")
		term.press(ctrlZ)
		term.shows("Stopped")
		b.until("the job to stop", func() bool { return state(main) == "T" })
		term.press("fg\n")
		b.until("the job to go on", func() bool { return state(main) == "S" })
		term.press("one\n")
		term.shows("got-one")

		term.press(ctrlZ)
		b.until("the job to stop", func() bool { return state(main) == "T" })
		b.quench("cancel", "t").exits(0).says("(TERM)")
	})
}

func TestClosingTheTerminalStopsTheJob(t *testing.T) {
	asUser(t, func(b *box) {
		b.write("job", "quench run --teardown '"+logTeardown+"' actor launch setsid; :")
		term := b.terminal("sh", "job")
		b.pid("ready")
		b.must(term.cmd.Process.Kill()) // the session's leader
		b.untilHas("teardown", "signalled 129")
		b.wantGone()
	})
}

func TestCancelOnATerminalAsksAndShowsItsWait(t *testing.T) {
	asUser(t, func(b *box) {
		worker := b.with("JOB=1").start("actor", "count", "got")
		b.pid("got.ready")
		term := b.terminal("quench", "cancel", "--env", "JOB=1")
		term.shows("would stop " + strconv.Itoa(worker.pid))
		term.press("n\n")
		term.wait().exits(1)
		equal(b, "signals", b.read("got"), "")

		term = b.terminal("quench", "cancel", "--env", "JOB=1", "--grace", "3s")
		term.press("y\n")
		term.shows("s left")
		term.wait().exits(0)
		b.wantGone()
	})
}

func TestCtrlCEndsTheScriptThatRunsQuench(t *testing.T) {
	need(t, "bash")
	asUser(t, func(b *box) {
		term := b.terminal("bash", "-c", `for seed in 1 2; do quench run --name t --teardown '`+logTeardown+`' sh -c 'echo $$ > ready; exec sleep 1000'; done`)
		b.pid("ready")
		term.press(ctrlC)
		term.wait()
		equal(b, "teardowns", b.read("teardown"), "t signalled 130\n")
	})
}

func TestTheTeardownOutlivesTheReaderOfItsOutput(t *testing.T) {
	asUser(t, func(b *box) {
		term := b.terminal("sh", "-c", `quench run --name t --teardown 'echo bundling && echo done > bundle' sh -c 'echo $$ > ready; exec sleep 1000' 2>&1 | cat`)
		b.pid("ready")
		term.press(ctrlC)
		b.untilHas("bundle", "done")
		b.quench("cancel", "t").exits(0)
		equal(b, "the log", b.read(b.show("t").Log), "bundling\n")

		b.sh(`quench run --teardown 'echo still read' sh -c 'kill $PPID; sleep 1000' 2>&1 | cat`).says("still read\n")
	})
}
