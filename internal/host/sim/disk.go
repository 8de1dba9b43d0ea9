package sim

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

var errDisk = errors.New("input/output error")

type file struct {
	data     []byte
	modified time.Time
}

// disk holds the users' homes. A file belongs to the user whose home it is in, or whose spare record it is.
type disk struct{ *view }

func ownerOf(name string) int {
	uid, _, _ := strings.Cut(strings.TrimPrefix(name, "/home/"), "/")
	if spare, isSpare := strings.CutPrefix(path.Base(name), "quench-"); isSpare {
		uid, _, _ = strings.Cut(spare, "-")
	}
	owner, _ := strconv.Atoi(uid)
	return owner
}

// with calls use with the files held still, if this quench can reach the one named.
func (d disk) with(name string, use func() error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch inHome := strings.HasPrefix(name, "/home/"); {
	case !d.self.Alive() || inHome && d.during(d.Faults.DiskFails):
		return errDisk
	case inHome && d.self.UID != 0 && d.self.UID != ownerOf(name):
		return fs.ErrPermission
	}
	return use()
}

func (d disk) existing(name string, use func(file)) error {
	return d.with(name, func() error {
		f, exists := d.files[name]
		if !exists {
			return fs.ErrNotExist
		}
		use(f)
		return nil
	})
}

func (disk) Controller(dir string) (int, error) { return ownerOf(dir), nil }
func (disk) Lock(string) (*os.File, error)      { return nil, errors.ErrUnsupported }
func (disk) Locked(string) (bool, error)        { return false, errors.ErrUnsupported }
func (disk) Reachable(string) error             { return nil }
func (disk) Become(*job.Account) error          { return nil }
func (disk) Append(string) (*os.File, error)    { return nil, errors.ErrUnsupported }

func (d disk) Read(name string, _ int64) (data []byte, owner int, err error) {
	err = d.existing(name, func(f file) { data = f.data })
	return data, ownerOf(name), err
}

func (d disk) Write(name string, data []byte) error {
	return d.with(name, func() error {
		d.files[name] = file{data, time.Now()}
		return nil
	})
}

func (d disk) Rename(from, to string) error {
	return d.existing(from, func(f file) {
		d.files[to] = f
		delete(d.files, from)
	})
}

func (d disk) Remove(name string) error {
	return d.existing(name, func(file) { delete(d.files, name) })
}

func (d disk) Modified(name string) (at time.Time, err error) {
	err = d.existing(name, func(f file) { at = f.modified })
	return at, err
}

func (d disk) Names(dir string, _ int) (names []string, err error) {
	err = d.with(dir, func() error {
		for name := range d.files {
			if rest, beneath := strings.CutPrefix(name, path.Clean(dir)+"/"); beneath {
				first, _, _ := strings.Cut(rest, "/")
				names = job.Union(names, []string{first})
			}
		}
		return nil
	})
	return names, err
}
