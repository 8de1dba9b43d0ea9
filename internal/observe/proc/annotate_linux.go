package proc

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/quench-run/quench/internal/job"
)

// poolSize is how many like children of one parent are taken for a pool of workers.
const poolSize = 64

// annotate adds what is read for the whole snapshot at once. Cgroups are read
// again here, after the identities, for the same reason as all other evidence.
func (s *scan) annotate() {
	for _, dir := range s.want.Cgroups {
		in := []string{dir}
		for _, pid := range s.cgroupPIDs(dir) {
			if p := s.found[pid]; p != nil && p.RunCgroups == nil {
				p.RunCgroups = in
			} else if p != nil {
				p.RunCgroups = slices.Concat(p.RunCgroups, in)
			}
		}
	}
	s.completeTagged()
	s.markMonitored()
	s.numberOpenFiles()
}

// completeTagged reads more of the processes that their tag alone has settled.
// Streams tell who feeds whom, and an orphan's environment tells whether it came
// from a tmux window. Neither is worth reading for a pool of like workers.
func (s *scan) completeTagged() {
	type kind struct {
		parent int
		comm   string
	}
	siblings := map[kind]int{}
	for _, p := range s.found {
		siblings[kind{p.PPID, p.Comm}]++
	}
	r := s.table.reader()
	defer r.release()
	var orphans []int
	for _, p := range s.found {
		if p.UID != job.NoUID || p.Tag.Keeper() || siblings[kind{p.PPID, p.Comm}] >= poolSize {
			continue
		}
		r.failure = nil
		r.readStreams(p)
		s.fail(p.PID, r.failure)
		_, blocked := s.table.blocked.Load(p.PID)
		if parent := s.found[p.PPID]; !blocked && (parent == nil || parent.Tag != p.Tag) {
			orphans = append(orphans, p.PID)
		}
	}
	s.readEnvironments(orphans)
}

func (s *scan) readEnvironments(pids []int) {
	type answer struct {
		env     job.Environ
		refused bool
		failure error
	}
	answers, _ := each(s.table, pids, func(r *reader, pid int) answer {
		r.failure = nil
		r.denied = false
		env := job.Environ(r.memory(pid, "environ"))
		return answer{env, r.denied, r.failure}
	})
	for i, pid := range pids {
		s.found[pid].Env = answers[i].env
		s.found[pid].EnvRefused = answers[i].refused
		s.fail(pid, answers[i].failure)
	}
}

func (s *scan) deadServers() []int {
	var servers []int
	for _, p := range s.found {
		servers = append(servers, job.WindowOf(p.Env)...)
	}
	slices.Sort(servers)
	return slices.DeleteFunc(slices.Compact(servers), exists)
}

// cgroupPIDs lists the processes in and beneath a cgroup.
func (s *scan) cgroupPIDs(dir string) []int {
	text, readErr := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
	entries, listErr := os.ReadDir(dir)
	for _, err := range []error{readErr, listErr} {
		// A removed cgroup is empty, and a threaded one has its processes listed by its parent.
		empty := errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENODEV) || errors.Is(err, syscall.ENOTSUP)
		if !empty && !errors.Is(err, fs.ErrPermission) {
			s.fail(0, err)
		}
	}
	pids := numbers(text)
	for _, entry := range entries {
		if entry.IsDir() {
			pids = append(pids, s.cgroupPIDs(filepath.Join(dir, entry.Name()))...)
		}
	}
	return pids
}
