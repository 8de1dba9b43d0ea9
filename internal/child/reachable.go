package child

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/bounded"
)

const (
	probeLimit = 2 * time.Second
	// probeLife is how long the result of a probe stands.
	probeLife = 10 * time.Second
)

// mount is one line of the mount table, and how its last probe went.
type mount struct {
	point  string
	remote bool

	mu sync.Mutex
	at time.Time
	// hung is nil if the last probe got an answer. Otherwise it is closed when that probe has exited.
	hung <-chan struct{}
}

// Reachable says whether the mount of a path answers. Ask before touching it.
//
// On a network or FUSE mount, it is not enough to abandon a thread that hangs. While another
// process has a lookup of the same name outstanding, the wait cannot be killed, and a process
// with such a thread cannot exit. So a child process probes the mount first.
func (r *Runner) Reachable(path string) error {
	r.readMounts.Do(func() {
		table, _ := os.ReadFile("/proc/self/mounts") // without it, there is no probe
		r.mounts = parseMounts(string(table))
	})
	m := mountOf(r.mounts, path)
	if m == nil || !m.remote {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if time.Since(m.at) > probeLife && !m.probeStuck() {
		// The probe looks up a name that does not exist, so that no cache can answer for the mount.
		const script = `test -e "$0/.probe-$$" || test -e "$1/.probe-$$"`
		probe := Command{Args: []string{"/bin/sh", "-c", script, path, filepath.Dir(path)}, Timeout: probeLimit}
		result, err := r.Run(context.Background(), probe)
		m.at = time.Now()
		m.hung = nil
		if errors.Is(err, ErrTimeout) {
			m.hung = result.Exited
		}
	}
	if m.hung != nil {
		return fmt.Errorf("its mount is %w", bounded.ErrHung)
	}
	return nil
}

// probeStuck reports whether the last probe is still hanging. No other is started
// meanwhile, since each could be one more unkillable process.
func (m *mount) probeStuck() bool {
	select {
	case <-m.hung:
		return false
	default:
		return m.hung != nil
	}
}

func parseMounts(table string) (mounts []*mount) {
	for line := range strings.Lines(table) {
		if words := strings.Fields(line); len(words) >= 3 {
			point := strings.ReplaceAll(words[1], `\040`, " ")
			mounts = append(mounts, &mount{point: point, remote: isRemote(words[2])})
		}
	}
	return mounts
}

// isRemote reports whether a type of file system depends on a server, which may hang.
func isRemote(fsType string) bool {
	prefixes := []string{
		"nfs", "fuse", "lustre", "gpfs", "beegfs", "ceph", "cifs",
		"smb", "afs", "9p", "virtiofs", "wekafs", "panfs", "autofs",
	}
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(fsType, prefix) })
}

func mountOf(mounts []*mount, path string) (found *mount) {
	if !filepath.IsAbs(path) {
		dir, _ := os.Readlink("/proc/self/cwd") // unlike os.Getwd, this touches no folder
		path = filepath.Join(dir, path)
	}
	path = filepath.Clean(path) + "/"
	for _, m := range mounts {
		contains := strings.HasPrefix(path, strings.TrimSuffix(m.point, "/")+"/")
		if contains && (found == nil || len(m.point) >= len(found.point)) {
			found = m
		}
	}
	return found
}

// LookPath finds a program as exec.LookPath does, but passes over the folders
// of PATH that do not answer, and the relative ones.
func (r *Runner) LookPath(name string) (string, error) {
	if strings.Contains(name, "/") {
		return exec.LookPath(name)
	}
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		if !filepath.IsAbs(dir) || r.Reachable(dir) != nil {
			continue
		}
		// The lookup still needs a deadline, since a link may lead to a mount that the path does not show.
		kept, _ := r.gates.LoadOrStore(dir, new(bounded.Gate))
		gate, _ := kept.(*bounded.Gate)
		look := func() (string, error) { return exec.LookPath(filepath.Join(dir, name)) }
		if path, err := bounded.Call(gate, probeLimit, look); err == nil {
			return path, nil
		}
	}
	return "", &exec.Error{Name: name, Err: exec.ErrNotFound}
}
