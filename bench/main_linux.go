// Command bench measures quench beside its peers, interleaved, in private
// namespaces, and prints the tables of docs/performance.md.
//
//	go run ./bench [SECTION...]
//	go run ./bench soak [CYCLES]
//	go run ./bench sim [SEEDS]
package main

import (
	"cmp"
	"fmt"
	"log"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/sandbox"
)

const (
	sectionVar = "BENCH_SECTION"
	// withoutRoot ends the name of a section that runs as an ordinary user.
	withoutRoot = "-user"
)

// section is what runs in one sandbox.
type section struct {
	name string
	run  func()
	// needs are programs; root is for servers and mounts.
	needs   []string
	root    bool
	devices []string
	engines string
}

func sections() []section {
	return []section{
		{name: "stop", run: stopping},
		{name: "stop" + withoutRoot, run: stopping, root: true},
		{name: "scan", run: scanning, needs: []string{"pgrep", "ps"}},
		{name: "scan" + withoutRoot, run: scanning, needs: []string{"pgrep", "ps"}, root: true},
		{name: "holders", run: holders, needs: []string{"fuser"}, devices: []string{"nvidia0"}},
		{name: "queue", run: queueing, devices: []string{"nvidia0"}},
		{name: "output", run: output},
		{name: "rest", run: atRest},
		{name: "schedulers", run: schedulers},
		{name: "database", run: database, needs: []string{sandbox.PostgresBin() + "/postgres"}},
		{name: "board", run: board, needs: []string{sandbox.PostgresBin() + "/postgres", "pgbouncer"}, root: true},
		{name: "nodes", run: nodes, needs: []string{"/usr/sbin/sshd", "pdsh"}, root: true},
		{
			name: "containers", run: containers, needs: []string{engines() + "/usr/bin/docker"}, root: true,
			devices: []string{}, engines: engines(),
		},
		{name: "escapes", run: escapes, needs: []string{"tini", "dumb-init"}},
		{name: "soak", run: soak},
	}
}

func main() {
	log.SetFlags(0)
	sandbox.Enter()
	all := sections()
	if i := slices.IndexFunc(all, func(s section) bool { return s.name == os.Getenv(sectionVar) }); i >= 0 {
		all[i].run()
		return
	}
	if len(os.Args) > 1 && os.Args[1] == "sim" {
		simulate(os.Args[2:])
		return
	}
	if !runAll(all, os.Args[1:]) {
		os.Exit(1)
	}
}

// simulate needs no sandbox, since its machine is a fake. It runs as a test, because
// only a test can have the clock of testing/synctest.
func simulate(args []string) {
	seeds := cmp.Or(append(args, "100000")...)
	const engine = "github.com/quench-run/quench/internal/engine"
	cmd := exec.Command("go", "test", engine, "-count=1", "-timeout=0", "-seeds="+seeds)
	cmd.Stdout = os.Stdout
	cmd.Stderr = os.Stderr
	must(cmd.Run())
	fmt.Printf("%s seeds, no faults\n", seeds)
}

func runAll(all []section, chosen []string) (ok bool) {
	all = slices.DeleteFunc(all, func(s section) bool {
		return !slices.Contains(chosen, s.name) && (len(chosen) > 0 || s.name == "soak")
	})
	if len(all) == 0 {
		log.Fatalf("no section %q", chosen)
	}
	bin, err := sandbox.Build(false)
	must(err)
	defer os.RemoveAll(bin)
	if all[0].name != "soak" {
		fmt.Println("| Work | quench | Beside | Result | Mark |\n|---|---|---|---|---|")
	}
	ok = true
	for _, s := range all {
		if slices.ContainsFunc(s.needs, missing) || s.root && os.Geteuid() != 0 {
			log.Printf("skipped %s: it needs %v (root: %v)", s.name, s.needs, s.root)
		} else if err := s.enter(bin); err != nil {
			log.Printf("%s: %v", s.name, err)
			ok = false
		}
	}
	return ok
}

func missing(program string) bool {
	_, err := exec.LookPath(program)
	return err != nil
}

func (s section) enter(bin string) error {
	dir, err := os.MkdirTemp("", "quench-bench-")
	must(err)
	defer os.RemoveAll(dir)
	must(os.Chmod(dir, 0o777))
	cmd := exec.Command(os.Args[0], os.Args[1:]...)
	cmd.Dir = dir
	cmd.Stdout = os.Stdout
	cmd.Stderr = os.Stderr
	cmd.Env = []string{
		sectionVar + "=" + s.name, "LOGNAME=bench", "HOME=" + dir, "TMPDIR=" + dir, "QUENCH_STATE_DIR=" + dir + "/state",
		"PATH=" + dir + ":" + bin + ":/usr/sbin:/usr/bin:/sbin:/bin",
		"QUENCH_TEST_PROGRAMS=" + os.Getenv("QUENCH_TEST_PROGRAMS"),
	}
	return sandbox.Run(sandbox.Options{
		Ordinary: strings.HasSuffix(s.name, withoutRoot),
		Devices:  s.devices, Engines: s.engines, Keep: []string{dir, bin, s.engines},
	}, cmd)
}
