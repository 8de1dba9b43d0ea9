// Package cgroup makes and removes the cgroup v2 folder of a run.
package cgroup

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

const prefix = "quench-"

// Own returns the folder of this process's cgroup.
func Own() (string, error) {
	text, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return "", fmt.Errorf("find this process's cgroup: %w", err)
	}
	_, rest, _ := strings.Cut("\n"+string(text), "\n0::")
	path, _, _ := strings.Cut(rest, "\n")
	self := strconv.Itoa(os.Getpid())
	for _, mount := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/unified"} {
		// In a container the path may be relative to another root than the
		// mount's, so the folder has to prove that it is ours.
		dir := filepath.Join(mount, path)
		pids, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
		if err == nil && path != "" && slices.Contains(strings.Fields(string(pids)), self) {
			return dir, nil
		}
	}
	return "", errors.New("cgroup v2 is not mounted")
}

// Make creates a run's cgroup beneath this process's own, so that the limits
// of a scheduler or a container still apply.
func Make(id job.RunID) (string, error) {
	parent, err := Own()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(parent, prefix+string(id))
	if err := os.Mkdir(dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", fmt.Errorf("make a cgroup: %w", err)
	}
	return dir, nil
}

// Of reports whether dir can be the cgroup of this run.
func Of(id job.RunID, dir string) bool {
	inHierarchy := dir == filepath.Clean(dir) && strings.HasPrefix(dir, "/sys/fs/cgroup/")
	return inHierarchy && filepath.Base(dir) == prefix+string(id)
}

// Vacate moves what is left in a run's cgroup to the parent, so that a spared
// daemon's later children do not look like members.
func Vacate(dir string) {
	pids, _ := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
	for pid := range bytes.FieldsSeq(pids) {
		if string(pid) != "0" { // outside this PID namespace; writing 0 would move us
			_ = os.WriteFile(filepath.Join(filepath.Dir(dir), "cgroup.procs"), pid, 0) // it may have exited
		}
	}
}

// Remove deletes a run's cgroup. The kernel refuses while anything runs in it,
// as a detached run may; that run then removes both when it ends.
func Remove(dir string) {
	removeTree(dir)
	if parent := filepath.Dir(dir); strings.HasPrefix(filepath.Base(parent), prefix) {
		_ = os.Remove(parent)
	}
}

// Beneath returns the folders of the runs' cgroups beneath this process's own.
func Beneath() map[job.RunID]string {
	parent, err := Own()
	if err != nil {
		return nil
	}
	dirs := map[job.RunID]string{}
	entries, _ := os.ReadDir(parent) // as good as empty
	for _, entry := range entries {
		if id, ours := strings.CutPrefix(entry.Name(), prefix); ours && job.RunID(id).Valid() {
			dirs[job.RunID(id)] = filepath.Join(parent, entry.Name())
		}
	}
	return dirs
}

func removeTree(dir string) {
	if err := os.Remove(dir); err == nil || errors.Is(err, fs.ErrNotExist) {
		return
	}
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			removeTree(filepath.Join(dir, entry.Name()))
		}
	}
	_ = os.Remove(dir)
}
