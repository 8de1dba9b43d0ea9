package watchdog

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// maxInFolder is how many entries beneath a followed folder are looked at.
const maxInFolder = 50_000

// echoTime is how far from a warning the time of a file that has got it may be. A file server has its own clock.
const echoTime = 10 * time.Second

// fingerprint changes when anything beneath a folder does. The folder's own time
// does not show that a file in it grows.
// Errors are ignored: an entry that cannot be read simply shows no progress.
func (w *Watchdog) fingerprint(folder string) uint64 {
	walk := folderWalk{w: w, seen: map[inode]bool{}}
	walk.tree(folder)
	// Links come last, so that one to a large data set does not use up the entries.
	for i := 0; i < len(walk.links) && walk.entries <= maxInFolder; i++ {
		switch info, err := os.Stat(walk.links[i]); {
		case err != nil || walk.seen[inodeOf(info)]:
		case info.IsDir():
			walk.tree(walk.links[i])
		default:
			walk.add(walk.links[i], info)
		}
	}
	if walk.entries > maxInFolder {
		const text = "--follow %s: only its first %d entries are watched; name the files that change"
		w.alarms.Warn(fmt.Errorf(text, folder, maxInFolder))
	}
	return walk.sum
}

// folderWalk is one look at all that is beneath a followed folder.
type folderWalk struct {
	w       *Watchdog
	sum     uint64
	entries int
	links   []string
	// seen is what a link need not be followed to: the folders walked, and the files that are judged by their lines.
	seen map[inode]bool
}

func (f *folderWalk) tree(root string) {
	// The trailing slash makes WalkDir follow a link to a folder.
	_ = filepath.WalkDir(root+"/", func(path string, entry fs.DirEntry, err error) error {
		f.entries++
		if f.entries > maxInFolder {
			return fs.SkipAll
		}
		if err == nil {
			f.visit(path, entry)
		}
		return nil
	})
}

func (f *folderWalk) visit(path string, entry fs.DirEntry) {
	switch info, err := entry.Info(); {
	case err != nil:
	case f.w.judgedByLines(path):
		f.seen[inodeOf(info)] = true
	case info.IsDir():
		f.seen[inodeOf(info)] = true
		f.add(path, info)
	case entry.Type() == fs.ModeSymlink:
		f.links = append(f.links, path)
		f.add(path, info)
	default:
		f.add(path, info)
	}
}

func (f *folderWalk) add(path string, info fs.FileInfo) {
	if !f.w.isOutput(info) && !f.w.isEcho(path, info) {
		f.sum += uint64(info.ModTime().UnixNano()) + uint64(info.Size())
	}
}

// isEcho reports whether a file has last got quench's own warning, as through `| tee`. Each would otherwise pass for progress.
func (w *Watchdog) isEcho(path string, info fs.FileInfo) bool {
	warnedAt := w.warnedAt.Load()
	if warnedAt == nil || !info.Mode().IsRegular() {
		return false
	}
	_, known := w.echoes.Load(inodeOf(info))
	mayBe := known || info.ModTime().Sub(*warnedAt).Abs() < echoTime
	if !mayBe || !endsInAWarning(path, info.Size()) {
		return false
	}
	if !known {
		w.echoes.Store(inodeOf(info), true)
		w.echoesFound.Add(1)
	}
	return true
}

func endsInAWarning(path string, size int64) bool {
	file, err := open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	end := bytes.TrimSpace((&followed{file: file}).markAt(size))
	return bytes.Contains(end[bytes.LastIndexByte(end, '\n')+1:], []byte(printedWarning))
}

// judgedByLines reports whether a file is followed for the progress pattern, so that a mere heartbeat in it is none.
func (w *Watchdog) judgedByLines(path string) bool {
	return w.Progress != nil && slices.ContainsFunc(w.Follow, func(glob string) bool {
		matches, _ := filepath.Match(filepath.Clean(glob), path) // The globs were checked at the start.
		return matches
	})
}
