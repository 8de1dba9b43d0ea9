package proc

import (
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

const (
	// chaseRounds bounds the pursuit of new PIDs on a machine that never
	// stops making them.
	chaseRounds = 200
	// chaseOverlap reaches back for a child that had been given its PID when
	// the scan began, but was not yet listed.
	chaseOverlap = 32
	// maxChase is the most PIDs worth probing; past it, listing is cheaper.
	maxChase = 4096
)

type scan struct {
	table      *Table
	want       job.Interest
	found      map[int]*job.Process
	unreadable map[int]*job.Process
	// listed holds the PIDs that are known to be processes, not threads.
	listed map[int]bool
	// fresh are the processes whose children have not been looked for.
	fresh []*job.Process
	// pids, if set, stands in for a listing made when the last PID was lastPID.
	pids    []int
	lastPID int
	// known is what a Memo holds, and learnt what it will.
	known, learnt map[int]entry
}

// Scan returns the live processes that want selects, with their descendants.
func (t *Table) Scan(want job.Interest) (*job.Snapshot, error) {
	return (&scan{table: t, want: want}).run()
}

func (s *scan) run() (*job.Snapshot, error) {
	t, want := s.table, s.want
	r := t.reader()
	defer r.release()
	pids, last := s.pids, s.lastPID
	if s.lastPID = r.lastPID(); pids == nil {
		var err error
		if pids, err = t.list(); err != nil {
			return nil, err
		}
		last = s.lastPID
	}
	s.listed = make(map[int]bool, len(pids))
	for _, pid := range pids {
		s.listed[pid] = true
	}
	named := slices.Clone(want.PIDs)
	for _, dir := range want.Cgroups {
		named = append(named, cgroupPIDs(dir)...)
	}
	s.visit(named, true)
	s.visit(pids, false)
	s.descend(pids)
	settled, err := s.chase(r, last)
	if err != nil {
		return nil, err
	}
	s.annotate(r)

	snapshot := job.NewSnapshot(slices.Collect(maps.Values(s.found)))
	snapshot.Unsettled = !settled
	snapshot.Unreadable = slices.Collect(maps.Values(s.unreadable))
	return snapshot, nil
}

// visit reads those of pids that are new to the scan: all of them if taken is
// set, and otherwise those that its interest selects.
func (s *scan) visit(pids []int, taken bool) {
	if s.found == nil {
		s.found, s.unreadable = map[int]*job.Process{}, map[int]*job.Process{}
	}
	pids = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(pids))), func(pid int) bool {
		return pid <= 0 || s.found[pid] != nil
	})
	pids, clocks := s.recall(pids, taken)
	type sighting struct{ found, unreadable *job.Process }
	look := func(r *reader, pid int) (seen sighting) {
		_, blocked := s.table.blocked.Load(pid)
		r.denied = false
		if (taken || r.selects(&s.want, pid, blocked)) && (s.listed[pid] || r.leader(pid) == pid) {
			seen.found = r.describe(&s.want, pid, blocked)
		} else if blocked || r.denied {
			if seen.unreadable = r.describe(&s.want, pid, blocked); seen.unreadable != nil {
				seen.unreadable.Opaque = !blocked
			}
		}
		return seen
	}
	// A stuck process gets a second look, which leaves its memory alone.
	for try := 0; try < 3 && len(pids) > 0; try++ {
		var sightings []sighting
		sightings, pids = each(s.table, pids, look)
		for _, seen := range sightings {
			if p := seen.found; p != nil {
				s.found[p.PID] = p
				s.fresh = append(s.fresh, p)
				delete(s.unreadable, p.PID)
			} else if p := seen.unreadable; p != nil {
				s.unreadable[p.PID] = p
			}
		}
	}
	for pid, cpu := range clocks {
		if _, blocked := s.table.blocked.Load(pid); s.learnt != nil && blocked {
			s.learnt[pid] = entry{} // to be read again
		} else if s.learnt != nil {
			s.learnt[pid] = entry{cpu, s.found[pid]}
		}
	}
}

// descend adds the descendants of what has been found. It asks each parent for
// its children, or the rest of pids for their parents, whichever is less work.
func (s *scan) descend(pids []int) {
	rest := slices.DeleteFunc(slices.Clone(pids), func(pid int) bool { return s.found[pid] != nil })
	var children map[int][]int
	for len(s.fresh) > 0 && (len(rest) > 0 || s.table.hides) {
		parents, threads := s.fresh, 0
		s.fresh = nil
		for _, p := range parents {
			threads += p.Threads
		}
		if children == nil && (!s.table.hasChildren || threads > len(rest) && !s.table.hides) {
			children = s.table.byParent(rest)
		}
		r := s.table.reader()
		var next []int
		for _, p := range parents {
			if children != nil {
				next = append(next, children[p.PID]...)
			} else {
				own := r.children(p)
				if next = append(next, own...); s.table.hides {
					p.HiddenChildren = slices.DeleteFunc(own, func(pid int) bool { return !s.table.Hidden(pid) })
				}
			}
		}
		r.release()
		s.visit(next, true)
	}
	s.fresh = nil
}

func (t *Table) byParent(pids []int) map[int][]int {
	parents, _ := each(t, pids, func(r *reader, pid int) int {
		s, _ := r.stat(pid)
		return s.ppid
	})
	children := map[int][]int{}
	for i, parent := range parents {
		children[parent] = append(children[parent], pids[i])
	}
	return children
}

// chase looks at every PID handed out since last, until that number stands
// still. Without it a job that forks and exits faster than a scan takes is
// never seen: each process is born behind the listing and dead before its turn.
func (s *scan) chase(r *reader, last int) (settled bool, err error) {
	from := max(last-chaseOverlap, 0)
	for round := range chaseRounds {
		now := r.lastPID()
		var born []int
		if now == 0 || now < from || now-from > maxChase {
			// The counter is missing or has wrapped around.
			if born, err = s.table.list(); err != nil {
				return false, err
			}
		} else {
			for pid := from + 1; pid <= now; pid++ {
				born = append(born, pid)
			}
		}
		born = slices.DeleteFunc(born, func(pid int) bool { return s.listed[pid] && (pid <= last || now == 0 || now < last) })
		if round > 0 && len(born) == 0 {
			return true, nil
		}
		alive := slices.DeleteFunc(slices.Clone(born), func(pid int) bool { return !s.table.mayBeProcess(pid) })
		s.visit(alive, false)
		s.adoptChildren(alive)
		if now == 0 {
			for _, pid := range born {
				s.listed[pid] = true
			}
		}
		from, last = now, max(now, 1)
	}
	return false, nil
}

// mayBeProcess rules out, with one system call, a free PID and mostly a thread's id too.
func (t *Table) mayBeProcess(pid int) bool {
	if _, ok := cpuTime(pid); t.hasClocks {
		return ok
	}
	return exists(pid)
}

// adoptChildren adds those of pids whose parent has been found.
func (s *scan) adoptChildren(pids []int) {
	if len(s.found) == 0 {
		return
	}
	s.fresh = nil
	for parent, children := range s.table.byParent(pids) {
		if s.found[parent] != nil {
			s.visit(children, true)
		}
	}
	s.descend(pids)
}

// annotate adds what is read for the whole snapshot at once. Cgroups are read
// again here, after the identities, for the same reason as all other evidence.
func (s *scan) annotate(r *reader) {
	for _, dir := range s.want.Cgroups {
		in := []string{dir}
		for _, pid := range cgroupPIDs(dir) {
			if p := s.found[pid]; p != nil && p.RunCgroups == nil {
				p.RunCgroups = in
			} else if p != nil {
				p.RunCgroups = slices.Concat(p.RunCgroups, in)
			}
		}
	}
	// Streams tell who feeds whom. A pool of like workers is no pipeline, so
	// theirs are not worth reading.
	const pool = 64
	type kind struct {
		parent int
		comm   string
	}
	siblings := map[kind]int{}
	for _, p := range s.found {
		siblings[kind{p.PPID, p.Comm}]++
	}
	for _, p := range s.found {
		if p.UID == job.NoUID && !p.Tag.Keeper() && siblings[kind{p.PPID, p.Comm}] < pool {
			r.readStreams(p)
		}
	}
}

// cgroupPIDs lists the processes in and beneath a cgroup.
func cgroupPIDs(dir string) []int {
	text, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
	if err != nil {
		return nil // removed, so empty
	}
	pids := numbers(text)
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			pids = append(pids, cgroupPIDs(filepath.Join(dir, entry.Name()))...)
		}
	}
	return pids
}
