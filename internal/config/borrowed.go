package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"reflect"
	"syscall"
	"time"

	"github.com/quench-run/quench/internal/bounded"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/paths"
	"github.com/quench-run/quench/internal/records"
)

// Under `sudo -E`, root's environment leads to a user's file.

// controller returns the user who controls a file that root is about to read, or 0.
// It is job.NoUID if there is no telling.
func controller(path string, runner *child.Runner) int {
	if os.Geteuid() != 0 || path == "" || path == systemFile || runner.Reachable(path) != nil {
		return 0
	}
	uid, err := bounded.Call(new(bounded.Gate), time.Second, func() (int, error) { return paths.Controller(path) })
	if err != nil {
		return job.NoUID
	}
	return uid
}

// readAs reads a user's file with that user's rights, and takes only what makes root gentler.
// Its error is always an ErrUnreachable.
func (c *Config) readAs(uid int, path string) error {
	if uid == job.NoUID {
		return fmt.Errorf("%s: %w; %w", path, bounded.ErrHung, ErrUnreachable)
	}
	const noGroup = 65534
	theirs := Default()
	user := records.For(job.Account{UID: uid, GID: noGroup}, records.Files{}, "", "")
	read := make(chan []byte, 1)
	err := user.Aside(func() error {
		data, _, err := records.Files{}.Read(path, maxSize)
		read <- data
		return err
	})
	if err == nil {
		err = theirs.parse(<-read)
	}
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("%s: %w; %w", path, err, ErrUnreachable)
	}
	c.SharedDaemons = append(c.SharedDaemons, theirs.SharedDaemons...)
	theirs.SharedDaemons = nil
	if reflect.DeepEqual(theirs, Default()) {
		return nil
	}
	const text = "%s is another user's, so root takes only its shared_daemons unless --config names it; " +
		"as for the rest, %w"
	return fmt.Errorf(text, path, ErrUnreachable)
}
