//go:build linux

package e2e

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	// The tests build the binary themselves. This import tells the test cache
	// that they depend on its source.
	_ "github.com/quench-run/quench/internal/cli"
	"github.com/quench-run/quench/internal/sandbox"
	"github.com/quench-run/quench/internal/skips"
)

const (
	// insideVar names the one test that a sandbox runs.
	insideVar = "E2E_INSIDE"
	binVar    = "E2E_BIN"
	// noSandboxVar holds the reason why this machine allows no sandbox.
	noSandboxVar = "E2E_NO_SANDBOX"
	testLimit    = 5 * time.Minute
)

func TestMain(m *testing.M) {
	sandbox.Enter()
	if os.Getenv(insideVar) != "" {
		os.Exit(m.Run())
	}
	_ = flag.Set("test.parallel", "4") // they mostly wait; a typed flag still wins
	bin, err := sandbox.Build(raceEnabled)
	if err == nil {
		for _, folder := range []string{"examples", "packaging", "docs"} {
			err = errors.Join(err, os.CopyFS(filepath.Join(bin, folder), os.DirFS("../"+folder)))
		}
	}
	if err == nil && installed(realSMI) != "" {
		err = buildNVML(bin)
	}
	code := 1
	if err != nil {
		fmt.Println(err)
	} else {
		os.Setenv(binVar, bin)
		if out, err := enter(context.Background(), sandbox.Options{}, "nothing", bin); err != nil {
			os.Setenv(noSandboxVar, fmt.Sprintf("no private namespaces here: %v %s", err, out))
		}
		code = m.Run()
	}
	os.RemoveAll(bin)
	os.Exit(code)
}

// listSources keeps `go test` from reusing a result after the product has changed.
// Its cache knows only of the files that a test has looked at, and not of what TestMain has built.
func listSources() (err error) {
	for _, source := range []string{"cmd", "internal", "examples", "packaging", "docs", "README.md", "go.mod"} {
		err = errors.Join(err, filepath.WalkDir("../"+source, func(_ string, _ fs.DirEntry, err error) error { return err }))
	}
	return err
}

// enter runs one test in a sandbox, with dir as its home.
func enter(ctx context.Context, o sandbox.Options, name, dir string) ([]byte, error) {
	parts := strings.Split(name, "/")
	for i, part := range parts {
		parts[i] = "^" + regexp.QuoteMeta(part) + "$"
	}
	cmd := exec.CommandContext(ctx, os.Args[0], "-test.v", "-test.run", strings.Join(parts, "/"))
	var out bytes.Buffer
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, &out, &out
	home, bin, programs := dir, os.Getenv(binVar), os.Getenv("QUENCH_TEST_PROGRAMS")
	o.Keep = []string{home, bin, programs}
	if o.Root != "" {
		// HTCondor gives each job a /tmp of its own, so these folders must be elsewhere.
		o.Binds = map[string]string{"/home/test": home, "/opt/quench": bin, "/opt/programs": programs}
		home, bin, programs = "/home/test", "/opt/quench", "/opt/programs"
	}
	// Nothing else is inherited: a scheduler's or a database's variables would
	// point quench at the real thing.
	cmd.Env = []string{
		insideVar + "=" + name, binVar + "=" + bin, "HOME=" + home, "TMPDIR=" + home, "LANG=C.UTF-8",
		"PATH=" + home + "/bin:" + bin + ":/usr/sbin:/usr/bin:/sbin:/bin",
		"QUENCH_STATE_DIR=" + home + "/state", "QUENCH_TEST_PROGRAMS=" + programs,
		"QUENCH_TEST_PYTHON=" + os.Getenv("QUENCH_TEST_PYTHON"), "GORACE=atexit_sleep_ms=0 log_path=" + home + "/race",
	}
	err := sandbox.Run(o, cmd)
	return out.Bytes(), err
}

// asBoth runs body as root and as an ordinary user.
func asBoth(t *testing.T, body func(*box), devices ...string) {
	t.Helper()
	t.Parallel()
	t.Run("root", func(t *testing.T) { asRoot(t, body, devices...) })
	t.Run("user", func(t *testing.T) { asUser(t, body, devices...) })
}

func asRoot(t *testing.T, body func(*box), devices ...string) {
	t.Helper()
	if os.Geteuid() != 0 {
		skips.Because(t, "needs root")
	}
	isolate(t, sandbox.Options{Devices: devices}, body)
}

func asUser(t *testing.T, body func(*box), devices ...string) {
	t.Helper()
	isolate(t, sandbox.Options{Ordinary: true, Devices: devices}, body)
}

// onTrixie runs body as root in Debian 13, which has HTCondor, Slurm 24.11 and Grid Engine.
func onTrixie(t *testing.T, body func(*box), devices ...string) {
	t.Helper()
	if os.Geteuid() != 0 {
		skips.Because(t, "needs root")
	}
	need(t, "trixie/usr")
	isolate(t, sandbox.Options{Root: filepath.Dir(installed("trixie/usr")), Devices: devices}, body)
}

func isolate(t *testing.T, o sandbox.Options, body func(*box)) {
	t.Helper()
	if os.Getenv(insideVar) == t.Name() {
		b := &box{T: t, dir: os.Getenv("HOME")}
		body(b)
		b.untilNoQuench()
		return
	}
	if reason := os.Getenv(noSandboxVar); reason != "" {
		skips.Because(t, reason)
	}
	if slices.Contains(o.Devices, "nvidia0") {
		need(t, realSMI)
	}
	t.Parallel()
	// t.TempDir is closed to other users, and too long a path for sockets.
	dir, err := os.MkdirTemp("", "q")
	if err == nil {
		err = os.Chmod(dir, 0o777)
	}
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	if err := listSources(); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), testLimit)
	defer cancel()
	out, err := enter(ctx, o, t.Name(), dir)
	if err != nil || !bytes.Contains(out, []byte("--- PASS: "+t.Name()+" ")) {
		t.Fatalf("in the sandbox: %v\n%s", err, out)
	}
	races, _ := filepath.Glob(dir + "/race.*")
	for _, path := range races {
		report, _ := os.ReadFile(path)
		t.Errorf("data race:\n%s", report)
	}
}

// need skips the test unless these programs are installed. A name with a
// slash is in the folder that .ci/run installs conda packages to.
func need(t *testing.T, programs ...string) {
	t.Helper()
	for _, name := range programs {
		if installed(name) == "" {
			skips.Because(t, name+" is not installed")
		}
	}
}

func installed(name string) string {
	dirs := []string{"/usr/sbin", "/usr/bin", "/sbin", "/bin"}
	if strings.Contains(name, "/") {
		dirs = []string{os.Getenv("QUENCH_TEST_PROGRAMS")}
	}
	i := slices.IndexFunc(dirs, func(dir string) bool {
		_, err := os.Stat(filepath.Join(dir, name))
		return err == nil && dir != ""
	})
	if i < 0 {
		return ""
	}
	return filepath.Join(dirs[i], name)
}
