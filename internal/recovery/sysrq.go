package recovery

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/child"
)

const (
	// FallbackCommand is the hidden subcommand that runs Fallback.
	FallbackCommand = "__sysrq"
	// triggerVar replaces the kernel's trigger file, for tests.
	triggerVar = "QUENCH_SYSRQ_TRIGGER"
	armed      = "armed"
	// settle is the time for the disks after each of sync and remount.
	settle = 5 * time.Second
)

// arm starts the fallback, and returns when that is ready for the shutdown.
func arm(runner *child.Runner, after time.Duration) error {
	read, write, err := os.Pipe()
	if err != nil {
		return err
	}
	defer read.Close()
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err == nil {
		defer null.Close()
		// systemd's last round of kills spares root's processes whose name starts with @.
		_, err = runner.Start(child.Spec{
			Path:    "/proc/self/exe",
			Args:    []string{"@quench", FallbackCommand, after.String()},
			Env:     []string{triggerVar + "=" + os.Getenv(triggerVar)},
			Files:   []*os.File{null, write, null},
			Session: true,
		})
	}
	err = errors.Join(err, write.Close(), read.SetReadDeadline(time.Now().Add(commandLimit)))
	if err != nil {
		return err
	}
	if said, err := io.ReadAll(read); string(said) != armed {
		return errors.Join(err, fmt.Errorf("it said %q", said))
	}
	return nil
}

// Fallback waits, and then syncs, remounts read-only and reboots through SysRq.
// If the orderly reboot works, the machine is gone before it wakes.
func Fallback(delay string) error {
	after, err := time.ParseDuration(delay)
	var trigger *os.File
	if err == nil {
		// The trigger is opened now, because /proc may be unmounted by the time it is needed.
		trigger, err = os.OpenFile(cmp.Or(os.Getenv(triggerVar), "/proc/sysrq-trigger"), os.O_WRONLY|os.O_APPEND, 0)
	}
	if err != nil {
		fmt.Print(err)
		return err
	}
	signal.Ignore(syscall.SIGTERM, syscall.SIGHUP, syscall.SIGINT, syscall.SIGPIPE)
	cgroup.Leave()
	// The next steps only improve the odds of surviving the shutdown, so their errors are ignored.
	// This process locks its pages in memory, because the disk that holds them may be gone.
	_ = os.Chdir("/")
	_ = unix.Mlockall(unix.MCL_CURRENT)
	fmt.Print(armed)
	_ = os.Stdout.Close()

	pause := after
	for _, key := range []string{"s", "u", "b"} {
		time.Sleep(pause)
		_, writeErr := trigger.WriteString(key)
		err = errors.Join(err, writeErr)
		pause = min(settle, after)
	}
	return err
}
