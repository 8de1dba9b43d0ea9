package records

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/job"
)

// become gives the calling goroutine's file operations the rights of user.
// The thread stays locked, so that it ends with the goroutine.
func become(user *job.Account) error {
	runtime.LockOSThread()
	// These calls report no errors; they return the previous value.
	_ = unix.Setgroups(user.Groups)
	_, _ = unix.SetfsgidRetGid(user.GID)
	_, _ = unix.SetfsuidRetUid(user.UID)
	if now, _ := unix.SetfsuidRetUid(user.UID); now != user.UID {
		return fmt.Errorf("act as %s: %w", user.Name, unix.EPERM)
	}
	return nil
}
