package watchdog

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
)

// maxInFolder is how many entries beneath a followed folder are looked at.
const maxInFolder = 50_000

// fingerprint changes when anything beneath a folder does. The folder's own time
// does not show that a file in it grows.
// Links are followed last, so that one to a large data set does not use up the entries.
// Errors are ignored: an entry that cannot be read simply shows no progress.
func (w *Watchdog) fingerprint(folder string) (sum uint64) {
	entries := 0
	var walked []string
	for queue := []string{folder}; len(queue) > 0 && entries <= maxInFolder; queue = queue[1:] {
		link := queue[0]
		target, err := filepath.EvalSymlinks(link)
		if err != nil || slices.ContainsFunc(walked, func(root string) bool { return isWithin(target, root) }) {
			continue
		}
		_ = filepath.WalkDir(target, func(path string, entry fs.DirEntry, err error) error {
			entries++
			throughLink := filepath.Join(link, strings.TrimPrefix(path, target))
			switch {
			case entries > maxInFolder:
				return fs.SkipAll
			case slices.Contains(walked, path) && entry.IsDir():
				return fs.SkipDir
			case err == nil && !w.judgedByLines(path) && !w.judgedByLines(throughLink):
				sum += w.stamp(entry)
				if entry.Type() == fs.ModeSymlink {
					queue = append(queue, throughLink)
				}
			}
			return nil
		})
		walked = append(walked, target)
	}
	if entries > maxInFolder {
		const text = "--follow %s: only its first %d entries are watched; name the files that change"
		w.alarms.Warn(fmt.Errorf(text, folder, maxInFolder))
	}
	return sum
}

// stamp changes when an entry does, unless that is quench's own output.
func (w *Watchdog) stamp(entry fs.DirEntry) uint64 {
	info, err := entry.Info()
	if err != nil || w.isOutput(info) {
		return 0
	}
	return uint64(info.ModTime().UnixNano()) + uint64(info.Size())
}

func isWithin(path, folder string) bool { return strings.HasPrefix(path+"/", folder+"/") }

// judgedByLines reports whether a file is followed for the progress pattern, so that a mere heartbeat in it is none.
func (w *Watchdog) judgedByLines(path string) bool {
	return w.Progress != nil && slices.ContainsFunc(w.Follow, func(glob string) bool {
		matches, _ := filepath.Match(filepath.Clean(glob), path) // The globs were checked at the start.
		return matches
	})
}
