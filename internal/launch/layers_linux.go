package launch

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
)

// Layers says why each way of tracking a run would not work for this user. It
// finds out by using each one, since a sandboxed kernel may offer what it does
// not do, and leaves nothing behind.
func Layers(runner *child.Runner) map[job.Layer]error {
	layers := map[job.Layer]error{job.LayerSubreaper: trySubreaper()}
	layers[job.LayerCgroup], layers[job.LayerTag] = tryOnChild(runner)
	if os.Geteuid() != 0 {
		layers[job.LayerGID] = errors.New("needs root")
		layers[job.LayerAccount] = errors.New("needs root")
	}
	return layers
}

func trySubreaper() error {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("the kernel refuses it: %w", err)
	}
	return unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
}

// tryOnChild starts a process as a job is started, and looks at what it has become.
func tryOnChild(runner *child.Runner) (cgroupErr, tagErr error) {
	id := newID("", "doctor")
	dir, cgroupErr := cgroup.Make(id)
	if cgroupErr == nil {
		defer cgroup.Remove(dir)
	}
	read, write, err := os.Pipe()
	if err != nil {
		return err, err
	}
	defer read.Close()
	defer write.Close()
	// A guard with no run to keep leaves when its pipe is closed. An adopted tag
	// is used, so that no other quench takes it for a run meanwhile.
	tag := job.AdoptedTag(string(id), job.ID{})
	probe, err := runner.Start(child.Spec{
		Path: "/proc/self/exe", Args: []string{os.Args[0], job.GuardCommand}, Files: []*os.File{read, read, read},
		Tag: tag, Cgroup: dir,
	})
	if err != nil {
		err = fmt.Errorf("it could not be tried: %w", err)
		return err, err
	}
	if cgroupErr == nil && !probe.InCgroup {
		cgroupErr = fmt.Errorf("a process cannot be put in %s", dir)
	}
	var limit unix.Rlimit
	if unix.Prlimit(probe.PID, unix.RLIMIT_LOCKS, nil, &limit) != nil || limit.Cur != uint64(tag) {
		tagErr = cmp.Or(child.SetTag(probe.PID, tag), errors.New("a new process does not keep the limit on file locks"))
	}
	probe.Signal(unix.SIGKILL)
	<-probe.Done()
	return cgroupErr, tagErr
}
