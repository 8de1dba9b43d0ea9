package launch

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/quench-run/quench/internal/cgroup"
	"github.com/quench-run/quench/internal/job"
)

// Layers says why each way of tracking a run would not work for this user, and
// changes nothing to find out.
func Layers() map[job.Layer]error {
	layers := map[job.Layer]error{job.LayerSubreaper: unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)}
	dir, err := cgroup.Own()
	if err == nil && errors.Join(unix.Access(dir, unix.W_OK), unix.Access(dir+"/cgroup.procs", unix.W_OK)) != nil {
		err = fmt.Errorf("%s is not writable", dir)
	}
	layers[job.LayerCgroup] = err
	var locks unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_LOCKS, &locks) != nil || locks.Max != unix.RLIM_INFINITY {
		layers[job.LayerTag] = errors.New("the hard limit on file locks is finite")
	}
	if os.Geteuid() != 0 {
		layers[job.LayerGID], layers[job.LayerAccount] = errors.New("needs root"), errors.New("needs root")
	}
	return layers
}
