// Package paths answers questions about a path without touching more of it than
// need be, since any part may be on a dead mount, or under another user's control.
package paths

import (
	"errors"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// maxLinks is how many links the kernel follows in one lookup.
const maxLinks = 40

// Abs is filepath.Abs, except that it does not look at the current folder.
func Abs(path string) (string, error) {
	if filepath.IsAbs(path) {
		return filepath.Clean(path), nil
	}
	dir, err := syscall.Getwd()
	if err != nil { // The folder is in another mount namespace, so only $PWD can name it.
		return filepath.Abs(path)
	}
	return filepath.Join(dir, path), nil
}

// Steps yields each file that a lookup of an absolute path passes, links and their
// targets included. A file is touched only after it has been yielded.
func Steps(path string) iter.Seq[string] {
	return func(yield func(string) bool) {
		at, rest := "/", strings.Split(path, "/")
		for links := 0; len(rest) > 0 && links <= maxLinks; {
			next := filepath.Join(at, rest[0])
			rest = rest[1:]
			if !yield(next) {
				return
			}
			target, err := os.Readlink(next)
			if err != nil {
				at = next
				continue
			}
			links++
			rest = append(strings.Split(target, "/"), rest...)
			if filepath.IsAbs(target) {
				at = "/"
			}
		}
	}
}

// Controller returns the first user other than root who owns a part of an absolute
// path, and so decides what it leads to. It returns 0 if there is none.
func Controller(path string) (uid int, err error) {
	system := -1
	for step := range Steps(path) {
		var stat syscall.Stat_t
		switch err := syscall.Lstat(step, &stat); {
		case errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR):
			return 0, nil
		case err != nil:
			return 0, &fs.PathError{Op: "stat", Path: step, Err: err}
		case step == "/": // In a user namespace, the machine's own files seem to be nobody's.
			system = int(stat.Uid)
		case stat.Uid != 0 && int(stat.Uid) != system:
			return int(stat.Uid), nil
		}
	}
	return 0, nil
}
