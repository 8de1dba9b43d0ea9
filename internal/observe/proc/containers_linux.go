package proc

import (
	"github.com/quench-run/quench/internal/job"
)

// maxDepth bounds the climb from a process to the monitor of its container.
const maxDepth = 64

// containerOf reads which container a process is in by its cgroup. Where quench is
// in a container itself, all that it sees may be, so that one counts as none.
func (r *reader) containerOf(cgroups []byte) job.Container {
	if !containsAny(cgroups, []string{"docker", "pod"}) {
		return job.Container{}
	}
	c := job.ContainerIn(string(cgroups))
	if c.ID != "" && c == r.table.ownContainer() {
		return job.Container{}
	}
	return c
}

func (t *Table) readOwnContainer() job.Container {
	r := t.reader()
	defer r.release()
	text, _ := r.whole("self/cgroup") // Without the file, no process has a container.
	return job.ContainerIn(string(text))
}

// markMonitored gives Podman's processes their container. Without root it has no cgroup, and is known by its conmon.
func (s *scan) markMonitored() {
	r := s.table.reader()
	defer r.release()
	outside := map[int]*job.Process{}
	parentOf := func(p *job.Process) *job.Process {
		parent, asked := outside[p.PPID]
		if found := s.found[p.PPID]; found != nil {
			parent = found
		} else if !asked && p.PPID > 1 && (p.InnerPID != 0 || p.SID == p.PID && p.UID != job.NoUID) {
			parent = r.ancestor(p.PPID)
			outside[p.PPID] = parent
		}
		return parent
	}
	for pid, p := range s.found {
		child, depth := p, 0
		for parent := range p.Ancestors(parentOf) {
			depth++
			if depth > maxDepth {
				break
			}
			c, first := parent.Monitored()
			if c.ID == "" {
				child = parent
				continue
			}
			// A process of an earlier scan may be in use elsewhere, so it is copied. conmon's
			// other children, which tidy up after the container, stay in its session.
			if marked := *p; p.Container != c && child.SID != parent.SID {
				marked.Container = c
				marked.First = first && child == p
				s.found[pid] = &marked
			}
			break
		}
	}
}

// ancestor reads no more of a process than it takes to tell a monitor, or to climb on.
func (r *reader) ancestor(pid int) *job.Process {
	s, ok := r.stat(pid)
	if !ok {
		return nil
	}
	p := &job.Process{
		ID:   job.ID{PID: pid, Start: s.start},
		PPID: s.ppid,
		SID:  s.sid,
		Comm: string(s.comm),
		UID:  job.NoUID,
	}
	status, _ := r.whole(at(pid, "status"))
	p.InnerPID = innerPID(status)
	if p.Comm == "conmon" {
		p.Args = splitArgs(r.memory(pid, "cmdline"))
	}
	return p
}

func innerPID(status []byte) int {
	if pids := numbers(field(status, "NSpid:")); len(pids) > 1 {
		return pids[len(pids)-1]
	}
	return 0
}
