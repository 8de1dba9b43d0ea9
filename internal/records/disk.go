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
	"github.com/quench-run/quench/internal/paths"
)

// Disk is the file system beneath a store. Any call may hang. One that needs a
// file which is not there fails with fs.ErrNotExist.
type Disk interface {
	// Reachable says whether the mount that holds a folder answers at all.
	Reachable(dir string) error
	// Become gives the calling goroutine the rights of user, for good.
	Become(user *job.Account) error
	// Controller is paths.Controller.
	Controller(dir string) (uid int, err error)
	// Read returns a file's content, and the UID of its owner. It refuses a link,
	// anything else that is no regular file, and more than limit bytes.
	Read(path string, limit int64) (data []byte, owner int, err error)
	// Write replaces a file, whole or not at all.
	Write(path string, data []byte) error
	// Append opens a file for appending. Like Write, it makes the file and its folder if need be.
	Append(path string) (*os.File, error)
	Rename(from, to string) error
	Remove(path string) error
	// Names lists a folder, up to limit names. One that is not there is empty.
	Names(dir string, limit int) ([]string, error)
	Modified(path string) (time.Time, error)
	// Lock makes an empty file, which is locked from the moment that it has its name.
	Lock(path string) (*os.File, error)
	Locked(path string) (bool, error)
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

// Controller implements Disk.
func (Files) Controller(dir string) (int, error) { return paths.Controller(dir) }

// Read implements Disk.
func (Files) Read(path string, limit int64) ([]byte, int, error) {
	file, stat, err := openRegular(path)
	if err != nil {
		return nil, job.NoUID, err
	}
	defer file.Close()
	if stat.Size > limit {
		return nil, job.NoUID, fmt.Errorf("%s is larger than the limit of %d MiB", path, limit>>20)
	}
	data := make([]byte, stat.Size)
	_, err = io.ReadFull(file, data)
	return data, int(stat.Uid), err
}

// open follows no link, and does not wait for the other end of a pipe.
func open(path string, flags int) (*os.File, error) {
	file, err := os.OpenFile(path, flags|syscall.O_NOFOLLOW|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0o600)
	if errors.Is(err, syscall.ELOOP) {
		return nil, fmt.Errorf("%s is a link, which quench does not follow", path)
	}
	return file, err
}

func openRegular(path string) (file *os.File, stat syscall.Stat_t, err error) {
	file, err = open(path, os.O_RDONLY)
	if err != nil {
		return nil, stat, err
	}
	err = syscall.Fstat(int(file.Fd()), &stat)
	if err != nil || stat.Mode&syscall.S_IFMT != syscall.S_IFREG {
		return nil, stat, errors.Join(fmt.Errorf("%s is no regular file", path), err, file.Close())
	}
	return file, stat, nil
}

func tempOf(path string) string { return fmt.Sprintf("%s+%d.tmp", path, os.Getpid()) }

// Write implements Disk.
func (Files) Write(path string, data []byte) error {
	temp := tempOf(path)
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
	flags |= os.O_WRONLY | os.O_CREATE
	file, err := open(path, flags)
	if !errors.Is(err, fs.ErrNotExist) {
		return file, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	return open(path, flags)
}

// Lock implements Disk.
func (Files) Lock(path string) (*os.File, error) {
	file, err := create(tempOf(path), 0)
	if err != nil {
		return nil, err
	}
	err = syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	if err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		return nil, errors.Join(err, os.Remove(file.Name()), file.Close())
	}
	return file, nil
}

// Locked implements Disk.
func (Files) Locked(path string) (bool, error) {
	file, _, err := openRegular(path)
	if err != nil {
		return false, err
	}
	defer file.Close()
	err = syscall.Flock(int(file.Fd()), syscall.LOCK_SH|syscall.LOCK_NB)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		return true, nil
	}
	return false, err
}

// Rename implements Disk.
func (Files) Rename(from, to string) error { return os.Rename(from, to) }

// Remove implements Disk.
func (Files) Remove(path string) error { return os.Remove(path) }

// Names implements Disk.
func (Files) Names(dir string, limit int) ([]string, error) {
	file, err := os.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if errors.Is(err, syscall.ENOTDIR) {
		return nil, nil
	}
	if err != nil {
		return nil, ignoreMissing(err)
	}
	defer file.Close()
	names, err := file.Readdirnames(limit + 1)
	switch {
	case len(names) > limit:
		return names, fmt.Errorf("%s has more than %d files", dir, limit)
	case errors.Is(err, io.EOF):
		return nil, nil
	}
	return names, err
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
