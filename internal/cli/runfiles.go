package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/launch"
)

// completeFiles makes the paths of --log and --receipt absolute, and refuses those that could not be written.
func completeFiles(flags *pflag.FlagSet, spec *launch.Spec) (err error) {
	if flags.Changed("log") && spec.Log != os.DevNull {
		spec.Log, err = writable(spec.Log)
	}
	if err != nil {
		return fmt.Errorf("--log: %w", err)
	}
	if flags.Changed("receipt") {
		spec.Receipt, err = writable(spec.Receipt)
	}
	// The receipt is written beside its place, and then moved there.
	if err == nil && spec.Receipt != "" {
		err = mayWrite(filepath.Dir(spec.Receipt))
	}
	if err == nil && spec.Receipt != "" && spec.Receipt == spec.Log {
		err = errors.New("it would replace the log")
	}
	if err != nil {
		return fmt.Errorf("--receipt: %w", err)
	}
	return nil
}

// writable returns the real path of a plain file that can be written or made.
func writable(path string) (string, error) {
	if path == "" || path == "-" {
		return "", errors.New("give the name of a file")
	}
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	info, err := os.Stat(path)
	target, linkErr := os.Readlink(path)
	switch {
	case errors.Is(err, fs.ErrNotExist) && linkErr == nil && filepath.IsAbs(target):
		return writable(target)
	case errors.Is(err, fs.ErrNotExist) && linkErr == nil:
		return writable(filepath.Join(filepath.Dir(path), target))
	case errors.Is(err, fs.ErrNotExist):
		return path, mayWrite(filepath.Dir(path))
	case err != nil:
		return "", err
	case !info.Mode().IsRegular():
		return "", fmt.Errorf("%s is no regular file", path)
	}
	if err := mayWrite(path); err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(path)
}

func mayWrite(path string) error {
	if err := unix.Access(path, unix.W_OK); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}
