package proc

import (
	"context"
	"maps"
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
	table *Table
	want  job.Interest
	found map[int]*job.Process
	// unreadable holds the processes whose memory could not be read.
	unreadable map[int]job.Gap
	// failures holds the reads that failed, by PID. Those of no one process are under 0.
	failures map[int]error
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

func newScan(t *Table, want job.Interest) *scan {
	return &scan{
		table: t, want: want,
		found: map[int]*job.Process{}, unreadable: map[int]job.Gap{}, failures: map[int]error{},
	}
}

// Scan returns the live processes that want selects, with their descendants.
func (t *Table) Scan(ctx context.Context, want job.Interest) (*job.Snapshot, error) {
	return newScan(t, want).run(ctx)
}

func (s *scan) run(ctx context.Context) (*job.Snapshot, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	r := s.table.reader()
	defer r.release()
	began, forks := s.table.Now(), s.forks(r)
	pids, last := s.pids, s.lastPID
	s.lastPID = r.lastPID()
	if pids == nil {
		var err error
		pids, err = s.table.list()
		if err != nil {
			return nil, err
		}
		last = s.lastPID
	}
	s.listed = make(map[int]bool, len(pids))
	for _, pid := range pids {
		s.listed[pid] = true
	}
	named := slices.Clone(s.want.PIDs)
	for _, dir := range s.want.Cgroups {
		named = append(named, s.cgroupPIDs(dir)...)
	}
	s.visit(named, true)
	s.visit(pids, false)
	s.descend(pids)
	final, settled, err := s.chase(r, last)
	if err != nil {
		return nil, err
	}
	lastForks := s.forks(r)
	if s.dropReplacedParents(began, final) {
		settled = false
	}
	s.annotate()
	s.fail(0, r.failure)
	withheld := s.withholdUnplaced()
	s.markUnreadChildren()

	snapshot := job.NewSnapshot(slices.Collect(maps.Values(s.found)))
	snapshot.Began = began
	snapshot.Unread = withheld
	snapshot.DeadServers = s.deadServers()
	snapshot.Unsettled = !settled
	snapshot.Gaps = s.gaps()
	snapshot.First = job.Counters{PID: s.lastPID, Forks: forks}
	snapshot.Last = job.Counters{PID: final, Forks: lastForks}
	return snapshot, nil
}

// forks is read only where a group's number is evidence, since the file is long on a large machine.
func (s *scan) forks(r *reader) uint64 {
	if len(s.want.Leaders) == 0 {
		return 0
	}
	text, _ := r.paged("stat")
	return digits(field(text, "processes "))
}

// sighting is what came of looking at one PID.
type sighting struct {
	found   *job.Process
	gap     *job.Gap
	failure error
}

// visit reads those of pids that are new to the scan: all of them if taken is
// set, and otherwise those that its interest selects.
func (s *scan) visit(pids []int, taken bool) {
	pids = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(pids))), func(pid int) bool {
		return pid <= 0 || s.found[pid] != nil
	})
	pids, clocks := s.recall(pids, taken)
	look := func(r *reader, pid int) sighting { return s.look(r, pid, taken) }
	// A stuck process gets a second look, which leaves its memory alone.
	for try := 0; try < 3 && len(pids) > 0; try++ {
		sightings, stuck := each(s.table, pids, look)
		for i, seen := range sightings {
			s.record(pids[i], seen)
		}
		pids = stuck
	}
	for _, pid := range pids {
		s.fail(pid, notAnswering(pid))
	}
	for pid, cpu := range clocks {
		s.learnt[pid] = entry{cpu, s.found[pid]}
		if _, blocked := s.table.blocked.Load(pid); blocked {
			s.learnt[pid] = entry{} // It has to be read again.
		}
	}
}

func (s *scan) look(r *reader, pid int, taken bool) (seen sighting) {
	_, blocked := s.table.blocked.Load(pid)
	r.denied = false
	r.failure = nil
	selected := (taken || r.selects(&s.want, pid, blocked)) && (s.listed[pid] || r.leader(pid) == pid)
	var p *job.Process
	if selected || blocked || r.denied {
		p = r.describe(&s.want, pid, blocked)
	}
	if r.failure != nil || p == nil {
		return sighting{failure: r.failure}
	}
	if selected {
		seen.found = p
	}
	if blocked {
		seen.gap = new(stuckGap(p))
	} else if !selected {
		seen.gap = new(refusedGap(p))
	}
	return seen
}

func (s *scan) record(pid int, seen sighting) {
	s.fail(pid, seen.failure)
	if seen.found != nil {
		s.found[pid] = seen.found
		s.fresh = append(s.fresh, seen.found)
		delete(s.unreadable, pid)
		delete(s.failures, pid)
	}
	if seen.gap != nil {
		s.unreadable[pid] = *seen.gap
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
			children = s.byParent(rest)
		}
		var next []int
		for _, p := range parents {
			if children != nil {
				next = append(next, children[p.PID]...)
			} else {
				next = append(next, s.childrenOf(p)...)
			}
		}
		s.visit(next, true)
	}
	s.fresh = nil
}

func (s *scan) childrenOf(p *job.Process) []int {
	r := s.table.reader()
	defer r.release()
	children := r.children(p)
	s.fail(0, r.failure)
	if s.table.hides {
		p.HiddenChildren = slices.DeleteFunc(slices.Clone(children), func(pid int) bool { return !s.table.Hidden(pid) })
	}
	return children
}

func (s *scan) byParent(pids []int) map[int][]int {
	type parentage struct {
		parent  int
		failure error
	}
	answers, stuck := each(s.table, pids, func(r *reader, pid int) parentage {
		r.failure = nil
		stat, _ := r.stat(pid)
		return parentage{stat.ppid, r.failure}
	})
	children := map[int][]int{}
	for i, answer := range answers {
		children[answer.parent] = append(children[answer.parent], pids[i])
		s.fail(0, answer.failure)
	}
	for _, pid := range stuck {
		s.fail(0, notAnswering(pid))
	}
	return children
}

// chase looks at every PID handed out since last, until that number stands
// still. Without it a job that forks and exits faster than a scan takes is
// never seen: each process is born behind the listing and dead before its turn.
func (s *scan) chase(r *reader, last int) (final int, settled bool, err error) {
	from := max(last-chaseOverlap, 0)
	for round := range chaseRounds {
		now := r.lastPID()
		var born []int
		if now == 0 || now < from || now-from > maxChase {
			// The counter is missing or has wrapped around.
			born, err = s.table.list()
			if err != nil {
				return 0, false, err
			}
		} else {
			for pid := from + 1; pid <= now; pid++ {
				born = append(born, pid)
			}
		}
		born = slices.DeleteFunc(born, func(pid int) bool {
			return s.listed[pid] && (pid <= last || now == 0 || now < last)
		})
		if round > 0 && len(born) == 0 {
			return now, true, nil
		}
		// A fork takes its PID some time before the child shows. If the parent has died by
		// the time that it is read, the child is there by then, so the free PIDs get a second look.
		s.visitBorn(s.visitBorn(born))
		if now == 0 {
			for _, pid := range born {
				s.listed[pid] = true
			}
		}
		from = now
		last = max(now, 1)
	}
	return from, false, nil
}

// visitBorn visits those of some new PIDs that are processes, and returns those that are worth a second look.
func (s *scan) visitBorn(pids []int) (free []int) {
	var alive []int
	for _, pid := range pids {
		if s.table.mayBeProcess(pid) {
			alive = append(alive, pid)
		} else {
			free = append(free, pid)
		}
	}
	if len(alive) == 0 {
		return nil // Any parent among them was dead before its child's turn.
	}
	s.visit(alive, false)
	s.adoptChildren(alive)
	return free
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
	for parent, children := range s.byParent(pids) {
		if s.found[parent] != nil {
			s.visit(children, true)
		}
	}
	s.descend(pids)
}
