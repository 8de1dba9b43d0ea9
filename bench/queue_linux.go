package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// oneGPU is an nvidia-smi with one GPU, which has leaked memory while the file "dirty" exists.
const oneGPU = `#!/bin/sh
echo >> "$HOME/queries"
used=0
[ -e "$HOME/dirty" ] && used=9000
case $1 in --query-gpu*) echo "0, GPU-a, 0000:07:00.0, $used, 40960, 0, A100"; esac
`

func queueing() {
	must(os.WriteFile("nvidia-smi", []byte(oneGPU), 0o755))
	times := medians(21, handOver, timing("quench", "gpu"))
	beside := "one reading: " + ms(times[1])
	row("from a job's exit to the next waiter's start, beyond one reading", ms(times[0]), beside,
		(times[0]-times[1]).Seconds()*1000, 100, " ms")

	must(os.WriteFile("dirty", nil, 0o644))
	few, many := queriesOfWaiters(2), queriesOfWaiters(100)
	row("driver queries of 100 waiters, a second", fmt.Sprintf("%.1f", many), fmt.Sprintf("of two: %.1f", few),
		many/few, 1, "×")

	waiters(10)
	growth("`wait` for 100 runs that are over", func() { waiters(100) }, "sh", "-c", "quench wait 'w-*' || true")
	logOf := func(mib int) {
		timed("quench", "run", "-n", "log", "--log", "out", "head", "-c", fmt.Sprint(mib, "M"), "/dev/zero")
	}
	logOf(20)
	growth("`logs` of 200 MiB", func() { logOf(200) }, "sh", "-c", "quench logs log | wc -c > /dev/null")
}

// handOver returns the time from one job's last act to the next one's first.
func handOver() time.Duration {
	const stamp = "date +%s%N > "
	timed("quench", "run", "-d", "-n", "first", "--gpus", "1", "sh", "-c",
		"until [ -e quit ]; do sleep 0.01; done; rm quit; "+stamp+"ended")
	timed("quench", "run", "-d", "-n", "next", "--gpus", "1", "sh", "-c", stamp+"began")
	must(os.WriteFile("quit", nil, 0o644))
	timed("quench", "wait", "first", "next")
	read := func(name string) time.Duration {
		text, err := os.ReadFile(name)
		must(err)
		nanoseconds, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
		must(err)
		return time.Duration(nanoseconds)
	}
	return read("began") - read("ended")
}

func enqueue(n int) {
	for i := range n {
		timed("quench", "run", "-d", "-n", fmt.Sprint("w-", i), "--gpus", "1", "true")
	}
}

func waiters(n int) {
	enqueue(n)
	timed("quench", "cancel", "--yes", "w-*")
}

// queriesOfWaiters counts from before the first waiter comes until 20 s later.
func queriesOfWaiters(n int) (perSecond float64) {
	const span = 20 * time.Second
	must(os.WriteFile("queries", nil, 0o644))
	began := time.Now()
	enqueue(n)
	time.Sleep(time.Until(began.Add(span)))
	queries, err := os.ReadFile("queries")
	must(err)
	took := time.Since(began)
	timed("quench", "cancel", "--yes", "w-*")
	return float64(len(queries)) / took.Round(time.Second).Seconds()
}
