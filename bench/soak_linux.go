package main

import (
	"encoding/json"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/sandbox"
)

const soakWorkers = 4

// soak runs and cancels jobs while it kills quench at random moments. One more
// cancel, left in peace, must then put everything right.
func soak() {
	cycles := 2000
	if n, err := strconv.Atoi(os.Args[len(os.Args)-1]); err == nil {
		cycles = n
	}
	kinds := strings.Fields(outputOf("actor", "kinds"))
	start("bystander", "actor", "launch", "plain")
	start("neighbour", "quench", "run", "--name", "job-", "actor", "launch", "setsid")
	await("bystander/ready")
	await("neighbour/ready")
	neighbour, _ := keepersOf("job-")
	descriptors := func() int { return len(glob(fmt.Sprintf("/proc/%d/fd/*", neighbour))) }
	before := descriptors()

	var next, faults atomic.Int64
	fault := func(what string, found bool) {
		if found {
			faults.Add(1)
			log.Print(what)
		}
	}
	var workers sync.WaitGroup
	for range soakWorkers {
		workers.Go(func() {
			for i := int(next.Add(1)); i <= cycles; i = int(next.Add(1)) {
				problem := cycle(i, kinds[i%len(kinds)])
				fault(fmt.Sprintf("cycle %d: %s", i, problem), problem != "")
			}
		})
	}
	workers.Wait()
	fault("a bystander has died", !locked("bystander") || !locked("neighbour"))
	fault("a supervisor has leaked descriptors", descriptors() > before)
	timed("quench", "cancel", "job-")
	// A sweep leaves a younger half-made file alone, since a live quench may still be writing it.
	time.Sleep(11 * time.Second)
	timed("quench", "sweep", "--yes")
	until(func() bool { return len(quenches("")) == 0 })
	for _, path := range glob("state/" + sandbox.Host + "/*") {
		data, _ := os.ReadFile(path)
		record := strings.HasSuffix(path, "+ended.json")
		fault("a corrupt record: "+path, record && !json.Valid(data))
		fault("a leaked file: "+path, !record && !strings.HasSuffix(path, "+output.log"))
	}
	if own, err := cgroup.Own(); err == nil {
		for _, path := range glob(own + "/quench-*") {
			fault("a leaked cgroup: "+path, true)
		}
	}
	fmt.Printf("%d cycles, %d faults\n", cycles, faults.Load())
	if faults.Load() > 0 {
		os.Exit(1)
	}
}

// quenches returns the quench processes whose folder ends in dir.
func quenches(dir string) (pids []int) {
	for _, proc := range glob("/proc/[0-9]*") {
		exe, _ := os.Readlink(proc + "/exe")
		if cwd, _ := os.Readlink(proc + "/cwd"); filepath.Base(exe) == "quench" && strings.HasSuffix(cwd, dir) {
			pid, _ := strconv.Atoi(filepath.Base(proc))
			pids = append(pids, pid)
		}
	}
	return pids
}

// cycle returns what went wrong, or "".
func cycle(i int, kind string) string {
	random := rand.New(rand.NewPCG(1, uint64(i)))
	name := fmt.Sprint("job-", i)
	pause := func() { time.Sleep(time.Duration(random.Float64() * random.Float64() * float64(120*time.Millisecond))) }
	run := start(name, "quench", "run", "--name", name, "--grace", "50ms", "--teardown", "echo >> teardown",
		"actor", "launch", kind)
	all := []*exec.Cmd{run}
	pause()
	if random.IntN(3) > 0 {
		all = append(all, start(name, "quench", "cancel", name))
		pause()
	}
	for _, pid := range quenches("/" + name) {
		if random.IntN(4) > 0 {
			_ = syscall.Kill(pid, syscall.SIGKILL) // it may have finished
		}
	}
	// A supervisor that was not killed may be too young to be found, so the cancel is repeated for a while.
	var last *exec.Cmd
	var said []byte
	for began := time.Now(); ; {
		last = command(".", "quench", "cancel", name)
		said, _ = last.CombinedOutput()
		missed := last.ProcessState.ExitCode() == 3 && len(quenches("/"+name)) > 0
		if !missed || time.Since(began) >= 10*time.Second {
			break
		}
	}
	escaped := locked(name)
	for _, cmd := range all {
		_ = cmd.Wait() // killed, or cancelled
	}
	teardowns, _ := os.ReadFile(name + "/teardown")
	shown, _ := command(".", "quench", "show", name).Output()
	_, began := os.Stat(name + "/lock")
	// Between its fork and its exec, the teardown looks like quench and may be killed too.
	interrupted := strings.Contains(string(shown), "interrupted") ||
		strings.Contains(string(shown), "failed with exit 137")
	switch code := last.ProcessState.ExitCode(); {
	case escaped:
		return kind + " escaped: " + string(said)
	case len(teardowns) > 1:
		return "the teardown ran twice"
	case len(teardowns) == 0 && began == nil && !interrupted:
		return "the teardown never ran: " + string(shown)
	case code != 0 && code != 3 && !interrupted:
		return string(said)
	}
	return ""
}
