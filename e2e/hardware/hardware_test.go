//go:build linux && hardware

package hardware

import (
	"cmp"
	_ "embed"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quench-run/quench/internal/cli"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/report"
)

//go:embed cuda.py
var script []byte

const (
	// allocated is what each job takes, and noise how far the device may end from where it began.
	allocated = 1 << 30
	noise     = 256 << 20
	patience  = 90 * time.Second
)

// The test binary is quench too, so that one file is all that a machine needs.
func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == "quench" {
		os.Exit(cli.Main(os.Args[1:]))
	}
	os.Exit(m.Run())
}

// bench is a folder with quench and the script in it. It uses no namespace, so its
// commands name only the runs and PIDs that it has started.
type bench struct {
	*testing.T
	dir, python string
}

func (b bench) must(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func (b bench) command(args ...string) *exec.Cmd {
	cmd := exec.Command(args[0], args[1:]...)
	// The empty configuration keeps the machine's tables and hooks out of it.
	cmd.Env = append(os.Environ(), "QUENCH_STATE_DIR="+b.dir+"/state", "QUENCH_CONFIG="+b.dir+"/config.toml")
	cmd.Stderr = os.Stderr
	return cmd
}

// number waits for a file with a number in it.
func (b bench) number(name string, ended <-chan struct{}) int64 {
	b.Helper()
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		text, _ := os.ReadFile(filepath.Join(b.dir, name))
		if n, err := strconv.ParseInt(string(text), 10, 64); err == nil {
			return n
		}
		select {
		case <-ended:
			b.Fatalf("the program that writes %s has ended", name)
		case <-time.After(20 * time.Millisecond):
		}
	}
	b.Fatalf("gave up waiting for %s", name)
	return 0
}

// program is a CUDA program that has its memory.
type program struct {
	pid   int
	cmd   *exec.Cmd
	ended chan struct{}
}

// start plays a role of the script, with these words before it, in a session of its own.
func (b bench) start(role string, prefix ...string) program {
	b.Helper()
	p := program{cmd: b.command(append(prefix, b.python, b.dir+"/cuda.py", role)...), ended: make(chan struct{})}
	p.cmd.Dir = filepath.Join(b.dir, role)
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	b.must(os.Mkdir(p.cmd.Dir, 0o700))
	b.must(p.cmd.Start())
	go func() {
		_ = p.cmd.Wait() // It is there to be stopped.
		close(p.ended)
	}()
	b.Cleanup(func() {
		_ = p.cmd.Process.Signal(syscall.SIGTERM) // It has usually ended.
		<-p.ended
	})
	p.pid = int(b.number(role+"/ready", p.ended))
	return p
}

func ask[T job.Receipt | report.GPUList](b bench, args ...string) (answer T) {
	b.Helper()
	began := time.Now()
	out, _ := b.command(slices.Concat([]string{b.dir + "/quench"}, args, []string{"--json"})...).Output()
	b.Logf("quench %s took %v:\n%s", strings.Join(args, " "), time.Since(began).Round(time.Millisecond), out)
	b.must(json.Unmarshal(out, &answer))
	return answer
}

// used has the neighbour do some work, and returns what CUDA itself says is in use.
func (b bench) used(neighbour program) int64 {
	b.Helper()
	b.must(os.RemoveAll(b.dir + "/neighbour/answer"))
	b.must(os.WriteFile(b.dir+"/neighbour/question", nil, 0o600))
	return b.number("neighbour/answer", neighbour.ended)
}

// cancel wants a job gone, with at least so much freed.
func (b bench) cancel(least int64, selection ...string) {
	b.Helper()
	r := ask[job.Receipt](b, append([]string{"cancel", "--grace", "5s"}, selection...)...)
	if r.Outcome != job.Gone || job.OrZero(r.GPUFreed) < least {
		b.Errorf("got %s with %s freed, want gone with %s", r.Outcome, report.Bytes(r.GPUFreed), report.Bytes(&least))
	}
}

func newBench(t *testing.T) bench {
	b := bench{T: t, dir: t.TempDir()}
	self, err := os.Executable()
	b.must(err)
	b.python, err = exec.LookPath(cmp.Or(os.Getenv("QUENCH_TEST_PYTHON"), "python3"))
	b.must(err)
	b.must(os.Symlink(self, b.dir+"/quench"))
	b.must(os.WriteFile(b.dir+"/cuda.py", script, 0o600))
	b.must(os.WriteFile(b.dir+"/config.toml", nil, 0o600))
	return b
}

// TestHardware needs Python 3, and 4 GiB free on the first visible GPU, where nothing else should change meanwhile.
func TestHardware(t *testing.T) {
	b := newBench(t)
	neighbour := b.start("neighbour")
	atFirst := b.used(neighbour)
	check := func(name string, body func(b bench)) {
		t.Run(name, func(t *testing.T) {
			b := bench{T: t, dir: b.dir, python: b.python}
			body(b)
			if left := b.used(neighbour) - atFirst; left > noise {
				t.Errorf("CUDA says that %s is still in use", report.Bytes(&left))
			}
		})
	}

	check("an ordinary job", func(b bench) {
		name := fmt.Sprint("hardware-check-", os.Getpid())
		p := b.start("plain", b.dir+"/quench", "run", "--name", name, "--")
		holds := func(g report.GPURow) bool {
			return slices.ContainsFunc(g.Holders, func(h report.HolderRow) bool { return h.PID == p.pid })
		}
		if !slices.ContainsFunc(ask[report.GPUList](b, "gpu").GPUs, holds) {
			b.Errorf("pid %d is not among the holders", p.pid)
		}
		b.cancel(allocated, name)
	})
	check("a killed parent's workers", func(b bench) {
		p := b.start("forks")
		b.must(p.cmd.Process.Kill())
		<-p.ended
		kept := b.used(neighbour) - atFirst
		b.Logf("the workers keep %s", report.Bytes(&kept))
		ask[report.GPUList](b, "gpu")
		// The workers are still in the session, so that its number cannot have been reused.
		b.cancel(kept-noise, "--pid", strconv.Itoa(p.pid))
	})
	check("memory shared by IPC", func(b bench) {
		exporter, importer := b.start("exporter"), b.start("importer")
		before := b.used(neighbour)
		r := ask[job.Receipt](b, "cancel", "--timeout", "10s", "--pid", strconv.Itoa(exporter.pid))
		fall := before - b.used(neighbour)
		kept := fall < allocated
		if job.OrZero(r.GPUFreed) > fall+noise || kept && r.Outcome == job.Gone && len(r.Notes) == 0 {
			b.Errorf("got %s with %s freed, but the device lost %s", r.Outcome, report.Bytes(r.GPUFreed), report.Bytes(&fall))
		}
		select {
		case <-importer.ended:
			b.Fatal("the importer has ended too")
		default:
		}
		b.cancel(0, "--pid", strconv.Itoa(importer.pid))
	})
	check("a kernel that runs for a minute", func(b bench) {
		b.cancel(allocated, "--timeout", "80s", "--pid", strconv.Itoa(b.start("spins").pid))
	})
}
