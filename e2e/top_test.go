//go:build linux

package e2e

import (
	"fmt"
	"strings"
	"testing"
)

// screen is an 80x24 terminal emulator with quench top in it.
type screen struct{ *box }

func (b *box) top(env ...string) screen {
	b.with(append(env, "SHELL=/bin/sh")...).run("tmux", "-S", "sock", "-f", "/dev/null", "new", "-d", "-x", "80", "-y", "24", "quench top; touch quit").exits(0)
	return screen{b}
}

func (s screen) text(flags ...string) string {
	return s.run(append([]string{"tmux", "-S", "sock", "capture-pane", "-p"}, flags...)...).out
}

func (s screen) shows(text string) {
	s.Helper()
	s.until(text+" on the screen", func() bool { return strings.Contains(s.text(), text) })
}

func (s screen) press(keys ...string) {
	s.run(append([]string{"tmux", "-S", "sock", "send-keys"}, keys...)...).exits(0)
}

func TestTop(t *testing.T) {
	need(t, "tmux")
	asUser(t, func(b *box) {
		b.smi("")
		for _, name := range []string{"train", "old", "eval"} {
			b.in(name).supervise(name, "actor", "hold", "open", "nvidia0")
			b.in(name).pid("ready")
		}
		b.killKeepers("old")
		b.smi(fmt.Sprintf(`lives old && used0=20480 apps='GPU-aaaa, %d, 20480\n'`, b.in("old").pid("ready")))
		s := b.top()
		s.shows("GPU 0  ██████████░░░░░░░░░░ 20.0 GiB of 40.0 GiB")
		s.shows("[tag,marker]")
		text := s.text()
		equal(b, "leftovers come first", strings.Index(text, "> old") < strings.Index(text, "owner: run") && strings.Contains(text, "LEFTOVERS\n> old"), true)
		equal(b, "has colour", strings.Contains(s.text("-e"), "\x1b[31m"), true)

		s.press("w")
		s.shows("none: nothing in the kernel")
		s.press("q", "Space", "/", "e", "v", "Enter")
		s.shows("1 job(s)")
		s.press("Space", "c")
		s.shows(": 1 process would be stopped") // not the marked job that the filter hides
		s.press("n", "/", "BSpace", "BSpace", "Enter")
		s.shows("3 job(s), 2 marked")
		b.in("eval").wantAlive()
		s.press("c")
		s.shows("would be stopped")
		s.press("y")
		s.shows("gone: 2 jobs")
		b.in("eval").wantGone()
		b.in("old").wantGone()
		b.in("train").wantAlive()
		s.press("q", "q")
		b.until("top to quit", func() bool { return b.exists("quit") })
		b.quench("cancel", "train").exits(0)
		b.quench("top").exits(2).says("terminal")
	}, twoGPUs()...)
}

func TestTopShowsOthersHoldersAndFrees(t *testing.T) {
	need(t, "tmux", "python3")
	asRoot(t, func(b *box) {
		script := b.gpuJobs()
		user, bystanders := b.bystanders(script)
		colleague := b.in("colleague")
		colleague.start("python3", script, "alone")
		colleague.pid("ready0")
		mine := user.in("mine")
		trainer := mine.start("python3", script, "loaders")
		mine.pid("ready0")
		trainer.kill()
		s := user.top()
		s.shows("ORPHANS\n> pid:")
		s.shows("other users' jobs")
		s.shows("0% busy")
		s.press("Space")
		s.shows("ORPHANS\n *pid:")
		s.press("?")
		s.shows("move down")
		s.press("q", "f")
		s.shows("3 processes would be stopped")
		s.press("y")
		s.shows("3 processes stopped")
		mine.wantGone()
		for _, kept := range append(bystanders, colleague) {
			kept.wantAlive()
		}
		s.press("q", "q")
		b.until("top to quit", func() bool { return b.exists("quit") })
	}, twoGPUs()...)
}

func TestTopWithAHungDriverAndNoColour(t *testing.T) {
	need(t, "tmux")
	asUser(t, func(b *box) {
		b.smi("exec sleep 1000")
		s := b.top("NO_COLOR=1", "QUENCH_DRIVER_TIMEOUT=1h")
		s.shows("no jobs")
		b.supervise("late", "actor", "count", "got")
		s.shows("> late")
		equal(b, "has styles", strings.Contains(s.text("-e"), "\x1b["), false)
		s.press("q")
		b.until("top to quit", func() bool { return b.exists("quit") })
		b.quench("cancel", "late").exits(0)
	}, twoGPUs()...)
}

func TestHelpOpensWithAnExampleAndNamesComplete(t *testing.T) {
	asUser(t, func(b *box) {
		for _, command := range strings.Fields("-h free run cancel kill ls show gpu top sweep watch why doctor recover completion help") {
			equal(b, command, strings.HasPrefix(b.quench(command, "--help").exits(0).out, "Example:\n  "), true)
		}
		b.quench("stop", "train").exits(2).says("cancel")
		b.quench("help", "nope").exits(2)
		b.quench("help", "cancel").exits(0).says("quench cancel train")
		b.quench("completion", "tcsh").exits(2).says("bash, zsh or fish")
		b.quench("completion", "bash").exits(0).says("__start_quench")
		b.quench("__complete", "sweep", "--only", "").says("slurm\n")
		b.with("PBS_JOBID=45.srv", "PBS_JOBCOOKIE=1").start("actor", "count", "pbs")
		b.pid("pbs.ready")
		b.quench("__complete", "cancel", "").says("pbs:45.srv\n")
		b.quench("cancel", "45").exits(3).says("did you mean pbs:45.srv?")
		b.quench("cancel", "row:runs/7").exits(3).says("--db")
		b.quench("kill", "python", "train.py").exits(2).says("quench kill 'python train.py'")
		b.quench("why", "1").exits(0).omits("quench cancel")
		b.quench("cancle").exits(2).says("cancel")
		b.supervise("train", "actor", "count", "got")
		b.until("the name to complete", func() bool { return strings.HasPrefix(b.quench("__complete", "cancel", "tr").out, "train\n") })
		b.quench("why", "train").exits(0).says("next: quench cancel train@")
		b.quench("cancel", "train").exits(0)
	})
}
