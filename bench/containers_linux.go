package main

import (
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/sandbox"
)

// engines is where .ci/install unpacks them.
func engines() string { return os.Getenv("QUENCH_TEST_PROGRAMS") + "/engines" }

func containers() {
	must(sandbox.MakeRootfs(engines()))
	_, err := sandbox.Docker()
	must(err)
	once := []string{"docker", "run", "--rm", "--network", "none", sandbox.Image, "true"}
	race("`docker run --rm` under `quench run`", "by itself", 1.1, 41,
		timing(append([]string{"quench", "run", "--"}, once...)...), timing(once...))

	const count, grace = 20, 10 * time.Second
	script := strings.Repeat("docker run --detach --network none "+sandbox.Image+" sleep 1000; ", count)
	run := start(".", "quench", "run", "--name", "job", "--grace", grace.String(), "--",
		"sh", "-c", "{ "+script+"} > /dev/null; printf $$ > up; sleep 1000")
	defer func() { _ = run.Wait() }() // A cancelled run exits with 143.
	await("up")
	ratio(fmt.Sprint(count, " containers that ignore TERM"), timed("quench", "cancel", "job"), "one grace", grace, 1.5)
}
