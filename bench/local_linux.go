package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/report"
)

func stopping() {
	cancel := func(n int) func() time.Duration {
		return func() time.Duration {
			run := crowd("job", n-1, "quench", "run", "--name", "job", "--")
			defer func() { _ = run.Wait() }() // a cancelled run exits with 143
			return timed("quench", "cancel", "job")
		}
	}
	race("`run -- true`", "`timeout 9 true`", 4, 201,
		timing("quench", "run", "--", "true"), timing("timeout", "9", "true"))
	race("one start, and then `true`", "`timeout 9 true`", 0, 201, runFloor, timing("timeout", "9", "true"))
	race("cancel of 10 processes", "`quench --version`", 3, 101, cancel(10), timing("quench", "--version"))
	kill := func(n int) func() time.Duration {
		return func() time.Duration {
			job := crowd("job", n-1)
			defer func() { _ = job.Wait() }()
			return timed("quench", "kill", "actor crowd")
		}
	}
	race("`kill` of 64 processes", "of one", 2, 21, kill(64), kill(1))

	must(unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
	killGroup := func() time.Duration {
		group := crowd("job", 999).Process.Pid
		began := time.Now()
		must(syscall.Kill(-group, syscall.SIGKILL))
		reapGroup(group)
		return time.Since(began)
	}
	race("cancel of 1,000 processes, to verified gone", "`killpg` until reaped", 1.5, 21, cancel(1000), killGroup)
	race("one start, reading the 1,000, and `killpg`", "`killpg` until reaped", 0, 21, cancelFloor, killGroup)
}

// cost is a command's median time, and its peak memory in MiB.
func cost(args ...string) (time.Duration, float64) {
	peak, _ := strconv.ParseFloat(outputOf(append([]string{"actor", "peak"}, args...)...), 64)
	return medians(9, timing(args...))[0], peak / 1024
}

// growth prints how time and memory grow when grow has made the work ten times larger.
func growth(work string, grow func(), args ...string) {
	smallTime, smallMemory := cost(args...)
	grow()
	largeTime, largeMemory := cost(args...)
	ratio(work+": time", largeTime, "a tenth as many", smallTime, 10)
	ours := fmt.Sprintf("%.0f MiB", largeMemory)
	beside := fmt.Sprintf("a tenth as many: %.0f MiB", smallMemory)
	row(work+": memory", ours, beside, largeMemory/smallMemory, 10, "×")
}

func scanning() {
	timed("quench", "run", "--name", "old", "true")
	paths := glob("state/*/old@*")
	record, err := os.ReadFile(paths[0])
	must(err)
	id, _, _ := strings.Cut(filepath.Base(paths[0]), "+")
	copies := func(n int) {
		for i := range n {
			name := fmt.Sprint("old@", i)
			path := strings.Replace(paths[0], id, name, 1)
			must(os.WriteFile(path, []byte(strings.ReplaceAll(string(record), id, name)), 0o600))
		}
	}
	copies(1000)
	growth("`ls -a` of 10,000 records", func() { copies(10000) }, "quench", "ls", "-a")
	must(os.RemoveAll("state"))

	start("needle", "actor", "idle", "needle.py")
	run := crowd("job", 500, "quench", "run", "--name", "job", "--")
	growth("`ls` of a job of 5,000 processes", func() {
		timed("quench", "cancel", "job")
		_ = run.Wait() // a cancelled run exits with 143
		crowd("job", 5000, "quench", "run", "--name", "job", "--")
	}, "quench", "ls")
	timed("quench", "cancel", "job")
	crowd("crowd", 5000)
	race("`kill --dry-run STRING` among 5,000", "`pgrep -f`", 0.1, 21,
		timing("quench", "kill", "--dry-run", "needle.py"), timing("pgrep", "-f", "needle.py"))
	race("one start, and reading 5,000 command lines", "`pgrep -f`", 0, 21,
		scanFloor, timing("pgrep", "-f", "needle.py"))
	race("`ls` among 5,000", "`ps aux`", 0.5, 11, timing("quench", "ls"), timing("ps", "aux"))
}

func holders() {
	const script = "#!/bin/sh\necho >> queries\nsleep ${DRIVER_TAKES:-0}\n" +
		"case $1 in --query-gpu*) echo '0, GPU-a, 0000:07:00.0, 0, 40960, 0, A100'; esac\n"
	must(os.WriteFile("nvidia-smi", []byte(script), 0o755))
	holder := start("holder", "actor", "hold", "open", "nvidia0")
	outputOf("sh", "-c", "until [ -e holder/ready ]; do sleep 0.01; done")
	race("`gpu` with a driver that takes 0.3 s", "one query", 1.2, 5,
		timing("env", "DRIVER_TAKES=0.3", "quench", "gpu"), timing("env", "DRIVER_TAKES=0.3", "nvidia-smi"))
	perReading := queriesOf("quench", "gpu")
	// One reading is from before the stop.
	verifying := queriesOf("quench", "cancel", "--pid", strconv.Itoa(holder.Process.Pid))/perReading - 1
	row("readings that verify a job which freed everything", "", "", verifying, 1, "")

	start("other", "actor", "hold", "open", "nvidia0")
	crowd("crowd", 5000)
	race("`gpu` among 5,000", "`fuser`", 1.2, 7, timing("quench", "gpu"), timing("fuser", "/dev/nvidia0"))
	race("`free --dry-run` among 5,000", "`fuser`", 1, 7,
		timing("quench", "free", "--dry-run"), timing("fuser", "/dev/nvidia0"))
}

// queriesOf counts how often a command runs nvidia-smi.
func queriesOf(args ...string) float64 {
	must(os.RemoveAll("queries"))
	timed(args...)
	queries, err := os.ReadFile("queries")
	must(err)
	return float64(len(queries))
}

func output() {
	const line = "epoch 3 step 12345 loss 0.123456 lr 3e-4 Current throughput 1234.5 samples/s\n"
	must(os.WriteFile("log", []byte(strings.Repeat(line, 2<<20)), 0o644))
	race("154 MiB of output, with a literal `--fail-on`", "through `cat`", 2, 7,
		timing("sh", "-c", "quench run --fail-on 'CUDA error' -- cat log | cat >/dev/null"),
		timing("sh", "-c", "cat log | cat | cat >/dev/null"))
	scripts := map[string]string{"output": "echo CUDA error", "a followed file": "echo CUDA error >> followed"}
	for work, script := range scripts {
		took := medians(11, func() time.Duration {
			run := command(".", "quench", "run", "--fail-on", "CUDA error", "--follow", "followed", "--", "sh", "-c",
				"trap 'echo TERM; exit' TERM; sleep 9 & echo ready; read x; "+script+"; wait")
			in, _ := run.StdinPipe() // these fail only after Start
			out, _ := run.StdoutPipe()
			must(run.Start())
			defer func() { _ = run.Wait() }() // after a match, the run exits with 124
			lines := bufio.NewScanner(out)
			lines.Scan()
			time.Sleep(30 * time.Millisecond)
			began := time.Now()
			fmt.Fprintln(in)
			for lines.Scan() && lines.Text() != "TERM" {
				continue
			}
			return time.Since(began)
		})[0]
		row("from a match in "+work+" to TERM", "", "", took.Seconds()*1000, 50, " ms")
	}
}

func keepersOf(name string) (supervisor, guard int) {
	var row report.JobRow
	must(json.Unmarshal([]byte(outputOf("quench", "show", "--json", name)), &row))
	return *row.Supervisor, *row.Guard
}

func atRest() {
	must(os.Mkdir("logs", 0o755))
	for i := range 1000 {
		must(os.WriteFile(fmt.Sprintf("logs/%d.log", i), []byte("started\n"), 0o644))
	}
	crowd("crowd", 2000)
	start(".", "quench", "run", "--name", "idle", "sleep", "100000")
	followingRun := start(".", "quench", "run", "--fail-on", "error", "--follow", "logs/*.log", "sleep", "100000")
	follower := followingRun.Process.Pid
	start(".", "env", "RUN_ID=1", "sleep", "100000")
	watch := start(".", "quench", "watch", "--match", "env:RUN_ID", "--status-command", "echo 1 running").Process.Pid
	time.Sleep(5 * time.Second)
	supervisor, guard := keepersOf("idle")
	switchesOf := func(pid int) float64 {
		return total(fmt.Sprintf("/proc/%d/task/*/status", pid), "voluntary_ctxt_switches:")
	}
	switches := func() float64 { return switchesOf(supervisor) + switchesOf(guard) }
	wakeUps := switches()
	watching := cpuSeconds(watch)
	following := cpuSeconds(follower)
	time.Sleep(30 * time.Second)
	midway := privateMiB(watch)
	time.Sleep(30 * time.Second)
	row("supervisor and guard at rest: private memory", "", "", privateMiB(supervisor)+privateMiB(guard), 8, " MiB")
	row("supervisor and guard at rest: wake-ups in a minute", "", "", switches()-wakeUps, 10, "")
	row("following 1,000 idle files: share of a core", "", "", (cpuSeconds(follower)-following)/0.6, 1, "%")
	row("idle `watch` beside 2,000 processes: share of a core", "", "", (cpuSeconds(watch)-watching)/0.6, 1, "%")
	ours := fmt.Sprintf("%.1f MiB", privateMiB(watch))
	beside := fmt.Sprintf("after 35 s: %.1f MiB", midway)
	row("idle `watch`: private memory after 65 s", ours, beside, privateMiB(watch)/midway, 1.2, "×")
}
