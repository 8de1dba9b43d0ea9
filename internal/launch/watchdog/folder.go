package watchdog

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
)

// maxInFolder is how many entries beneath a followed folder are looked at.
const maxInFolder = 50_000

// fingerprint changes when anything beneath a folder does. The folder's own time
// does not show that a file in it grows.
func (w *Watchdog) fingerprint(folder string) (sum uint64) {
	entries := 0
	// The trailing slash makes WalkDir follow a link to a folder.
	// Errors are ignored: an entry that cannot be read simply shows no progress.
	_ = filepath.WalkDir(folder+"/", func(path string, entry fs.DirEntry, err error) error {
		entries++
		if entries > maxInFolder {
			w.alarms.Warn(fmt.Errorf("--follow %s: only its first %d entries are watched; name the files that change",
				folder, maxInFolder))
			return fs.SkipAll
		}
		if err == nil && !w.judgedByLines(path) {
			if info, err := entry.Info(); err == nil && !w.isOutput(info) {
				sum += uint64(info.ModTime().UnixNano()) + uint64(info.Size())
			}
		}
		return nil
	})
	return sum
}

// judgedByLines reports whether a file is followed for the progress pattern, so that a mere heartbeat in it is none.
func (w *Watchdog) judgedByLines(path string) bool {
	return w.Progress != nil && slices.ContainsFunc(w.Follow, func(glob string) bool {
		matches, _ := filepath.Match(filepath.Clean(glob), path) // The globs were checked at the start.
		return matches
	})
}
