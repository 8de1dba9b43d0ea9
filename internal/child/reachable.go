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
	// hung is closed when a probe that got no answer has exited. It is nil if it got one.
	hung <-chan struct{}
}

// Reachable says whether the mount of a path answers. Ask before touching it.
//
// Abandoning a thread is not enough there. While another process has a lookup
// of the same name outstanding, the wait cannot be killed, and a process with
// such a thread cannot exit. So on a network or FUSE mount, a child goes first.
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
		// A name that does not exist is in no cache.
		result, err := r.Run(context.Background(), Command{Args: []string{"/bin/sh", "-c", `test -e "$0/.probe-$$" || test -e "$1/.probe-$$"`, path, filepath.Dir(path)}, Timeout: probeLimit})
		if m.at, m.hung = time.Now(), nil; errors.Is(err, ErrTimeout) {
			m.hung = result.Exited
		}
	}
	if m.hung != nil {
		return fmt.Errorf("its mount is %w", bounded.ErrHung)
	}
	return nil
}

// probeStuck keeps one unkillable probe from being joined by more.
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
			mounts = append(mounts, &mount{point: strings.ReplaceAll(words[1], `\040`, " "), remote: slices.ContainsFunc(
				[]string{"nfs", "fuse", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "afs", "9p", "virtiofs", "wekafs", "panfs", "autofs"},
				func(prefix string) bool { return strings.HasPrefix(words[2], prefix) })})
		}
	}
	return mounts
}

func mountOf(mounts []*mount, path string) (found *mount) {
	if !filepath.IsAbs(path) {
		dir, _ := os.Readlink("/proc/self/cwd") // unlike os.Getwd, this touches no folder
		path = filepath.Join(dir, path)
	}
	path = filepath.Clean(path) + "/"
	for _, m := range mounts {
		if (found == nil || len(m.point) >= len(found.point)) && strings.HasPrefix(path, strings.TrimSuffix(m.point, "/")+"/") {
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
		// A link may lead to a mount that the path does not show.
		kept, _ := r.gates.LoadOrStore(dir, new(bounded.Gate))
		gate, _ := kept.(*bounded.Gate)
		if path, err := bounded.Call(gate, probeLimit, func() (string, error) { return exec.LookPath(filepath.Join(dir, name)) }); err == nil {
			return path, nil
		}
	}
	return "", &exec.Error{Name: name, Err: exec.ErrNotFound}
}
