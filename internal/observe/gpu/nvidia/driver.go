package nvidia

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/observe/gpu/drm"
)

// Driver asks the driver about itself. Each field that only some versions have
// gets a query of its own, since one unknown field fails the whole query.
func (b *Backend) Driver(ctx context.Context) job.Driver {
	fields := []string{"driver_version,persistence_mode", "gpu_recovery_action", "reset_status.reset_required"}
	answers := make([][]row, len(fields))
	var all sync.WaitGroup
	for i, field := range fields {
		all.Go(func() {
			if out, err := b.Query(ctx, "--query-gpu=uuid,"+field); err == nil {
				answers[i], _ = parseRows(out, "uuid,"+field)
			}
		})
	}
	all.Wait()
	d := job.Driver{Version: b.LoadedVersion(), Recovery: map[string]string{}}
	for _, r := range answers[0] {
		d.Version = cmp.Or(d.Version, r.text("driver_version"))
		if d.Persistence != "Disabled" {
			d.Persistence = r.text("persistence_mode")
		}
	}
	for i := 1; i < len(fields); i++ {
		for _, r := range answers[i] {
			d.Recovery[r["uuid"]] = cmp.Or(d.Recovery[r["uuid"]], r.text(fields[i]))
		}
	}
	return d
}

// LoadedVersion is the kernel module's version, which is there even when the
// library does not match it.
func (b *Backend) LoadedVersion() string {
	text, _ := bounded.Call(&b.gate, procLimit, func() (string, error) {
		return drm.Text(filepath.Join(b.root, "proc/driver/nvidia"), "version"), nil
	})
	return parseVersion(text)
}

// hasNoModule reports whether there are numbered nodes, and positively no sign of the module that would serve them.
func (b *Backend) hasNoModule() bool {
	present := func(path string) bool {
		_, err := os.Lstat(filepath.Join(b.root, path))
		return !errors.Is(err, fs.ErrNotExist)
	}
	signs := []string{"proc/driver/nvidia", "sys/module/nvidia", "sys/module/nvgpu", "dev/dxg"}
	return len(b.minors()) > 0 && present("sys/module") && !slices.ContainsFunc(signs, present)
}

func parseVersion(text string) string {
	return regexp.MustCompile(`\b\d{3,}\.\d+(\.\d+)?`).FindString(drm.Value(text, "NVRM version:"))
}
