//go:build linux

package e2e

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
)

// exchange is one command of a walkthrough, and the output that the page shows for it.
type exchange struct{ command, output string }

// consoles returns the exchanges of each console block of a page.
func consoles(page string) (blocks [][]exchange) {
	for _, rest := range strings.Split(page, "```console")[1:] {
		text, _, _ := strings.Cut(rest, "```")
		var block []exchange
		for _, part := range strings.Split(strings.ReplaceAll(text, "\\\n", ""), "\n$ ")[1:] {
			command, output, _ := strings.Cut(part, "\n")
			block = append(block, exchange{command, output})
		}
		blocks = append(blocks, block)
	}
	return blocks
}

// timeless drops from some output what differs from run to run: PIDs, times, paths and the width of columns.
func timeless(output string) string {
	output = regexp.MustCompile(` [/~]\S+`).ReplaceAllString(output, " PATH")
	output = regexp.MustCompile(`\d+[ms](\d+s)?\b|\d+%|\bbusy\b|\?`).ReplaceAllString(output, "0")
	return strings.Join(strings.Fields(regexp.MustCompile(`\d+`).ReplaceAllString(output, "0")), " ")
}

// walk runs the commands of a page. Each function sets the scene for one console block.
func (b *box) walk(page string, scenes ...func()) {
	b.Helper()
	blocks := consoles(b.read(os.Getenv(binVar) + "/docs/" + page))
	equal(b, "console blocks", len(blocks), len(scenes))
	for i, block := range blocks {
		scenes[i]()
		for _, e := range block {
			if command, inBackground := strings.CutSuffix(e.command, " &"); inBackground {
				defer b.start("sh", "-c", "exec "+command).stop()
			} else if got := b.play(e); timeless(got) != timeless(e.output) {
				b.Errorf("%s is out of date. It should show:\n$ %s\n%s", page, e.command, got)
			}
		}
	}
}

// play returns a command's output. One that only looks is repeated while the jobs before it get going.
func (b *box) play(e exchange) (output string) {
	tries := 200
	if e.output == "" { // The page is being written, and the failure gives its text.
		tries = 4
	}
	looks := slices.ContainsFunc([]string{"quench ls", "quench gpu", "quench logs", "quench fleet"}, func(command string) bool {
		return strings.Contains(e.command, command)
	})
	for range tries {
		output = b.sh(e.command + " 2>&1").out
		if !looks || timeless(output) == timeless(e.output) {
			break
		}
		b.run("sleep", "0.1")
	}
	return output
}

// The accounts of the walkthroughs.
const me, colleague = 4001, 4002

func (b *box) nameAccounts() {
	accounts := fmt.Sprintf("me:x:%d:%[1]d::/:/bin/sh\ncolleague:x:%d:%[2]d::/:/bin/sh\n", me, colleague)
	b.must(syscall.Mount(b.write("passwd", b.read("/etc/passwd")+accounts), "/etc/passwd", "", syscall.MS_BIND, ""))
}

// trainer uses the GPU that it was given, or the one in its argument. With "loaders" it forks workers.
const trainer = `import os, sys, time
sys.path.append(os.environ["TMPDIR"])
os.environ["HOME"] = os.environ["TMPDIR"]
from gpu_job import use_gpu
index = int(os.environ.get("QUENCH_GPUS", os.environ.get("GPU", 0)))
use_gpu(index)
for _ in range(int(os.environ.get("LOADERS", 0))):
    if os.fork() == 0:
        time.sleep(1000)
print("step 1 loss 2.31")
open("ready", "w").write(str(os.getpid()))
time.sleep(1000)
`

// withTrainer installs train.py and its driver.
func (b *box) withTrainer(folders ...*box) {
	b.gpuJobs()
	b.write("bin/nvidia-smi", strings.Replace(b.read("bin/nvidia-smi"), " name=\n", " name='NVIDIA A100'\n", 1))
	for _, folder := range folders {
		folder.write("train.py", trainer)
	}
}

func TestTheResearchersWalkthrough(t *testing.T) {
	need(t, "python3")
	asRoot(t, func(b *box) {
		b.nameAccounts()
		mine, theirs := b.user(me), b.user(colleague)
		b.withTrainer(mine, theirs)
		mine.walk("researcher.md", func() {
			theirs.with("GPU=1").start("python3", "train.py")
			theirs.pid("ready")
			killed := mine.with("LOADERS=2").start("python3", "train.py")
			mine.pid("ready")
			killed.kill()
		}, func() {}, func() {}, func() {})
	}, twoGPUs()...)
}

func TestTheTeamsWalkthrough(t *testing.T) {
	need(t, "python3")
	asRoot(t, func(b *box) {
		b.nameAccounts()
		mine := b.user(me)
		b.withTrainer(mine)
		mine = mine.with("DATABASE_URL=" + mine.path("runs.db"))
		mine.run("python3", "-c", `import sqlite3; sqlite3.connect("runs.db").executescript("""
			CREATE TABLE runs (id INTEGER PRIMARY KEY, status TEXT); INSERT INTO runs VALUES (7, 'cancelled'), (8, 'running')""")`).exits(0)
		mine.walk("team.md", func() {
			for gpu, id := range []string{"7", "8"} {
				b.must(os.RemoveAll(mine.path("ready")))
				mine.with("RUN_ID="+id, fmt.Sprint("GPU=", gpu)).start("python3", "train.py")
				mine.pid("ready")
			}
		}, func() {}, func() {})
	}, twoGPUs()...)
}

func TestTheAdminsWalkthrough(t *testing.T) {
	need(t, "python3")
	withAccounts := func(b *box) []string {
		b.nameAccounts()
		return nil
	}
	onSlurm(t, 1, withAccounts, func(b *box) {
		user := b.user(colleague)
		b.withTrainer(user)
		b.program("sudo", `exec "$@"`)
		b.program("dmesg", "")
		b.walk("admin.md", func() {
			submit := []string{"sbatch", "--parsable", "--wrap", "setsid -f python3 train.py; sleep 1000"}
			id := strings.TrimSpace(user.run(submit...).exits(0).out)
			user.pid("ready")
			b.run("scancel", id).exits(0)
			b.untilSlurmSays(id, "CANCELLED")
		}, func() {
			b.smi("used0=30000 name='NVIDIA A100'; export NVML_IDLE=1")
		})
	}, twoGPUs()...)
}

func TestTheREADMEQuotesAWalkthrough(t *testing.T) {
	readme, readmeErr := os.ReadFile("../README.md")
	page, pageErr := os.ReadFile("../docs/researcher.md")
	blocks := consoles(string(readme))
	if readmeErr != nil || pageErr != nil || len(blocks) == 0 {
		t.Fatal("no output to compare: ", readmeErr, pageErr)
	}
	for _, e := range blocks[0] {
		for part := range strings.SplitSeq("$ "+e.command+"\n"+e.output+"\n", "...\n") {
			if !strings.Contains(string(page), strings.TrimSpace(part)) {
				t.Errorf("the walkthrough lacks:\n%s", part)
			}
		}
	}
}
