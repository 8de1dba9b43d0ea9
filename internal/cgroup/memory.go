package cgroup

import (
	"bytes"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// MemoryLimit returns the lowest limit of this process's cgroup and those above it, in either version.
func MemoryLimit() uint64 {
	limit := uint64(math.MaxUint64)
	table, _ := os.ReadFile("/proc/self/cgroup") // Without it, no limit is known.
	for line := range strings.Lines(string(table)) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		switch controllers, dir, _ := strings.Cut(rest, ":"); controllers {
		case "":
			limit = min(limit, lowest("/sys/fs/cgroup", dir, "memory.max"))
		case "memory":
			limit = min(limit, lowest("/sys/fs/cgroup/memory", dir, "memory.limit_in_bytes"))
		}
	}
	return limit
}

func lowest(mount, dir, file string) uint64 {
	limit := uint64(math.MaxUint64)
	for dir = filepath.Join("/", dir); ; dir = filepath.Dir(dir) {
		text, _ := os.ReadFile(filepath.Join(mount, dir, file)) // A missing file is no limit, and neither is "max".
		if n, err := strconv.ParseUint(string(bytes.TrimSpace(text)), 10, 64); err == nil {
			limit = min(limit, n)
		}
		if dir == "/" {
			return limit
		}
	}
}
