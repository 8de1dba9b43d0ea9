package child

import (
	"context"
	"errors"
	"fmt"
	"os"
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

// Prober returns a check that the mount of a folder answers, to be made before
// touching it.
//
// Abandoning a thread is not enough there. While another process has a lookup
// of the same name outstanding, the wait cannot be killed, and a process with
// such a thread cannot exit. So on a network or FUSE mount, a child goes first.
func (r *Runner) Prober(dir string) func() error {
	remote := sync.OnceValue(func() bool {
		r.readMounts.Do(func() {
			mounts, _ := os.ReadFile("/proc/self/mounts") // without it, there is no probe
			r.mounts = string(mounts)
		})
		return onRemoteMount(r.mounts, dir)
	})
	var mu sync.Mutex
	var at time.Time
	var last error
	return func() error {
		mu.Lock()
		defer mu.Unlock()
		if remote() && time.Since(at) > probeLife {
			// A name that does not exist is in no cache.
			_, err := r.Run(context.Background(), Command{Args: []string{"/bin/sh", "-c", `test -e "$0/.probe-$$"`, dir}, Timeout: probeLimit})
			if at, last = time.Now(), nil; errors.Is(err, ErrTimeout) {
				last = fmt.Errorf("its mount is %w", bounded.ErrHung)
			}
		}
		return last
	}
}

func onRemoteMount(mounts, dir string) bool {
	point, kind := "", ""
	for line := range strings.Lines(mounts) {
		words := strings.Fields(line)
		if len(words) < 3 {
			continue
		}
		if at := strings.ReplaceAll(words[1], `\040`, " "); len(at) >= len(point) && strings.HasPrefix(filepath.Clean(dir)+"/", strings.TrimSuffix(at, "/")+"/") {
			point, kind = at, words[2]
		}
	}
	return slices.ContainsFunc([]string{"nfs", "fuse", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "afs", "9p", "virtiofs", "wekafs", "panfs", "autofs"},
		func(prefix string) bool { return strings.HasPrefix(kind, prefix) })
}
