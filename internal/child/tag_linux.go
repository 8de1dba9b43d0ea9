package child

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// SetTag tags a process, or with PID 0 this one. It reads the tag back, because
// a sandboxed kernel may accept the call and ignore it.
func SetTag(pid int, tag job.Tag) error {
	var limit unix.Rlimit
	if err := unix.Prlimit(pid, unix.RLIMIT_LOCKS, nil, &limit); err != nil {
		return fmt.Errorf("read the limit on file locks: %w", err)
	}
	if limit.Max < uint64(tag) {
		return errors.New("the hard limit on file locks is finite")
	}
	limit.Cur = uint64(tag)
	if err := unix.Prlimit(pid, unix.RLIMIT_LOCKS, &limit, nil); err != nil {
		return fmt.Errorf("the kernel refuses to set the limit on file locks: %w", err)
	}
	if err := unix.Prlimit(pid, unix.RLIMIT_LOCKS, nil, &limit); err != nil || limit.Cur != uint64(tag) {
		return errors.New("the kernel does not keep the limit on file locks")
	}
	return nil
}
