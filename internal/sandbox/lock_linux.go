package sandbox

import (
	"os"
	"path/filepath"
	"syscall"
)

// Locked reports whether any actor of a folder is alive. It fails if none has started there.
func Locked(dir string) (bool, error) {
	// A child forked while the file is open would inherit the lock, so forks are held off.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	lock, err := os.Open(filepath.Join(dir, "lock"))
	if err != nil {
		return false, err
	}
	defer lock.Close()
	return syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) != nil, nil
}
