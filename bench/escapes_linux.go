package main

import (
	"fmt"
	"strings"
	"syscall"
	"time"
)

// escapes sends TERM to each wrapper, and looks for the escaper when that has exited.
func escapes() {
	wrappers := [][]string{
		{"quench", "run", "--grace", "200ms", "--"},
		{"timeout", "-k", "0.2", "1000"},
		{"tini", "-s", "-g", "--"},
		{"dumb-init"},
	}
	// The cgroups are hidden, so that quench has only the means that an ordinary user has.
	_ = syscall.Mount("tmpfs", "/sys/fs/cgroup", "tmpfs", 0, "")
	fmt.Println("\n| Escaper | quench | `timeout -k` | `tini -s -g` | dumb-init |\n|---|---|---|---|---|")
	for kind := range strings.FieldsSeq(outputOf("actor", "kinds")) {
		fmt.Print("| ", kind, " |")
		for _, wrapper := range wrappers {
			dir := kind + "-" + wrapper[0]
			run := start(dir, append(wrapper, "actor", "launch", kind)...)
			await(dir + "/ready")
			must(run.Process.Signal(syscall.SIGTERM))
			_ = run.Wait() // it reports the TERM
			// Only quench promises that the job is gone when it exits, so the others get a moment more.
			if wrapper[0] != "quench" {
				time.Sleep(300 * time.Millisecond)
			}
			fmt.Print(map[bool]string{true: " **escapes** |", false: " gone |"}[locked(dir)])
		}
		fmt.Println()
	}
}
