package main

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/quench-run/quench/internal/sandbox"
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func command(dir string, args ...string) *exec.Cmd {
	must(os.MkdirAll(dir, 0o777))
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Dir = dir
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return cmd
}

func start(dir string, args ...string) *exec.Cmd {
	cmd := command(dir, args...)
	must(cmd.Start())
	return cmd
}

// timed runs a command, which must succeed, and returns how long it took.
func timed(args ...string) time.Duration {
	cmd := command(".", args...)
	began := time.Now()
	if err := cmd.Run(); err != nil {
		log.Fatalf("%q: %v", args, err)
	}
	return time.Since(began)
}

func timing(args ...string) func() time.Duration {
	return func() time.Duration { return timed(args...) }
}

func outputOf(args ...string) string {
	out, err := command(".", args...).Output()
	must(err)
	return string(out)
}

func until(done func() bool) {
	for deadline := time.Now().Add(2 * time.Minute); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			log.Fatal("gave up waiting")
		}
	}
}

// await waits for the file with which an actor announces itself, and removes it.
func await(path string) {
	until(func() bool {
		text, _ := os.ReadFile(path)
		pid, _ := strconv.Atoi(string(text))
		return pid > 0
	})
	must(os.Remove(path))
}

// crowd starts n sleeping processes under one parent, after prefix.
func crowd(dir string, n int, prefix ...string) *exec.Cmd {
	cmd := start(dir, append(prefix, "actor", "crowd", strconv.Itoa(n), "sleep", "100000")...)
	await(dir + "/ready")
	time.Sleep(20*time.Millisecond + time.Duration(n)*100*time.Microsecond) // the last are still starting
	return cmd
}

// locked reports whether any actor of a folder is alive.
func locked(dir string) bool {
	held, _ := sandbox.Locked(dir) // its quench may have been killed before the job began
	return held
}

// sample runs each measurement in turn, again and again.
func sample(rounds int, each ...func() time.Duration) [][]time.Duration {
	samples := make([][]time.Duration, len(each))
	for range rounds {
		for i, measure := range each {
			samples[i] = append(samples[i], measure())
		}
	}
	return samples
}

func median(times []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(times))[len(times)/2]
}

func medians(rounds int, each ...func() time.Duration) (all []time.Duration) {
	for _, times := range sample(rounds, each...) {
		all = append(all, median(times))
	}
	return all
}

// spread gives the middle half of the ratios of single rounds.
func spread(ours, theirs []time.Duration) string {
	ratios := make([]float64, len(ours))
	for i := range ours {
		ratios[i] = float64(ours[i]) / float64(theirs[i])
	}
	slices.Sort(ratios)
	return fmt.Sprintf(" (%.3g to %.3g)", ratios[len(ratios)/4], ratios[len(ratios)*3/4])
}

func ms(d time.Duration) string { return fmt.Sprintf("%.1f ms", d.Seconds()*1000) }

// row prints one result against its mark, which is an upper bound.
func row(work, ours, beside string, result, mark float64, unit string) {
	rowWithSpread(work, ours, beside, result, mark, unit, "")
}

// rowWithSpread is row for a result of many rounds. A mark of 0 is for a floor, which has none.
func rowWithSpread(work, ours, beside string, result, mark float64, unit, spread string) {
	verdict := fmt.Sprintf("%g%s", mark, unit)
	if mark == 0 {
		verdict = "floor"
	} else if result > mark {
		verdict += " **missed**"
	}
	if strings.HasSuffix(os.Getenv(sectionVar), withoutRoot) {
		work += ", without root"
	}
	figure := fmt.Sprintf("%.3g", result)
	if result >= 1000 {
		figure = fmt.Sprintf("%.0f", result)
	}
	fmt.Printf("| %s | %s | %s | %s%s%s | %s |\n", work, ours, beside, figure, unit, spread, verdict)
}

func ratio(work string, ours time.Duration, peer string, theirs time.Duration, mark float64) {
	row(work, ms(ours), peer+": "+ms(theirs), float64(ours)/float64(theirs), mark, "×")
}

func race(work, peer string, mark float64, rounds int, ours, theirs func() time.Duration) {
	times := sample(rounds, ours, theirs)
	a, b := median(times[0]), median(times[1])
	rowWithSpread(work, ms(a), peer+": "+ms(b), float64(a)/float64(b), mark, "×", spread(times[0], times[1]))
}

func glob(pattern string) []string {
	paths, _ := filepath.Glob(pattern) // the patterns are well formed
	return paths
}

// total adds up the number after key in the files that match a glob.
func total(pattern, key string) (sum float64) {
	for _, path := range glob(pattern) {
		text, _ := os.ReadFile(path)
		if _, rest, ok := strings.Cut("\n"+string(text), "\n"+key); ok {
			n, _ := strconv.ParseFloat(strings.Fields(rest + " 0")[0], 64)
			sum += n
		}
	}
	return sum
}

func cpuSeconds(pid int) float64 {
	return total(fmt.Sprintf("/proc/%d/task/*/schedstat", pid), "") / 1e9
}

func privateMiB(pid int) float64 {
	return total(fmt.Sprintf("/proc/%d/smaps_rollup", pid), "Anonymous:") / 1024
}
