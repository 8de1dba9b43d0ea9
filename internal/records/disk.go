package records

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// maxRecord is far above the receipt of any real job.
const maxRecord = 256 << 20

// Disk is the file system beneath a store. Any call may hang. One that needs a
// file which is not there fails with fs.ErrNotExist.
type Disk interface {
	// Reachable says whether the mount that holds a folder answers at all.
	Reachable(dir string) error
	// Become gives the calling goroutine the rights of user, for good.
	Become(user *job.Account) error
	// Read returns a file's content, and the UID of its owner.
	Read(path string) (data []byte, owner int, err error)
	// Write replaces a file, whole or not at all.
	Write(path string, data []byte) error
	// Append opens a file for appending. Like Write, it makes the file and its folder if need be.
	Append(path string) (*os.File, error)
	Rename(from, to string) error
	Remove(path string) error
	// Names lists a folder. One that is not there is empty.
	Names(dir string) ([]string, error)
	Modified(path string) (time.Time, error)
}

// Files is the real Disk.
type Files struct {
	// Probe, if set, says whether a folder's mount answers.
	Probe func(dir string) error
}

// Reachable implements Disk.
func (f Files) Reachable(dir string) error {
	if f.Probe == nil {
		return nil
	}
	return f.Probe(dir)
}

// Become implements Disk.
func (Files) Become(user *job.Account) error { return become(user) }

// Read implements Disk.
func (Files) Read(path string) ([]byte, int, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, job.NoUID, err
	}
	defer file.Close()
	var stat syscall.Stat_t
	if err := syscall.Fstat(int(file.Fd()), &stat); err != nil {
		return nil, job.NoUID, fmt.Errorf("stat %s: %w", path, err)
	}
	if stat.Size > maxRecord {
		return nil, job.NoUID, fmt.Errorf("%s is damaged: it is larger than %d MiB", path, maxRecord>>20)
	}
	data := make([]byte, stat.Size)
	_, err = io.ReadFull(file, data)
	return data, int(stat.Uid), err
}

// Write implements Disk.
func (Files) Write(path string, data []byte) error {
	temp := fmt.Sprintf("%s+%d.tmp", path, os.Getpid())
	file, err := create(temp, os.O_TRUNC)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	err = errors.Join(err, file.Close())
	if err == nil {
		err = os.Rename(temp, path)
	}
	if err != nil {
		_ = os.Remove(temp)
	}
	return err
}

// Append implements Disk.
func (Files) Append(path string) (*os.File, error) { return create(path, os.O_APPEND) }

// create opens a private file for writing, making the folder if need be.
func create(path string, flags int) (*os.File, error) {
	flags |= os.O_WRONLY | os.O_CREATE | syscall.O_NOFOLLOW
	file, err := os.OpenFile(path, flags, 0o600)
	if !errors.Is(err, fs.ErrNotExist) {
		return file, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	return os.OpenFile(path, flags, 0o600)
}

// Rename implements Disk.
func (Files) Rename(from, to string) error { return os.Rename(from, to) }

// Remove implements Disk.
func (Files) Remove(path string) error { return os.Remove(path) }

// Names implements Disk.
func (Files) Names(dir string) ([]string, error) {
	file, err := os.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if errors.Is(err, syscall.ENOTDIR) {
		return nil, nil
	}
	if err != nil {
		return nil, ignoreMissing(err)
	}
	defer file.Close()
	return file.Readdirnames(0)
}

// Modified implements Disk.
func (Files) Modified(path string) (time.Time, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return time.Time{}, err
	}
	return info.ModTime(), nil
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
