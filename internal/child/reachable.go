package child

import (
	"cmp"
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
	"github.com/quench-run/quench/internal/paths"
)

const (
	probeLimit = 2 * time.Second
	// probeLife is how long the result of a probe stands.
	probeLife  = 10 * time.Second
	mountsLife = time.Second
)

// mount is one line of the mount table, and how its last probe went.
type mount struct {
	line, point string
	remote      bool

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
	m := r.remoteMountOf(path)
	if m == nil {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if time.Since(m.at) > probeLife && !m.probeStuck() {
		// The probe looks up a name that does not exist, so that no cache can answer for the mount.
		const script = `test -e "$0/.probe-$$" || test -e "$1/.probe-$$"`
		probe := Command{
			Args: []string{"/bin/sh", "-c", script, path, filepath.Dir(path)}, Timeout: probeLimit,
			Unset: []string{"PWD="}, // A shell looks at that folder as it starts.
		}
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

// remoteMountOf returns the first mount with a server that a lookup of the path reaches, or nil.
// A link on a local disk may lead to one.
func (r *Runner) remoteMountOf(path string) *mount {
	mounts := r.currentMounts()
	path, err := paths.Abs(path)
	if err != nil || !slices.ContainsFunc(mounts, func(m *mount) bool { return m.remote }) {
		return nil
	}
	for step := range paths.Steps(path) {
		if m := mountOf(mounts, step); m != nil && m.remote {
			// No link is read from here on. The path itself may show a mount beneath this one.
			if deeper := mountOf(mounts, path); deeper != nil && strings.HasPrefix(deeper.point, m.point) {
				m = deeper
			}
			if !m.remote {
				return nil
			}
			return m
		}
	}
	return nil
}

// currentMounts reads the mount table again now and then, since a supervisor may outlive it.
func (r *Runner) currentMounts() []*mount {
	r.mountsMu.Lock()
	defer r.mountsMu.Unlock()
	if time.Since(r.mountsAt) < mountsLife {
		return r.mounts
	}
	table, _ := os.ReadFile("/proc/self/mounts") // Without it, there is no probe.
	mounts := parseMounts(string(table))
	known := map[string]*mount{}
	for _, m := range r.mounts {
		known[m.line] = m
	}
	for i, m := range mounts {
		mounts[i] = cmp.Or(known[m.line], m)
	}
	r.mounts = mounts
	r.mountsAt = time.Now()
	return mounts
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
			mounts = append(mounts, &mount{line: line, point: point, remote: isRemote(words[2])})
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
	path += "/"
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
